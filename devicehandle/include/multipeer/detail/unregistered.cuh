// Requests to a network peer whose local end need not be registered memory. Short data travels
// inside its request or lands in a result word, and longer data passes through the queue's slots.
// Each function returns false if the rank has failed.
#pragma once

#include <multipeer/detail/atomic.cuh>
#include <multipeer/detail/direct.cuh>
#include <multipeer/detail/fence.cuh>

namespace multipeer::detail {

// Posts a write or an atomic for which no one waits before the next flush.
MULTIPEER_FN bool post_for_flush(const QueuePath& path, Queue& q, const Request& request) {
  Batch batch(path.watch, q, 1);
  if (!batch.await_room()) return false;
  batch.add(request);
  if (!batch.submit()) return false;
  max_local(&path.marks().unflushed, batch.end());
  return true;
}

MULTIPEER_FN Address in_region(const Region* region, size_t offset, const Queue& q) {
  return {region->remote + offset, region->keys[q.rail].remote};
}

// Writes the low bytes of a word, from one thread.
MULTIPEER_OUTLINE bool write_value(QueuePath path, const Region* region, size_t offset,
                                   uint64_t value, uint32_t bytes) {
  Queue& q = path.queue();
  return post_for_flush(path, q, Request::write_word(in_region(region, offset, q), value, bytes));
}

// Reads into the low bytes of a word, from one thread. The other bytes mean nothing. All spaces
// share the result words of a queue that stands in for a mapping, so an abort must not cut it off.
MULTIPEER_OUTLINE Seen<uint64_t> read_value(QueuePath path, const Region* region, size_t offset,
                                            uint32_t bytes) {
  if (!path.watch.healthy()) return {0, false};
  path.watch = path.watch.of_transport();
  const auto make = [&](const Queue& q, Address to) {
    return Request::transfer(Opcode::read, in_region(region, offset, q), to, bytes);
  };
  ResultWord result(path);
  uint64_t value;
  if (!result.take() || !result.fetch(make, value)) return {0, false};
  result.give_back();
  return {value, true};
}

// Posts an atomic that fetches nothing, from one thread. It must be one request.
MULTIPEER_OUTLINE bool post_atomic(QueuePath path, Address word, Atomic a) {
  Queue& q = path.queue();
  return post_for_flush(path, q, a.request(word, path.in_outbox(q, kDiscardOffset)));
}

// Returns the leader's number, which is below `limit`, to all threads of a group. It takes a vote
// for each bit, since a group has no memory of its own.
template <class Group>
MULTIPEER_FN uint32_t from_leader(const Group& group, uint32_t mine, uint32_t limit) {
  uint32_t number = 0;
  for (uint32_t bit = 1; bit < limit; bit *= 2)
    number |= group.all(!group.is_leader() || (mine & bit)) ? bit : 0;
  return number;
}

// Carries out a transfer in steps, each through one of the queue's slots. On return the local end
// is free, or filled. The transfer has no local region.
//
// For a put, a barrier orders the group's stores to the slot before the leader's doorbell, and the
// slot's next holder waits until the write is complete. For a get, the leader's acquire of the
// completion and a barrier come before the group's loads, and another barrier before the slot is
// given back. A holder waits only for the queue's consumer. All spaces share the slots, so a step
// that has begun is finished even if its space is aborted.
template <class Group>
MULTIPEER_FN bool transfer_by_slots(const Group& group, const QueuePath& own, const Transfer& t) {
  QueuePath path = own;
  path.watch = own.watch.of_transport();
  if (group.is_leader()) (void)path.queue();  // so that one thread asks for the connection
  if (!group.all(own.watch.healthy())) return false;
  Queue& q = path.queue();
  const bool gets = t.opcode == Opcode::read;
  Region slots{};
  for (Keys& keys : slots.keys) keys.local = q.slot_key;
  Transfer step{t.opcode, gets, nullptr, &slots, t.remote_region, 0, 0};
  for (size_t at = 0; at < t.bytes; at += step.bytes) {
    step.remote_offset = t.remote_offset + at;
    step.bytes = least<size_t>(t.bytes - at, q.slot_bytes);
    Slot slot;
    bool ok = true;
    if (group.is_leader()) {
      step.local = slot.take(path.watch, q, Slot::kToSend);
      ok = step.local && (!gets || post(path, step, {}));
    }
    if (!group.all(ok)) return false;
    const uint32_t mine = static_cast<uint32_t>(address(step.local) - address(q.slots));
    char* staged =
        q.slots + size_t{from_leader(group, mine / q.slot_bytes, kSendSlots)} * q.slot_bytes;
    char* local = const_cast<char*>(t.local) + at;
    copy_general(group, gets ? staged : local, gets ? local : staged, step.bytes);
    group.sync();
    if (group.is_leader() && !gets) {
      ok = post(path, step, {});
      slot.busy_until(load_local(&path.marks().unflushed));
    }
    slot.give_back();
    if (!group.all(ok && own.watch.healthy())) return false;
  }
  return true;
}

}  // namespace multipeer::detail
