// The memory of a mixture-of-experts layer, and the arguments of its kernels. experts_layout.go
// lays the memory out.
//
// Within a domain, a dispatch stores rows into the mates' windows, and a combine loads rows from
// them. Toward each other domain a rank has an outbox, which is paired with an inbox at one member
// there, its relay. A dispatch puts the outbox's tokens into the inbox, and the relay spreads them
// as it does its own. A combine goes the other way: the relay sums, and puts one row for each
// token.
//
// A box has two halves, which a batch's calls use in turn. So a call can ship before it has heard
// from the other end: the last call has shown that all members were done with the one before it.
#pragma once

#include "quick.cuh"

namespace multipeer::collective::experts {

namespace base = multipeer::detail;
using base::in_global;
using base::round_up;
using detail::Kind;
using detail::smaller;

// The unit in which rows move: eight values of bf16, or sixteen of FP8.
struct alignas(16) Unit {
  uint32_t words[4];
};

constexpr uint32_t kScaled = 128;  // values of FP8 that share a scale

// One of a token's choices, once it is routed.
struct alignas(16) Choice {
  int32_t rank;     // the expert's, or -1 if the choice is masked
  uint32_t expert;  // among those of that rank
  uint32_t token;   // among those of its own rank
  uint32_t assignment;
  // The token's first choice of the same rank has its row there, and its first choice of the same
  // domain has its record in the outbox.
  uint16_t first_of_rank, first_of_domain;
  uint32_t row, record;
  float weight;
};

struct alignas(16) Origin {
  int32_t rank, token, choice, expert;
};

struct Summary {
  Code status;
  uint32_t sent, received, assignments, needed;
};

// The start of a routing handle. It is followed by
//
//   uint32 offsets[experts_per_rank], counts[experts_per_rank]
//   uint32 crossing[boxes]                        the tokens in each box
//   Choice choices[1 + inboxes][tokens][top_k]    from Layer::choices on: its own, and those
//   relayed
struct Route {
  uint64_t identity;  // the layer's
  uint32_t serial;    // of the dispatch that made it; the same on all members
  uint32_t given;     // tokens, routed or not
  Summary summary;
};

struct alignas(16) Member {
  char* base;      // its part of the window, or null outside the domain
  int32_t outbox;  // toward its domain, or -1
};

// The other end of a box.
struct Link {
  int32_t member;
  uint32_t box;
};

// Each block has one for each batch, because it may start after another block has ended.
struct alignas(16) Progress {
  uint64_t epoch;    // counts the batch's dispatches and combines
  uint32_t pending;  // describes the call that has been sent and not received, or is 0
  uint32_t last;     // of the calls that used the batch's own handle
};
enum Last : uint32_t { kNothing, kDispatched, kUnrouted, kCombined };

// The words that a batch's blocks share.
struct Common {
  uint64_t met;        // the last epoch in which block 0 has met all members
  uint64_t packed[2];  // count the blocks that have filled their part of the records, or choices
  uint32_t filled;     // a block has filled the whole output of a failed call
};

// What the caller has chosen to handle: Allowance in Go.
constexpr uint32_t kFailedRouting = 1, kUnpairedCalls = 2;

// A block counts in shared memory if its counters fit this many words.
constexpr uint32_t kSharedCounters = 4096;

// A division is slow, and a small call waits for each of its instructions. This one is exact if the
// dividend times the divisor is below 2^32, or if the divisor divides it.
struct Divisor {
  uint64_t reciprocal;  // 2^32 over the divisor, rounded up

  MULTIPEER_FN uint32_t divide(uint32_t n) const { return n * reciprocal >> 32; }
};

// A block keeps the first members in shared memory, because each acquire empties the L1 cache.
struct NearMembers {
  static constexpr uint32_t kCount = 128;

  Member members[kCount];
};

// One batch of a layer.
struct Layer {
  Window window;
  uint64_t number;    // among the layers of its communicator
  uint64_t identity;  // which no other rank or layer has
  uint32_t batch, batches;
  uint32_t experts, experts_per_rank, top_k, hidden, tokens;
  uint32_t capacity, received_rows, grouped, alignment;
  uint32_t outboxes, boxes, sources;  // the outboxes come first; `sources` inboxes are in use
  uint32_t shared_buckets, buckets;   // see experts_route.cuh
  uint32_t spare_blocks;  // 1 if block 0 takes no rows, so that it can meet while others sum
  Divisor by_top_k, by_experts_per_rank, by_blocks;  // the blocks that are not spare
  size_t box_bytes, choices;

  // Offsets in the window.
  size_t received, scales, outputs, offsets, counts, rows, weights, origins, summary;
  size_t members, mates, links;  // Member[], char*[] and Link[]
  size_t progress, common;
  size_t flags;         // uint64_t[blocks][2][mates]
  size_t arrivals;      // uint64_t[boxes][2]: an epoch in the high half, and the tokens in the box
  size_t first_box;     // each half has the Choices of `tokens`, and then their records
  size_t rank_counts;   // Packet[members][shared_buckets / 2]
  size_t block_counts;  // Packet[blocks][buckets / 2]
  size_t counters;      // for each block, if they do not fit shared memory

  template <class T>
  MULTIPEER_FN T* local(size_t offset) const {
    return in_global(reinterpret_cast<T*>(window.data() + offset));
  }
  MULTIPEER_FN Member member(uint32_t rank) const {
    if (MULTIPEER_LIKELY(rank < NearMembers::kCount))
      return stream::block_object<NearMembers>().members[rank];
    return local<Member>(members)[rank];
  }
  MULTIPEER_FN uint32_t place_in_token(uint32_t choice) const {
    return choice - by_top_k.divide(choice) * top_k;
  }
  MULTIPEER_FN Link link(uint32_t box) const { return local<Link>(links)[box]; }
  MULTIPEER_FN size_t row_bytes() const { return 2 * size_t{hidden}; }
  MULTIPEER_FN size_t choices_of(uint32_t half) const { return first_box + half * box_bytes; }
  MULTIPEER_FN size_t records_of(uint32_t half) const {
    return choices_of(half) + size_t{tokens} * top_k * sizeof(Choice);
  }
};

// The bits of Request::mode. The members compare those below kSends, and the host's error names
// them.
enum Mode : uint32_t {
  kFloat8 = 1,
  kKeeps = 2,  // the handle is the caller's
  kUnweighted = 4,
  kReturnsWeights = 8,
  kRouted = 16,  // a dispatch follows the handle
  kSends = 32,
  kReceives = 64,
  kCasts = 128,
  kCounted = 256,  // `count` is given
};

// A dispatch or a combine, or half of one.
struct Request {
  char* rows;  // the tokens, or their sums
  float* scales;
  const int64_t* ids;
  float* weights;
  Route* route;
  uint32_t count, mode, allowed;
  Lifetime lifetimes[2];  // of the addresses for which the launch has no room

  MULTIPEER_FN bool has(Mode bit) const { return mode & bit; }
};

// Finds the parts of a routing handle.
struct RouteParts {
  const Layer& layer;
  Route* route;

  MULTIPEER_FN uint32_t* offsets() const {
    return in_global(reinterpret_cast<uint32_t*>(route + 1));
  }
  MULTIPEER_FN uint32_t* counts() const { return offsets() + layer.experts_per_rank; }
  MULTIPEER_FN uint32_t* crossing() const { return counts() + layer.experts_per_rank; }
  MULTIPEER_FN Choice* own() const {
    return in_global(reinterpret_cast<Choice*>(reinterpret_cast<char*>(route) + layer.choices));
  }
  MULTIPEER_FN Choice* relayed(uint32_t box) const {
    return own() + size_t{1 + box - layer.outboxes} * layer.tokens * layer.top_k;
  }
};

// This block's part of some rows.
struct Span {
  uint32_t first, end;

  MULTIPEER_FN static Span of(const Layer& layer, uint32_t rows) {
    const Block block = this_block();
    if (block.id() < layer.spare_blocks) return {0, 0};
    const uint32_t id = block.id() - layer.spare_blocks;
    return {layer.by_blocks.divide(rows * id), layer.by_blocks.divide(rows * (id + 1))};
  }
};

// A block's first threads: by default all of them.
struct Crew {
  uint32_t size = this_block().size();

  // Leaves the last warp to other work, unless it is the only one.
  MULTIPEER_FN static Crew without_last_warp() {
    const uint32_t threads = this_block().size();
    return {threads > 32 ? threads - 32 : threads};
  }

  MULTIPEER_FN bool has_this_thread() const { return this_block().rank() < size; }
  MULTIPEER_FN void sync() const { base::named_barrier(1, size); }
  MULTIPEER_FN bool all(bool vote) const { return base::named_barrier(1, size, vote); }

  // Shares the numbers from `first` to `end` among its threads.
  template <class F>
  MULTIPEER_FN void for_each(uint32_t first, uint32_t end, const F& f) const {
    MULTIPEER_NO_UNROLL
    for (uint32_t i = first + this_block().rank(); i < end; i += size) f(i);
  }
};

template <class F>
MULTIPEER_FN void for_each(uint32_t first, uint32_t end, const F& f) {
  Crew{}.for_each(first, end, f);
}

// The threads that run in lockstep. On the host device each runs alone.
constexpr uint32_t kWarp = MULTIPEER_CUDA ? 32 : 1;

MULTIPEER_FN uint32_t lane_in_warp() { return this_block().rank() % kWarp; }
MULTIPEER_FN uint32_t warp_in_block() { return this_block().rank() / kWarp; }

}  // namespace multipeer::collective::experts
