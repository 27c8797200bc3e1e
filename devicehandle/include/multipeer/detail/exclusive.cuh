// The checking mode's test that only one group at a time uses a side of a channel, a consumed
// signal or a barrier, and that a message stays out of the gaps and the freed windows.
//
// A thing's claim is found by a hash of its address. If another thing has that claim just then, the
// call goes unchecked, so a collision can hide a mistake but never raises a false alarm.
#pragma once

#include <multipeer/detail/checks.cuh>
#include <multipeer/detail/link.cuh>

namespace multipeer::detail {

// Two groups that start together may still miss each other in a short call. So a group that takes
// a thing over from another keeps it at least this long.
constexpr uint64_t kLingerNs = MULTIPEER_CUDA ? 20'000 : 500'000;

// A thing that a call must have to itself.
struct Thing {
  const void* state;  // null if the call is refused anyway
  Code kind;          // bad_channel, bad_signal or bad_barrier
  uint32_t index;
  int32_t peer;
};

MULTIPEER_FN Thing sending_side(const ChannelData& c) {
  return {c.status == Code::ok ? &c.state()->send : nullptr, Code::bad_channel, c.index,
          c.watch.peer};
}
MULTIPEER_FN Thing receiving_side(const ChannelData& c) {
  return {c.status == Code::ok ? &c.state()->recv : nullptr, Code::bad_channel, c.index,
          c.watch.peer};
}
MULTIPEER_FN Thing consumed_signal(const Link& link, uint32_t slot) {
  return {link.status == Code::ok ? link.shape.signal_state(link.entry.state, slot) : nullptr,
          Code::bad_signal, slot, link.watch.peer};
}
MULTIPEER_FN Thing barrier_with(const Link& link, uint32_t id) {
  return {link.status == Code::ok ? link.shape.barrier_epoch(link.entry.state, id) : nullptr,
          Code::bad_barrier, id, link.watch.peer};
}

// A group's call.
struct User {
  Site site;
  const char* call;
  uint32_t leader;  // its thread in the block
  bool alone;       // the grid has no other group
};

template <class Group>
MULTIPEER_FN User user_of(const Group& group, Site site, const char* call) {
  return {site, call, thread_in_block() - group.rank(),
          grid_blocks() == 1 && group.size() == block_threads()};
}

MULTIPEER_FN Claim* claim_of(Checks* checks, const void* state) {
  return &checks->claims[address(state) * 0x9e3779b97f4a7c15 >> (64 - kClaimBits)];
}

MULTIPEER_FN void say_group(Text& text, const RankState* rank, Site site, uint64_t place) {
  if (const uint32_t leader = static_cast<uint32_t>(place); leader != 0)
    text << "the group from thread " << leader << " in ";
  text << "block " << (place >> 32) << " of " << Kernel{rank, site};
}

// Returns false if another group has the thing, and the transport has failed for that.
MULTIPEER_COLD bool take_claim(Watch watch, User user, Thing thing) {
  Checks* checks = checks_of(watch.rank);
  if (!checks || !thing.state) return true;
  Claim* claim = claim_of(checks, thing.state);
  const uint64_t place = uint64_t{block_in_grid()} << 32 | user.leader;
  const uint64_t held = compare_swap(&claim->thing, uint64_t{0}, address(thing.state));
  if (held == 0) {
    const bool takes_over = load_acquire(&claim->place) != place || !load_acquire(&claim->call);
    store_relaxed(&claim->kernel, uint64_t{user.site.kernel});
    store_relaxed(&claim->function, address(user.site.function));
    store_relaxed(&claim->call, address(user.call));
    store_relaxed(&claim->place, place);
    store_release(&claim->named, uint64_t{1});
    if (takes_over && !user.alone) linger(watch.rank, kLingerNs);
  }
  if (held != address(thing.state)) return true;

  // The other group may have yet to write its name, or may have just left. Either way the words are
  // its own once the wait has ended, or else those of a later user.
  MULTIPEER_NO_UNROLL
  for (uint32_t polls = 0; !load_acquire(&claim->named) && load_acquire(&claim->thing) == held;)
    pause(polls++);
  const Site other{static_cast<uint32_t>(load_acquire(&claim->kernel)),
                   reinterpret_cast<const char*>(load_acquire(&claim->function))};
  const char* other_call = reinterpret_cast<const char*>(load_acquire(&claim->call));
  const uint64_t other_place = load_acquire(&claim->place);
  const char* kind = thing.kind == Code::bad_channel  ? "channel"
                     : thing.kind == Code::bad_signal ? "signal"
                                                      : "barrier";
  report_finding(watch, thing.kind, [&](Text& text) {
    text << "two groups use " << kind << " " << thing.index << " with rank " << thing.peer
         << " at once: ";
    say_group(text, watch.rank, other, other_place);
    text << " is in " << other_call << ", and ";
    say_group(text, watch.rank, user.site, place);
    text << " calls " << user.call << "; give each its own " << kind << ", or synchronise them";
  });
  return false;
}

MULTIPEER_COLD void drop_claim(const RankState* rank, const void* state) {
  Checks* checks = checks_of(rank);
  if (!checks || !state) return;
  Claim* claim = claim_of(checks, state);
  if (load_acquire(&claim->thing) != address(state)) return;
  store_relaxed(&claim->named, uint64_t{0});
  store_release(&claim->thing, uint64_t{0});
}

// Returns false if a buffer reaches into a gap or a freed window, and the transport has failed for
// that. The caller is thread `rank` of `size` that share the search.
MULTIPEER_COLD bool check_buffer(Watch watch, User user, uint64_t start, uint64_t bytes,
                                 uint32_t rank, uint32_t size) {
  const Checks* checks = checks_of(watch.rank);
  const uint32_t used = checks && bytes > 0 ? load_acquire(&checks->parts_used) : 0;
  WatchedPart part{};
  MULTIPEER_NO_UNROLL
  for (uint32_t i = rank; i < used; i += size) {
    if (!checks->parts[i].read(part)) continue;
    const uint64_t end = part.start + part.bytes;
    if (start >= end + kGapBytes || start < part.start - kGapBytes) continue;
    if (!part.freed() && start >= part.start && start + bytes <= end) continue;
    report_finding(watch, Code::bad_argument, [&](Text& text) {
      say_group(text, watch.rank, user.site, uint64_t{block_in_grid()} << 32 | user.leader);
      text << " calls " << user.call << " with " << bytes << " bytes at offset "
           << (start - part.start) << " of a window of " << part.bytes << " bytes"
           << (part.freed() ? " that has been freed" : ", which cannot hold them");
    });
    return false;
  }
  return true;
}

// A group's hold on `count` things, for as long as it lives. It converts to the status with which
// the call must end if it is false. All threads of the group make and destroy it together.
//
// Its barriers keep the claims within the time that the whole group spends in the call. Otherwise
// one of its threads could hand a thing over to another group while the claim stands.
template <class Group, class ThingAt>
class Exclusive {
 public:
  MULTIPEER_FN Exclusive(const Group& group, const Watch& watch, User user, uint32_t count,
                         const ThingAt& thing_at, const void* buffer, size_t bytes)
      : group_(group), rank_(watch.rank), count_(count), thing_at_(thing_at) {
    group.sync();
    bool ok =
        !buffer || check_buffer(watch, user, address(buffer), bytes, group.rank(), group.size());
    MULTIPEER_NO_UNROLL
    for (uint32_t i = group.rank(); ok && i < count; i += group.size())
      ok = take_claim(watch, user, thing_at(i));
    status_ = watch.group_status(group, ok);
  }

  MULTIPEER_FN ~Exclusive() {
    group_.sync();
    MULTIPEER_NO_UNROLL
    for (uint32_t i = group_.rank(); i < count_; i += group_.size())
      drop_claim(rank_, thing_at_(i).state);
    group_.sync();
  }

  Exclusive(const Exclusive&) = delete;

  MULTIPEER_FN explicit operator bool() const { return static_cast<bool>(status_); }
  MULTIPEER_FN operator Status() const { return status_; }

 private:
  const Group& group_;
  const RankState* rank_;
  uint32_t count_;
  ThingAt thing_at_;
  Status status_;
};

template <class Group, class ThingAt>
MULTIPEER_FN auto use_alone(const Group& group, const Watch& watch, const char* call,
                            uint32_t count, const ThingAt& thing_at, const void* buffer = nullptr,
                            size_t bytes = 0) {
  return Exclusive<Group, ThingAt>(group, watch, user_of(group, watch.site(), call), count,
                                   thing_at, buffer, bytes);
}

template <class Group>
MULTIPEER_FN auto use_alone(const Group& group, const Watch& watch, const char* call, Thing thing,
                            const void* buffer = nullptr, size_t bytes = 0) {
  return use_alone(group, watch, call, 1, [thing](uint32_t) { return thing; }, buffer, bytes);
}

// Holds things until the end of the caller's scope, or returns from the caller. The arguments are
// those of use_alone. Outside the mode they are not even evaluated.
#if MULTIPEER_CHECK
#define MULTIPEER_USE_ALONE(hold, ...)              \
  const auto hold = detail::use_alone(__VA_ARGS__); \
  if (!hold) return hold
#else
#define MULTIPEER_USE_ALONE(...) static_cast<void>(0)
#endif

}  // namespace multipeer::detail
