// What the headers and the library share: a struct for each kind of call, and the kernels' state.
//
// Every function of the API fills in one of these structs. A kernel carries it out at once. The
// host passes it to the library's kernel, which has the same code, or to a communicator.
#pragma once

#include <multipeer/detail/types.h>

#include "constants.h"

namespace multipeer {
struct Half;
struct BFloat16;
}  // namespace multipeer

namespace multipeer::nvshmem {

// ---- Calls on one PE's copy of the symmetric address `at`. W is an unsigned word.

template <bool kPuts>
struct Transfer {
  const void* at;
  int pe;
  const void* local;
  size_t bytes;
  bool blocks;
};
using Put = Transfer<true>;
using Get = Transfer<false>;

template <class W, bool kPuts>
struct Strided {
  const void* at;
  int pe;
  const void* local;
  ptrdiff_t stride, local_stride;
  size_t count;
};

template <class W>
struct PutValue {
  const void* at;
  int pe;
  W value;
};

template <class W>
struct GetValue {
  const void* at;
  int pe;
};

enum class Update { add, band, bor, bxor, swap, compare_swap };

template <class W>
struct Atomic {
  const void* at;
  int pe;
  Update update;
  bool fetches;
  W value, expected;
};

struct SetSignal {
  const void* at;
  int pe, op;
  uint64_t value;
};

struct PutSignal {
  Put put;
  SetSignal signal;
};

// ---- Calls on this PE alone

template <class T>
struct WaitAll {
  const T* at;
  size_t count;
  const int* skip;
  int cmp;
  T value;
  const T* values;
};

struct ReadSignal {
  const uint64_t* at;
};

struct Fence {};
struct Quiet {};

// ---- Collectives

struct Barrier {
  nvshmem_team_t team;
};

struct Spread {
  enum Kind { kBroadcast, kCollect, kAllToAll } kind;
  nvshmem_team_t team;
  void* dst;
  const void* src;
  size_t bytes;
  int root;
};

struct Reduction {
  Op op;
  bool scatters;
  nvshmem_team_t team;
  void* dst;
  const void* src;
  size_t count;
};

template <class T>
struct Reduce : Reduction {};

// ---- The library's kernel

template <class... Types>
struct List {};

// Returns the position of T in a list, or the list's length.
template <class T, class... Types>
constexpr uint32_t index_in(List<Types...>) {
  uint32_t index = 0;
  (void)((detail::kSame<T, Types> || (++index, false)) || ...);
  return index;
}

#define MULTIPEER_MOVES(W) PutValue<W>, GetValue<W>, Strided<W, true>, Strided<W, false>
using KernelCalls =
    List<Put, Get, PutSignal, SetSignal, ReadSignal, Fence, Quiet, Barrier,
         MULTIPEER_MOVES(uint8_t), MULTIPEER_MOVES(uint16_t), MULTIPEER_MOVES(uint32_t),
         MULTIPEER_MOVES(uint64_t), Strided<detail::Vector, true>, Strided<detail::Vector, false>,
         Atomic<uint32_t>, Atomic<uint64_t>, WaitAll<int16_t>, WaitAll<uint16_t>, WaitAll<int32_t>,
         WaitAll<uint32_t>, WaitAll<int64_t>, WaitAll<uint64_t>, Reduce<int16_t>, Reduce<uint16_t>>;
#undef MULTIPEER_MOVES

// The types that a communicator reduces, in the order of mp_type.
using CommunicatorTypes =
    List<float, Half, BFloat16, int32_t, int64_t, double, int8_t, uint8_t, uint32_t, uint64_t>;

struct KernelCall {
  uint32_t kind;     // a position in KernelCalls
  uint64_t* result;  // or null
  alignas(8) char bytes[64];
};

constexpr unsigned kKernelThreads = 256;

// ---- The state. The library knows a handle and a window only as so many bytes.

constexpr int kPredefinedTeams = 4, kMaxTeams = 256, kMaxSegments = 256, kListedPes = 128;

template <class Handle, class Window>
struct Layout {
  struct Team {
    Handle handle;  // all zeros if there is no such team
    Window slots;   // two rows, each with a slot for every member
    uint32_t slot_bytes, barrier;
    uint64_t rounds;  // of its reductions so far; only kernels change it
  };

  struct Tables {
    Team teams[kMaxTeams];
    Window segments[kMaxSegments];
    uint64_t segment_count;
  };

  struct State {
    Handle world;
    Window heap;  // the first segment
    Tables* tables;
    uint32_t first_listed;
    char*
        parts[kListedPes];  // the first segment of the PEs from that one on, or null if not mapped
  };
};

}  // namespace multipeer::nvshmem
