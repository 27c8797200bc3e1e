// CUDA's vector types, with its alignment.
#pragma once

#include "multipeer/host/keywords.h"

#define MULTIPEER_HOST_EXCEPT_3(name, T)                                        \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define MULTIPEER_HOST_VECTORS(name, T) \
  struct name##3 { T x, y, z; };        \
  MULTIPEER_HOST_EXCEPT_3(name, T)

MULTIPEER_HOST_VECTORS(char, signed char)
MULTIPEER_HOST_VECTORS(uchar, unsigned char)
MULTIPEER_HOST_VECTORS(short, short)
MULTIPEER_HOST_VECTORS(ushort, unsigned short)
MULTIPEER_HOST_VECTORS(int, int)
MULTIPEER_HOST_EXCEPT_3(uint, unsigned)  // uint3 is the type of threadIdx
MULTIPEER_HOST_VECTORS(long, long)
MULTIPEER_HOST_VECTORS(ulong, unsigned long)
MULTIPEER_HOST_VECTORS(longlong, long long)
MULTIPEER_HOST_VECTORS(ulonglong, unsigned long long)
MULTIPEER_HOST_VECTORS(float, float)
MULTIPEER_HOST_VECTORS(double, double)
#undef MULTIPEER_HOST_EXCEPT_3
#undef MULTIPEER_HOST_VECTORS
