// The kernels of expert dispatch and combine. Each does a call's send, its receive, or both.
#include "experts_combine.cuh"
#include "experts_dispatch.cuh"

namespace multipeer::collective::experts {

// Asks for the memory that a call reads first, so that those loads overlap with the checks of its
// lifetimes. Unlike a load, that does no harm if the memory has been freed.
MULTIPEER_FN void fetch_ahead(const Communicator& comm, const Layer& layer,
                              const Request& request) {
  const Block block = this_block();
  const detail::Workspace& w = base::Access::data(comm);
  const uint32_t first = block.rank() * 16, choices = request.count * layer.top_k;
  if (first < choices && request.ids)
    base::prefetch(request.ids + first), base::prefetch(request.weights + first);
  if (block.rank() != block.size() / 2) return;
  base::prefetch(layer.local<Progress>(layer.progress) + block.id());
  base::prefetch(layer.local<char>(layer.members));
  base::prefetch(layer.local<char>(layer.mates));
  base::prefetch(request.route);
  base::prefetch(&w.watch(-1).rank->failed);
  if (block.id() == 0) base::prefetch(w.counters(0)), base::prefetch(w.bases());
}

#define MULTIPEER_EXPERTS_KERNEL(name, Worker, kAcross)                                          \
  extern "C" __global__ void __launch_bounds__(512, 1) name(                                     \
      const __grid_constant__ Communicator comm, const __grid_constant__ Lifetimes lifetimes,    \
      Turn turn, const __grid_constant__ Layer layer, const __grid_constant__ Request request) { \
    stream::await_kernels_before();                                                              \
    Exchange<kAcross>::release_early(comm, request);                                             \
    fetch_ahead(comm, layer, request);                                                           \
    const auto work = [&] { Worker<kAcross>(comm, layer, request).run(); };                      \
    guarded(comm, lifetimes, turn, work, layer.window, request.lifetimes[0],                     \
            request.lifetimes[1]);                                                               \
  }

MULTIPEER_EXPERTS_KERNEL(mp_layer_dispatch_within, Dispatcher, false)
MULTIPEER_EXPERTS_KERNEL(mp_layer_combine_within, Combiner, false)
MULTIPEER_EXPERTS_KERNEL(mp_layer_dispatch_across, Dispatcher, true)
MULTIPEER_EXPERTS_KERNEL(mp_layer_combine_across, Combiner, true)

}  // namespace multipeer::collective::experts
