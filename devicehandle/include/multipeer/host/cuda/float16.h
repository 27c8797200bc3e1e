// What __half and __nv_bfloat16 share, and their pairs.
//
// The functions whose names are the same for both types are friends. A call finds them through its
// arguments, and they convert the other arguments as ordinary functions do.
#pragma once

#include "multipeer/host/cuda/format.h"

namespace multipeer::host::detail {

template <class Format>
struct alignas(2) Raw16 {
  unsigned short x;
};

template <class Format>
struct alignas(4) RawPair16 {
  unsigned short x, y;
};

#define MULTIPEER_HOST_OPERATOR(T, op, function)            \
  friend T operator op(T a, T b) { return function(a, b); } \
  friend T& operator op##=(T & a, T b) { return a = function(a, b); }

template <class Format>
class Float16 {
  using T = Float16;

 public:
  Float16() = default;
  constexpr Float16(Raw16<Format> raw) : bits_(raw.x) {}
  template <class From, class = std::enable_if_t<std::is_arithmetic_v<From>>>
  Float16(From x) : bits_(Format::encode(for_rounding(x))) {}
  template <class Other>
  explicit Float16(Float16<Other> x) : Float16(x.value()) {}

  static T round(double x, int rounding) {
    return Raw16<Format>{static_cast<uint16_t>(Format::encode(x, rounding))};
  }
  float value() const { return Format::decode(bits_); }

  operator Raw16<Format>() const { return {bits_}; }
  operator float() const { return value(); }
  operator bool() const { return value() != 0; }
#define MULTIPEER_HOST_CAST(Integer) \
  operator Integer() const { return to_integer<Integer>(value(), FE_TOWARDZERO); }
  MULTIPEER_HOST_CAST(char)
  MULTIPEER_HOST_CAST(signed char)
  MULTIPEER_HOST_CAST(unsigned char)
  MULTIPEER_HOST_CAST(short)
  MULTIPEER_HOST_CAST(unsigned short)
  MULTIPEER_HOST_CAST(int)
  MULTIPEER_HOST_CAST(unsigned)
  MULTIPEER_HOST_CAST(long)
  MULTIPEER_HOST_CAST(unsigned long)
  MULTIPEER_HOST_CAST(long long)
  MULTIPEER_HOST_CAST(unsigned long long)
#undef MULTIPEER_HOST_CAST

  friend T __hfma(T a, T b, T c) { return sum_for_rounding(a.wide() * b.wide(), c.wide()); }
  friend T __hfma_sat(T a, T b, T c) { return __saturatef(__hfma(a, b, c)); }
  friend T __hfma_relu(T a, T b, T c) { return __hmax_nan(__hfma(a, b, c), T(0)); }
  friend T __hdiv(T a, T b) { return a.wide() / b.wide(); }
  friend T __hmax(T a, T b) { return max(a.value(), b.value()); }
  friend T __hmin(T a, T b) { return min(a.value(), b.value()); }
  friend T __hmax_nan(T a, T b) { return __hisnan(a) || __hisnan(b) ? T(NAN) : __hmax(a, b); }
  friend T __hmin_nan(T a, T b) { return __hisnan(a) || __hisnan(b) ? T(NAN) : __hmin(a, b); }
  friend T __hneg(T a) { return -a.value(); }
  friend T __habs(T a) { return fabsf(a.value()); }
  friend bool __hisnan(T a) { return isnan(a.value()); }
  friend int __hisinf(T a) { return (a.value() == INFINITY) - (a.value() == -INFINITY); }
  friend T atomicAdd(T* p, T v) {
    return update(p, [v](T old) { return old + v; });
  }

#define MULTIPEER_HOST_ARITHMETIC(name, op)                         \
  friend T name(T a, T b) { return a.wide() op b.wide(); }          \
  friend T name##_rn(T a, T b) { return name(a, b); }               \
  friend T name##_sat(T a, T b) { return __saturatef(name(a, b)); } \
  MULTIPEER_HOST_OPERATOR(T, op, name)
  MULTIPEER_HOST_ARITHMETIC(__hadd, +)
  MULTIPEER_HOST_ARITHMETIC(__hsub, -)
  MULTIPEER_HOST_ARITHMETIC(__hmul, *)
  MULTIPEER_HOST_OPERATOR(T, /, __hdiv)
#undef MULTIPEER_HOST_ARITHMETIC
  friend T operator+(T a) { return a; }
  friend T operator-(T a) { return __hneg(a); }
  friend T& operator++(T& a) { return a += T(1); }
  friend T& operator--(T& a) { return a -= T(1); }

// A comparison is false for a NaN, and its form with a "u" is true.
#define MULTIPEER_HOST_COMPARISON(name, op)                                           \
  friend bool __h##name(T a, T b) { return !__hisnan(a) && !__hisnan(b) && a op b; }  \
  friend bool __h##name##u(T a, T b) { return __hisnan(a) || __hisnan(b) || a op b; } \
  friend bool operator op(T a, T b) { return a.value() op b.value(); }
#define MULTIPEER_HOST_COMPARISONS(define) \
  define(eq, ==) define(ne, !=) define(lt, <) define(le, <=) define(gt, >) define(ge, >=)
  MULTIPEER_HOST_COMPARISONS(MULTIPEER_HOST_COMPARISON)
#undef MULTIPEER_HOST_COMPARISON

#define MULTIPEER_HOST_FUNCTION(name) \
  friend T h##name(T a) { return name(a.wide()); }
#define MULTIPEER_HOST_FUNCTIONS(define)                                                          \
  define(ceil) define(cos) define(exp) define(exp10) define(exp2) define(floor) define(log)       \
      define(log10) define(log2) define(rint) define(rsqrt) define(sin) define(sqrt) define(tanh) \
          define(trunc)
  MULTIPEER_HOST_FUNCTIONS(MULTIPEER_HOST_FUNCTION)
#undef MULTIPEER_HOST_FUNCTION
  friend T hrcp(T a) { return 1 / a.wide(); }

 private:
  double wide() const { return value(); }

  unsigned short bits_;
};

template <class Format>
struct alignas(4) Pair16 {
  using T = Pair16;
  using Element = Float16<Format>;

  Element x, y;

  Pair16() = default;
  constexpr Pair16(Element low, Element high) : x(low), y(high) {}
  constexpr Pair16(RawPair16<Format> raw) : x(Raw16<Format>{raw.x}), y(Raw16<Format>{raw.y}) {}
  operator RawPair16<Format>() const { return bits_as<RawPair16<Format>>(*this); }

  friend float __low2float(T a) { return a.x; }
  friend float __high2float(T a) { return a.y; }
  friend T __lowhigh2highlow(T a) { return {a.y, a.x}; }
  friend T atomicAdd(T* p, T v) {
    return update(p, [v](T old) { return old + v; });
  }

// These apply a function of elements to both.
#define MULTIPEER_HOST_OF_ONE(name, each) \
  friend T name(T a) { return {each(a.x), each(a.y)}; }
#define MULTIPEER_HOST_OF_TWO(name, each) \
  friend T name(T a, T b) { return {each(a.x, b.x), each(a.y, b.y)}; }
#define MULTIPEER_HOST_OF_THREE(name, each) \
  friend T name(T a, T b, T c) { return {each(a.x, b.x, c.x), each(a.y, b.y, c.y)}; }
#define MULTIPEER_HOST_ARITHMETIC(name, op)      \
  MULTIPEER_HOST_OF_TWO(name##2, name)           \
  MULTIPEER_HOST_OF_TWO(name##2_rn, name)        \
  MULTIPEER_HOST_OF_TWO(name##2_sat, name##_sat) \
  MULTIPEER_HOST_OPERATOR(T, op, name##2)
#define MULTIPEER_HOST_COMPARISON(name, op)                                                  \
  MULTIPEER_HOST_OF_TWO(__h##name##2, __h##name)                                             \
  MULTIPEER_HOST_OF_TWO(__h##name##u2, __h##name##u)                                         \
  friend unsigned __h##name##2_mask(T a, T b) {                                              \
    return 0xffffu * __h##name(a.x, b.x) | 0xffff0000 * __h##name(a.y, b.y);                 \
  }                                                                                          \
  friend bool __hb##name##2(T a, T b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  friend bool __hb##name##u2(T a, T b) {                                                     \
    return __h##name##u(a.x, b.x) && __h##name##u(a.y, b.y);                                 \
  }                                                                                          \
  friend bool operator op(T a, T b) { return a.x op b.x && a.y op b.y; }
#define MULTIPEER_HOST_FUNCTION(name) MULTIPEER_HOST_OF_ONE(h2##name, h##name)
  MULTIPEER_HOST_ARITHMETIC(__hadd, +)
  MULTIPEER_HOST_ARITHMETIC(__hsub, -)
  MULTIPEER_HOST_ARITHMETIC(__hmul, *)
  MULTIPEER_HOST_OF_TWO(__h2div, __hdiv)
  MULTIPEER_HOST_OPERATOR(T, /, __h2div)
  MULTIPEER_HOST_OF_THREE(__hfma2, __hfma)
  MULTIPEER_HOST_OF_THREE(__hfma2_sat, __hfma_sat)
  MULTIPEER_HOST_OF_THREE(__hfma2_relu, __hfma_relu)
  MULTIPEER_HOST_OF_TWO(__hmax2, __hmax)
  MULTIPEER_HOST_OF_TWO(__hmin2, __hmin)
  MULTIPEER_HOST_OF_TWO(__hmax2_nan, __hmax_nan)
  MULTIPEER_HOST_OF_TWO(__hmin2_nan, __hmin_nan)
  MULTIPEER_HOST_OF_ONE(__hneg2, __hneg)
  MULTIPEER_HOST_OF_ONE(__habs2, __habs)
  MULTIPEER_HOST_OF_ONE(__hisnan2, __hisnan)
  MULTIPEER_HOST_OF_ONE(operator-, __hneg)
  MULTIPEER_HOST_COMPARISONS(MULTIPEER_HOST_COMPARISON)
  MULTIPEER_HOST_FUNCTIONS(MULTIPEER_HOST_FUNCTION)
  MULTIPEER_HOST_FUNCTION(rcp)
};
#undef MULTIPEER_HOST_OF_ONE
#undef MULTIPEER_HOST_OF_TWO
#undef MULTIPEER_HOST_OF_THREE
#undef MULTIPEER_HOST_ARITHMETIC
#undef MULTIPEER_HOST_COMPARISON
#undef MULTIPEER_HOST_COMPARISONS
#undef MULTIPEER_HOST_FUNCTION
#undef MULTIPEER_HOST_FUNCTIONS
#undef MULTIPEER_HOST_OPERATOR

template <class Format>
struct LaneValue<Float16<Format>> {
  using Type = Float16<Format>;
};
template <class Format>
struct LaneValue<Pair16<Format>> {
  using Type = Pair16<Format>;
};

}  // namespace multipeer::host::detail

#define MULTIPEER_HOST_TO_16(name, rounding, T, From) \
  inline T name(From x) { return T::round(multipeer::host::detail::for_rounding(x), rounding); }
#define MULTIPEER_HOST_FROM_16(name, rounding, Integer, T)                    \
  inline Integer name(T x) {                                                  \
    return multipeer::host::detail::to_integer<Integer>(x.value(), rounding); \
  }
#define MULTIPEER_HOST_CONVERT_16(word, T, name, Integer)                       \
  MULTIPEER_HOST_ROUNDINGS(MULTIPEER_HOST_TO_16, __##name##2##word, T, Integer) \
  MULTIPEER_HOST_ROUNDINGS(MULTIPEER_HOST_FROM_16, __##word##2##name, Integer, T)

// Defines the functions whose names hold the type's `word`, for it and for its pair T2.
#define MULTIPEER_HOST_NAMES_16(word, T, T2)                               \
  MULTIPEER_HOST_CONVERT_16(word, T, short, short)                         \
  MULTIPEER_HOST_CONVERT_16(word, T, ushort, unsigned short)               \
  MULTIPEER_HOST_CONVERT_16(word, T, int, int)                             \
  MULTIPEER_HOST_CONVERT_16(word, T, uint, unsigned)                       \
  MULTIPEER_HOST_CONVERT_16(word, T, ll, long long)                        \
  MULTIPEER_HOST_CONVERT_16(word, T, ull, unsigned long long)              \
  MULTIPEER_HOST_ROUNDINGS(MULTIPEER_HOST_TO_16, __float2##word, T, float) \
  MULTIPEER_HOST_REINTERPRET(__##word##_as_short, short, T)                \
  MULTIPEER_HOST_REINTERPRET(__##word##_as_ushort, unsigned short, T)      \
  MULTIPEER_HOST_REINTERPRET(__short_as_##word, T, short)                  \
  MULTIPEER_HOST_REINTERPRET(__ushort_as_##word, T, unsigned short)        \
  inline T __float2##word(float x) { return x; }                           \
  inline T __double2##word(double x) { return x; }                         \
  inline float __##word##2float(T x) { return x; }                         \
  inline T2 __float2##word##2_rn(float x) { return {x, x}; }               \
  inline T2 __floats2##word##2_rn(float x, float y) { return {x, y}; }     \
  inline T2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }         \
  inline float2 __##word##22float2(T2 a) { return {a.x, a.y}; }            \
  inline T2 __##word##2##word##2(T x) { return {x, x}; }                   \
  inline T2 __halves2##word##2(T x, T y) { return {x, y}; }                \
  inline T2 make_##word##2(T x, T y) { return {x, y}; }                    \
  inline T __low2##word(T2 a) { return a.x; }                              \
  inline T __high2##word(T2 a) { return a.y; }                             \
  inline T2 __low2##word##2(T2 a) { return {a.x, a.x}; }                   \
  inline T2 __high2##word##2(T2 a) { return {a.y, a.y}; }                  \
  inline T2 __lows2##word##2(T2 a, T2 b) { return {a.x, b.x}; }            \
  inline T2 __highs2##word##2(T2 a, T2 b) { return {a.y, b.y}; }
