// Atomics on a word of a window. The atomics of a GPU, of a NIC and of a proxy are not atomic with
// each other, so only one of them, the rank's executor, carries out those on a rank's memory.
#pragma once

#include <multipeer/detail/visit.cuh>

namespace multipeer::detail {

// One atomic. Its values have no more bytes than its word.
struct Atomic {
  enum Kind { kAdd, kAnd, kOr, kXor, kSwap, kCompareSwap } kind;  // the first as in AtomicOp
  uint64_t operand, expected;
  uint32_t bytes = 8;

  MULTIPEER_FN uint64_t mask() const { return bytes == 8 ? ~uint64_t{0} : 0xffffffff; }

  // Returns what it makes of a word.
  MULTIPEER_FN uint64_t applied_to(uint64_t old) const {
    return kind == kAdd                       ? (old + operand) & mask()
           : kind == kAnd                     ? old & operand
           : kind == kOr                      ? old | operand
           : kind == kXor                     ? old ^ operand
           : kind == kSwap || old == expected ? operand
                                              : old;
  }

  // Whether one request can carry it out. A NIC can only add to and compare-swap 8 bytes.
  MULTIPEER_FN bool is_one_request(const QueuePath& path) const {
    return (bytes == 8 && (kind == kAdd || kind == kCompareSwap)) || path.remote->every_atomic;
  }

  MULTIPEER_FN Request request(Address word, Address result) const {
    const Opcode opcode = kind == kAdd ? Opcode::fetch_add
                          : kind == kCompareSwap
                              ? Opcode::compare_swap
                              : Opcode{static_cast<uint32_t>(Opcode::band) + (kind - kAnd)};
    return Request::atomic(opcode, word, result, operand, expected, bytes);
  }
};

// The result of a queued atomic, or of a read of one value, lands in one of 32 words of the outbox,
// which nothing else uses. A thread reserves word i by setting bit i of a lock word in the peer's
// state.
constexpr uint32_t kResultsOffset = kTrialBytes, kResultLockOffset = 4;

// One thread's hold on such a word. After a failure the word stays reserved, since a result may
// still land there.
class ResultWord {
 public:
  MULTIPEER_FN explicit ResultWord(const QueuePath& path) : path_(path) {}

  MULTIPEER_FN bool take() {
    for (Spin spin; (slot_ = claim_bit(locks())) < 0;) {
      if (!spin.again(path_.watch, {Wait::queue_turn, path_.listed_queue().number, 0, 0}))
        return false;
    }
    return true;
  }

  // Posts the request `make(queue, result)`, and waits until its result is visible. That is in the
  // low bytes of `value`.
  template <class Make>
  MULTIPEER_FN bool fetch(const Make& make, uint64_t& value) const {
    Queue& q = path_.queue();
    const size_t result = kResultsOffset + 8 * slot_;
    const Ordering ordering(path_, q);
    const bool lags = ordering.results_lag();
    Batch batch(path_.watch, q, 1 + lags);
    if (!batch.await_room()) return false;
    batch.add(make(q, path_.in_outbox(q, result)), !lags);
    if (lags) batch.add(ordering.flush_results(), true);
    if (!batch.submit() || !await_completion(path_.watch, &q, batch.end())) return false;
    value = load_acquire(reinterpret_cast<const uint64_t*>(path_.outbox + result));
    return true;
  }

  MULTIPEER_FN void give_back() const { release_bit(locks(), slot_); }

 private:
  MULTIPEER_FN uint32_t* locks() const { return path_.in_state<uint32_t>(kResultLockOffset); }

  const QueuePath& path_;
  int32_t slot_ = -1;
};

// Carries out an atomic that is one request.
MULTIPEER_COLD Seen<uint64_t> apply_by_request(QueuePath path, Address word, Atomic a) {
  ResultWord result(path);
  uint64_t old;
  const auto make = [&](const Queue&, Address to) { return a.request(word, to); };
  if (!result.take() || !result.fetch(make, old)) return {0, false};
  result.give_back();
  return {old & a.mask(), true};
}

// Carries out any other on 8 bytes as a loop of compare-swaps. The loop repeats only when another
// caller has changed the word, so some caller always progresses. It also ends once it has read a
// value that the atomic would not change: the atomic then took effect at that read.
MULTIPEER_COLD Seen<uint64_t> apply_by_loop(QueuePath path, Address word, Atomic a) {
  ResultWord result(path);
  if (!result.take()) return {0, false};
  uint64_t guess = 0, old;
  const auto make = [&](const Queue&, Address to) {
    return Request::atomic(Opcode::compare_swap, word, to, a.applied_to(guess), guess);
  };
  for (Spin spin;; guess = old) {
    if (!result.fetch(make, old)) return {0, false};
    if (old == guess || a.applied_to(old) == old) break;
    if (!spin.again(path.watch, {Wait::queue_turn, path.listed_queue().number, 0, 0}))
      return {0, false};
  }
  result.give_back();
  return {old, true};
}

// Carries out one on 4 bytes as a read and a write, under a lock at the peer. A NIC's own atomic
// would rewrite the 4 bytes next to the word, and undo a store to them.
//
// The word's place in its page picks the lock, so all ranks agree on it through any window. A lock
// counts the tickets drawn in its high half, and those served in its low half. The add that serves
// a ticket follows the write, as any atomic does, so the next holder reads what was written.
// A holder waits only for the NIC, and goes on even if its space is aborted.
MULTIPEER_COLD Seen<uint64_t> apply_under_lock(QueuePath path, Address word, Atomic a) {
  constexpr uint64_t kQuickestTurnNs = 4000;
  const Locks& locks = path.remote->locks;
  const Address lock{locks.address + word.at / 4 % Locks::kCount * 8, locks.key};
  ResultWord result(path);
  uint64_t found;
  const auto fetch = [&](Opcode opcode, Address at, uint64_t operand = 0) {
    const auto make = [&](const Queue&, Address to) {
      return opcode == Opcode::read ? Request::transfer(opcode, at, to, 4)
                                    : Request::atomic(opcode, at, to, operand);
    };
    return result.fetch(make, found);
  };
  if (!result.take() || !fetch(Opcode::fetch_add, lock, uint64_t{1} << 32)) return {0, false};
  const uint32_t ticket = found >> 32;
  for (Spin spin; const uint32_t ahead = ticket - static_cast<uint32_t>(found);) {
    // Polls that cannot succeed yet would only slow the holder down.
    const uint64_t until = now_ns() + (ahead - 1) * kQuickestTurnNs;
    do {
      if (!spin.again(path.watch, {Wait::queue_turn, path.listed_queue().number, 0, ahead}))
        return {0, false};
    } while (now_ns() < until);
    if (!fetch(Opcode::read, lock)) return {0, false};
  }
  if (!fetch(Opcode::read, word)) return {0, false};
  const uint64_t old = found & a.mask();
  if (a.applied_to(old) != old) {
    Batch batch(path.watch, path.queue(), 1);
    if (!batch.await_room()) return {0, false};
    batch.add(Request::write_word(word, a.applied_to(old), 4));
    if (!batch.submit()) return {0, false};
  }
  const uint64_t step = uint64_t{ticket + 1} - ticket;  // it has no carry when the count wraps
  if (!fetch(Opcode::fetch_add, lock, step)) return {0, false};
  result.give_back();
  return {old, true};
}

MULTIPEER_FN Seen<uint64_t> apply_by_queue(const QueuePath& path, Address word, Atomic a) {
  if (a.is_one_request(path)) return apply_by_request(path, word, a);
  return a.bytes == 8 ? apply_by_loop(path, word, a) : apply_under_lock(path, word, a);
}

// Carries out an atomic with a GPU's own instruction, and with no order.
template <class T>
MULTIPEER_FN T apply_mapped(T* word, Atomic a) {
  return a.kind == Atomic::kCompareSwap
             ? update_if(word, static_cast<T>(a.expected), static_cast<T>(a.operand))
             : fetch_update(static_cast<AtomicOp>(a.kind), word, static_cast<T>(a.operand));
}

// The link to the executor of a link's peer. It is not queued if that is the GPUs.
MULTIPEER_FN Link executor_of(const Link& link) {
  Link executor = link;
  executor.watch = link.watch.of_transport();  // all spaces share the words for results
  executor.entry = link.atomic_peers ? link.atomic_peers[link.watch.peer] : PeerEntry{};
  return executor;
}

// Carries out an atomic at an offset in a part, through its rank's executor. If that is the GPUs
// but the part is not mapped, the queue that stands in for the mapping may reach it.
MULTIPEER_FN Code apply_to_part(const Link& link, const Part& part, size_t offset, Atomic a,
                                uint64_t& old) {
  Link executor = executor_of(link);
  if (!executor.entry.queued) {
    if (MULTIPEER_LIKELY(part.mapped)) {
      uint64_t* word = reinterpret_cast<uint64_t*>(part.mapped + offset);
      old = a.bytes == 4                     ? apply_mapped(reinterpret_cast<uint32_t*>(word), a)
            : a.kind == Atomic::kAdd         ? fetch_add(word, a.operand)
            : a.kind == Atomic::kSwap        ? exchange(word, a.operand)
            : a.kind == Atomic::kCompareSwap ? compare_swap(word, a.expected, a.operand)
                                             : apply_mapped(word, a);
      return Code::ok;
    }
    if (part.stand_in) executor.entry = *part.stand_in;
  }
  const Region& region = part.atomic_region;
  if (region.remote == 0)  // the rank has no part, or no executor that this one can reach
    return part.bytes == 0 ? Code::bad_window : Code::unconnected;
  const Seen<uint64_t> result =
      apply_by_queue(executor.queue_path(), {region.remote + offset, region.keys[0].remote}, a);
  old = result.value;
  return result.ok ? Code::ok : Code::aborted;
}

// Carries out an atomic on the peer's part of a window. It is done on return, so of a visit it
// needs only the gate.
MULTIPEER_FN Code apply_atomic(const Link& link, const WindowData& w, size_t offset, Atomic a,
                               uint64_t& old) {
  const int32_t peer = link.watch.peer;
  if (link.status != Code::ok) return link.status;
  if (offset % a.bytes != 0 ||
      !(MULTIPEER_LIKELY(holds_plainly(w, link.watch.rank, offset, a.bytes)) ||
        (owns(w, link.watch.rank) && fits(bytes_at(w, peer), offset, a.bytes))))
    return Code::bad_window;
  const bool opened = form_of(w) == Form::opened;
  if (opened && !enter_gate(opened_part(w)->gate, opened_part(w)->generation))
    return Code::withdrawn;
  if (!link.entry.queued) check_registered_buffer(link, w);
  const Code code = link.watch.healthy()
                        ? apply_to_part(link, w.parts[opened ? 0 : peer], w.offset + offset, a, old)
                        : Code::aborted;
  if (opened) leave_gate(opened_part(w)->gate);
  return code == Code::aborted ? link.watch.failure() : code;
}

// Refuses an atomic. The text has places for the offset and for the size of the peer's part.
MULTIPEER_FN Code refuse_atomic(const Link& link, Code why, const char* text, const WindowData& w,
                                size_t offset) {
  if (why == Code::unconnected && link.status == Code::ok) {
    text =
        "atomic at offset {} of a window at {peer}; "
        "that rank has no executor of atomics, and AtomicExecutor on the host says why, "
        "or its part cannot be mapped, and the word must go in a window from NewWindow";
  }
  return refuse(link.watch, why, text, offset, bytes_to_report(link, w));
}

}  // namespace multipeer::detail
