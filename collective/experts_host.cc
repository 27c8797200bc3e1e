// The kernels of expert dispatch and combine for the host device.
#include <multipeer/host/module.h>

#include "experts.cu"

using namespace multipeer::collective::experts;

MULTIPEER_HOST_MODULE(multipeer_experts_kernels, MULTIPEER_HOST_KERNEL(mp_layer_dispatch_within),
                      MULTIPEER_HOST_KERNEL(mp_layer_combine_within),
                      MULTIPEER_HOST_KERNEL(mp_layer_dispatch_across),
                      MULTIPEER_HOST_KERNEL(mp_layer_combine_across))
