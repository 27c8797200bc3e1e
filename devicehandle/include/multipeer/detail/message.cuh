// Two-sided calls on mapped peers: the choice between packets and staging, and their barriers.
//
// Each call opens with a barrier, which hands the caller's buffers and the channel's cursors to all
// threads, and closes with one, which hands them back. The cursors are saved only on success.
#pragma once

#include <multipeer/detail/bulk_pipeline.cuh>
#include <multipeer/detail/packets.cuh>
#include <multipeer/detail/thread_pipeline.cuh>

namespace multipeer::detail {

template <class Group, class Route, class F, class... Pointers>
MULTIPEER_FN bool run_staged(const Group& group, Route& route, const F& f, size_t bytes,
                             Pointers... buffers) {
  bool ok = false;
  if (!F::kIsIdentity || !try_bulk(group, route, ok, bytes, buffers...)) {
    ok = run_with_threads(group, route, f);
  }
  if (ok && group.is_leader()) {
    route.in.commit();
    route.out.commit();
  }
  return ok;
}

template <class Group>
MULTIPEER_FN bool read_head(const Group& group, const PacketReader& reader) {
  return group.all(!group.is_leader() || reader.read_head());
}

template <class Group, class... Messages>
MULTIPEER_FN Status conclude(const Group& group, const Watch& watch, bool ok,
                             const Messages&... messages) {
  if (!ok) return watch.failure();
  if (group.is_leader()) (messages.commit(), ...);
  return Code::ok;
}

template <class Group, class F>
MULTIPEER_FN Status send(const Group& group, const Lane& to, const char* src, size_t bytes,
                         const F& f) {
  if (!group.all(to.watch.healthy())) return to.watch.failure();
  PacketWriter writer(to, bytes);
  if (!writer.reserve(group)) return to.watch.failure();

  if (!is_staged(bytes)) {
    const uint32_t n = static_cast<uint32_t>(bytes);
    relay_lines(group, writer.lines(), n, f, Lines<const char>{src, n}, writer);
    group.sync();
    return conclude(group, to.watch, true, writer);
  }
  if (group.is_leader()) writer.write(0, bytes);
  SendRoute route{{{}, {to, bytes}}, src};
  return conclude(group, to.watch, run_staged(group, route, f, bytes, src), writer);
}

template <class Group, class F>
MULTIPEER_FN Status recv(const Group& group, const Lane& from, char* dst, size_t bytes,
                         const F& f) {
  if (!group.all(from.watch.healthy())) return from.watch.failure();
  const PacketReader reader(from, bytes);

  if (!is_staged(bytes)) {
    const uint32_t n = static_cast<uint32_t>(bytes);
    const bool ok = relay_lines(group, reader.lines(), n, f, reader, Lines<char>{dst, n});
    return conclude(group, from.watch, group.all(ok), reader);
  }
  RecvRoute route{{{from, bytes}, {}}, dst};
  const bool ok = read_head(group, reader) && run_staged(group, route, f, bytes, dst);
  return conclude(group, from.watch, ok, reader);
}

template <class Group, class F>
MULTIPEER_FN Status send_recv(const Group& group, const Lane& to, const char* src,
                              size_t send_bytes, const Lane& from, char* dst, size_t recv_bytes,
                              const F& f) {
  // A small send needs no receiver. So whoever gets a large message from a rank that receives a
  // small one is never stuck behind its own send, and sending first is safe in both cases.
  if (!is_staged(send_bytes) || !is_staged(recv_bytes)) {
    const Status sent = send(group, to, src, send_bytes, Identity{});
    return sent ? recv(group, from, dst, recv_bytes, f) : sent;
  }

  if (!group.all(to.watch.healthy())) return to.watch.failure();
  PacketWriter writer(to, send_bytes);
  const PacketReader reader(from, recv_bytes);
  if (!writer.reserve(group)) return to.watch.failure();
  if (group.is_leader()) writer.write(0, send_bytes);
  ExchangeRoute route{{{from, recv_bytes}, {to, send_bytes}}, src, dst};
  const bool ok =
      read_head(group, reader) && run_staged(group, route, f, send_bytes + recv_bytes, src, dst);
  return conclude(group, to.watch, ok, writer, reader);
}

template <class Group, class F>
MULTIPEER_FN Status forward(const Group& group, const Lane& from, const Lane& to, char* keep,
                            size_t bytes, const F& f) {
  if (!group.all(to.watch.healthy())) return to.watch.failure();
  PacketWriter writer(to, bytes);
  const PacketReader reader(from, bytes);
  if (!writer.reserve(group)) return to.watch.failure();

  if (!is_staged(bytes)) {
    const uint32_t n = static_cast<uint32_t>(bytes);
    const bool ok = relay_lines(group, reader.lines(), n, f, reader, writer, Lines<char>{keep, n});
    return conclude(group, to.watch, group.all(ok), writer, reader);
  }
  ForwardRoute route{{{from, bytes}, {to, bytes}}, keep};
  if (!read_head(group, reader)) return to.watch.failure();
  if (group.is_leader()) writer.write(0, bytes);
  return conclude(group, to.watch, run_staged(group, route, f, bytes, keep), writer, reader);
}

}  // namespace multipeer::detail
