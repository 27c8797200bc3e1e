// The element types of reductions.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer {

// The 16-bit types, laid out as CUDA's __half and __nv_bfloat16. They are reduced as floats.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The 8-bit types, laid out as __nv_fp8_e4m3 and __nv_fp8_e5m2. They too are reduced as floats.
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};

namespace detail {

template <class To, class From>
MULTIPEER_FN To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace detail

MULTIPEER_FN float to_float(BFloat16 x) { return detail::bit_cast<float>(uint32_t{x.bits} << 16); }

// Conversions from float round to the nearest, ties to even.
#if MULTIPEER_CUDA

MULTIPEER_FN float to_float(Half x) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(x.bits));
  return f;
}

MULTIPEER_FN Half to_half(float f) {
  Half x;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x.bits) : "f"(f));
  return x;
}

MULTIPEER_FN BFloat16 to_bfloat16(float f) {
  BFloat16 x;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(x.bits) : "f"(f));
  return x;
}

#else

constexpr uint16_t kNaN16 = 0x7fff;  // what a GPU's conversions give

inline float to_float(Half x) {
  const uint32_t sign = uint32_t{x.bits} >> 15 << 31, rest = (x.bits & 0x7fffu) << 13;
  if (x.bits % 0x8000 >= 0x7c00) return detail::bit_cast<float>(sign | 0x7f800000 | rest);
  return detail::bit_cast<float>(sign | rest) * 0x1p112f;  // moves the exponent's bias
}

inline Half to_half(float f) {
  const uint32_t bits = detail::bit_cast<uint32_t>(f), size = bits & 0x7fffffff;
  if (size > 0x7f800000) return {kNaN16};
  uint32_t rest = 0x7c00;  // infinity
  if (size < 0x38800000) {
    // The result is subnormal. A float near 0.5 has the same last place as a subnormal half, so
    // this addition does the rounding.
    rest = detail::bit_cast<uint32_t>(detail::bit_cast<float>(size) + 0.5f) - 0x3f000000;
  } else if (size < 0x47800000) {
    rest = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>(bits >> 31 << 15 | rest)};
}

inline BFloat16 to_bfloat16(float f) {
  const uint32_t bits = detail::bit_cast<uint32_t>(f);
  return {f != f ? kNaN16 : static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

#endif

// An E5M2 is the upper byte of a Half. An E4M3 is a Half's exponent and fraction but for the bias.
MULTIPEER_FN float to_float(Float8E5M2 x) {
  return to_float(Half{static_cast<uint16_t>(x.bits << 8)});
}

MULTIPEER_FN float to_float(Float8E4M3 x) {
  const uint32_t size = x.bits & 0x7f, rest = size == 0x7f ? 0x7fff : size << 7;
  return to_float(Half{static_cast<uint16_t>(x.bits >> 7 << 15 | rest)}) * 256;
}

namespace detail {

template <uint32_t kFractionBits, uint32_t kBias, uint32_t kLargest, uint32_t kInfinity>
MULTIPEER_FN uint8_t to_float8(float f) {
  constexpr uint32_t kDropped = 23 - kFractionBits, kRebias = (127 - kBias) << 23;
  // This float has the same last place as a subnormal result, so adding it does the rounding.
  constexpr uint32_t kRounder = kRebias + ((1 + kDropped) << 23);
  const uint32_t bits = bit_cast<uint32_t>(f), size = bits & 0x7fffffff;
  const uint32_t rounded =
      size < kRebias + (1 << 23)
          ? bit_cast<uint32_t>(bit_cast<float>(size) + bit_cast<float>(kRounder)) - kRounder
          : (size - kRebias + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
  if (size > 0x7f800000) return 0x7f;
  return bits >> 31 << 7 | (size == 0x7f800000   ? kInfinity
                            : rounded < kLargest ? rounded
                                                 : kLargest);
}

}  // namespace detail

// A number that is too large becomes the largest finite one. Only E5M2 can keep an infinity.
MULTIPEER_FN Float8E4M3 to_float8_e4m3(float f) { return {detail::to_float8<3, 7, 0x7e, 0x7e>(f)}; }
MULTIPEER_FN Float8E5M2 to_float8_e5m2(float f) {
  return {detail::to_float8<2, 15, 0x7b, 0x7c>(f)};
}

}  // namespace multipeer
