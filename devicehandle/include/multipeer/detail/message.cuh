// The general path of send, recv and forward. It chooses between the packet ring, the staging
// ring and a network peer's stream.
//
// Each call opens with a barrier of the group, which makes the caller's buffers visible to all its
// threads. It closes with another, which makes the buffers and the channel's cursors visible to
// whatever the threads do next.
//
// Each call has one version for mapped channels, and one for where any channel is queued (kQueued).
// So a kernel that is known to use only mapped peers has no code for streams.
#pragma once

#include <multipeer/detail/bulk_pipeline.cuh>
#include <multipeer/detail/packets.cuh>
#include <multipeer/detail/refusal.cuh>
#include <multipeer/detail/stream_transfer.cuh>
#include <multipeer/detail/thread_pipeline.cuh>

namespace multipeer::detail {

template <class Group, class Route, class F, class... Pointers>
MULTIPEER_FN bool run_staged(const Group& group, Route& route, const F& f, size_t bytes,
                             Pointers... buffers) {
  bool ok = false;
  if (!F::kIsIdentity || !try_bulk(group, route, ok, bytes, buffers...)) {
    ok = run_with_threads(group, route, bytes, f);
  }
  if (ok && group.is_leader()) {
    route.in.commit();
    route.out.commit();
  }
  return ok;
}

// Returns ok, or why a channel cannot send or receive with this buffer.
template <class F>
MULTIPEER_FN Code check_message(const ChannelData& channel, const void* buffer, size_t bytes) {
  if (channel.status != Code::ok) return channel.status;
  return suits<F>(buffer, bytes) ? Code::ok : Code::bad_argument;
}

MULTIPEER_FN Code refuse_send(const ChannelData& to, Code why, const void* src, size_t bytes) {
  return refuse(to.watch, why, "send of {} bytes at {x} to {peer} on channel {}", bytes,
                address(src), to.index);
}

MULTIPEER_FN Code refuse_recv(const ChannelData& from, Code why, const void* dst, size_t bytes) {
  return refuse(from.watch, why, "recv of {} bytes at {x} from {peer} on channel {}", bytes,
                address(dst), from.index);
}

// Implements Peer::status and Channel::status. Asking does not fail the transport, unless the
// kernel was built for another layout. Such a kernel might return without making any other call,
// and the host must still hear of it.
MULTIPEER_FN Code status_of(const Link& link) {
  if (MULTIPEER_LIKELY(link.status != Code::bad_version)) return link.status;
  return refuse(link.watch, Code::bad_version, "");
}

// The closing barrier of a call. It checks the rank's health again, because a queue may have failed
// in the leader since the group last voted.
template <class Group>
MULTIPEER_FN Status conclude(const Group& group, const Watch& watch, bool ok) {
  return ok ? watch.group_status(group, watch.healthy()) : watch.failure();
}

template <class Group, class F>
MULTIPEER_FN Status send_queued(const Group& group, const ChannelData& to, const char* src,
                                size_t bytes, const F& f) {
  if (bytes > kWordBytes) {
    return conclude(group, to.watch,
                    stream(group, {nullptr, &to, nullptr, 0, src, bytes, false}, nullptr, f));
  }
  const uint32_t n = static_cast<uint32_t>(bytes);
  return to.watch.group_status(
      group, !group.is_leader() || send_word(to, apply(f, load_word(src, n), 0, n), n));
}

template <class Group, class F>
MULTIPEER_FN Status recv_queued(const Group& group, const ChannelData& from, char* dst,
                                size_t bytes, const F& f) {
  if (bytes > kWordBytes) {
    return conclude(group, from.watch,
                    stream(group, {&from, nullptr, dst, bytes, nullptr, 0, false}, nullptr, f));
  }
  const uint32_t n = static_cast<uint32_t>(bytes);
  Seen<uint64_t> word{0, true};
  if (group.is_leader() && (word = recv_word(from, n)).ok)
    store_word(dst, apply(f, word.value, 0, n), n);
  return from.watch.group_status(group, word.ok);
}

template <bool kQueued, class Group, class F>
MULTIPEER_OUTLINE Status send(Group group, ChannelData to, const char* src, size_t bytes, F f) {
  if (const Code why = check_message<F>(to, src, bytes); why != Code::ok)
    return refuse_send(to, why, src, bytes);
  if (!group.all(to.watch.healthy())) return to.watch.failure();

  if constexpr (kQueued) {
    return send_queued(group, to, src, bytes, f);
  } else {
    if (is_staged(bytes)) {
      if (!group.all(send_head(group, to, bytes))) return to.watch.failure();
      SendRoute route{{{}, {to, bytes}}, src};
      return conclude(group, to.watch, run_staged(group, route, f, bytes, src));
    }
    PacketWriter writer(to, bytes);
    if (!writer.reserve(group)) return to.watch.failure();
    const uint32_t n = static_cast<uint32_t>(bytes);
    copy_lines(group, writer.lines(), n, f, Lines<const char>{src, n}, writer);
    group.sync();
    if (group.is_leader()) writer.commit();
    return conclude(group, to.watch, true);
  }
}

template <bool kQueued, class Group, class F>
MULTIPEER_OUTLINE Status recv(Group group, ChannelData from, char* dst, size_t bytes, F f) {
  if (const Code why = check_message<F>(from, dst, bytes); why != Code::ok)
    return refuse_recv(from, why, dst, bytes);
  if (!group.all(from.watch.healthy())) return from.watch.failure();

  if constexpr (kQueued) {
    return recv_queued(group, from, dst, bytes, f);
  } else {
    if (is_staged(bytes)) {
      RecvRoute route{{{from, bytes}, {}}, dst};
      const bool ok =
          group.all(recv_head(group, from, bytes)) && run_staged(group, route, f, bytes, dst);
      return conclude(group, from.watch, ok);
    }
    const PacketReader reader(from, bytes);
    const uint32_t n = static_cast<uint32_t>(bytes);
    const bool ok = group.all(copy_lines(group, reader.lines(), n, f, reader, Lines<char>{dst, n}));
    if (ok && group.is_leader()) reader.return_credit(), reader.commit();
    return conclude(group, from.watch, ok);
  }
}

// Sends and receives two staged messages together.
template <bool kQueued, class Group, class F>
MULTIPEER_OUTLINE Status send_and_recv(Group group, ChannelData to, const char* src,
                                       size_t send_bytes, ChannelData from, char* dst,
                                       size_t recv_bytes, F f) {
  if (!group.all(to.watch.healthy())) return to.watch.failure();
  if constexpr (kQueued) {
    const Messages both{&from, &to, dst, recv_bytes, src, send_bytes, false};
    return conclude(group, to.watch, stream(group, both, nullptr, f));
  } else {
    ExchangeRoute route{{{from, recv_bytes}, {to, send_bytes}}, src, dst};
    const bool ok =
        group.all(send_head(group, to, send_bytes) && recv_head(group, from, recv_bytes)) &&
        run_staged(group, route, f, send_bytes + recv_bytes, src, dst);
    return conclude(group, to.watch, ok);
  }
}

template <class Group, class F>
MULTIPEER_FN bool forward_queued(const Group& group, const ChannelData& from, const ChannelData& to,
                                 char* keep, size_t bytes, const F& f) {
  if (is_staged(bytes) || (from.entry.queued & to.entry.queued))
    return stream(group, {&from, &to, nullptr, bytes, nullptr, bytes, true}, keep, f);
  const uint32_t n = static_cast<uint32_t>(bytes);
  return from.entry.queued ? stream_to_packets(group, from, to, keep, n, f)
                           : packets_to_stream(group, from, to, keep, n, f);
}

template <bool kQueued, class Group, class F>
MULTIPEER_OUTLINE Status forward(Group group, ChannelData from, ChannelData to, char* keep,
                                 size_t bytes, F f) {
  if (!group.all(to.watch.healthy())) return to.watch.failure();

  if constexpr (kQueued) {
    return conclude(group, to.watch, forward_queued(group, from, to, keep, bytes, f));
  } else {
    if (is_staged(bytes)) {
      ForwardRoute route{{{from, bytes}, {to, bytes}}, keep};
      const bool ok = group.all(recv_head(group, from, bytes) && send_head(group, to, bytes)) &&
                      run_staged(group, route, f, bytes, keep);
      return conclude(group, to.watch, ok);
    }
    PacketWriter writer(to, bytes);
    const PacketReader reader(from, bytes);
    const uint32_t n = static_cast<uint32_t>(bytes);
    const bool ok =
        writer.reserve(group) &&
        group.all(copy_lines(group, reader.lines(), n, f, reader, writer, Lines<char>{keep, n}));
    if (ok && group.is_leader()) {
      writer.commit();
      reader.return_credit(), reader.commit();
    }
    return conclude(group, to.watch, ok);
  }
}

}  // namespace multipeer::detail
