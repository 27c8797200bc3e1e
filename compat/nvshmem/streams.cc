// The host's transfers and collectives.

#include "job.h"

namespace multipeer::nvshmem {
namespace {

// The program may destroy its stream at any time, so the stream is only borrowed.
mp_stream engine_stream(Job& j, library::Place place) {
  constexpr uintptr_t kPerThread = 2;
  CUstream_st* stream = j.gpu ? j.gpu->stream(place) : nullptr;
  const uintptr_t handle = reinterpret_cast<uintptr_t>(stream);
  const std::lock_guard lock(j.streams_mutex);
  mp_stream& known =
      j.streams[{stream, handle == kPerThread ? std::this_thread::get_id() : std::thread::id()}];
  if (known.id == 0)
    check(j.gpu ? mp_stream_borrow(j.transport, handle, &known)
                : mp_stream_new(j.transport, &known));
  return known;
}

// A communicator is fastest with places in windows.
mp_place place_of(const Job& j, const void* at) {
  const Segment* segment = find_segment(j, at, 1);
  return segment ? mp_place{segment->window, segment->offset(at)} : mp_at(at);
}

// Runs `queue(communicator, stream, dst, src)` for a Spread or a Reduction.
template <class Call, class Queue>
void run_collective(library::Place place, const Call& call, Queue queue) {
  Job& j = job();
  const mp_stream stream = engine_stream(j, place);
  check(queue(communicator_of(team_for(call.team)), stream, place_of(j, call.dst),
              place_of(j, call.src)));
  if (place.own || !j.gpu) check(mp_stream_sync(MP_BACKGROUND, stream));
}

}  // namespace

uint64_t library::launch(Place place, KernelCall call, bool has_result, bool waits) {
  Gpu& gpu = *job().gpu;
  const Gpu::Current current(gpu);
  const uint64_t result = gpu.launch(place, call, has_result);
  if (waits && !has_result) gpu.await(place);
  return result;
}

bool library::copy_mapped(Place place, const void* at, int pe, const void* local, size_t bytes,
                          bool puts, bool waits) {
  const Job& j = job();
  if (!j.gpu || bytes == 0) return false;
  const Gpu::Current current(*j.gpu);
  const void* far = find_segment(j, at, bytes) ? peer_address(at, pe) : nullptr;
  if (!far) {
    if (find_segment(j, local, 1) || gpu_reaches(local)) return false;
    fail("a put or get with host memory that is not pinned; call nvshmemx_buffer_register first");
  }
  DRIVER(cuMemcpyAsync, puts ? far : local, puts ? local : far, bytes, j.gpu->stream(place));
  if (waits) j.gpu->await(place);
  return true;
}

void library::spread(Place place, const Spread& call) {
  run_collective(place, call, [&](auto... common) {
    return call.kind == Spread::kBroadcast
               ? mp_communicator_broadcast(common..., call.bytes, call.root)
           : call.kind == Spread::kCollect ? mp_communicator_all_gather(common..., call.bytes)
                                           : mp_communicator_all_to_all(common..., call.bytes);
  });
}

void library::reduce(Place place, const Reduction& call, uint32_t type) {
  static_assert(index_in<uint64_t>(CommunicatorTypes{}) == MP_UINT64);
  static_assert(static_cast<int>(Op::bxor) == MP_BXOR);
  run_collective(place, call, [&](auto... common) {
    return (call.scatters ? mp_communicator_reduce_scatter : mp_communicator_all_reduce)(
        common..., call.count, static_cast<mp_type>(type), static_cast<mp_op>(call.op));
  });
}

}  // namespace multipeer::nvshmem
