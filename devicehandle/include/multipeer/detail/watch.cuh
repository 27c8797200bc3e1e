// What keeps a wait from hanging: its deadline, the host's abort word, and the rank's failure word,
// which stays set once it is set.
#pragma once

#include <multipeer/detail/handle_data.cuh>
#include <multipeer/detail/primitives.cuh>
#include <multipeer/status.cuh>

namespace multipeer::detail {

// What a wait is for, as the host will report it.
struct Awaited {
  Wait wait;
  uint32_t index;
  uint64_t want, seen;
};

// In a space's failure word, this bit says that the rest is a copy of the transport's word.
constexpr uint32_t kOfTransport = 1u << 8;

MULTIPEER_FN uint32_t abort_bits(const RankState* rank) {
  return load_relaxed(&rank->host_page->abort);
}

// Sets the failure word for a new failure. Returns the state whose host page must get the record,
// or null if that state had failed before.
//
// A failure is the transport's unless the host has said that the space fails alone. Spaces share
// the queues, so a network's error always is. The transport's failure is copied to every space
// before its record is written, and a failed call waits for that record. So the next kernel on the
// stream finds it in any space, and cannot pass on the failed call's output.
MULTIPEER_FN RankState* claim_failure(RankState* rank, Code code) {
  const uint32_t word = static_cast<uint32_t>(code);
  if (code != Code::network && (abort_bits(rank) & kFailsAlone))
    return claim(&rank->failed, word) ? rank : nullptr;
  RankState* transport = transport_state(rank);
  if (!claim(&transport->failed, word)) {
    claim(&rank->failed, load_relaxed(&transport->failed) | kOfTransport);
    return nullptr;
  }
  MULTIPEER_NO_UNROLL
  for (uint32_t at = kAlign; at < kStateBlockBytes; at += kAlign) {
    RankState* space = reinterpret_cast<RankState*>(reinterpret_cast<char*>(transport) + at);
    claim(&space->failed, word | kOfTransport);
  }
  return transport;
}

// Fails the rank. Only its first failure is recorded, and for that one `describe(details)` may fill
// in the host page's kDetails words.
template <class Describe>
MULTIPEER_FN void fail(RankState* rank, Code code, int32_t peer, Awaited what,
                       const Describe& describe) {
  rank = claim_failure(rank, code);
  if (!rank) return;
  HostPage* page = rank->host_page;
  describe(page->details);
  page->wait = what.wait;
  page->peer = peer;
  page->index = what.index;
  page->want = what.want;
  page->seen = what.seen;
  store_release(&page->code, static_cast<uint32_t>(code));
}

MULTIPEER_COLD void fail(RankState* rank, Code code, int32_t peer, Awaited what) {
  fail(rank, code, peer, what, [](uint64_t*) {});
}

// Holds a failed call, and so its stream, until the host has made sure that the program knows of
// the failure. Whole grids may wait here, so they poll the host page only rarely. The two words
// publish no data, so relaxed order is enough.
MULTIPEER_FN void await_release(HostPage* page) {
  store_relaxed(&page->held, 1u);
  MULTIPEER_NO_UNROLL
  while (load_relaxed(&page->released) == 0) {
    MULTIPEER_NO_UNROLL
    do {
      sleep_briefly();
      pause(~0u);
    } while (!time_to_check());
  }
}

// Returns the code in a rank's failure word. A kernel sets the word's low byte, and only while the
// whole word is 0. For a failure that no kernel has met, the host sets another byte. So once the
// word is set, its code never changes.
MULTIPEER_FN Code code_in(uint32_t failed) {
  return failed & 0xff ? static_cast<Code>(failed & 0xff) : Code::aborted;
}

// Ends a call on a rank that has failed, and returns the failure's code.
//
// The thread that set the failure word may belong to another kernel, and may still be writing its
// record to the host page. This waits for that record. Otherwise the host could see this kernel
// end, find no failure, and trust its output.
MULTIPEER_COLD Code end_failed_call(RankState* rank, uint32_t flags) {
  RankState* transport = transport_state(rank);
  uint32_t failed = load_relaxed(&rank->failed);
  if (failed == 0) failed = load_relaxed(&transport->failed) | kOfTransport;  // see of_transport
  if (failed & kOfTransport) rank = transport;
  MULTIPEER_NO_UNROLL
  while ((failed & 0xff) != 0 && load_relaxed(&rank->host_page->code) == 0) {
    sleep_briefly();
    pause(~0u);
  }
  const bool alone = abort_bits(rank) & kFailsAlone;
  if (alone) store_relaxed(&rank->host_page->cut, 1u);
  if (flags & kHolds) await_release((alone ? rank : transport)->host_page);
  return code_in(failed);
}

// Where a call is made, for the checking mode.
struct Site {
  uint32_t kernel;       // as in HandleData; 0 unless the library has launched it
  const char* function;  // or null
};

// As a default argument, it names the function that makes the call. The library's own functions
// give `nullptr`.
#if MULTIPEER_CHECK
struct Caller {
  MULTIPEER_FN Caller(const char* name = __builtin_FUNCTION()) : function(name) {}
  MULTIPEER_FN Site in(uint32_t kernel) const { return {kernel, function}; }

  const char* function;
};
#else
struct Caller {
  MULTIPEER_FN Caller(const char* = nullptr) {}
  MULTIPEER_FN Site in(uint32_t kernel) const { return {kernel, nullptr}; }
};
#endif

// What a wait for one peer needs in order to time out, notice an abort, and report a failure.
struct Watch {
  RankState* rank;
  uint64_t timeout_ns;  // with kLenient and kHolds
  int32_t peer;

#if MULTIPEER_CHECK
  Site site_ = {};
  MULTIPEER_FN Site site() const { return site_; }
  MULTIPEER_FN void set_site(Site site) { site_ = site; }
#else
  MULTIPEER_FN Site site() const { return {}; }
  MULTIPEER_FN void set_site(Site) {}
#endif

  // The watch for work on what all spaces share, such as a queue. Such work must be finished even
  // if its space is aborted, so its waits end only with the transport. A space's timeout must not
  // fail the transport either: for a space, the network's own timeout is the deadline.
  MULTIPEER_FN Watch of_transport() const {
    RankState* transport = transport_state(rank);
    return {transport, transport == rank ? timeout_ns : timeout_ns | ~(kLenient | kHolds), peer};
  }

  // Whether the rank has not failed. It is cheap enough for every call, because it may read L1. It
  // sees the failures of this block, and any other that happens before it.
  MULTIPEER_FN bool healthy() const { return load_cached(&rank->failed) == 0; }

  // A barrier that returns the group's outcome. A thread that passes false has seen or set the
  // failure word, whose code never changes, so all threads return the same status.
  template <class Group>
  MULTIPEER_FN Status group_status(const Group& group, bool ok) const {
    return MULTIPEER_LIKELY(group.all(ok)) ? Code::ok : failure();
  }

  // Returns the rank's failure, or ok. It reads the abort word too, which is a trip to the host.
  MULTIPEER_FN Code check() const {
    if (abort_bits(rank) & kAbort) {
      fail(rank, Code::aborted, peer, {Wait::none, 0, 0, static_cast<uint64_t>(Code::aborted)});
    }
    return load_relaxed(&rank->failed) == 0 ? Code::ok : failure();
  }

  // Returns the status of a call on a rank that is known to have failed. Every failed call must end
  // here, because this is where it is held if its handle has kHolds.
  MULTIPEER_FN Code failure() const {
    const Code code = end_failed_call(rank, static_cast<uint32_t>(timeout_ns));
    MULTIPEER_ASSUME(code != Code::ok);
    return code;
  }
};

MULTIPEER_FN Watch watch_of(const HandleData& h, int32_t peer, Caller caller = nullptr) {
  Watch watch{h.state, h.timeout_ns, peer};
  watch.set_site(caller.in(h.kernel));
  return watch;
}

// A wait is reported to the host once it has lasted this long. Shorter waits write nothing there.
constexpr uint64_t kLongWaitNs = 10'000'000;

// Reports a long wait to the host, each time that the wait checks its deadline. The report's slot
// depends on the wait's age, so two waits that collide do not hide each other for long. This
// function is inlined and loads nothing, because a real call, or a search for a free slot, would
// cost the hot paths registers.
MULTIPEER_FN void report_long_wait(HostPage* page, int32_t peer, Awaited what, uint64_t waited_ns) {
  const uint32_t key = static_cast<uint32_t>(peer) << 8 | static_cast<uint32_t>(what.wait);
  const uint32_t checksum = (key * kChecksumFactor + what.index + 1) * kChecksumFactor;
  const uint32_t age = static_cast<uint32_t>(waited_ns >> kAgeShift);
  WaitReport* report = &page->wait_reports[checksum * (age | 1) / (~0u / kWaitReports + 1)];
  store_halves(&report->first, {uint64_t{key} << 32 | what.index, what.want});
  store_halves(&report->second, {what.seen, uint64_t{checksum} << 32 | age});
}

// The state of one thread's wait:
//
//   for (Spin spin; !poll();) {
//     if (!spin.again(watch, what)) return false;
//   }
//
// A wait that ends at once reads no clock. Its time counts from its first check of the deadline.
class Spin {
 public:
  MULTIPEER_FN bool again(const Watch& watch, Awaited what) {
    pause(polls_++);
    return !time_to_check() || check(watch, what);
  }

  // Checks the failure word, the abort word and the deadline now. Returns false if the wait must
  // end.
  MULTIPEER_FN bool check(const Watch& watch, Awaited what) {
    if (load_relaxed(&watch.rank->failed) != 0) return false;
    uint64_t now = now_ns();
    if (since_ == 0) since_ = now;
    const bool aborted = abort_bits(watch.rank) & kAbort;
    const uint64_t waited_ns = now < since_ ? 0 : now - since_;
    if (!aborted && waited_ns < watch.timeout_ns) {
      if (waited_ns >= kLongWaitNs)
        report_long_wait(transport_state(watch.rank)->host_page, watch.peer, what, waited_ns);
      return true;
    }
    fail(watch.rank, aborted ? Code::aborted : Code::timeout, watch.peer, what);
    return false;
  }

 private:
  uint32_t polls_ = 0;
  uint64_t since_ = 0;
};

}  // namespace multipeer::detail
