// Converts between doubles and the floating-point formats of 16 and 8 bits.
#pragma once

#include "multipeer/host/cuda.h"

namespace multipeer::host::detail {

// A format with no infinity has numbers in their place, and only all ones is a NaN.
template <int kExponentBits, int kFractionBits, bool kHasInfinity = true>
struct Format {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr unsigned kSign = 1u << (kExponentBits + kFractionBits), kNan = kSign - 1;
  static constexpr unsigned kOverflow = kHasInfinity ? kSign - (1u << kFractionBits) : kNan;

  static float decode(unsigned code) {
    const unsigned size = code & ~kSign;
    float x = size == kOverflow && kHasInfinity ? INFINITY : NAN;
    if (size < kOverflow) {
      x = __uint_as_float(size << (23 - kFractionBits)) * __uint_as_float((254 - kBias) << 23);
    }
    return code & kSign ? -x : x;
  }

  static unsigned encode(double x, int rounding = FE_TONEAREST) {
    if (x != x) return kNan;
    const unsigned sign = signbit(x) ? kSign : 0;
    if (isinf(x)) return sign | kOverflow;
    const int exponent = max((__double2hiint(x) >> 20 & 0x7ff) - 1023, 1 - kBias);
    const double scale = __hiloint2double((1023 + kFractionBits - exponent) << 20, 0);
    // The digits include the leading one, which adds 1 to the exponent.
    const auto digits = static_cast<unsigned>(fabs(to_whole(x * scale, rounding)));
    const unsigned size = ((exponent + kBias - 1) << kFractionBits) + digits;
    const bool outwards = rounding == FE_TONEAREST || rounding == (sign ? FE_DOWNWARD : FE_UPWARD);
    return sign | min(size, outwards ? kOverflow : kOverflow - 1);
  }
};

// Returns a + b with its last bit set if it is inexact. Rounding that again to a narrow format
// gives what one rounding of the exact sum would.
inline double sum_for_rounding(double a, double b) {
  const double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  if (!isfinite(sum) || error == 0 || __double2loint(sum) & 1) return sum;
  return nextafter(sum, error > 0 ? HUGE_VAL : -HUGE_VAL);
}

// The same for any number.
template <class T>
double for_rounding(T x) {
  if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
    return sum_for_rounding(static_cast<double>(x >> 32) * 0x1p32, static_cast<uint32_t>(x));
  } else {
    return static_cast<double>(x);
  }
}

}  // namespace multipeer::host::detail
