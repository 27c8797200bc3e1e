// One collective call of one group: its steps, and its share of the workspace.
#pragma once

#include <multipeer/collective/workspace.cuh>

namespace multipeer::collective {

// A place in every member's part of a window.
struct Place {
  const Window& window;
  size_t offset;

  MULTIPEER_FN char* here() const { return window.data() + offset; }
  MULTIPEER_FN Place operator+(size_t bytes) const { return {window, offset + bytes}; }
};

namespace detail {

struct Parcel {
  const Window *to, *from;
  size_t to_offset, from_offset, bytes;
};

MULTIPEER_FN Parcel parcel(Place to, Place from, size_t bytes) {
  return {&to.window, &from.window, to.offset, from.offset, bytes};
}

// Every method but the accessors is for the whole group, and returns to all threads whether the
// transport still works. Whatever goes wrong between two steps fails it: the others would wait.
//
// Steps and puts are many, so their code is out of line. What is out of line takes a copy of the
// call or of its values, as a reference would move the caller's from registers to memory.
template <class Group>
class Call {
 public:
  // All members must give the same `signature`.
  MULTIPEER_FN Call(const Group& g, const Workspace& workspace, uint32_t lane, uint64_t signature)
      : group(g),
        w(workspace),
        rank(w.team.rank()),
        size(w.team.size()),
        lane_(lane),
        start_(w.lanes_offset + lane * w.lane_bytes),
        signature_(static_cast<uint32_t>(signature * 0x9e3779b97f4a7c15 >> 48)),
        counters_(*home()) {}

  const Group group;
  const Workspace& w;
  const int rank, size;

  MULTIPEER_FN int domain() const { return w.domain_of(rank); }
  MULTIPEER_FN uint32_t lane() const { return lane_; }
  MULTIPEER_FN uint32_t signature() const { return signature_; }
  MULTIPEER_FN uint64_t small_calls() const { return counters_.small_calls; }

  MULTIPEER_FN Place word(Row row, int member) const {
    return {w.window, start_ + 128 + 8 * (row * size + member)};
  }
  template <class T>
  MULTIPEER_FN T* row(Row which) const {
    return reinterpret_cast<T*>(word(which, 0).here());
  }
  MULTIPEER_FN Place slot(uint32_t half, int member) const {
    const size_t rows = (8 * kRows * size + 127) / 128 * 128;
    return {w.window, start_ + 128 + rows + size_t{2} * w.small_bytes * (half * size + member)};
  }
  MULTIPEER_FN Place stage() const { return slot(2, 0); }

  MULTIPEER_FN Channel channel(int peer) const { return channel_to(w, lane_, peer); }

  // After a barrier that follows every thread's construction.
  MULTIPEER_FN void count_small_call() {
    ++counters_.small_calls;
    if (group.is_leader()) home()->small_calls = counters_.small_calls;
  }

  // A barrier for the group.
  MULTIPEER_FN bool agree(Status mine) const { return agree(group, w, mine); }

  // Deals the members out to the threads, and calls `f(member)` until it fails.
  template <class F>
  MULTIPEER_FN Status for_members(const F& f) const {
    Status status;
    MULTIPEER_NO_UNROLL
    for (int member = group.rank(); status && member < size; member += group.size())
      status = f(member);
    return status;
  }

  // One step of all members. Each then sees what the others have stored or delivered to it.
  MULTIPEER_FN bool meet() { return step(false); }

  // The first step: every member's input is ready, its output may be written, and it is making the
  // same call. One that is already a step ahead has found that of all.
  MULTIPEER_FN bool enter() { return step(true); }

  // Frees the sources of earlier deliveries.
  MULTIPEER_FN bool flush() const { return w.domains == 1 || flush_team(group, w); }

  // The last step: the output is whole, and no one reads the input any more.
  MULTIPEER_FN bool leave() { return flush() && meet(); }

  MULTIPEER_FN bool put(int peer, const Parcel& p) const {
    return p.bytes == 0 || agree(put_parcel(group, w, lane_, peer, p));
  }

  // Puts `parcel_for(member)` to each. The group copies to mapped ones, each rank starting at
  // another. Before that, single threads hand the rest to their queues.
  template <class F>
  MULTIPEER_FN bool deliver(const F& parcel_for) const {
    group.sync();
    if (w.domains > 1 && !agree(for_members([&](int peer) {
          const Parcel p = parcel_for(peer);
          return p.bytes == 0 || w.seats()[peer].workspace
                     ? Status()
                     : put_parcel(this_thread(), w, lane_, peer, p);
        }))) {
      return false;
    }
    MULTIPEER_NO_UNROLL
    for (int i = 1; i <= size; ++i) {
      const int peer = (rank + i) % size;
      if (w.seats()[peer].workspace && !put(peer, parcel_for(peer))) return false;
    }
    return true;
  }

 private:
  MULTIPEER_FN Counters* home() const {
    return reinterpret_cast<Counters*>(w.window.data() + start_);
  }

  static MULTIPEER_FN Channel channel_to(const Workspace& w, uint32_t lane, int peer) {
    return w.team.peer(peer).channel(lane % w.team.channels());
  }

  static MULTIPEER_COLD bool abort(const Workspace& w, Status cause) {
    return static_cast<bool>(w.team.abort(cause));
  }

  static MULTIPEER_FN bool agree(const Group& group, const Workspace& w, Status mine) {
    return group.all(MULTIPEER_LIKELY(mine) || abort(w, mine));
  }

  static MULTIPEER_OUTLINE bool flush_team(Group group, const Workspace& w) {
    return agree(group, w, w.team.flush(group));
  }

  template <class G>
  static MULTIPEER_OUTLINE Status put_parcel(G g, const Workspace& w, uint32_t lane, int peer,
                                             Parcel p) {
    return channel_to(w, lane, peer)
        .put_async(g, *p.to, p.to_offset, *p.from, p.from_offset, p.bytes);
  }

  MULTIPEER_FN bool step(bool compares) {
    group.sync();
    ++counters_.steps;
    if (group.is_leader()) home()->steps = counters_.steps;
    return agree(trade_flags(w, lane_, word(kFlags, 0).offset, group.rank(), group.size(),
                             counters_.steps << 16 | signature_, compares));
  }

  // Sets this rank's flag at members first, first + stride, ... and waits for theirs.
  static MULTIPEER_OUTLINE Status trade_flags(const Workspace& w, uint32_t lane, size_t flags,
                                              int first, int stride, uint64_t value,
                                              bool compares) {
    const int rank = w.team.rank();
    Status status;
    MULTIPEER_NO_UNROLL
    for (int i = first; status && i < w.team.size(); i += stride) {
      if (i != rank)
        status = channel_to(w, lane, i).set_flag(this_thread(), w.window, flags + 8 * rank, value);
    }
    MULTIPEER_NO_UNROLL
    for (int i = first; status && i < w.team.size(); i += stride) {
      if (i == rank) continue;
      const Peer peer = w.team.peer(i);
      uint64_t flag = value;
      status =
          peer.wait_flag(this_thread(), w.window, flags + 8 * i, Compare::ge, value >> 16 << 16);
      if (status && compares) status = peer.read_flag(w.window, flags + 8 * i, flag);
      if (flag >> 16 == value >> 16 && flag != value) return Code::mismatch;
    }
    return status;
  }

  const uint32_t lane_;
  const size_t start_;
  const uint32_t signature_;
  Counters counters_;
};

}  // namespace detail
}  // namespace multipeer::collective
