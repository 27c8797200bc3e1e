// The timed kernels. Block i moves its share of `bytes` from `src` to `dst` on channel i, `count`
// times over. Two-sided kernels run on both ranks, and the lower rank sends first. Block i uses
// signal 2i to meet block i of the peer, and signal 2i + 1 for the ping-pong.
#pragma once

#include "result.cuh"

namespace multipeer::builtin {

// Returns when the peer's block runs too, so that neither clock counts the other's launch.
MULTIPEER_FN Status meet(const Block& block, const Peer& peer) {
  const Status sent = peer.channel(block.id()).signal(block, Signal::add(2 * block.id()));
  return sent ? peer.consume(block, 2 * block.id()) : sent;
}

// A ping-pong starts after `quiet_ns` without traffic, in which proxies fall asleep.
#define MULTIPEER_BENCH_KERNEL(name, threads)                                             \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                \
      name(Handle h, Result* results, Window dst, Window src, int64_t rank, size_t bytes, \
           int64_t count, [[maybe_unused]] uint64_t quiet_ns)

MULTIPEER_BENCH_KERNEL(mp_put, 1024) {
  const auto block = with_scratch(this_block());
  const Peer peer = h.peer(rank);
  const Channel channel = peer.channel(block.id());
  const Range part = block.share(bytes);
  results[block.id()].time(count, [&] {
    const Status status = channel.put_async(block, dst, part.offset, src, part.offset, part.bytes);
    return status ? peer.flush(block) : status;
  });
}

MULTIPEER_BENCH_KERNEL(mp_get, 1024) {
  const auto block = with_scratch(this_block());
  const Peer peer = h.peer(rank);
  const Channel channel = peer.channel(block.id());
  const Range part = block.share(bytes);
  results[block.id()].time(count, [&] {
    const Status status = channel.get_async(block, dst, part.offset, src, part.offset, part.bytes);
    return status ? peer.flush(block) : status;
  });
}

MULTIPEER_BENCH_KERNEL(mp_sendrecv, 1024) {
  const auto block = with_scratch(this_block());
  const Peer peer = h.peer(rank);
  const Channel channel = peer.channel(block.id());
  const Range part = block.share(bytes);
  if (!results[block.id()].ok(meet(block, peer))) return;
  results[block.id()].time(count, [&] {
    return h.rank() < rank ? channel.send(block, src.data() + part.offset, part.bytes)
                           : channel.recv(block, dst.data() + part.offset, part.bytes);
  });
}

// Times `count` round trips. The rank that does not start leaves its first receive and its last
// send out of the time.
template <class Send, class Receive>
MULTIPEER_FN void ping_pong(Result& result, bool starts, int64_t count, uint64_t quiet_ns,
                            Send send, Receive receive) {
  for (const uint64_t start = now_ns(); starts && now_ns() - start < quiet_ns;) {
  }
  __syncthreads();
  if (!starts && !result.ok(receive())) return;
  result.time(starts ? count : count - 1, [&] {
    const Status sent = send();
    return sent ? receive() : sent;
  });
  if (!starts) result.ok(send());
}

MULTIPEER_BENCH_KERNEL(mp_pingpong_sendrecv, 512) {
  const Block block = this_block();
  const Peer peer = h.peer(rank);
  const Channel channel = peer.channel(block.id());
  const Range part = block.share(bytes);
  if (!results[block.id()].ok(meet(block, peer))) return;
  ping_pong(
      results[block.id()], h.rank() < rank, count, quiet_ns,
      [&] { return channel.send(block, src.data() + part.offset, part.bytes); },
      [&] { return channel.recv(block, dst.data() + part.offset, part.bytes); });
}

MULTIPEER_BENCH_KERNEL(mp_pingpong_putsignal, 512) {
  const Block block = this_block();
  const Peer peer = h.peer(rank);
  const Channel channel = peer.channel(block.id());
  const Range part = block.share(bytes);
  const uint32_t slot = 2 * block.id() + 1;
  uint64_t received = 0;  // the two ranks' counts are equal between launches
  if (!block.all(results[block.id()].ok(peer.read(slot, received))) ||
      !results[block.id()].ok(meet(block, peer)))
    return;
  uint64_t sent = received;
  ping_pong(
      results[block.id()], h.rank() < rank, count, quiet_ns,
      [&] {
        return channel.put_signal(block, dst, part.offset, src, part.offset, part.bytes,
                                  Signal::set(slot, ++sent));
      },
      [&] { return peer.wait(block, slot, Compare::ge, ++received); });
}

// Gives the address at which a rank's part of a window is mapped here, or 0.
extern "C" __global__ void mp_locate(Handle h, Result* results, Window window, int64_t rank) {
  results->value = reinterpret_cast<uint64_t>(h.peer(rank).pointer(window));
}

}  // namespace multipeer::builtin
