// What one thread asks of a network peer, as requests on a queue. These functions stay out of line,
// so that they cost mapped peers a branch and no more. Each returns false if the rank has failed.
#pragma once

#include <multipeer/detail/queue.cuh>

namespace multipeer::detail {

// Words among the trial bytes: one that flushes read, and one for results that no one wants.
constexpr uint32_t kFlushOffset = 64, kDiscardOffset = 72;

// One channel to a queued peer. Offsets count from the start of the peer's inbox and of its mirror.
struct Wire {
  Watch watch;
  const Remote* remote;
  const char* mirror;
  uint32_t channel;

  MULTIPEER_FN Queue& queue() const {
    return *in_global(remote->queues + channel % remote->queue_count);
  }
  MULTIPEER_FN size_t offset_of(const void* mirrored) const {
    return address(mirrored) - address(mirror);
  }
  MULTIPEER_FN Address there(const Queue& q, size_t offset) const {
    return {remote->inbox.remote + offset, remote->inbox.keys[q.rail].remote};
  }
  MULTIPEER_FN Address here(const Queue& q, size_t offset) const {
    return {address(mirror) + offset, remote->inbox.keys[q.rail].local};
  }
};

// A stretch of a ring in the mirror. It may run over the ring's end.
struct Stretch {
  const void* ring;
  uint32_t ring_bytes, start, bytes;
};

// Copies a stretch to the peer's inbox, and then sets a counter there.
MULTIPEER_OUTLINE bool ship(Wire wire, Stretch stretch, const uint32_t* counter, uint32_t value) {
  Queue& q = wire.queue();
  const uint32_t before_end = least(stretch.bytes, stretch.ring_bytes - stretch.start);
  const uint32_t wrapped = stretch.bytes - before_end;
  Batch batch(wire.watch, q, (before_end != 0) + (wrapped != 0) + 1);
  if (!batch.await_room()) return false;
  const auto copy = [&](size_t at, uint32_t bytes) {
    if (bytes == 0) return;
    batch.add(Request::transfer(Opcode::write, wire.there(q, at), wire.here(q, at), bytes));
  };
  copy(wire.offset_of(stretch.ring) + stretch.start, before_end);
  copy(wire.offset_of(stretch.ring), wrapped);
  batch.add(Request::write_word(wire.there(q, wire.offset_of(counter)), value, sizeof(value)));
  return batch.submit();
}

// A put or a get, or nothing if it has no bytes.
struct Transfer {
  Opcode opcode;
  bool blocks;  // until the local buffer is free, or filled
  const char* local;
  const Region *local_region, *remote_region;
  size_t remote_offset, bytes;
};

// A change to a word of the peer's, or nothing if it has no region.
struct Notice {
  const Region* region;
  size_t offset;
  uint64_t value;
  bool adds;
};

MULTIPEER_FN Request request_for(const Wire& wire, const Queue& q, const Notice& notice) {
  const Address word{notice.region->remote + notice.offset, notice.region->keys[q.rail].remote};
  if (!notice.adds) return Request::write_word(word, notice.value, sizeof(notice.value));
  return Request::atomic(Opcode::fetch_add, word, wire.here(q, kDiscardOffset), notice.value);
}

// Posts a transfer and then a notice, with one doorbell for both.
MULTIPEER_OUTLINE bool post(Wire wire, Transfer t, Notice notice) {
  Queue& q = wire.queue();
  const bool inlined = t.opcode == Opcode::write && t.bytes <= kMaxInlineBytes;
  for (size_t at = 0;; at += kMaxRequestBytes) {
    const uint32_t bytes = static_cast<uint32_t>(least<size_t>(t.bytes - at, kMaxRequestBytes));
    const bool last = at + bytes == t.bytes;
    const bool notifies = last && notice.region,
               awaits = last && bytes != 0 && t.blocks && !inlined;
    if (bytes == 0 && !notifies) return true;

    Batch batch(wire.watch, q, (bytes != 0) + notifies);
    if (!batch.await_room()) return false;
    if (bytes != 0) {
      const Address remote{t.remote_region->remote + t.remote_offset + at,
                           t.remote_region->keys[q.rail].remote};
      const Address local{address(t.local + at), t.local_region->keys[q.rail].local};
      batch.add(inlined ? Request::write_inline(remote, t.local, bytes)
                        : Request::transfer(t.opcode, remote, local, bytes),
                awaits);
    }
    if (notifies) batch.add(request_for(wire, q, notice));
    if (!batch.submit()) return false;
    if (!last) continue;
    max_local(&q.unflushed, batch.end());
    return !awaits || await_completion(wire.watch, &q, batch.end() - notifies);
  }
}

// A write's completion says only that its source is free. A read, though, looks at the peer's
// memory only after the queue's earlier writes are visible there. So a flush posts a read on each
// queue that has one-sided requests since its last.
MULTIPEER_OUTLINE bool start_flush(Wire wire) {
  for (wire.channel = 0; wire.channel < wire.remote->queue_count; ++wire.channel) {
    Queue& q = wire.queue();
    if (load_local(&q.flushing) >= load_local(&q.unflushed)) continue;
    Batch batch(wire.watch, q, 1);
    if (!batch.await_room()) return false;
    batch.add(Request::transfer(Opcode::read, wire.there(q, kFlushOffset),
                                wire.here(q, kDiscardOffset), 8),
              true);
    if (!batch.submit()) return false;
    max_local(&q.flushing, batch.end());
  }
  return true;
}

MULTIPEER_OUTLINE bool finish_flush(Wire wire) {
  for (wire.channel = 0; wire.channel < wire.remote->queue_count; ++wire.channel) {
    Queue& q = wire.queue();
    if (!await_completion(wire.watch, &q, load_local(&q.flushing))) return false;
  }
  return true;
}

// A NIC's atomics are atomic only among its own, so all of a link's go by the first queue. From a
// channel on another pair of NICs, waits before and after keep them in the channel's order.
MULTIPEER_OUTLINE bool post_in_order(Wire wire, Transfer transfer, Notice notice) {
  if (!notice.adds || wire.queue().rail == 0) return post(wire, transfer, notice);
  if (!post(wire, transfer, {}) || !start_flush(wire) || !finish_flush(wire)) return false;
  wire.channel = 0;
  return post(wire, {}, notice) && start_flush(wire) && finish_flush(wire);
}

}  // namespace multipeer::detail
