// <cuda_fp16.h> for the host device.
#pragma once

#include "multipeer/host/cuda/float16.h"

namespace multipeer::host::detail {
using HalfFormat = Format<5, 10>;
}

using __half = multipeer::host::detail::Float16<multipeer::host::detail::HalfFormat>;
using __half2 = multipeer::host::detail::Pair16<multipeer::host::detail::HalfFormat>;
using __half_raw = multipeer::host::detail::Raw16<multipeer::host::detail::HalfFormat>;
using __half2_raw = multipeer::host::detail::RawPair16<multipeer::host::detail::HalfFormat>;
using half = __half;
using half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;

MULTIPEER_HOST_NAMES_16(half, __half, __half2)

#define CUDART_ZERO_FP16 __ushort_as_half(0x0000)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(0x0001)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
