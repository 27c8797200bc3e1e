// The bytes of a handle, as the host writes them.
#pragma once

#include <multipeer/detail/rank_state.cuh>

namespace multipeer::detail {

constexpr uint16_t kVersion = 3;

// The two lowest bits of a timeout say what a call does when it cannot succeed. Kept there, they
// travel with every peer and channel, and need no register of their own.
constexpr uint64_t kLenient = 1;  // a refusal only returns its status
constexpr uint64_t kHolds = 2;    // a failed call returns only when the host has released it

MULTIPEER_FN uint64_t with_timeout(uint64_t old, uint64_t timeout_ns) {
  return (timeout_ns & ~(kLenient | kHolds)) | (old & (kLenient | kHolds));
}

struct Member {
  int32_t world, nvl_rank;
};

// The peer tables are indexed by world rank. All other ranks here are in the team's numbering.
//
// A kernel that was built for another layout must still be able to tell the host so. Therefore no
// layout may move `version`, `timeout_ns` or `state`, the first two fields of RankState, or any
// field of HostPage up to and including `details`.
struct HandleData {
  uint16_t version, channels, signals, barriers;
  int32_t rank, size;
  uint16_t nvl_rank, nvl_size;
  uint32_t staging_bytes;
  uint64_t timeout_ns;
  const PeerEntry* peers;
  const int32_t* nvl_ranks;
  RankState* state;
  const PeerEntry* queued_peers;  // every path through a queue, or null
  const PeerEntry* atomic_peers;  // the queues that atomics must take, or null
  const Member* members;          // null for the world
  int32_t world_size;
  uint32_t kernel;                      // where its name lies in Checks::names, or 0
  const PeerEntry* other_queued_peers;  // the transport's, if this space lacks some ranks
};

}  // namespace multipeer::detail
