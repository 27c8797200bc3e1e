#include <multipeer/device.cuh>

// Each block passes its slice to the next rank and takes the previous rank's.
extern "C" __global__ void shift(multipeer::Handle h, const char* src, char* dst, size_t n) {
  auto block = multipeer::this_block();
  auto next = h.peer((h.rank() + 1) % h.size()).channel(block.id());
  auto prev = h.peer((h.rank() + h.size() - 1) % h.size()).channel(block.id());
  size_t at = block.id() * n;
  if (!multipeer::send_recv(block, next, src + at, prev, dst + at, n)) return;
}
