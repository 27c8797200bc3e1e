// The kernel of the checking mode, for the host device.
#include <multipeer/host/module.h>

#include "sweep.cu"

using namespace multipeer::checking;

MULTIPEER_HOST_MODULE(multipeer_checking_kernels, MULTIPEER_HOST_KERNEL(mp_check_sweep))
