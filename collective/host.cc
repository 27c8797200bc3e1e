// The stream calls' kernels for the host device.
#include <multipeer/host/module.h>

#include "across.cu"
#include "messages.cu"
#include "within.cu"

using namespace multipeer::collective::stream;

#define QUICK(name)                                                     \
  MULTIPEER_HOST_KERNEL(name##_f32), MULTIPEER_HOST_KERNEL(name##_f16), \
      MULTIPEER_HOST_KERNEL(name##_bf16), MULTIPEER_HOST_KERNEL(name##_copy)

MULTIPEER_HOST_MODULE(multipeer_within_kernels, QUICK(mp_collective_quick_packets),
                      QUICK(mp_collective_quick_within),
                      MULTIPEER_HOST_KERNEL(mp_collective_packets),
                      MULTIPEER_HOST_KERNEL(mp_collective_within),
                      MULTIPEER_HOST_KERNEL(mp_collective_uneven_within))
MULTIPEER_HOST_MODULE(multipeer_across_kernels, QUICK(mp_collective_quick_across),
                      MULTIPEER_HOST_KERNEL(mp_collective_across),
                      MULTIPEER_HOST_KERNEL(mp_collective_uneven_across))
MULTIPEER_HOST_MODULE(multipeer_message_kernels, MULTIPEER_HOST_KERNEL(mp_collective_send_recv),
                      MULTIPEER_HOST_KERNEL(mp_collective_upload))
