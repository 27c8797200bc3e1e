// The state of one collective call on one lane, and its steps.
//
// A step is a barrier of the domain. Each mate stores the step's number in its flag at every other,
// with release order, and waits with acquire order for their flags to reach that number.
//
// A call also takes a turn on its lane, by counting itself into Guard::turn. That is no lock: it
// only detects a second call that uses the lane at the same time, which fails the transport.
#pragma once

#include <multipeer/collective/header.cuh>

namespace multipeer::collective::detail {

// Here and in the algorithms, all threads of the group call a function that returns bool, and get
// the same answer. It is false only if the transport has failed.
//
// A function that is not inlined into a user's kernel takes a copy of the Call or of its values,
// because a reference would move the kernel's Call from registers to memory.
template <class Group>
class Call {
 public:
  MULTIPEER_FN Call(const Group& g, const Workspace& workspace, uint32_t lane, Signature signature)
      : group(g),
        w(workspace),
        rank(w.index),
        size(w.mates),
        lane_(lane),
        signature_(signature),
        counters_(*w.counters(lane)) {}

  const Group group;
  const Workspace& w;
  const int rank, size;  // within the domain

  // Across domains: whether all members that this one has heard of are making its call, and whether
  // it has heard of all.
  bool alike = true, verified = false;

  MULTIPEER_FN uint32_t lane() const { return lane_; }
  MULTIPEER_FN Signature signature() const { return signature_; }
  MULTIPEER_FN uint64_t calls() const { return counters_.calls; }
  MULTIPEER_FN uint64_t steps() const { return counters_.steps; }
  MULTIPEER_FN bool has_entered() const { return entered_; }
  MULTIPEER_FN Threads threads() const { return {group.rank(), group.size()}; }

  MULTIPEER_FN char* scratch() const { return w.window.data() + w.scratch_at(lane_); }
  MULTIPEER_FN char* work() const { return w.window.data() + w.work_at(lane_); }
  MULTIPEER_FN Slots slots() const {
    return {w, lane_, static_cast<uint32_t>(kCallsPerLap | calls() % kCallsPerLap),
            w.slots_at(lane_) + calls() % 2 * size * w.slot_bytes() + kHeaderBytes};
  }

  // Returns false if the rank had already failed, and the call is then over. Otherwise the call
  // must take its turn exactly once, and give it up with end() or end_after_failure().
  //
  // A stream call takes its turn here. That costs no time, because a new kernel has to wait for the
  // counters' load anyway. If the lane is in use `has_turn` becomes false, and nothing may be sent.
  MULTIPEER_FN bool begin(bool on_stream, bool& has_turn) {
    const bool takes = on_stream && group.is_leader(), healthy = w.team.healthy();
    const uint64_t turn = takes ? next_turn() : 0;
    if (!MULTIPEER_LIKELY(group.all(healthy))) {
      if (on_stream) end();
      return false;
    }
    ++counters_.calls;
    if (on_stream) has_turn = group.all(!takes || require_turn(turn));
    if (group.is_leader()) w.counters(lane_)->calls = counters_.calls;
    return true;
  }

  // A call in a user's kernel takes its turn when it enters. But an exchange of packets cannot
  // afford to wait for an atomic's result. So it adds to the word without reading it, and its polls
  // then check with is_alone() that no other call has done so.
  MULTIPEER_FN void count_in() const {
    if (takes_turn_late()) base::add_local(turn_word(), kOneCall);
  }
  MULTIPEER_FN bool is_alone() const {
    return !takes_turn_late() || base::load_local(turn_word()) == (calls() << 32 | 1);
  }
  MULTIPEER_FN bool blame_lane_in_use() const {
    return blame(w.team, w.team.rank(), Mistake::lane_in_use, lane_);
  }

  MULTIPEER_FN void end() const {
    if (group.is_leader()) base::add_local(turn_word(), ~uint64_t{0});
  }

  // Returns the number of a step that the caller takes by itself. The group must have passed a
  // barrier since its threads read the counters in the constructor.
  MULTIPEER_FN uint64_t count_step() {
    ++counters_.steps;
    if (group.is_leader()) w.counters(lane_)->steps = counters_.steps;
    return steps();
  }

  // Each mate then sees what the others have stored before it.
  MULTIPEER_FN bool step() {
    group.sync();
    return group.all(take_step(next_step()));
  }

  // The first step, which also compares the mates' headers. A large call may then use their
  // buffers.
  MULTIPEER_FN Entry enter(Places places) { return enter(header_of(signature_, places)); }
  MULTIPEER_FN Entry enter() { return enter(header_of(signature_)); }

  // Follows the last step of a call that has read the mates' buffers. A mate that fails clears its
  // flags before its memory can change. So if all flags are still set, all reads were valid. If one
  // has been cleared, the wait for it ends when this rank learns of its owner's failure.
  MULTIPEER_FN bool confirm() const { return group.all(this_step().await_flags()); }

  // Waits until all that the rank has put is visible, with any handle and at any rank of the job.
  MULTIPEER_FN bool flush_all() const {
    const bool flushed = static_cast<bool>(w.team.flush(group));
    return flushed &&
           (!base::Access::data(w.team).other_queued_peers || flush_other_ranks(group, w));
  }

 private:
  // One thread's part in a step: the mates among first, first + stride, ...
  struct Step {
    const Workspace& w;
    uint32_t lane;
    int first, stride;
    uint64_t number;

    template <class F>
    MULTIPEER_FN bool for_others(const F& f) const {
      MULTIPEER_NO_UNROLL
      for (int i = first; i < w.mates; i += stride) {
        if (i != w.index && !f(i)) return false;
      }
      return true;
    }

    // A rank that has failed publishes nothing.
    MULTIPEER_FN bool set_flags() const {
      return for_others([&](int mate) {
        char* flag = w.at_mate(mate, w.rows_at(lane) + 8 * w.index);
        if (!w.watch(-1).healthy()) return false;
        base::store_release(reinterpret_cast<uint64_t*>(flag), number);
        return true;
      });
    }

    MULTIPEER_FN bool await_flags() const {
      return for_others([&](int mate) {
        uint64_t seen;
        return base::await_counter(w.watch(w.world(mate)), base::Wait::flag, lane,
                                   w.row(lane, kFlags) + mate, number, seen);
      });
    }
  };

  static constexpr uint64_t kOneCall = uint64_t{1} << 32 | 1;

  MULTIPEER_FN bool takes_turn_late() const {
    return !(signature_.form & Signature::kOnStream) && group.is_leader();
  }
  MULTIPEER_FN uint64_t* turn_word() const { return &w.guard(lane_)->turn; }
  MULTIPEER_FN uint64_t next_turn() const { return base::fetch_add_local(turn_word(), kOneCall); }

  // `turn` is the word's value before this call added to it. This fails the transport if another
  // call was using the lane then, or had used it since this call read the counters.
  MULTIPEER_FN bool require_turn(uint64_t turn) const {
    return MULTIPEER_LIKELY(turn == (calls() - 1) << 32) || blame_lane_in_use();
  }

  MULTIPEER_FN Step this_step() const {
    return {w, lane_, static_cast<int>(group.rank()), static_cast<int>(group.size()), steps()};
  }

  MULTIPEER_FN Step next_step() {
    count_step();
    return this_step();
  }

  template <int kWords>
  MULTIPEER_FN Entry enter(const Header<kWords>& header) {
    entered_ = true;
    if (!group.all(!takes_turn_late() || require_turn(next_turn()))) return Entry::failed;
    const Entry entry = exchange_headers(next_step(), slots(), header);
    if (MULTIPEER_LIKELY(group.all(entry == Entry::same))) return Entry::same;
    if (group.all(entry >= Entry::other_places)) return Entry::other_places;
    return group.all(entry != Entry::failed) ? Entry::other_call : Entry::failed;
  }

  static MULTIPEER_OUTLINE bool take_step(Step step) {
    return step.set_flags() && step.await_flags();
  }

  // The flag is set first, as its fence is quicker with no stores before it. It is awaited last,
  // because a mate that exchanges packets sets none.
  template <int kWords>
  static MULTIPEER_OUTLINE Entry exchange_headers(Step step, Slots slots, Header<kWords> header) {
    if (!step.set_flags()) return Entry::failed;
    step.for_others([&](int mate) {
      header.announce(slots, mate);
      return true;
    });
    Entry entry = Entry::same;
    const bool came = step.for_others([&](int mate) {
      return (entry = smaller(entry, header.check(slots, mate))) != Entry::failed;
    });
    return came && step.await_flags() ? entry : Entry::failed;
  }

  static MULTIPEER_OUTLINE bool flush_other_ranks(Group group, const Workspace& w) {
    const base::HandleData& h = base::Access::data(w.team);
    return group.all(base::flush_queues(w.watch(-1), h.other_queued_peers, group.rank(),
                                        group.size(), h.world_size) ||
                     w.team.abort(Code::aborted));
  }

  const uint32_t lane_;
  const Signature signature_;
  Counters counters_;
  bool entered_ = false;
};

}  // namespace multipeer::collective::detail
