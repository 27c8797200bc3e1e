// nvshmem.h has the whole API.
#pragma once

#include "nvshmem.h"
