// A queue pair's send ring and completions, for any number of threads at once. The consumer is an
// mlx5 NIC or a proxy; the Go package internal/layout states what it must do.
#pragma once

#include <multipeer/detail/request.cuh>
#include <multipeer/detail/watch.cuh>

namespace multipeer::detail {

// An entry of the completion queue, as read once.
struct Completion {
  const uint64_t* entry;
  uint64_t tail;  // the request's index (two bytes), a signature, then opcode and owner bit
  bool odd_lap;

  // The acquire makes visible what the consumer wrote before the entry's last word.
  MULTIPEER_FN Completion(const Queue& q, uint32_t number)
      : entry(q.completions + (number & (q.completion_depth - 1)) * 8),
        tail(big_endian(load_acquire(entry + 7))),
        odd_lap(number & q.completion_depth) {}

  MULTIPEER_FN uint32_t opcode() const { return tail >> 4 & 15; }
  MULTIPEER_FN bool has_come() const { return opcode() != 15 && (tail & 1) == odd_lap; }
  MULTIPEER_FN bool succeeded() const { return has_come() && opcode() == 0; }
  MULTIPEER_FN uint64_t syndrome() const { return entry[6] >> 56; }
  // The peer of a request that has failed on a shared queue.
  MULTIPEER_FN int32_t peer() const { return static_cast<int32_t>(entry[4]); }

  // Returns how many requests are complete. The entry has only 16 bits of that count, so the rest
  // comes from an earlier count.
  MULTIPEER_FN uint64_t count_after(uint64_t earlier) const {
    return earlier + static_cast<uint16_t>((tail >> 16) + 1 - earlier);
  }
};

// Takes the completions that have come, until `mark` requests are complete. Returns false if a
// request has failed. The caller holds the queue's poll lock.
//
// Reading an entry is a trip to host memory, so a backlog is taken in strides. Skipping entries
// hides no error, because no request succeeds after one that has failed. The release of `completed`
// passes what this thread has acquired on to the threads that wait.
//
// A batch rings the doorbell before it is published, so `completed` can be ahead of `published`,
// and the backlog can be negative.
MULTIPEER_FN bool take_completions(const Watch& watch, Queue& q, uint64_t mark) {
  const uint64_t before = load_local(&q.completed);
  const int64_t backlog = static_cast<int64_t>(load_local(&q.published) - before);
  uint64_t completed = before;
  for (uint32_t stride = backlog < 16 ? 1 : static_cast<uint32_t>(backlog / 4);
       stride && !reached(completed, mark);) {
    const Completion completion(q, q.polled + stride - 1);
    if (completion.succeeded()) {
      completed = completion.count_after(completed);
      q.polled += stride;
    } else if (stride == 1 && completion.has_come()) {
      fail(watch.rank, Code::network, q.shared ? completion.peer() : watch.peer,
           {Wait::completion, q.number, completion.count_after(completed) - 1,
            completion.syndrome()});
      return false;
    } else {
      stride /= 2;
    }
  }
  if (completed == before) return true;
  store_relaxed(q.completion_record, big_endian(q.polled & 0xffffff));
  release_local(&q.completed, completed);
  return true;
}

// Waits until the first `mark` requests are complete. One of the waiting threads polls for all.
MULTIPEER_COLD bool await_completion(Watch watch, Queue* queue, uint64_t mark) {
  Queue& q = *in_global(queue);
  for (Spin spin; !reached(acquire_local(&q.completed), mark);) {
    if (claim(&q.poll_lock, 1)) {
      // After an error the lock stays held, and the failure word ends the others' waits.
      if (!take_completions(watch, q, mark)) return false;
      unlock(&q.poll_lock, 0);
    }
    const uint64_t seen = load_local(&q.completed);
    if (!reached(seen, mark) && !spin.again(watch, {Wait::completion, q.number, mark, seen})) {
      return false;
    }
  }
  return true;
}

// Takes those that have come, unless another thread is doing so. A later wait then has no trip to
// the host to make.
MULTIPEER_COLD void take_completions_early(Watch watch, Queue* queue) {
  Queue& q = *in_global(queue);
  if (claim(&q.poll_lock, 1) && take_completions(watch, q, load_local(&q.published)))
    unlock(&q.poll_lock, 0);
}

// Consecutive requests from one thread, which fill at most half of the ring:
//
//   Batch batch(watch, queue, 2);
//   if (!batch.await_room()) return false;
//   batch.add(...), batch.add(...);
//   return batch.submit();
//
// Threads of a warp that do so together share one reservation and one doorbell, which the last of
// them makes. So between these calls a thread must not wait for anything else, or leave.
//
// The last request in each half of the ring asks for a completion, and its batch always rings the
// doorbell. So the completion that frees a batch's slots never depends on that batch or on a later
// one. The last request of every batch asks for a completion too, by which the host can tell when a
// NIC has drained the queue.
class Batch {
 public:
  MULTIPEER_FN Batch(const Watch& watch, Queue& queue, uint32_t count)
      : watch_(watch.of_transport()),
        q_(queue),
        threads_(address(&queue) ^ uint64_t{count} << 48, queue.depth / 2 / count),
        count_(count),
        end_(
            threads_.from_last(threads_.is_last() ? fetch_add_local(&queue.reserved, total()) : 0) +
            (threads_.rank() + 1) * count) {}

  // This thread's requests are complete when Queue::completed reaches this mark.
  MULTIPEER_FN uint64_t end() const { return end_; }

  MULTIPEER_FN bool await_room() const {
    const uint64_t mark = end_ - q_.depth;
    return threads_.any(threads_.is_last() && (reached(acquire_local(&q_.completed), mark) ||
                                               await_completion(watch_, &q_, mark)));
  }

  // A request that someone will wait for must be `awaited`.
  MULTIPEER_FN void add(const Request& request, bool awaited = false) {
    const uint64_t index = end_ - count_ + added_++;
    const bool urgent = awaited || ((index + 1) & (q_.depth / 2 - 1)) == 0;
    Vector* block = in_global(q_.ring) + (index & (q_.depth - 1)) * kRequestSegments;
    last_word_ =
        request.encode(block, index, q_.number, urgent || (index + 1 == end_ && threads_.is_last()),
                       q_.shared ? watch_.peer : 0);
    urgent_ |= urgent;
  }

  // The first vote is a barrier, which puts the other threads' requests and data before the last
  // one's release.
  MULTIPEER_FN bool submit() const {
    const bool urgent = threads_.any(urgent_);
    return threads_.any(threads_.is_last() && publish(urgent));
  }

 private:
  MULTIPEER_FN uint32_t total() const { return threads_.size() * count_; }

  // Publishes the batch, after all batches that were reserved before it. If another has been
  // reserved since, and no request here is urgent, the later batch's doorbell serves both. A shared
  // queue always rings, because the host drains one space while another's batch may be waiting.
  //
  // Each batch acquires `published` from the one before. So the release store to the doorbell
  // record covers the requests and the data of every batch up to this one. The doorbell's own
  // release keeps it behind that store, and behind the queue's earlier doorbells. Other queues may
  // share the doorbell register with no lock: a doorbell is one store, which names its queue and
  // reaches the NIC whole.
  MULTIPEER_FN bool publish(bool urgent) const {
    const uint64_t first = end_ - total();
    for (Spin spin;;) {
      const uint64_t published = acquire_local(&q_.published);
      if (published == first) break;
      if (!spin.again(watch_, {Wait::queue_turn, q_.number, first, published})) return false;
    }
    if (urgent || q_.shared || load_local(&q_.reserved) == end_) {
      store_release(q_.record + 1, big_endian(static_cast<uint32_t>(end_ & 0xffff)));
      if (q_.doorbell) release_to_register(q_.doorbell, last_word_);
    }
    release_local(&q_.published, end_);
    return true;
  }

  const Watch watch_;  // the transport's: a batch that is reserved and never published blocks all
  Queue& q_;
  const Companions threads_;
  const uint32_t count_;
  const uint64_t end_;
  uint64_t last_word_ = 0;
  uint32_t added_ = 0;
  bool urgent_ = false;
};

}  // namespace multipeer::detail
