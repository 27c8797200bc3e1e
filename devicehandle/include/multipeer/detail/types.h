// Plain types. It declares no function, so a file that has only host code can include it too.
#pragma once

#if __cplusplus < 201703L
#error "multipeer needs C++17: build with -std=c++17"
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "multipeer needs sm_80 or later: give nvcc -arch, or set CMAKE_CUDA_ARCHITECTURES"
#endif

namespace multipeer {

// The types that <stdint.h> gives these names on 64-bit Linux.
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using size_t = decltype(sizeof(0));

// What an atomic does to its word.
enum class AtomicOp { add, band, bor, bxor, swap };

// Sums and products of integers wrap, and their average is rounded toward zero. An average never
// overflows on the way. A min or a max is NaN if any of its inputs is. The last three take
// integers.
enum class Op : uint32_t { sum, min, max, prod, avg, band, bor, bxor };

namespace detail {

template <class T, class U>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;

template <class T, class... Types>
constexpr bool kOneOf = (kSame<T, Types> || ...);

// The widest load or store of one thread.
struct alignas(16) Vector {
  uint64_t low, high;
};

template <size_t kBytes>
struct Unsigned;
template <>
struct Unsigned<1> {
  using Type = uint8_t;
};
template <>
struct Unsigned<2> {
  using Type = uint16_t;
};
template <>
struct Unsigned<4> {
  using Type = uint32_t;
};
template <>
struct Unsigned<8> {
  using Type = uint64_t;
};

// The unsigned integer that is as wide as T.
template <class T>
using Bits = typename Unsigned<sizeof(T)>::Type;

}  // namespace detail
}  // namespace multipeer
