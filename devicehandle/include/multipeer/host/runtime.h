// Runs CUDA-style kernels on the CPU.
//
// A block is one OS thread. Its CUDA threads are fibers, which take turns at barriers and in
// yield(). The blocks of a grid run at once, so they may wait for each other.
//
// This is what the device library needs. cuda.h adds the rest of everyday CUDA.
#pragma once

#include "multipeer/host/block.h"
#include "multipeer/host/keywords.h"
#include "multipeer/host/launch.h"
#include "multipeer/host/module.h"

namespace multipeer::host {

// Waits until `threads` threads have arrived at the named barrier `id`, from 0 to 15, and returns
// the AND of their votes. A barrier of the whole block does not wait for threads that have
// returned.
inline bool barrier(unsigned id, unsigned threads, bool vote) {
  return detail::Block::current().barrier(id, threads, vote);
}

// The same for the calling thread's warp.
inline bool warp_barrier(bool vote) { return detail::Block::current().warp_barrier(vote); }

// Call this after each failed poll of a spin wait, with the number of polls that the wait has made.
// It runs the block's other threads. When they all poll, it yields the CPU. It sleeps once they all
// have polled for long, or sooner if other OS threads want the CPU.
inline void yield(uint64_t polls) { detail::Block::current().yield(polls); }

// The same for a wait that does not count its polls. One long wait then looks like many short ones,
// so it sleeps only now and then.
inline void yield() { detail::Block::current().yield(); }

// The shared memory that the launch asked for, aligned to 1,024 bytes.
inline void* dynamic_shared() { return detail::Block::current().shared(); }
inline size_t dynamic_shared_bytes() { return detail::Block::current().shared_bytes(); }

namespace detail {

// C++ cannot spell `extern __shared__ T name[]`, so Compile rewrites it to a reference to this.
struct DynamicShared {
  template <class T>
  operator T&() const {
    return *static_cast<T*>(dynamic_shared());
  }
};

// Compile gives one of these to each loop of a program, and calls next() in each iteration. So a
// thread that spins lets the rest of its block run.
struct Loop {
  unsigned iterations = 0;

  __attribute__((cold, noinline)) static void pass() { Block::pass(); }
  constexpr bool next() {
    if (++iterations % 1024 == 0 && !__builtin_is_constant_evaluated()) pass();
    return true;
  }
};

}  // namespace detail
}  // namespace multipeer::host

inline void __syncthreads() { multipeer::host::barrier(0, ~0u, true); }
inline int __syncthreads_and(int vote) { return multipeer::host::barrier(0, ~0u, vote != 0); }
inline int __syncthreads_or(int vote) { return !multipeer::host::barrier(0, ~0u, vote == 0); }
inline int __syncthreads_count(int vote) {
  multipeer::host::barrier(0, ~0u, vote != 0);
  return static_cast<int>(multipeer::host::detail::Block::current().true_votes());
}

inline void __syncwarp(unsigned mask = ~0u) {
  if (mask != ~0u) return multipeer::host::detail::Block::current().sync_lanes(mask);
  multipeer::host::warp_barrier(true);
}
