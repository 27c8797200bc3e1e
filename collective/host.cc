// The stream calls' kernels for the host device.
#include <multipeer/host/module.h>

#include "kernels.cu"

using namespace multipeer::collective::stream;

MULTIPEER_HOST_MODULE(multipeer_collective_kernels, MULTIPEER_HOST_KERNEL(mp_collective_move),
                      MULTIPEER_HOST_KERNEL(mp_collective_f32),
                      MULTIPEER_HOST_KERNEL(mp_collective_f16),
                      MULTIPEER_HOST_KERNEL(mp_collective_bf16),
                      MULTIPEER_HOST_KERNEL(mp_collective_i32),
                      MULTIPEER_HOST_KERNEL(mp_collective_i64))
