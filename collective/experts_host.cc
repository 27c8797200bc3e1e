// The kernels of expert dispatch and combine for the host device.
#include <multipeer/host/module.h>

#include "experts.cu"

using namespace multipeer::collective::experts;

MULTIPEER_HOST_MODULE(multipeer_experts_kernels, MULTIPEER_HOST_KERNEL(mp_experts_route),
                      MULTIPEER_HOST_KERNEL(mp_experts_dispatch),
                      MULTIPEER_HOST_KERNEL(mp_experts_index),
                      MULTIPEER_HOST_KERNEL(mp_experts_give_back),
                      MULTIPEER_HOST_KERNEL(mp_experts_gather))
