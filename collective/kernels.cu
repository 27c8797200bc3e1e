// The kernels of the stream calls. Block i takes lane i, and its share of every piece.
#include <multipeer/collective.cuh>

namespace multipeer::collective::stream {

enum class Call : uint32_t {
  barrier,
  broadcast,
  all_gather,
  all_to_all,
  all_to_all_v,
  all_reduce,
  reduce_scatter
};

// Go writes it as a task.
struct Task {
  Window dst, src;
  size_t dst_offset, src_offset;
  size_t bytes;  // of a piece; in all_to_all_v, of an element
  Call call;
  Op op;
  int64_t root;

  const uint64_t* send;
  uint64_t* received;
  size_t capacity;
  Code* status;
};

// No one looks at a stream call's status, so a refusal must not pass in silence.
MULTIPEER_FN void finish(const Communicator& c, Status status) {
  if (!status && threadIdx.x == 0) static_cast<void>(c.team().abort(status));
}

MULTIPEER_FN Status all_to_all_v(const Block& block, const Lane& lane, const Task& task) {
  const Status status = lane.all_to_all_v(
      block, {task.dst, task.dst_offset}, {task.src, task.src_offset},
      {task.send, task.received, task.bytes, task.capacity, block.id(), block.count()});
  if (!task.status) return status;
  if (block.id() == 0 && block.is_leader()) *task.status = status.code();
  return status.code() == Code::no_room ? Status() : status;
}

MULTIPEER_FN Status move(const Communicator& c, const Task& task) {
  const Block block = this_block();
  const Lane lane = c.lane(block.id());
  const Range part = block.share(task.bytes);
  const Place dst{task.dst, task.dst_offset + part.offset},
      src{task.src, task.src_offset + part.offset};
  switch (task.call) {
    case Call::broadcast:
      return lane.broadcast(block, dst, src, part.bytes, static_cast<int>(task.root));
    case Call::all_gather:
      return lane.all_gather(block, dst, src, part.bytes, task.bytes);
    case Call::all_to_all:
      return lane.all_to_all(block, dst, src, part.bytes, task.bytes);
    case Call::all_to_all_v:
      return all_to_all_v(block, lane, task);
    default:
      return lane.barrier(block);
  }
}

template <class T>
MULTIPEER_FN Status reduce(const Communicator& c, const Task& task) {
  const Block block = this_block();
  const Lane lane = c.lane(block.id());
  const Range part = block.share(task.bytes);
  const Place dst{task.dst, task.dst_offset + part.offset},
      src{task.src, task.src_offset + part.offset};
  const size_t count = part.bytes / sizeof(T);
  return task.call == Call::all_reduce
             ? lane.all_reduce<T>(block, dst, src, count, task.op)
             : lane.reduce_scatter<T>(block, dst, src, count, task.op, task.bytes / sizeof(T));
}

#define MULTIPEER_STREAM_KERNEL(name, body)                                             \
  extern "C" __global__ void __launch_bounds__(512)                                     \
      name(const __grid_constant__ Communicator c, const __grid_constant__ Task task) { \
    finish(c, body(c, task));                                                           \
  }

MULTIPEER_STREAM_KERNEL(mp_collective_move, move)
MULTIPEER_STREAM_KERNEL(mp_collective_f32, reduce<float>)
MULTIPEER_STREAM_KERNEL(mp_collective_f16, reduce<Half>)
MULTIPEER_STREAM_KERNEL(mp_collective_bf16, reduce<BFloat16>)
MULTIPEER_STREAM_KERNEL(mp_collective_i32, reduce<int32_t>)
MULTIPEER_STREAM_KERNEL(mp_collective_i64, reduce<int64_t>)

}  // namespace multipeer::collective::stream
