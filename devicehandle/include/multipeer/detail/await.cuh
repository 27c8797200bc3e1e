// One thread's wait for a word that a peer writes.
#pragma once

#include <multipeer/detail/watch.cuh>

namespace multipeer::detail {

template <class T>
struct Seen {
  T value;
  uint32_t ok;  // a bool would cost the callers' hot paths its conversions
};

// Sleeps between the polls of a wait that has lasted longer than a few round trips. Polls of one
// cache line of host memory are served one at a time, and they delay the proxy's copies. The sleep
// ends early when it is time to check the deadline.
MULTIPEER_FN void back_off(uint64_t since_ns) {
  constexpr uint64_t kEagerNs = 50'000, kLongestNs = 32'000;
  const uint64_t now = now_ns(), from = since_ns + kEagerNs;
  if (now <= from) return;
  const uint64_t until = now + least((now - from) / 4, kLongestNs);
  while (!time_to_check() && now_ns() < until) sleep_briefly();
}

// The rest of a wait, which also checks the deadline and the abort word.
template <class T, class Met>
MULTIPEER_COLD Seen<T> await_with_deadline(Watch watch, Awaited what, const T* word, Met met,
                                           bool backs_off) {
  const uint64_t since_ns = now_ns();
  Spin spin;
  // The caller's loop ended because it was time to check. That moment may be over by now, so check
  // without asking the clock again: a run of short waits must not miss an abort.
  for (bool alive = backs_off || spin.check(watch, what); alive; alive = spin.again(watch, what)) {
    const T seen = load_acquire(word);
    if (met(seen, static_cast<T>(what.want))) return {seen, true};
    what.seen = seen;
    if (backs_off) back_off(since_ns);
  }
  return {static_cast<T>(what.seen), false};
}

// Waits, with acquire order, until `met(word, want)`, and leaves the word's value in `seen`.
// Returns false if the rank has failed. Set `backs_off` if the word is in host memory, where other
// groups may poll the same cache line.
//
// The first loop is kept as tight as possible. It reads the clock before the word, because no
// instruction that follows an acquire can overlap with it.
template <class T, class Met>
MULTIPEER_FN bool await_word(const Watch& watch, Wait wait, uint32_t index, const T* word, Met met,
                             T want, T& seen, bool backs_off) {
  for (bool due = backs_off; !due;) {
    due = time_to_check();
    seen = load_acquire(word);
    if (MULTIPEER_LIKELY(met(seen, want))) return true;
  }
  const Seen<T> last = await_with_deadline(watch, {wait, index, want, backs_off ? T{0} : seen},
                                           word, met, backs_off);
  seen = last.value;
  return last.ok;
}

struct Reaches {
  template <class T>
  MULTIPEER_FN bool operator()(T counter, T mark) const {
    return reached(counter, mark);
  }
};

// Waits in the same way until a counter, which may wrap, reaches `want`.
template <class T>
MULTIPEER_FN bool await_counter(const Watch& watch, Wait wait, uint32_t index, const T* counter,
                                T want, T& seen, bool backs_off = false) {
  return await_word(watch, wait, index, counter, Reaches{}, want, seen, backs_off);
}

}  // namespace multipeer::detail
