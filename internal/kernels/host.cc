// The built-in kernels for the host device.
#include <multipeer/host/module.h>

#include "all_reduce.cu"
#include "barrier.cu"
#include "kernels.cu"

using namespace multipeer::builtin;

MULTIPEER_HOST_MODULE(multipeer_builtin_kernels, MULTIPEER_HOST_KERNEL(mp_fill),
                      MULTIPEER_HOST_KERNEL(mp_verify), MULTIPEER_HOST_KERNEL(mp_check),
                      MULTIPEER_HOST_KERNEL(mp_locate), MULTIPEER_HOST_KERNEL(mp_put),
                      MULTIPEER_HOST_KERNEL(mp_get), MULTIPEER_HOST_KERNEL(mp_sendrecv),
                      MULTIPEER_HOST_KERNEL(mp_pingpong_sendrecv),
                      MULTIPEER_HOST_KERNEL(mp_pingpong_putsignal),
                      MULTIPEER_HOST_KERNEL(mp_atomic), MULTIPEER_HOST_KERNEL(mp_verify_pieces),
                      MULTIPEER_HOST_KERNEL(mp_fill_addends), MULTIPEER_HOST_KERNEL(mp_verify_sums),
                      MULTIPEER_HOST_KERNEL(mp_fill_tokens),
                      MULTIPEER_HOST_KERNEL(mp_verify_tokens),
                      MULTIPEER_HOST_KERNEL(mp_identity_experts))

MULTIPEER_HOST_MODULE(multipeer_builtin_barrier, MULTIPEER_HOST_KERNEL(mp_barrier),
                      MULTIPEER_HOST_KERNEL(mp_barrier_check))

MULTIPEER_HOST_MODULE(multipeer_builtin_all_reduce, MULTIPEER_HOST_KERNEL(mp_all_reduce))
