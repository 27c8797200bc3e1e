// CUDA's mathematical functions: those of C, their overloads for float, and its own. The fast
// intrinsics are as exact as the functions that they stand for.
#pragma once

// This asks libstdc++ for C's header alone. Its <cmath> would double the time that a small kernel
// takes to compile. A program may still include that, and its functions win over the templates
// here.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <stdlib.h>

#include <type_traits>

namespace multipeer::host::detail {

template <class T, class Result = T>
using IfFloat = std::enable_if_t<std::is_same_v<T, float>, Result>;
template <class T>
using BoolIfFloating = std::enable_if_t<std::is_floating_point_v<T>, bool>;

// Returns sin(pi * (x + quarters / 2)), which is exact at multiples of a half.
inline double sin_of_half_turns(double x, int quarters) {
  const double turn = remainder(x, 2), nearest = rint(2 * turn), rest = M_PI * (turn - nearest / 2);
  if (turn != turn) return turn;
  quarters += static_cast<int>(nearest);
  const double value = quarters & 1 ? cos(rest) : sin(rest);
  return quarters & 2 ? 0 - value : value;
}

}  // namespace multipeer::host::detail

// These are noexcept because the C library declares some of them so.
#define MULTIPEER_HOST_MATHS(name, result)                 \
  inline double name(double x) noexcept { return result; } \
  inline float name##f(float x) noexcept { return name(double{x}); }
MULTIPEER_HOST_MATHS(rsqrt, 1 / sqrt(x))
MULTIPEER_HOST_MATHS(rcbrt, 1 / cbrt(x))
MULTIPEER_HOST_MATHS(normcdf, erfcl(x * -M_SQRT1_2l) / 2)
MULTIPEER_HOST_MATHS(sinpi, multipeer::host::detail::sin_of_half_turns(x, 0))
MULTIPEER_HOST_MATHS(cospi, multipeer::host::detail::sin_of_half_turns(x, 1))
#undef MULTIPEER_HOST_MATHS

inline void sincospi(double x, double* s, double* c) { *s = sinpi(x), *c = cospi(x); }
inline void sincospif(float x, float* s, float* c) { *s = sinpif(x), *c = cospif(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return rhypot(x, y); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
inline double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return rnorm3d(x, y, z); }
inline float fdividef(float x, float y) { return x / y; }

inline float __expf(float x) noexcept { return expf(x); }
inline float __exp10f(float x) noexcept { return exp10f(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float __log2f(float x) noexcept { return log2f(x); }
inline float __log10f(float x) noexcept { return log10f(x); }
inline float __sinf(float x) noexcept { return sinf(x); }
inline float __cosf(float x) noexcept { return cosf(x); }
inline float __tanf(float x) noexcept { return tanf(x); }
inline float __tanhf(float x) noexcept { return tanhf(x); }
inline void __sincosf(float x, float* s, float* c) noexcept { sincosf(x, s, c); }
inline float __powf(float x, float y) noexcept { return exp2f(y * log2f(x)); }  // NaN for x < 0
inline float __fdividef(float x, float y) { return x / y; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

// A number wins over a NaN, and -0 is less than 0.
inline double min(double a, double b) {
  return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b;
}
inline double max(double a, double b) { return -min(-a, -b); }
inline float min(float a, float b) { return min(double{a}, double{b}); }
inline float max(float a, float b) { return max(double{a}, double{b}); }
inline double min(float a, double b) { return min(double{a}, b); }
inline double max(float a, double b) { return max(double{a}, b); }
inline double min(double a, float b) { return min(a, double{b}); }
inline double max(double a, float b) { return max(a, double{b}); }

// Without these, a float would be computed as a double.
#define MULTIPEER_HOST_OF_ONE(name)               \
  template <class T>                              \
  multipeer::host::detail::IfFloat<T> name(T x) { \
    return name##f(x);                            \
  }
#define MULTIPEER_HOST_OF_TWO(name)                    \
  template <class T>                                   \
  multipeer::host::detail::IfFloat<T> name(T x, T y) { \
    return name##f(x, y);                              \
  }
#define MULTIPEER_HOST_FIVE(each, a, b, c, d, e) each(a) each(b) each(c) each(d) each(e)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, acos, acosh, asin, asinh, atan)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, atanh, cbrt, ceil, cos, cosh)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, cospi, erf, erfc, exp, exp10)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, exp2, expm1, fabs, floor, lgamma)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, log, log10, log1p, log2, logb)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, nearbyint, normcdf, rcbrt, rint, round)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_ONE, rsqrt, sin, sinh, sinpi, sqrt)
MULTIPEER_HOST_OF_ONE(tan)
MULTIPEER_HOST_OF_ONE(tanh)
MULTIPEER_HOST_OF_ONE(tgamma)
MULTIPEER_HOST_OF_ONE(trunc)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_TWO, atan2, copysign, fdim, fmax, fmin)
MULTIPEER_HOST_FIVE(MULTIPEER_HOST_OF_TWO, fmod, hypot, nextafter, pow, remainder)
#undef MULTIPEER_HOST_OF_ONE
#undef MULTIPEER_HOST_OF_TWO
#undef MULTIPEER_HOST_FIVE

template <class T>
multipeer::host::detail::IfFloat<T> fma(T x, T y, T z) {
  return fmaf(x, y, z);
}
template <class T>
multipeer::host::detail::IfFloat<T> ldexp(T x, int exponent) {
  return ldexpf(x, exponent);
}
template <class T>
multipeer::host::detail::IfFloat<T> frexp(T x, int* exponent) {
  return frexpf(x, exponent);
}
template <class T>
multipeer::host::detail::IfFloat<T> modf(T x, T* whole) {
  return modff(x, whole);
}
template <class T>
multipeer::host::detail::IfFloat<T, void> sincos(T x, T* s, T* c) {
  sincosf(x, s, c);
}

// C has these as macros.
#undef isfinite
#undef isinf
#undef isnan
#undef signbit
template <class T>
multipeer::host::detail::BoolIfFloating<T> isfinite(T x) {
  return __builtin_isfinite(x);
}
template <class T>
multipeer::host::detail::BoolIfFloating<T> isinf(T x) {
  return __builtin_isinf(x);
}
template <class T>
multipeer::host::detail::BoolIfFloating<T> isnan(T x) {
  return __builtin_isnan(x);
}
template <class T>
multipeer::host::detail::BoolIfFloating<T> signbit(T x) {
  return __builtin_signbit(x);
}
