// Turns messages, puts, gets, signals and flushes for a network peer into requests on its queues.
// One thread calls each function. They are not inlined, so they cost mapped peers only a branch.
// Each returns false if the rank has failed.
#pragma once

#include <multipeer/detail/slot.cuh>

namespace multipeer::detail {

// Two words among the trial bytes, in the peer's inbox and in the outbox alike. A request that is
// made only for its ordering reads the first. Results and writes that no one needs land in the
// second.
constexpr uint32_t kFlushOffset = 64, kDiscardOffset = 72;

// Posts a request that this rank's proxy serves itself, and waits for it. Other threads may need
// its effect, so only the transport ends the wait. The caller's timeout may be far too short for a
// call to the peer, so the proxy applies the deadline of set-up in its place.
MULTIPEER_COLD bool ask_proxy(Watch watch, Queue* queue, Opcode opcode, Address about) {
  watch.timeout_ns |= ~(kLenient | kHolds);
  Batch batch(watch, *in_global(queue), 1);
  if (!batch.await_room()) return false;
  batch.add(Request::transfer(opcode, about, {}, 1), true);
  return batch.submit() && await_completion(watch.of_transport(), queue, batch.end());
}

// One channel to a queued peer. The outbox is a few hundred bytes of registered memory here, where
// results land. Addresses that are computed from it, even beyond those bytes, also serve to name
// places in the peer's inbox.
struct QueuePath {
  Watch watch;
  const Remote* remote;
  const char* outbox;
  uint32_t channel;

  // The queue that the table lists. Requests to the proxy itself always take this one.
  MULTIPEER_FN Queue& listed_queue() const {
    return *in_global(remote->queues + (remote->first_queue + channel) % remote->queue_count);
  }

  // The queue of the channel's requests to the peer. A pair that has a binding waits here, at its
  // first use, until the proxy has connected it. The word never changes after that, and the acquire
  // covers the queues that it leads to. If the wait fails, so has the transport, and it does not
  // matter which queue is returned.
  //
  // Channels that share their marks must share their queue, hence the two remainders.
  MULTIPEER_FN Queue& queue() const {
    if (remote->binding == nullptr) return listed_queue();
    uint64_t word = load_acquire(remote->binding);
    if (word == 0 && ask_proxy(watch, &listed_queue(), Opcode::bind, {}))
      word = load_acquire(remote->binding);
    if (word < kAlign) return listed_queue();
    const uint32_t count = word % kAlign;
    return *in_global(reinterpret_cast<Queue*>(word - count) +
                      channel % remote->queue_count % count);
  }
  MULTIPEER_FN FlushMarks& marks() const {
    return *in_global(remote->marks + channel % remote->queue_count);
  }
  // A word of the peer's state, which holds the Remote.
  template <class T>
  MULTIPEER_FN T* in_state(uint32_t offset) const {
    return reinterpret_cast<T*>(address(remote) - kRemoteOffset + offset);
  }
  MULTIPEER_FN size_t offset_of(const void* from_outbox) const {
    return address(from_outbox) - address(outbox);
  }
  MULTIPEER_FN Address in_inbox(const Queue& q, size_t offset) const {
    return {remote->inbox.remote + offset, remote->inbox.keys[q.rail].remote};
  }
  MULTIPEER_FN Address in_outbox(const Queue& q, size_t offset) const {
    return {address(outbox) + offset, remote->inbox.keys[q.rail].local};
  }
};

// Moves the counter at an offset of the peer's inbox. Each counter is only ever changed through one
// queue.
struct CounterStep {
  size_t offset;
  uint32_t from, to;
};

// Sets or adds to a 64-bit word at the peer: a signal or a flag. With no region, there is no
// update.
struct WordUpdate {
  const Region* region;
  size_t offset;
  uint64_t value;
  bool adds;
};

// Makes the requests that give the protocols their order. A queue itself promises little: writes
// land in any order, and only a read or an atomic is ordered behind the writes before it. No other
// code looks at a consumer's Promises.
class Ordering {
 public:
  MULTIPEER_FN Ordering(const QueuePath& path, const Queue& q)
      : path_(path), q_(q), promises_(path.remote->promises) {}

  // A read of the peer's memory, which completes only when the earlier writes are visible there.
  MULTIPEER_FN Request flush() const {
    return Request::transfer(Opcode::read, path_.in_inbox(q_, kFlushOffset), discard(), 8);
  }

  // Moves a counter after the earlier writes have landed. Unless the consumer keeps order, that
  // takes an atomic: a write could pass the data, or pass another write to the counter and be
  // undone by it.
  MULTIPEER_FN Request advance(CounterStep a) const {
    const Address word = path_.in_inbox(q_, a.offset);
    if (promises_.keeps_order) return Request::write_word(word, a.to, sizeof(a.to));
    return Request::atomic(Opcode::fetch_add, word, discard(), a.to - a.from);
  }

  MULTIPEER_FN uint32_t requests_for(const WordUpdate& update) const {
    return update.adds || promises_.keeps_order ? 1 : 2;
  }

  // Changes a word after the earlier writes and atomics have landed. An add is an atomic. No atomic
  // can set a word whose value is unknown, so a set is a flush followed by a write that is fenced
  // behind it.
  MULTIPEER_FN void add_update(Batch& batch, const WordUpdate& update) const {
    const Address word{update.region->remote + update.offset, update.region->keys[q_.rail].remote};
    const Request set = Request::write_word(word, update.value, sizeof(update.value));
    if (requests_for(update) == 2) batch.add(flush());
    batch.add(update.adds ? Request::atomic(Opcode::fetch_add, word, discard(), update.value)
              : promises_.keeps_order ? set
                                      : set.fenced());
  }

  // Adds kFenceRequests requests, after which all others follow the earlier writes and atomics. The
  // read ends only when those have landed, and nothing starts before the fenced write does.
  static constexpr uint32_t kFenceRequests = 2;
  MULTIPEER_FN void add_fence(Batch& batch) const {
    batch.add(flush());
    batch.add(Request::write_word(path_.in_inbox(q_, kDiscardOffset), 0, 8).fenced());
  }

  // Whether a write of one value follows the earlier writes and atomics even with no such fence.
  MULTIPEER_FN static bool orders_values(const QueuePath& path) {
    return path.remote->promises.keeps_order;
  }

  // Whether the completion of a read or an atomic may be visible before its result. They take
  // different ways: the completion goes to the host's memory, and the result to the GPU's.
  MULTIPEER_FN bool results_lag() const { return !promises_.shows_results; }
  MULTIPEER_FN static bool results_lag(const QueuePath& path) {
    return !path.remote->promises.shows_results;
  }

  // A write that completes only when the results of earlier reads and atomics are visible. Its
  // fence makes the NIC store those results first. The NIC must then fetch the write's source from
  // the GPU, and a GPU answers such a read only once the earlier stores are visible in it.
  MULTIPEER_FN Request flush_results() const {
    return Request::transfer(Opcode::write, path_.in_inbox(q_, kDiscardOffset),
                             path_.in_outbox(q_, kFlushOffset), 8)
        .fenced();
  }

 private:
  MULTIPEER_FN Address discard() const { return path_.in_outbox(q_, kDiscardOffset); }

  const QueuePath& path_;
  const Queue& q_;
  const Promises promises_;
};

// Moves a counter in the peer's inbox, after the channel's earlier writes.
MULTIPEER_OUTLINE bool advance_counter(QueuePath path, CounterStep step) {
  Queue& q = path.queue();
  Batch batch(path.watch, q, 1);
  if (!batch.await_room()) return false;
  batch.add(Ordering(path, q).advance(step));
  return batch.submit();
}

// Posts a write and then moves a counter. Returns the mark at which both are complete, or 0 if the
// rank has failed.
MULTIPEER_FN uint64_t write_and_count(const QueuePath& path, const Request& write,
                                      CounterStep step) {
  Queue& q = path.queue();
  Batch batch(path.watch, q, 2);
  if (!batch.await_room()) return 0;
  batch.add(write);
  batch.add(Ordering(path, q).advance(step));
  return batch.submit() ? batch.end() : 0;
}

// Asks this rank's proxy for bytes of a ring that it holds. The result is as for write_and_count.
MULTIPEER_COLD uint64_t post_fetch(QueuePath path, Address ring, Address slot, uint32_t bytes) {
  Batch batch(path.watch, path.listed_queue(), 1);
  if (!batch.await_room()) return 0;
  batch.add(Request::transfer(Opcode::fetch, ring, slot, bytes), true);
  return batch.submit() ? batch.end() : 0;
}

// A put or a get, or nothing if it has no bytes.
struct Transfer {
  Opcode opcode;
  bool blocks;  // whether the call waits until the local buffer is free (put) or filled (get)
  const char* local;
  const Region *local_region, *remote_region;
  size_t remote_offset, bytes;
};

// Posts a transfer and then an update, with one doorbell for both.
//
// It takes the two by reference, which keeps them in memory. A kernel that can reach this code has
// only the registers that it leaves, even toward mapped peers, and by value they would cost 20.
MULTIPEER_OUTLINE bool post(QueuePath path, const Transfer& t, const WordUpdate& update) {
  Queue& q = path.queue();
  const Ordering ordering(path, q);
  const bool inlined = t.opcode == Opcode::write && t.bytes <= kMaxInlineBytes;
  for (size_t at = 0;; at += kMaxRequestBytes) {
    const uint32_t bytes = static_cast<uint32_t>(least<size_t>(t.bytes - at, kMaxRequestBytes));
    const bool last = at + bytes == t.bytes;
    const bool awaits = last && bytes != 0 && t.blocks && !inlined;
    const bool lags = bytes != 0 && t.opcode == Opcode::read && ordering.results_lag();
    const uint32_t updates = last && update.region ? ordering.requests_for(update) : 0;
    if (bytes == 0 && updates == 0) return true;

    Batch batch(path.watch, q, (bytes != 0) + (awaits && lags) + updates);
    if (!batch.await_room()) return false;
    if (bytes != 0) {
      const Address remote{t.remote_region->remote + t.remote_offset + at,
                           t.remote_region->keys[q.rail].remote};
      const Address local{address(t.local + at), t.local_region->keys[q.rail].local};
      batch.add(inlined ? Request::write_inline(remote, t.local, bytes).loose_if(q.shared)
                        : Request::transfer(t.opcode, remote, local, bytes),
                awaits && !lags);
    }
    if (awaits && lags) batch.add(ordering.flush_results(), true);
    if (updates != 0) ordering.add_update(batch, update);
    if (!batch.submit()) return false;
    if (!last) continue;
    FlushMarks& marks = path.marks();
    max_local(&marks.unflushed, batch.end());
    if (lags && !awaits) max_local(&marks.results_unflushed, batch.end());
    return !awaits || await_completion(path.watch, &q, batch.end() - updates);
  }
}

// Starts a flush, for which finish_flush waits. A write's completion says only that its source may
// be reused, so a flush posts a read on each queue that has had one-sided requests since its last
// flush. If gets are among them, and their results may lag, it posts flush_results too.
MULTIPEER_OUTLINE bool start_flush(QueuePath path) {
  for (path.channel = 0; path.channel < path.remote->queue_count; ++path.channel) {
    FlushMarks& marks = path.marks();
    const bool flushes = load_local(&marks.flushing) < load_local(&marks.unflushed);
    const bool flushes_results =
        Ordering::results_lag(path) &&
        load_local(&marks.results_flushing) < load_local(&marks.results_unflushed);
    if (!flushes && !flushes_results) continue;
    Queue& q = path.queue();  // only now, so that a flush connects no pair
    const Ordering ordering(path, q);
    Batch batch(path.watch, q, flushes_results + 1);
    if (!batch.await_room()) return false;
    if (flushes_results) batch.add(ordering.flush_results());
    batch.add(ordering.flush(), true);
    if (!batch.submit()) return false;
    max_local(&marks.flushing, batch.end());
    if (flushes_results) max_local(&marks.results_flushing, batch.end());
  }
  return true;
}

MULTIPEER_OUTLINE bool finish_flush(QueuePath path) {
  for (path.channel = 0; path.channel < path.remote->queue_count; ++path.channel) {
    FlushMarks& marks = path.marks();
    uint64_t mark = load_local(&marks.flushing);
    if (Ordering::results_lag(path)) {
      if (const uint64_t later = load_local(&marks.results_flushing); later > mark) mark = later;
    }
    if (mark != 0 && !await_completion(path.watch, &path.queue(), mark)) return false;
  }
  return true;
}

// Like post, but it keeps the adds to a signal atomic. A NIC's atomics are atomic only with its
// own, so all adds must go by rail 0, which the first queue uses. For a channel on another rail, a
// flush before the add and one after it keep the add in the channel's order.
MULTIPEER_OUTLINE bool post_in_order(QueuePath path, const Transfer& transfer,
                                     const WordUpdate& update) {
  if (!update.adds || path.listed_queue().rail == 0) return post(path, transfer, update);
  if (!post(path, transfer, {}) || !start_flush(path) || !finish_flush(path)) return false;
  path.channel = 0;
  return post(path, {}, update) && start_flush(path) && finish_flush(path);
}

}  // namespace multipeer::detail
