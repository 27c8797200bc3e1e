// CUDA's conversions and arithmetic with a named rounding, and its reinterpretations.
#pragma once

#include <fenv.h>

#include "multipeer/host/cuda/bits.h"
#include "multipeer/host/cuda/maths.h"

namespace multipeer::host::detail {

// Keeps the compiler from moving work on a value across this point, or fusing it with other work.
template <class T>
T pinned(T value) {
  asm volatile("" : "+m"(value) : : "memory");
  return value;
}

// Returns compute(values...) with one of <fenv.h>'s roundings.
template <int kRounding, class Compute, class... Values>
auto rounded(Compute compute, Values... values) {
  if (kRounding != FE_TONEAREST) fesetround(kRounding);
  const auto result = pinned(compute(pinned(values)...));
  if (kRounding != FE_TONEAREST) fesetround(FE_TONEAREST);
  return result;
}

inline double to_whole(double x, int rounding) {
  if (rounding == FE_TONEAREST) return rint(x);
  return rounding == FE_TOWARDZERO ? trunc(x) : rounding == FE_UPWARD ? ceil(x) : floor(x);
}

// Converts as a GPU does: the result saturates, and a NaN gives 0, or the top bit alone if either
// type has 64 bits.
template <class Integer, class From>
Integer to_integer(From from, int rounding) {
  constexpr int kBits = 8 * sizeof(Integer);
  constexpr uint64_t kTop = uint64_t{1} << (kBits - 1);
  constexpr Integer kMost = std::is_signed_v<Integer> ? kTop - 1 : 2 * kTop - 1;
  constexpr Integer kLeast = static_cast<Integer>(~kMost);
  const double x = to_whole(static_cast<double>(from), rounding);
  if (x != x) return kBits == 64 || sizeof from == 8 ? static_cast<Integer>(kTop) : 0;
  if (x >= static_cast<double>(kMost)) return kMost;
  return x <= static_cast<double>(kLeast) ? kLeast : static_cast<Integer>(x);
}

}  // namespace multipeer::host::detail

// Calls define(name_rn, FE_TONEAREST, ...), and the same for the other three roundings.
#define MULTIPEER_HOST_ROUNDINGS(define, name, ...)                                          \
  define(name##_rn, FE_TONEAREST, __VA_ARGS__) define(name##_rz, FE_TOWARDZERO, __VA_ARGS__) \
      define(name##_ru, FE_UPWARD, __VA_ARGS__) define(name##_rd, FE_DOWNWARD, __VA_ARGS__)

#define MULTIPEER_HOST_TO_INTEGER(name, rounding, Integer, From)      \
  template <class = void>                                             \
  Integer name(From x) {                                              \
    return multipeer::host::detail::to_integer<Integer>(x, rounding); \
  }
#define MULTIPEER_HOST_ROUNDED(name, rounding, T, result, parameters, ...)                   \
  template <class = void>                                                                    \
  T name parameters {                                                                        \
    return multipeer::host::detail::rounded<rounding>([] parameters -> T { return result; }, \
                                                      __VA_ARGS__);                          \
  }
#define MULTIPEER_HOST_COMPUTE(...) MULTIPEER_HOST_ROUNDINGS(MULTIPEER_HOST_ROUNDED, __VA_ARGS__)
#define MULTIPEER_HOST_CONVERT(floating, name, Integer)                                         \
  MULTIPEER_HOST_ROUNDINGS(MULTIPEER_HOST_TO_INTEGER, __##floating##2##name, Integer, floating) \
  MULTIPEER_HOST_COMPUTE(__##name##2##floating, floating, x, (Integer x), x)
#define MULTIPEER_HOST_ARITHMETIC(prefix, fused, T)                 \
  MULTIPEER_HOST_CONVERT(T, int, int)                               \
  MULTIPEER_HOST_CONVERT(T, uint, unsigned)                         \
  MULTIPEER_HOST_CONVERT(T, ll, long long)                          \
  MULTIPEER_HOST_CONVERT(T, ull, unsigned long long)                \
  MULTIPEER_HOST_COMPUTE(prefix##add, T, x + y, (T x, T y), x, y)   \
  MULTIPEER_HOST_COMPUTE(prefix##sub, T, x - y, (T x, T y), x, y)   \
  MULTIPEER_HOST_COMPUTE(prefix##mul, T, (x * y), (T x, T y), x, y) \
  MULTIPEER_HOST_COMPUTE(prefix##div, T, x / y, (T x, T y), x, y)   \
  MULTIPEER_HOST_COMPUTE(prefix##rcp, T, 1 / x, (T x), x)           \
  MULTIPEER_HOST_COMPUTE(prefix##sqrt, T, sqrt(x), (T x), x)        \
  MULTIPEER_HOST_COMPUTE(fused, T, fma(x, y, z), (T x, T y, T z), x, y, z)
MULTIPEER_HOST_ARITHMETIC(__f, __fmaf, float)
MULTIPEER_HOST_ARITHMETIC(__d, __fma, double)
MULTIPEER_HOST_COMPUTE(__double2float, float, x, (double x), x)
#undef MULTIPEER_HOST_ROUNDED
#undef MULTIPEER_HOST_COMPUTE
#undef MULTIPEER_HOST_CONVERT
#undef MULTIPEER_HOST_ARITHMETIC

#define MULTIPEER_HOST_REINTERPRET(name, To, From) \
  inline To name(From x) { return multipeer::host::detail::bits_as<To>(x); }
MULTIPEER_HOST_REINTERPRET(__float_as_int, int, float)
MULTIPEER_HOST_REINTERPRET(__float_as_uint, unsigned, float)
MULTIPEER_HOST_REINTERPRET(__int_as_float, float, int)
MULTIPEER_HOST_REINTERPRET(__uint_as_float, float, unsigned)
MULTIPEER_HOST_REINTERPRET(__double_as_longlong, long long, double)
MULTIPEER_HOST_REINTERPRET(__longlong_as_double, double, long long)

inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(static_cast<uint64_t>(high) << 32 | static_cast<unsigned>(low));
}
