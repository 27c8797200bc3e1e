// <cuda_fp8.h> for the host device, with the formats e4m3 and e5m2.
#pragma once

#include "multipeer/host/toolkit/cuda_bf16.h"

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace multipeer::host::detail {

using E4M3 = Format<4, 3, false>;
using E5M2 = Format<5, 2>;

template <class Format>
unsigned char encode8(double x, bool saturate) {
  const double most = Format::decode(Format::kOverflow - 1);
  return Format::encode(saturate && fabs(x) > most ? copysign(most, x) : x);
}

template <class Format>
struct Float8 {
  __nv_fp8_storage_t __x;

  Float8() = default;
  template <class From, class = std::enable_if_t<std::is_arithmetic_v<From>>>
  explicit Float8(From x) : __x(encode8<Format>(static_cast<double>(x), true)) {}
  template <class Other>
  explicit Float8(Float16<Other> x) : Float8(x.value()) {}

  template <class Other>
  explicit operator Float16<Other>() const {
    return Format::decode(__x);
  }
  template <class To, class = std::enable_if_t<std::is_arithmetic_v<To>>>
  explicit operator To() const {
    if constexpr (std::is_integral_v<To> && !std::is_same_v<To, bool>) {
      return to_integer<To>(Format::decode(__x), FE_TOWARDZERO);
    } else {
      return Format::decode(__x);
    }
  }
};

template <class Format>
struct Pair8 {
  __nv_fp8x2_storage_t __x;

  Pair8() = default;
  explicit Pair8(double2 a) : __x(encode8<Format>(a.x, true) | encode8<Format>(a.y, true) << 8) {}
  explicit Pair8(float2 a) : Pair8(double2{a.x, a.y}) {}
  template <class Other>
  explicit Pair8(Pair16<Other> a) : Pair8(float2{a.x, a.y}) {}

  explicit operator float2() const {
    return {Format::decode(__x & 0xff), Format::decode(__x >> 8)};
  }
  explicit operator __half2() const { return __float22half2_rn(operator float2()); }
};

template <class Format>
struct Four8 {
  __nv_fp8x4_storage_t __x;

  Four8() = default;
  explicit Four8(double4 a) : __x(pack(double2{a.x, a.y}, double2{a.z, a.w})) {}
  explicit Four8(float4 a) : Four8(double4{a.x, a.y, a.z, a.w}) {}
  template <class Other>
  explicit Four8(Pair16<Other> low, Pair16<Other> high) : __x(pack(low, high)) {}

  explicit operator float4() const {
    const auto at = [this](int shift) { return Format::decode(__x >> shift & 0xff); };
    return {at(0), at(8), at(16), at(24)};
  }

 private:
  template <class Two>
  static unsigned pack(Two low, Two high) {
    return Pair8<Format>(low).__x | unsigned{Pair8<Format>(high).__x} << 16;
  }
};

}  // namespace multipeer::host::detail

using __nv_fp8_e4m3 = multipeer::host::detail::Float8<multipeer::host::detail::E4M3>;
using __nv_fp8_e5m2 = multipeer::host::detail::Float8<multipeer::host::detail::E5M2>;
using __nv_fp8x2_e4m3 = multipeer::host::detail::Pair8<multipeer::host::detail::E4M3>;
using __nv_fp8x2_e5m2 = multipeer::host::detail::Pair8<multipeer::host::detail::E5M2>;
using __nv_fp8x4_e4m3 = multipeer::host::detail::Four8<multipeer::host::detail::E4M3>;
using __nv_fp8x4_e5m2 = multipeer::host::detail::Four8<multipeer::host::detail::E5M2>;

inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturate,
                                                 __nv_fp8_interpretation_t format) {
  using namespace multipeer::host::detail;
  return format == __NV_E4M3 ? encode8<E4M3>(x, saturate) : encode8<E5M2>(x, saturate);
}

inline __nv_fp8x2_storage_t __nv_cvt_double2_to_fp8x2(double2 a, __nv_saturation_t saturate,
                                                      __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(a.x, saturate, format) |
         __nv_cvt_double_to_fp8(a.y, saturate, format) << 8;
}

#define MULTIPEER_HOST_TO_8(name, T, name2, T2)                                                    \
  inline __nv_fp8_storage_t __nv_cvt_##name##_to_fp8(T x, __nv_saturation_t saturate,              \
                                                     __nv_fp8_interpretation_t format) {           \
    return __nv_cvt_double_to_fp8(static_cast<float>(x), saturate, format);                        \
  }                                                                                                \
  inline __nv_fp8x2_storage_t __nv_cvt_##name2##_to_fp8x2(T2 a, __nv_saturation_t saturate,        \
                                                          __nv_fp8_interpretation_t format) {      \
    return __nv_cvt_double2_to_fp8x2({static_cast<float>(a.x), static_cast<float>(a.y)}, saturate, \
                                     format);                                                      \
  }
MULTIPEER_HOST_TO_8(float, float, float2, float2)
MULTIPEER_HOST_TO_8(halfraw, __half, halfraw2, __half2)
MULTIPEER_HOST_TO_8(bfloat16raw, __nv_bfloat16, bfloat16raw2, __nv_bfloat162)
#undef MULTIPEER_HOST_TO_8

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t x, __nv_fp8_interpretation_t format) {
  using namespace multipeer::host::detail;
  return __half(format == __NV_E4M3 ? E4M3::decode(x) : E5M2::decode(x));
}

inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t x,
                                              __nv_fp8_interpretation_t format) {
  return {__nv_cvt_fp8_to_halfraw(x & 0xff, format).x, __nv_cvt_fp8_to_halfraw(x >> 8, format).x};
}
