// The loads, stores, barriers and clocks on which every protocol is built: the only part of the
// device library that is written twice. The GPU's headers document them.
#pragma once

#include <multipeer/detail/platform.cuh>

#if MULTIPEER_CUDA
#include <multipeer/detail/primitives_cuda_bulk.cuh>
#include <multipeer/detail/primitives_cuda_memory.cuh>
#include <multipeer/detail/primitives_cuda_threads.cuh>
#else
#include <multipeer/detail/primitives_host.cuh>
#endif
