// CUDA's intrinsics for integers and bits, and its min and max of integers.
#pragma once

#include <stdint.h>

#include "multipeer/host/cuda/bits.h"
#include "multipeer/host/cuda/vectors.h"

// If either argument is unsigned, so is the comparison.
#define MULTIPEER_HOST_MIN_MAX(Result, A, B)                        \
  constexpr Result min(A a, B b) {                                  \
    return static_cast<Result>(a) < static_cast<Result>(b) ? a : b; \
  }                                                                 \
  constexpr Result max(A a, B b) { return static_cast<Result>(a) > static_cast<Result>(b) ? a : b; }
#define MULTIPEER_HOST_BOTH_SIGNS(Signed, Unsigned)    \
  MULTIPEER_HOST_MIN_MAX(Signed, Signed, Signed)       \
  MULTIPEER_HOST_MIN_MAX(Unsigned, Unsigned, Unsigned) \
  MULTIPEER_HOST_MIN_MAX(Unsigned, Signed, Unsigned)   \
  MULTIPEER_HOST_MIN_MAX(Unsigned, Unsigned, Signed)
MULTIPEER_HOST_BOTH_SIGNS(int, unsigned)
MULTIPEER_HOST_BOTH_SIGNS(long, unsigned long)
MULTIPEER_HOST_BOTH_SIGNS(long long, unsigned long long)
#undef MULTIPEER_HOST_MIN_MAX
#undef MULTIPEER_HOST_BOTH_SIGNS

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

// The position of the nth set bit from `base` on, upwards or downwards by the sign of n.
inline unsigned __fns(unsigned mask, unsigned base, int n) {
  if (n == 0) return mask >> base & 1 ? base : ~0u;
  for (const int step = n > 0 ? 1 : -1; base < 32; base += step) {
    if (mask >> base & 1 && (n -= step) == 0) return base;
  }
  return ~0u;
}

inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selectors) {
  const uint64_t bytes = uint64_t{y} << 32 | x;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> min(shift, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}

inline int __mulhi(int a, int b) { return int64_t{a} * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t{a} * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t{a} * b >> 64;
}
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mul24(int a, int b) { return int64_t{int(a * 256u) >> 8} * (int(b * 256u) >> 8); }

inline int __hadd(int a, int b) { return (int64_t{a} + b) >> 1; }
inline int __rhadd(int a, int b) { return (int64_t{a} + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (uint64_t{a} + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (uint64_t{a} + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + max(a, b) - min(a, b); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + max(a, b) - min(a, b); }

inline int __dp4a(char4 a, char4 b, int sum) {
  return 0u + sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) {
  return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
inline int __dp4a(int a, int b, int sum) {
  using multipeer::host::detail::bits_as;
  return __dp4a(bits_as<char4>(a), bits_as<char4>(b), sum);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  using multipeer::host::detail::bits_as;
  return __dp4a(bits_as<uchar4>(a), bits_as<uchar4>(b), sum);
}
