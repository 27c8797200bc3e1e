// Fences: order among a Target's calls, without a wait.
//
// Toward a mapped peer, each thread passes a fence of the GPU. With the thread's later store or
// atomic that is a release, and the barrier before it makes it cover the whole group.
//
// Toward network peers, a fence only adds one to the rank's count of fences, so it costs the same
// however many they are. All of a Target's calls to one peer use one queue. A later call that the
// queue might let pass earlier ones first compares that count with the one that the pair has
// honoured, and if it is higher, posts requests that order the queue.
#pragma once

#include <multipeer/detail/flush.cuh>

namespace multipeer::detail {

// Two words of a network peer's state count the fences that the pair has honoured: by ordering its
// queue, and by flushing it. Only the second holds back a request that takes another queue.
constexpr uint32_t kOrderedOffset = 8, kFlushedOffset = kAlign - 8;
static_assert(kRemoteOffset + sizeof(Remote) <= kFlushedOffset, "the Remote lies between them");

// The add follows the GPU's fence, so it releases the reservations of the group's earlier requests.
// The last barrier puts it before every thread's later load of the count.
template <class Group>
MULTIPEER_FN Status fence_targets(const Group& group, const Watch& watch, const HandleData& h) {
  if (!group.all(watch.healthy())) return watch.failure();
  fence();
  if (!h.queued_peers && !h.other_queued_peers) return Code::ok;
  if (group.is_leader()) add_after_fence(&transport_state(watch.rank)->fences, uint64_t{1});
  group.sync();
  return Code::ok;
}

// Calls `order()` unless the word at an offset counts all fences so far. That must put the pair's
// earlier requests before whatever comes later, and return false if the rank has failed.
//
// Whoever stores n as honoured has acquired a count of n before ordering, so its requests are
// behind all those before fence n. Whoever acquires that n reserves its own requests later still.
// A store that lowers the word is just as true, and only costs another round.
template <class Order>
MULTIPEER_FN bool honour_fences(const QueuePath& path, uint32_t offset, const Order& order) {
  uint64_t* honoured = path.in_state<uint64_t>(offset);
  const uint64_t count = acquire_local(&transport_state(path.watch.rank)->fences);
  if (count == 0 || acquire_local(honoured) >= count) return true;
  if (!order()) return false;
  release_local(honoured, count);
  return true;
}

// Honours them for a write on the same queue, with no wait.
MULTIPEER_OUTLINE bool honour_fences(QueuePath path) {
  return honour_fences(path, kOrderedOffset, [&] {
    Queue& q = path.queue();
    Batch batch(path.watch, q, Ordering::kFenceRequests);
    if (!batch.await_room()) return false;
    Ordering(path, q).add_fence(batch);
    return batch.submit();
  });
}

}  // namespace multipeer::detail
