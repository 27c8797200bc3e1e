// The kernels of expert dispatch and combine. Each needs the one before to have ended on its own
// rank.
#include "experts_combine.cuh"
#include "experts_count.cuh"
#include "experts_dispatch.cuh"
#include "experts_route.cuh"

namespace multipeer::collective::experts {

#define MULTIPEER_EXPERTS_KERNEL(name, ...)                                                \
  extern "C" __global__ void __launch_bounds__(512, 1)                                     \
      name(const __grid_constant__ Communicator comm, const __grid_constant__ Layer layer, \
           ##__VA_ARGS__)

// Whether the batch was routed. All ranks find the same, unless the transport has failed.
MULTIPEER_FN bool proceeds(const Communicator& comm, const Layer& layer) {
  return this_block().all(layer.summary->status == Code::ok && comm.team().healthy());
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_count, const __grid_constant__ Batch batch) {
  Counter(comm.team().size(), layer, batch).run();
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_route, const __grid_constant__ Batch batch) {
  Router(comm, layer, batch).run();
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_dispatch, const __grid_constant__ Batch batch) {
  if (proceeds(comm, layer)) Dispatcher(comm, layer, batch).run();
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_index) {
  if (proceeds(comm, layer)) index_rows(this_block(), layer, comm.team().rank());
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_give_back) {
  if (proceeds(comm, layer)) give_back(this_block(), comm, layer);
}

MULTIPEER_EXPERTS_KERNEL(mp_layer_gather, Octet* dst) {
  if (proceeds(comm, layer)) gather(this_block(), comm, layer, dst);
}

}  // namespace multipeer::collective::experts
