// The timed kernel of the all-reduce. It is a module of its own, so that a GPU's driver compiles
// the collectives' code only for the benchmark that needs it.
#include <multipeer/collective.cuh>

#include "result.cuh"

namespace multipeer::builtin {

// Sums floats with one block, `count` times over. The barrier keeps the other ranks' launches out
// of the time.
extern "C" __global__ void __launch_bounds__(512, 1)
    mp_all_reduce(Handle, Result* results, const __grid_constant__ collective::Communicator comm,
                  const __grid_constant__ Window dst, const __grid_constant__ Window src,
                  size_t bytes, int64_t count) {
  const Block block = this_block();
  const collective::Lane lane = comm.lane(0);
  if (!results->ok(lane.barrier(block))) return;
  results->time(count, [&] {
    return lane.all_reduce<float>(block, {dst, 0}, {src, 0}, bytes / sizeof(float), Op::sum);
  });
}

}  // namespace multipeer::builtin
