// The device library's calls as functions that a Triton kernel can call. All threads of its program
// make each call together. Every argument has 64 bits, and each returns whether it has succeeded.

#include <multipeer/device.cuh>

namespace mp = multipeer;

#define CALL(name) extern "C" __device__ __noinline__ __attribute__((used)) int mp_triton_##name

// A place in a peer's part is named by the same place in this rank's.
static __device__ size_t offset_of(const mp::Window* w, const char* place) {
  return mp::detail::address(place) - mp::detail::address(w->data());
}

// A number that is too large for an int stays a bad one.
static __device__ int narrow(mp::int64_t n) { return n == static_cast<int>(n) ? n : -1; }

CALL(put)(const mp::Handle* h, const mp::Window* w, mp::int64_t peer, char* dst, const char* src,
          size_t bytes) {
  return bool(
      mp::Target(*h, narrow(peer), *w).put(mp::this_block(), offset_of(w, dst), src, bytes));
}

CALL(get)(const mp::Handle* h, const mp::Window* w, mp::int64_t peer, char* dst, const char* src,
          size_t bytes) {
  return bool(
      mp::Target(*h, narrow(peer), *w).get(mp::this_block(), dst, offset_of(w, src), bytes));
}

CALL(signal)(const mp::Handle* h, const mp::Window* w, mp::int64_t peer, char* flag,
             mp::uint64_t value, mp::uint64_t adds) {
  return bool(mp::Target(*h, narrow(peer), *w)
                  .signal(mp::this_block(), {offset_of(w, flag), adds != 0, value}));
}

// The barrier passes the leader's acquire on to the other threads.
CALL(wait)(const mp::Handle* h, const mp::int64_t* flag, mp::int64_t value, mp::int64_t compare) {
  const mp::Block block = mp::this_block();
  return block.all(!block.is_leader() ||
                   mp::wait_until(*h, flag, static_cast<mp::Compare>(compare), value));
}

CALL(flush)(const mp::Handle* h) { return bool(h->flush(mp::this_block())); }

CALL(barrier)(const mp::Handle* h, mp::int64_t id) {
  return bool(h->barrier(mp::this_block(), narrow(id)));
}
