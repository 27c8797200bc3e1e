// Flushes: waiting until one-sided calls have taken effect.
#pragma once

#include <multipeer/detail/lane.cuh>

namespace multipeer::detail {

// Flushes the queues of peers first, first + stride, ... All reads are posted before any is
// awaited.
MULTIPEER_COLD bool flush_queues(Watch watch, const PeerEntry* peers, int32_t first, int32_t stride,
                                 int32_t size) {
  for (int pass = 0; pass < 2; ++pass) {
    for (watch.peer = first; watch.peer < size; watch.peer += stride) {
      const Link link{Code::ok, watch, {}, read_queued_entry(&peers[watch.peer])};
      if (!link.entry.queued) continue;
      if (!(pass == 0 ? start_flush(link.wire()) : finish_flush(link.wire()))) return false;
    }
  }
  return true;
}

// For a thread of a group that has passed a barrier since its calls, and is healthy.
template <class Group>
MULTIPEER_FN bool flush_queues(const Group& group, const Watch& watch, const HandleData& h) {
  return !h.queued_peers ||
         flush_queues(watch, h.queued_peers, group.rank(), group.size(), h.world_size);
}

// For the leader, after a barrier that puts the group's stores before the fence, which is
// cumulative. Whoever hears of the flush must still acquire, and a packet's receiver does that only
// if asked. So flushes are counted, and each channel's next message asks.
MULTIPEER_FN void flush_mapped(const Watch& watch) {
  fence();
  add_local(&watch.rank->flushes, 1);
}

template <class Group>
MULTIPEER_FN Status flush_peer(const Group& group, const Link& link) {
  if (!group.all(link.watch.healthy())) return link.watch.failure();
  bool ok = true;
  if (group.is_leader()) {
    if (link.entry.queued) {
      ok = start_flush(link.wire()) && finish_flush(link.wire());
    } else {
      flush_mapped(link.watch);
    }
  }
  return link.watch.settle(group, ok);
}

template <class Group>
MULTIPEER_FN Status flush_all(const Group& group, const Watch& watch, const HandleData& h) {
  if (!group.all(watch.healthy())) return watch.failure();
  if (group.is_leader()) flush_mapped(watch);
  return watch.settle(group, flush_queues(group, watch, h));
}

}  // namespace multipeer::detail
