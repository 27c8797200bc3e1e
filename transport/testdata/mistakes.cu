// Kernels for the checking mode: one for each mistake, and one that must raise no alarm. They share
// their parameters.
#include <multipeer/device.cuh>

namespace mp = multipeer;

#define KERNEL(name)                                                                            \
  extern "C" __global__ void name([[maybe_unused]] mp::Handle h, [[maybe_unused]] mp::Window w, \
                                  [[maybe_unused]] int peer, [[maybe_unused]] long at)

KERNEL(store_own) { w.data()[at] = 1; }
KERNEL(store_peer) { h.peer(peer).pointer(w)[at] = 1; }
KERNEL(store_address) { *reinterpret_cast<char*>(at) = 1; }
KERNEL(recv_at) { (void)h.peer(peer).channel(0).recv(mp::this_block(), w.data() + at, 64); }

KERNEL(put_from_last_block) {
  if (blockIdx.x == gridDim.x - 1)
    (void)h.peer(peer).channel(0).put(mp::this_block(), w, at, w, 0, 8);
}

KERNEL(put_value) { (void)mp::Target(h, peer, w).put_value(at, 1); }

// The peer takes no part in these, so every group stays in its call.
KERNEL(all_send) { (void)h.peer(peer).channel(2).send(mp::this_block(), w.data(), w.size()); }
KERNEL(all_recv) { (void)h.peer(peer).channel(2).recv(mp::this_block(), w.data(), 8); }
KERNEL(all_consume) { (void)h.peer(peer).consume(mp::this_warp(), 5); }
KERNEL(all_meet) { (void)h.barrier(mp::this_block(), 3); }

// Each block has its own channel, signal and barrier, and its warps take turns with them. Two warps
// then use the channel's two sides at once.
KERNEL(take_turns) {
  const auto block = mp::this_block();
  const auto warp = mp::this_warp();
  const mp::Peer other = h.peer(peer);
  const mp::Channel channel = other.channel(block.id());
  const size_t bytes = w.size() / 2 / block.count();
  char *out = w.data() + 2 * bytes * block.id(), *in = out + bytes;
  for (unsigned turn = 0; turn < 4; ++turn) {
    if (threadIdx.x / 32 == turn % 2) {
      if (!mp::send_recv(warp, channel, out, channel, in, turn < 2 ? 8 : bytes) ||
          !channel.signal(warp, mp::Signal::add(block.id())) || !other.consume(warp, block.id()) ||
          !h.barrier(warp, block.id()))
        return;
    }
    block.sync();
  }
  (void)(threadIdx.x < 32 ? channel.send(warp, out, bytes) : channel.recv(warp, in, bytes));
}
