// The kernels of the collectives of several domains. They are a module of their own, because
// loading them makes the driver set more memory aside for the threads' stacks.
#include "quick_across.cuh"
#include "uneven.cuh"

namespace multipeer::collective::stream {

MULTIPEER_STREAM_KERNEL(across, Task) {
  const auto work = [&] {
    run_task(base::Access::data(c), arg,
             [&](Call& call, const Job& job) { return run_large<true>(call, job, arg.scale); });
  };
  guarded(c, lifetimes, turn, work, arg.dst.window, arg.src.window);
}

MULTIPEER_QUICK_KERNELS(quick_across)

MULTIPEER_STREAM_KERNEL(uneven_across, Uneven) { run_uneven<true>(c, lifetimes, turn, arg); }

}  // namespace multipeer::collective::stream
