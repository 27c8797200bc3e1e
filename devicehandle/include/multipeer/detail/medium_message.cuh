// The fast path for a staged message of whole, aligned vectors that needs no credit on its way.
//
// It follows the protocol of the staging ring, so the other end may take the general path. It is
// inlined, because after an acquire a called function finds none of its stack in the cache. Like
// short_message.cuh, it reads the cursors before the opening barrier.
#pragma once

#include <multipeer/detail/arrival.cuh>
#include <multipeer/detail/message.cuh>

namespace multipeer::detail {

template <class Group>
MULTIPEER_FN bool is_medium(const Group& group, const ChannelData& channel, const void* buffer,
                            size_t bytes) {
  if constexpr (Group::kHasScratch) {  // a longer one is for the copy engine
    if (group.scratch_bytes() != 0 && bytes > kStepBytes * group.size()) return false;
  }
  return channel.mapped() & (buffer != nullptr) & ((address(buffer) | bytes) % 16 == 0) &
         is_staged(bytes) & (bytes <= channel.shape.buffered_bytes());
}

template <class F>
MULTIPEER_FN void copy_step(Threads threads, char* dst, const char* src, uint32_t bytes, size_t at,
                            const F& f) {
  copy_vectors<kRoundVectors, false>(threads, {src, dst, nullptr, bytes, at}, 0, bytes, f);
}

// Returns false, having sent nothing, if the rank has failed or the rings lack room.
template <class Group, class F>
MULTIPEER_FN bool try_send_medium(const Group& group, const ChannelData& to, const char* src,
                                  uint32_t bytes, const F& f) {
  MULTIPEER_ASSUME(is_staged(bytes));
  PacketWriter head(to, bytes);
  Sender out(to, bytes);
  const bool ready = to.watch.healthy() & head.has_room();
  if (!group.all(ready && (!group.is_leader() || out.ready(out.mark_after(bytes))))) return false;
  if (group.is_leader()) head.write(0, bytes), head.refresh_credit(), head.commit();

  // More than a round goes in two steps at least, so that the receiver copies at the same time.
  const bool overlaps = bytes > kRoundBytes * group.size() && group.size() >= kThreadsToSpareAWarp;
  const unsigned spared = overlaps ? 32 : 0;
  const Threads threads{group.rank() - spared, group.size() - spared};
  const uint32_t limit =
      round_up(overlaps ? least(bytes / 2, kStepBytes * threads.size) : bytes, kAlign);
  MULTIPEER_NO_UNROLL
  do {
    const uint32_t step = out.span(limit);
    if (group.rank() >= spared)
      copy_step(threads, in_global(out.position()), src + out.at(), step, out.at(), f);
    out.advance(step);
    group.sync();
    if (group.is_leader()) out.report_progress(out.mark(), overlaps | out.finished());
  } while (!out.finished());

  // Looks for room for another such message, while this one is on its way.
  if (group.is_leader()) out.ready(out.mark_after(bytes)), out.commit();
  group.sync();
  return true;
}

// The leader waits for a message's head. If it has time, it first returns all credit that is owed,
// so that none need delay the end of the call. The last call's barrier has followed those reads.
MULTIPEER_OUTLINE bool await_head(ChannelData from, uint32_t bytes) {
  if (!message_has_begun(from)) {
    Receiver earlier(from, 0);
    earlier.report(earlier.mark(), 1);
  }
  return recv_head(LeaderOnly{}, from, bytes);
}

// Each thread acquires the sender's mark for itself, so no barrier lies between the rounds.
template <class Group, class F>
MULTIPEER_FN Status recv_medium(const Group& group, const ChannelData& from, char* dst,
                                uint32_t bytes, const F& f) {
  if (!group.all(from.watch.healthy() && (!group.is_leader() || await_head(from, bytes))))
    return from.watch.failure();
  Receiver in(from, bytes);
  const uint32_t round = round_up<uint32_t>(kRoundBytes * group.size(), 16 * 1024);
  bool ok = true;
  MULTIPEER_NO_UNROLL
  do {
    const uint32_t step = in.span(round);
    if (!MULTIPEER_LIKELY(ok = in.await(in.mark_after(step)))) break;
    copy_step({group.rank(), group.size()}, dst + in.at(), in_global(in.position()), step, in.at(),
              f);
    in.advance(step);
  } while (!in.finished());
  if (!MULTIPEER_LIKELY(group.all(ok))) return from.watch.failure();
  if (group.is_leader()) in.report_progress(in.mark(), true), in.commit();
  group.sync();
  return Code::ok;
}

}  // namespace multipeer::detail
