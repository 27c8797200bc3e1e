// The kernels of expert dispatch and combine. Each does a call's send, its receive, or both.
#include "experts_combine.cuh"
#include "experts_dispatch.cuh"

namespace multipeer::collective::experts {

// Asks for the memory that a call reads first, so that those loads overlap with the checks of its
// lifetimes. Unlike a load, that does no harm if the memory has been freed.
MULTIPEER_FN void fetch_ahead(const Layer& layer, const Request& request) {
  const Block block = this_block();
  const uint32_t line = block.rank() * detail::kLine;
  if (line < request.count * layer.top_k * sizeof(int64_t) && request.ids)
    base::prefetch(reinterpret_cast<const char*>(request.ids) + line);
  if (block.rank() + 1 != block.size()) return;
  base::prefetch(layer.local<Progress>(layer.progress) + block.id());
  base::prefetch(layer.local<char>(layer.mates));
  base::prefetch(layer.local<char>(layer.members));
  base::prefetch(request.route);
}

#define MULTIPEER_EXPERTS_KERNEL(name, Worker)                                                   \
  extern "C" __global__ void __launch_bounds__(512, 1) name(                                     \
      const __grid_constant__ Communicator comm, const __grid_constant__ Lifetimes lifetimes,    \
      Turn turn, const __grid_constant__ Layer layer, const __grid_constant__ Request request) { \
    stream::await_kernels_before();                                                              \
    fetch_ahead(layer, request);                                                                 \
    const auto work = [&] { Worker(comm, layer, request).run(); };                               \
    guarded(comm, lifetimes, turn, work, layer.window, request.lifetimes[0],                     \
            request.lifetimes[1]);                                                               \
  }

MULTIPEER_EXPERTS_KERNEL(mp_layer_dispatch_within, Dispatcher<false>)
MULTIPEER_EXPERTS_KERNEL(mp_layer_combine_within, Combiner<false>)
MULTIPEER_EXPERTS_KERNEL(mp_layer_dispatch_across, Dispatcher<true>)
MULTIPEER_EXPERTS_KERNEL(mp_layer_combine_across, Combiner<true>)

}  // namespace multipeer::collective::experts
