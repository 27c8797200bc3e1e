// The loads, stores, barriers and clocks on which every protocol is built: the only part of the
// device library that is written twice. primitives_cuda.cuh documents them.
#pragma once

#include <multipeer/detail/platform.cuh>

#if MULTIPEER_CUDA
#include <multipeer/detail/primitives_cuda.cuh>
#else
#include <multipeer/detail/primitives_host.cuh>
#endif
