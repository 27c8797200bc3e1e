// Deadlines, the abort word and the sticky failure: what keeps a wait from hanging.
#pragma once

#include <multipeer/detail/layout.cuh>
#include <multipeer/detail/primitives.cuh>
#include <multipeer/status.cuh>

namespace multipeer::detail {

// What a wait is for, as the host will report it.
struct Awaited {
  Wait wait;
  uint32_t index;
  uint64_t want, seen;
};

// Fails the rank. Only its first failure is recorded.
MULTIPEER_COLD void fail(RankState* rank, Code code, int32_t peer, Awaited what) {
  if (!claim(&rank->failed, static_cast<uint32_t>(code))) return;
  HostPage* page = rank->host_page;
  page->wait = what.wait;
  page->peer = peer;
  page->index = what.index;
  page->want = what.want;
  page->seen = what.seen;
  store_release(&page->code, static_cast<uint32_t>(code));
}

// Watches over the waits on one peer.
struct Watch {
  RankState* rank;
  uint64_t timeout_ns;
  int32_t peer;

  // Cheap enough for every call. It sees the failures of this block, and those that happen before.
  MULTIPEER_FN bool healthy() const { return load_nearby(&rank->failed) == 0; }

  // Gathers the group's outcome. Whoever brings false has seen or set the failure word, which is
  // written once, so all threads return the same status.
  template <class Group>
  MULTIPEER_FN Status settle(const Group& group, bool ok) const {
    return group.all(ok) ? Code::ok : failure();
  }

  MULTIPEER_FN Code failure() const { return static_cast<Code>(load_relaxed(&rank->failed)); }
};

// One thread's wait:
//
//   for (Spin spin; !poll();) {
//     if (!spin.again(watch, what)) return false;
//   }
//
// A wait that ends at once reads no clock. Its time counts from the first look at the deadline.
class Spin {
 public:
  MULTIPEER_FN bool again(const Watch& watch, Awaited what) {
    if (!pause(polls_++)) return true;
    if (load_relaxed(&watch.rank->failed) != 0) return false;
    uint64_t now = now_ns();
    if (since_ == 0) since_ = now;
    bool aborted = load_relaxed(&watch.rank->host_page->abort) != 0;
    if (!aborted && (now < since_ || now - since_ < watch.timeout_ns)) return true;
    fail(watch.rank, aborted ? Code::aborted : Code::timeout, watch.peer, what);
    return false;
  }

 private:
  uint32_t polls_ = 0;
  uint64_t since_ = 0;
};

// Waits, with acquire order, until a wrapping counter reaches `want`. Leaves its value in `seen`.
template <class T>
MULTIPEER_FN bool await_counter(const Watch& watch, Wait wait, uint32_t index, const T* counter,
                                T want, T& seen) {
  for (Spin spin; !reached(seen = load_acquire(counter), want);) {
    if (!spin.again(watch, {wait, index, want, seen})) return false;
  }
  return true;
}

}  // namespace multipeer::detail
