// The kernels' part of <cuda_runtime.h> for the host device. It has none of the runtime's calls.
#pragma once

#include "multipeer/host/cuda.h"
