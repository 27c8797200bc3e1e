// The barrier in one step: each rank tells every other and waits for each.
#pragma once

#include <multipeer/detail/flush.cuh>

namespace multipeer::detail {

// `link_to(i)` gives member i of `members`. Epochs are counted for each pair, so sets that overlap
// may use one id if they take their turns in the same order.
//
// The opening barrier puts the group's accesses before each thread's fence; fence and flag make a
// release, which the other rank's acquire meets. A rank can be one epoch ahead, and no more. No
// flag is sent before all queues are flushed, as a third rank may go on to read what they carried.
template <class Group, class LinkTo>
MULTIPEER_FN Status barrier(const Group& group, const Watch& watch, const HandleData& h,
                            uint32_t id, uint32_t members, const LinkTo& link_to) {
  bool connected = true;
  for (uint32_t i = group.rank(); i < members; i += group.size()) {
    connected &= link_to(i).status == Code::ok;
  }
  if (!group.all(connected && watch.healthy())) {
    return group.all(connected) ? watch.failure() : Code::unconnected;
  }
  if (h.queued_peers && !group.all(flush_queues(group, watch, h))) return watch.failure();

  bool ok = true;
  for (uint32_t i = group.rank(); ok && i < members; i += group.size()) {
    const Link link = link_to(i);
    const uint32_t epoch = ++*link.shape.barrier_epoch(link.entry.state, id);
    if (i == group.rank()) fence();
    uint32_t* flag = link.shape.barrier_flag(link.entry.outbox, id);
    if (link.entry.queued) {
      ok = ship(link.wire(), {}, flag, epoch);
    } else {
      store_after_fence(flag, epoch);
    }
  }
  for (uint32_t i = group.rank(); ok && i < members; i += group.size()) {
    const Link link = link_to(i);
    uint32_t seen;
    ok = await_counter(link.watch, Wait::barrier, id, link.shape.barrier_flag(link.entry.inbox, id),
                       *link.shape.barrier_epoch(link.entry.state, id), seen);
  }
  return watch.settle(group, ok);
}

}  // namespace multipeer::detail
