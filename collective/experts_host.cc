// The kernels of expert dispatch and combine for the host device.
#include <multipeer/host/module.h>

#include "experts.cu"

using namespace multipeer::collective::experts;

MULTIPEER_HOST_MODULE(multipeer_experts_kernels, MULTIPEER_HOST_KERNEL(mp_layer_count),
                      MULTIPEER_HOST_KERNEL(mp_layer_route),
                      MULTIPEER_HOST_KERNEL(mp_layer_dispatch),
                      MULTIPEER_HOST_KERNEL(mp_layer_index),
                      MULTIPEER_HOST_KERNEL(mp_layer_give_back),
                      MULTIPEER_HOST_KERNEL(mp_layer_gather))
