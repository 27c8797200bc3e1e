// The kernels behind the host's calls. The host has checked their arguments and reads no result, so
// a status other than ok fails the transport.
#include <multipeer/device.cuh>

namespace multipeer::calls {

// Go gives it as calls.Path. Block i uses the channel `first + i`.
struct Path {
  int32_t peer;
  uint32_t first;

  MULTIPEER_FN Channel channel(const Handle& h) const {
    return h.peer(peer).channel(first + blockIdx.x);
  }
};

// After a failed wait this changes nothing: the first failure stays.
MULTIPEER_FN void conclude(const Handle& h, Status status) {
  if (!status && threadIdx.x == 0) (void)h.abort(status);
}

#define MULTIPEER_CALL extern "C" __global__ void __launch_bounds__(1024)

MULTIPEER_CALL mp_call_put(Handle h, Path to, Window dst, size_t dst_offset, Window src,
                           size_t src_offset, size_t bytes) {
  conclude(h, to.channel(h).put(this_block(), dst, dst_offset, src, src_offset, bytes));
}

MULTIPEER_CALL mp_call_get(Handle h, Path from, Window dst, size_t dst_offset, Window src,
                           size_t src_offset, size_t bytes) {
  conclude(h, from.channel(h).get(this_block(), dst, dst_offset, src, src_offset, bytes));
}

MULTIPEER_CALL mp_call_signal(Handle h, Path to, uint32_t slot, bool adds, uint64_t value) {
  conclude(h, to.channel(h).signal(this_block(), {slot, adds, value}));
}

MULTIPEER_CALL mp_call_wait(Handle h, int32_t peer, uint32_t slot, Compare compare,
                            uint64_t value) {
  conclude(h, h.peer(peer).wait(this_block(), slot, compare, value));
}

MULTIPEER_CALL mp_call_consume(Handle h, int32_t peer, uint32_t slot, uint64_t count) {
  conclude(h, h.peer(peer).consume(this_block(), slot, count));
}

MULTIPEER_CALL mp_call_flush(Handle h) { conclude(h, h.flush(this_block())); }

MULTIPEER_CALL mp_call_barrier(Handle h, uint32_t id) { conclude(h, h.barrier(this_block(), id)); }

MULTIPEER_CALL mp_call_send(Handle h, Path to, const char* src, size_t bytes) {
  const auto block = with_scratch(this_block());
  const Range part = block.share(bytes);
  conclude(h, to.channel(h).send(block, src + part.offset, part.bytes));
}

MULTIPEER_CALL mp_call_recv(Handle h, Path from, char* dst, size_t bytes) {
  const auto block = with_scratch(this_block());
  const Range part = block.share(bytes);
  conclude(h, from.channel(h).recv(block, dst + part.offset, part.bytes));
}

MULTIPEER_CALL mp_call_send_recv(Handle h, Path to, const char* src, size_t send_bytes, Path from,
                                 char* dst, size_t recv_bytes) {
  const auto block = with_scratch(this_block());
  const Range out = block.share(send_bytes), in = block.share(recv_bytes);
  conclude(h, send_recv(block, to.channel(h), src + out.offset, out.bytes, from.channel(h),
                        dst + in.offset, in.bytes));
}

}  // namespace multipeer::calls
