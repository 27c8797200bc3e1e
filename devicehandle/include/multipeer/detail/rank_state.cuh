// The device memory that all kernels of a rank share, and the windows that belong to that rank.
#pragma once

#include <multipeer/detail/host_page.cuh>
#include <multipeer/detail/layout.cuh>

namespace multipeer::detail {

struct Checks;

// A transport has one of these, and so has each of its spaces. A space is some ranks' own channels,
// signals and barriers, as a communicator has them, and can fail while the transport goes on.
struct RankState {
  HostPage* host_page;
  uint32_t failed;        // not 0 once the rank has failed; see code_in
  uint32_t flushes;       // of the transport's state only: see count_flush
  uint32_t any_lost_put;  // a put has found a mapped peer closed; never cleared
  uint64_t fences;        // of the transport's state only: see fence.cuh
  Checks* checks;         // of the transport's state only: null outside the checking mode
};

// The states lie kAlign apart in one block, which is aligned to its size. The transport's is first.
constexpr uint64_t kStateBlockBytes = 128 << 10;

// Returns the transport's state, given that or a space's. It loads nothing.
MULTIPEER_FN RankState* transport_state(const RankState* state) {
  return reinterpret_cast<RankState*>(reinterpret_cast<uint64_t>(state) & ~(kStateBlockBytes - 1));
}

struct WindowData {
  char* local;
  uint64_t bytes;
  const Part* parts;              // by world rank
  const RankState* owner;         // plus the window's Form
  uint64_t offset;                // where the window starts in each part
  char* multicast;                // or null
  const uint32_t* lifetime_word;  // see lifetime.cuh
  uint32_t lifetime_serial;
  uint32_t identity;  // plus 1 if it is registered; see layout.Window in Go

  // Whether the parts are buffers that the ranks have registered, and not the library's memory.
  MULTIPEER_FN bool registered() const { return identity & 1; }
};

}  // namespace multipeer::detail
