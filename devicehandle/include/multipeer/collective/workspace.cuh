// The memory behind a communicator. The Go package collective fills in its tables.
#pragma once

#include <multipeer/device.cuh>

namespace multipeer::collective::detail {

// Where a member stands. All pairs of a domain are mapped.
struct Seat {
  char* workspace;  // its part of the window as mapped here, or null
  int32_t domain;
  int32_t index;  // within the domain
};

struct Counters {
  uint64_t steps;
  uint64_t small_calls;
};

// A window that starts zeroed. With n members and d domains it holds
//
//   Seat[n] | int32 roster[n]: the members by domain, then rank | int32 starts[d + 1] in the roster
//
// and from `lanes_offset`, each lane in `lane_bytes`:
//
//   Counters, padded to 128 bytes | 5 rows of n words, padded to 128 | 2 x n slots | stage
struct Workspace {
  Handle team;
  Window window;
  uint64_t lanes_offset, lane_bytes;
  uint32_t lanes, domains;
  uint32_t small_bytes;  // a slot has twice as many; a multiple of 64
  uint32_t stage_bytes;  // at least 256 x (n + d)

  MULTIPEER_FN const Seat* seats() const { return window.data<Seat>(); }
  MULTIPEER_FN const int32_t* roster() const {
    return reinterpret_cast<const int32_t*>(seats() + team.size());
  }
  MULTIPEER_FN const int32_t* starts() const { return roster() + team.size(); }

  // With one domain these read no table. A large call has pushed the tables out of the caches, and
  // each look-up would wait for the one before.
  MULTIPEER_FN int domain_of(int rank) const { return domains == 1 ? 0 : seats()[rank].domain; }
  MULTIPEER_FN int index_of(int rank) const { return domains == 1 ? rank : seats()[rank].index; }
  MULTIPEER_FN int domain_size(int domain) const {
    return domains == 1 ? team.size() : starts()[domain + 1] - starts()[domain];
  }
  MULTIPEER_FN int member(int domain, int index) const {
    return domains == 1 ? index : roster()[starts()[domain] + index];
  }

  // Who acts for a rank in a domain: in its own, itself. Only deputies talk across domains.
  MULTIPEER_FN int deputy(int domain, int rank) const {
    return member(domain, index_of(rank) % domain_size(domain));
  }
};

// A lane's rows, with a word for each member.
enum Row : uint32_t { kFlags, kCounts, kOffsets, kSources, kTargets, kRows };

template <class T>
MULTIPEER_FN T smaller(T a, T b) {
  return b < a ? b : a;
}

}  // namespace multipeer::collective::detail
