// The common part of <cooperative_groups.h> for the host device: the grid, the block, and groups
// within a warp.
#pragma once

#include "multipeer/host/cuda.h"

namespace cooperative_groups {

// A block, or some lanes of a warp.
class thread_group {
 public:
  void sync() const { lanes_ ? __syncwarp(lanes_) : __syncthreads(); }
  unsigned num_threads() const {
    return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z;
  }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const {
    if (lanes_) return __popc(lanes_ & ((1u << multipeer::host::detail::lane()) - 1));
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }

 protected:
  explicit thread_group(unsigned lanes) : lanes_(lanes) {}

  unsigned lanes_;  // 0 for the block

  friend class coalesced_group;
};

class thread_block : public thread_group {
 public:
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }

 private:
  thread_block() : thread_group(0) {}
  friend thread_block this_thread_block();
};

inline thread_block this_thread_block() { return {}; }

// Some lanes of a warp, ranked in their order.
class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned lanes, unsigned tile = 0, unsigned tiles = 1)
      : thread_group(lanes), tile_(tile), tiles_(tiles) {}

  // The caller's tile of the parent.
  coalesced_group(const thread_group& parent, unsigned threads)
      : coalesced_group(0, parent.thread_rank() / threads,
                        (parent.size() + threads - 1) / threads) {
    if (threads > warpSize || threads & (threads - 1)) {
      multipeer::host::detail::Block::current().fail(
          "a tile's size is not a power of two up to 32");
    }
    const unsigned own = multipeer::host::detail::lane();
    unsigned rest = parent.lanes_ ? parent.lanes_ : ~0u;
    const unsigned first = parent.lanes_ ? tile_ * threads : own / threads * threads;
    for (unsigned rank = 0; rest && rank < first + threads; rank++, rest &= rest - 1) {
      if (rank >= first) lanes_ |= rest & -rest;
    }
  }

  unsigned meta_group_rank() const { return tile_; }
  unsigned meta_group_size() const { return tiles_; }

  template <class T>
  T shfl(T value, unsigned rank) const {
    const unsigned source = __fns(lanes_, 0, rank % size() + 1);
    for (size_t at = 0; at < sizeof value; at += 8) {
      char* const part = reinterpret_cast<char*>(&value) + at;
      uint64_t word = 0;
      memcpy(&word, part, min(sizeof value - at, sizeof word));
      word = __shfl_sync(lanes_, word, source);
      memcpy(part, &word, min(sizeof value - at, sizeof word));
    }
    return value;
  }
  template <class T>
  T shfl_up(T value, unsigned delta) const {
    return shfl_within(value, thread_rank() - delta);
  }
  template <class T>
  T shfl_down(T value, unsigned delta) const {
    return shfl_within(value, thread_rank() + delta);
  }

  int any(int vote) const { return __any_sync(lanes_, vote); }
  int all(int vote) const { return __all_sync(lanes_, vote); }
  unsigned ballot(int vote) const { return ranks(__ballot_sync(lanes_, vote)); }
  template <class T>
  unsigned match_any(T value) const {
    return ranks(__match_any_sync(lanes_, value));
  }
  template <class T>
  unsigned match_all(T value, int& same) const {
    return ranks(__match_all_sync(lanes_, value, &same));
  }

  template <class Label>
  friend coalesced_group labeled_partition(const coalesced_group& parent, Label label);

 protected:
  template <class T>
  T shfl_within(T value, unsigned rank) const {
    return shfl(value, rank < size() ? rank : thread_rank());
  }

 private:
  // Turns a mask of lanes into one of ranks.
  unsigned ranks(unsigned lanes) const {
    unsigned mask = 0;
    for (; lanes; lanes &= lanes - 1) mask |= 1u << __popc(lanes_ & ((lanes & -lanes) - 1));
    return mask;
  }

  unsigned tile_, tiles_;
};

inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

template <class Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
  return coalesced_group(__match_any_sync(parent.lanes_, label));
}

inline coalesced_group binary_partition(const coalesced_group& parent, bool side) {
  return labeled_partition(parent, side);
}

template <unsigned kThreads, class Parent = void>
class thread_block_tile : public coalesced_group {
  static_assert(kThreads <= warpSize && __builtin_popcount(kThreads) == 1,
                "on the host device, a tile's size is a power of two up to 32");

 public:
  explicit thread_block_tile(const thread_group& parent) : coalesced_group(parent, kThreads) {}
  template <class Other>
  thread_block_tile(const thread_block_tile<kThreads, Other>& tile) : coalesced_group(tile) {}

  static constexpr unsigned num_threads() { return kThreads; }
  static constexpr unsigned size() { return kThreads; }
  template <class T>
  T shfl_xor(T value, unsigned bits) const {
    return shfl_within(value, thread_rank() ^ bits);
  }
};

template <unsigned kThreads, class Parent>
thread_block_tile<kThreads, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<kThreads, Parent>(parent);
}

inline coalesced_group tiled_partition(const thread_group& parent, unsigned threads) {
  return {parent, threads};
}

inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }

class grid_group {
 public:
  static bool is_valid() { return num_blocks() <= multipeer::host::kResidentBlocks; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
  static dim3 block_index() { return blockIdx; }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static unsigned long long num_threads() { return num_blocks() * this_thread_block().size(); }
  static unsigned long long size() { return num_threads(); }
  static unsigned long long thread_rank() {
    return block_rank() * this_thread_block().size() + this_thread_block().thread_rank();
  }

  static void sync() {
    using namespace multipeer::host;
    if (!is_valid())
      return detail::Block::current().fail("a grid that synchronises has over 1024 blocks");
    __syncthreads();
    if (this_thread_block().thread_rank() == 0) {
      uint64_t* arrivals = &detail::Grid::current->arrivals;
      const uint64_t round = __atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL) / num_blocks();
      for (uint64_t polls = 0; __atomic_load_n(arrivals, __ATOMIC_ACQUIRE) / num_blocks() == round;
           polls++)
        yield(polls);
    }
    __syncthreads();
  }
};

inline grid_group this_grid() { return {}; }

template <class Group>
void sync(const Group& group) {
  group.sync();
}

template <class Group, class Fn, class... Args>
void invoke_one(const Group& group, Fn&& fn, Args&&... args) {
  if (group.thread_rank() == 0) fn(std::forward<Args>(args)...);
}

}  // namespace cooperative_groups
