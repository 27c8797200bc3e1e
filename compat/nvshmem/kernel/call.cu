// Carries out one of the host's calls, with one block.

#include "../include/multipeer_nvshmem/collectives.cuh"

namespace multipeer::nvshmem {
namespace {

// Only these calls have enough work for a block.
template <class Call>
constexpr bool kByBlock =
    detail::kOneOf<Call, Put, Get, PutSignal, Quiet, Barrier, Reduce<int16_t>, Reduce<uint16_t>>;
template <class W, bool kPuts>
constexpr bool kByBlock<Strided<W, kPuts>> = true;

template <class Call>
MULTIPEER_FN void run(const KernelCall& packed) {
  const Call call = detail::load<Call>(packed.bytes);
  if constexpr (kByBlock<Call>) {
    perform(this_block(), call);
  } else if (threadIdx.x == 0) {
    const uint64_t result = perform(this_thread(), call);
    if (packed.result) *packed.result = result;
  }
}

template <class... Calls>
MULTIPEER_FN void run_one_of(List<Calls...>, const KernelCall& packed) {
  uint32_t kind = 0;
  ((packed.kind == kind++ ? run<Calls>(packed) : void()), ...);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kKernelThreads)
    multipeer_nvshmem_call(const __grid_constant__ KernelCall packed) {
  run_one_of(KernelCalls{}, packed);
}

}  // namespace multipeer::nvshmem
