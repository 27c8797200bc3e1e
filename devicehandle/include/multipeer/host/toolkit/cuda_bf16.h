// <cuda_bf16.h> for the host device.
#pragma once

#include "multipeer/host/toolkit/cuda_fp16.h"

namespace multipeer::host::detail {
using BFloat16Format = Format<8, 7>;
}

using __nv_bfloat16 = multipeer::host::detail::Float16<multipeer::host::detail::BFloat16Format>;
using __nv_bfloat162 = multipeer::host::detail::Pair16<multipeer::host::detail::BFloat16Format>;
using __nv_bfloat16_raw = multipeer::host::detail::Raw16<multipeer::host::detail::BFloat16Format>;
using __nv_bfloat162_raw =
    multipeer::host::detail::RawPair16<multipeer::host::detail::BFloat16Format>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

MULTIPEER_HOST_NAMES_16(bfloat16, __nv_bfloat16, __nv_bfloat162)

#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0x0000)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(0x0001)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
