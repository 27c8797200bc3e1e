// What the quick kernels share.
//
// The general kernels take any call of any team, and pay for that: their threads keep state in
// local memory, which every fence has to wait for. So the calls that programs make most have
// kernels of their own, in which the type is known and all state fits in registers. They are
// all-reduce and reduce-scatter as sums or averages of float32, float16 and bfloat16, all-gather
// and all-to-all, in small teams. The host chooses them only by what is the same on all members.
//
// They begin a call as the general kernels do, so members whose calls differ find out either way.
#pragma once

#include "task.cuh"

#if !MULTIPEER_CUDA
#include <memory>
#endif

namespace multipeer::collective::stream {

using base::Threads;
using base::Vector;
using detail::Bytes;
using detail::NoType;
using detail::Pieces;
using detail::smaller;

template <class T>
constexpr bool kSums = !base::kSame<T, NoType>;

// One object for each block. On the host device, __shared__ would put it in thread-local storage,
// of which a library with Go in it can have only a few hundred bytes.
template <class T>
MULTIPEER_FN T& block_object() {
#if MULTIPEER_CUDA
  __shared__ T object;
  return object;
#else
  static thread_local const std::unique_ptr<T> object(new T);
  return *object;
#endif
}

// The one level of a sum or an average: see detail::Levels.
struct Sum {
  float factor = 1, divisor = 1;

  MULTIPEER_FN Sum(Op op, int terms) {
    if (MULTIPEER_LIKELY(op != Op::avg)) return;
    factor = terms > 4 ? 0.125f : terms > 2 ? 0.25f : 0.5f;
    divisor = terms * factor;
  }

  // Adds the first `count` terms, in order.
  template <class T, class Unit, int kTerms>
  MULTIPEER_FN Unit of(const Unit (&terms)[kTerms], int count) const {
    if constexpr (kSums<T>) {
      base::Total<T, Unit> total;
      total.start(terms[0], factor);
      MULTIPEER_UNROLL
      for (int i = 1; i < kTerms; ++i) {
        if (i < count) total.add(terms[i], factor);
      }
      if (!MULTIPEER_LIKELY(divisor == 1)) total.divide(divisor);
      return total.result();
    } else {
      return terms[0];
    }
  }
};

// The first `count` of some buffers.
template <int kMost>
struct Pointers {
  char* at[kMost];
  int count;

  template <class F>
  MULTIPEER_FN Pointers(int n, const F& pointer_of) : count(n) {
    MULTIPEER_UNROLL
    for (int i = 0; i < kMost; ++i) at[i] = i < n ? pointer_of(i) : nullptr;
  }

  MULTIPEER_FN bool are_aligned() const {
    uint64_t bits = 0;
    MULTIPEER_UNROLL
    for (int i = 0; i < kMost; ++i) bits |= base::address(at[i]);
    return bits % sizeof(Vector) == 0;
  }
};

template <class T, int kSources, int kTargets>
MULTIPEER_COLD void sweep_words(Threads threads, Sum sum, Pointers<kSources> from,
                                Pointers<kTargets> to, size_t start, size_t bytes) {
  MULTIPEER_NO_UNROLL
  for (size_t at = start + 8 * threads.rank; at < bytes; at += 8 * threads.size) {
    uint64_t terms[kSources] = {};
    MULTIPEER_UNROLL
    for (int i = 0; i < kSources; ++i) {
      if (i < from.count) terms[i] = detail::load_word(from.at[i] + at, bytes - at);
    }
    const uint64_t result = sum.of<T>(terms, from.count);
    MULTIPEER_UNROLL
    for (int i = 0; i < kTargets; ++i) {
      if (i < to.count) detail::store_word(to.at[i] + at, bytes - at, result);
    }
  }
}

// Stores the sum of the sources in each target, which may be one of them. Each thread has eight
// loads under way. It has no barrier.
template <class T, int kSources, int kTargets>
MULTIPEER_FN void sweep(Threads threads, Sum sum, const Pointers<kSources>& from,
                        const Pointers<kTargets>& to, size_t bytes) {
  constexpr int kDeep = 8 / kSources;
  const uint32_t stride = threads.size * sizeof(Vector);
  const size_t body = from.are_aligned() & to.are_aligned() ? bytes / 16 * 16 : 0;
  MULTIPEER_NO_UNROLL
  for (size_t at = threads.rank * sizeof(Vector); at < body; at += kDeep * stride) {
    const uint32_t left = smaller<size_t>(body - at, kDeep * stride);
    Vector terms[kDeep][kSources];
    MULTIPEER_UNROLL
    for (int k = 0; k < kDeep; ++k) {
      MULTIPEER_UNROLL
      for (int i = 0; i < kSources; ++i) {
        terms[k][i] = {};
        if ((k * stride < left) & (i < from.count))
          terms[k][i] = detail::load_vector(from.at[i] + at + k * stride);
      }
    }
    MULTIPEER_UNROLL
    for (int k = 0; k < kDeep; ++k) {
      if (k * stride >= left) break;
      const Vector result = sum.of<T>(terms[k], from.count);
      MULTIPEER_UNROLL
      for (int i = 0; i < kTargets; ++i) {
        if (i < to.count) base::store(base::in_global(to.at[i] + at + k * stride), result);
      }
    }
  }
  if (!MULTIPEER_LIKELY(body == bytes)) sweep_words<T>(threads, sum, from, to, body, bytes);
}

// Makes the copies `copy_of(0)` to `copy_of(count - 1)`, of which there are at most eight. In a
// large block each has warps of its own, so that all their loads are under way together. It has no
// barrier.
template <class F>
MULTIPEER_FN void copy_side_by_side(int count, const F& copy_of) {
  constexpr uint32_t kThreads = 512;
  const Block block = this_block();
  const uint32_t bits = count > 4   ? 6
                        : count > 2 ? 7
                                    : 10 - count;  // of the number of threads for each
  const bool splits = block.size() == kThreads && count > 0;
  const Threads threads{splits ? block.rank() % (1u << bits) : block.rank(),
                        splits ? 1u << bits : block.size()};
  MULTIPEER_NO_UNROLL
  for (int i = splits ? block.rank() >> bits : 0; i < count; i += splits ? count : 1) {
    const detail::Copy copy = copy_of(i);
    if (MULTIPEER_LIKELY(
            MULTIPEER_CUDA &&
            (base::address(copy.dst) | base::address(copy.src.at) | copy.src.size) % 16 == 0)) {
      sweep<NoType>(threads, {Op::sum, 1}, Pointers<1>(1, [&](int) { return copy.src.at; }),
                    Pointers<1>(1, [&](int) { return copy.dst; }), copy.src.size);
    } else {
      detail::copy_bytes(threads, copy.dst, copy.src);
    }
  }
}

// Equal slices of a lane's share, one for each member. A power of two needs no division.
MULTIPEER_FN Pieces slices_of(char* start, size_t bytes, int members) {
  if (MULTIPEER_LIKELY((members & (members - 1)) == 0)) {
    const size_t each = base::round_up<size_t>(
        (bytes + members - 1) >> (members > 4 ? 3 : members / 2), detail::kLine);
    return {start, each, each, bytes};
  }
  return Pieces::slices(start, bytes, members);
}

// Whether a call's input has a piece for each member.
template <class T>
MULTIPEER_FN bool spreads(const Job& job) {
  return job.kind == (kSums<T> ? Kind::reduce_scatter : Kind::all_to_all);
}

// From sm_90 on, these kernels may be started while the one before them is ending. That hides most
// of a launch, which takes as long as a small call's exchange.
MULTIPEER_FN void await_kernels_before() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel be started behind this one. The block must have heard from all its mates:
// where ranks share a GPU, the next kernel could otherwise take the room that theirs need.
MULTIPEER_FN void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Calls `prepare()`, and after a barrier `body(call, job)`.
template <class Prepare, class Body>
MULTIPEER_FN void run_quick(const Communicator& c, const Lifetimes& lifetimes, const Turn& turn,
                            const Task& task, const Prepare& prepare, const Body& body) {
  await_kernels_before();
  const auto work = [&] {
    prepare();
    run_task<false>(base::Access::data(c), task, body);
  };
  guarded(c, {lifetimes.team, {}}, turn, work, task.dst.window, task.src.window);
}

}  // namespace multipeer::collective::stream

// Defines a kernel for each type of sum, and one for copies, from `template <class T> name(c,
// lifetimes, turn, task)`.
#define MULTIPEER_QUICK_KERNELS(name)                                                     \
  MULTIPEER_STREAM_KERNEL(name##_f32, Task) { name<float>(c, lifetimes, turn, arg); }     \
  MULTIPEER_STREAM_KERNEL(name##_f16, Task) { name<Half>(c, lifetimes, turn, arg); }      \
  MULTIPEER_STREAM_KERNEL(name##_bf16, Task) { name<BFloat16>(c, lifetimes, turn, arg); } \
  MULTIPEER_STREAM_KERNEL(name##_copy, Task) { name<NoType>(c, lifetimes, turn, arg); }
