// The short cut for a small message of whole, aligned words on a mapped channel.
//
// A trip through memory takes 500 cycles, and a lone warp needs five for an instruction. So here
// all that is unusual fails one test or one vote before anything has changed, and is left to the
// general call. The cursor is read ahead of the opening barrier, which the last call's closing one
// allows.
#pragma once

#include <multipeer/detail/message.cuh>

namespace multipeer::detail {

MULTIPEER_FN bool is_short(const Lane& lane, const void* buffer, size_t bytes) {
  return lane.mapped() & (buffer != nullptr) & ((address(buffer) | bytes) % 8 == 0) &
         (bytes - 1 < kMaxPacketBytes);
}

// Calls `step(line)` for this thread's lines, until one fails. The first is peeled off the loop, as
// a branch costs as much as five instructions.
template <class Group, class Step>
MULTIPEER_FN bool for_lines(const Group& group, uint32_t lines, const Step& step) {
  bool ok = true;
  if (group.rank() < lines) ok = step(group.rank());
  if (MULTIPEER_LIKELY(lines <= group.size())) return ok;
  MULTIPEER_NO_UNROLL
  for (uint32_t line = group.rank() + group.size(); ok && line < lines; line += group.size())
    ok = step(line);
  return ok;
}

template <class Group, class F>
MULTIPEER_FN Status send_any(const Group& group, const Lane& to, const char* src, size_t bytes,
                             const F& f) {
  if (MULTIPEER_LIKELY(is_short(to, src, bytes))) {
    MULTIPEER_ASSUME(bytes != 0 && !is_staged(bytes));
    PacketWriter writer(to, bytes);
    if (MULTIPEER_LIKELY(group.all(to.watch.healthy() & writer.is_clear()))) {
      for_lines(group, writer.lines(), [&](uint32_t line) {
        writer.write_unordered(line, apply(f, load<uint64_t>(src + 8 * line), 8 * line));
        return true;
      });
      if (group.is_leader()) writer.top_up(), writer.commit();
      group.sync();
      return Code::ok;
    }
  }
  return send(group, to, src, bytes, f);
}

MULTIPEER_COLD Seen<uint64_t> await_line(Lane from, PacketCursor cursor, size_t bytes,
                                         uint32_t line) {
  uint64_t data = 0;
  const bool ok = PacketReader(from, cursor, bytes).read(line, data);
  return {data, ok};
}

template <class Group, class F>
MULTIPEER_FN Status recv_any(const Group& group, const Lane& from, char* dst, size_t bytes,
                             const F& f) {
  if (!MULTIPEER_LIKELY(is_short(from, dst, bytes))) return recv(group, from, dst, bytes, f);
  MULTIPEER_ASSUME(bytes != 0 && !is_staged(bytes));
  const PacketCursor cursor = from.state()->recv.packets;
  const PacketReader reader(from, cursor, bytes);
  if (!group.all(from.watch.healthy())) return from.watch.failure();
  if (group.is_leader()) reader.commit();  // a failure is for good, so the cursor no longer matters

  const bool ok = for_lines(group, reader.lines(), [&](uint32_t line) {
    uint64_t data;
    if (!MULTIPEER_LIKELY(reader.try_read(line, data))) {
      const Seen<uint64_t> late = await_line(from, cursor, bytes, line);
      if (!late.ok) return false;
      data = late.value;
    }
    store(dst + 8 * line, apply(f, data, 8 * line));
    return true;
  });
  if (!MULTIPEER_LIKELY(group.all(ok))) return from.watch.failure();
  if (group.is_leader()) reader.return_credit();
  return Code::ok;
}

}  // namespace multipeer::detail
