// The kernels behind the host's calls. The host has checked their arguments and reads no result, so
// a status other than ok fails the transport.
#include <multipeer/detail/lifetime.cuh>
#include <multipeer/detail/turn.cuh>
#include <multipeer/device.cuh>

#include "batch.cuh"

namespace multipeer::calls {

using detail::Lifetime;
using detail::Turn;

// Go gives it as calls.Path: a channel, and its number among the things that calls take turns with.
struct Path {
  int32_t peer;
  uint32_t channel, thing;

  MULTIPEER_FN Channel open(const Handle& h) const { return h.peer(peer).channel(channel); }

  // A message that is cut over several channels has a block for each.
  MULTIPEER_FN Path of_block() const { return {peer, channel + blockIdx.x, thing + blockIdx.x}; }
};

// After a failure this changes nothing: the first one stays.
MULTIPEER_FN void conclude(const Handle& h, Status status) {
  if (!status && threadIdx.x == 0) (void)h.abort(status);
}

// Runs a call that may overlap with others on its channel. It still counts its end, so that later
// calls on other streams follow it.
template <class Work>
MULTIPEER_FN void beside_others(const Handle& h, Turn turn, const Path& path, bool alive,
                                const Work& work) {
  conclude(h, alive ? work() : detail::refuse_freed(h));
  this_block().sync();
  if (threadIdx.x == 0) turn.end(path.thing);
}

#define MULTIPEER_CLASH                                                                          \
  " ran at the same time, which happens when a framework's graph is replayed beside another or " \
  "beside other calls; order the replays on one stream, or give each "

MULTIPEER_FN Status refuse_clash(const Handle& h, int32_t peer, const char* text, uint32_t index) {
  const detail::HandleData& data = detail::Access::data(h);
  const detail::Watch watch{data.state, data.timeout_ns, h.to_world(peer)};
  return detail::refuse(watch, Code::bad_argument, text, index);
}

// These kernels are not built for the checking mode. In that mode, which is when the host has named
// the kernel in the handle, they still claim what they use, for the program's kernels to find.
MULTIPEER_FN bool is_checked(const Handle& h) { return detail::Access::data(h).kernel != 0; }

MULTIPEER_FN bool claim(const Handle& h, const char* call, detail::Thing thing) {
  const detail::HandleData& data = detail::Access::data(h);
  return detail::take_claim(detail::watch_of(data, -1), {{data.kernel, nullptr}, call, 0, true},
                            thing);
}

MULTIPEER_FN void drop(const Handle& h, detail::Thing thing) {
  detail::drop_claim(detail::Access::data(h).state, thing.state);
}

// A thing that a call must have to itself, and what to say if another call has it.
struct Need {
  enum Kind { kSend, kRecv, kConsume } kind;
  uint32_t thing;
  int32_t peer;
  uint32_t index;
  const char* clash;

  MULTIPEER_FN bool enter(Turn turn) const { return threadIdx.x != 0 || turn.enter(thing); }

  MULTIPEER_FN const char* call() const {
    return kind == kSend ? "send" : kind == kRecv ? "recv" : "consume";
  }

  MULTIPEER_FN detail::Thing to_claim(const Handle& h) const {
    if (kind == kConsume) return detail::consumed_signal(detail::Access::data(h.peer(peer)), index);
    const detail::ChannelData channel = detail::Access::data(h.peer(peer).channel(index));
    return kind == kSend ? detail::sending_side(channel) : detail::receiving_side(channel);
  }
};

MULTIPEER_FN Need to_send(const Path& to) {
  return {Need::kSend, to.thing, to.peer, to.channel,
          "two sends to {peer} on channel {}" MULTIPEER_CLASH "its own channel"};
}

MULTIPEER_FN Need to_receive(const Path& from) {
  return {Need::kRecv, from.thing, from.peer, from.channel,
          "two receives from {peer} on channel {}" MULTIPEER_CLASH "its own channel"};
}

// Runs a call that must be alone with what it needs. `changes` is that of its lifetimes, whose
// loads then share their trip to memory with the first need's.
template <size_t kCount, class Work>
MULTIPEER_FN void alone(const Handle& h, Turn turn, const Need (&needs)[kCount], uint32_t changes,
                        const Work& work) {
  const auto block = this_block();
  bool free[kCount];
  MULTIPEER_UNROLL
  for (size_t i = 0; i < kCount; ++i) free[i] = needs[i].enter(turn);
  Status status = detail::unchanged(changes) ? Code::ok : detail::refuse_freed(h);
  MULTIPEER_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    if (!block.all(free[i] & static_cast<bool>(status)) && status)
      status = refuse_clash(h, needs[i].peer, needs[i].clash, needs[i].index);
  }
  const bool claims = is_checked(h) && status;
  MULTIPEER_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    if (claims && !block.all(threadIdx.x != 0 || claim(h, needs[i].call(), needs[i].to_claim(h))))
      status = Code::aborted;
  }
  conclude(h, status ? work() : status);
  block.sync();
  MULTIPEER_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    if (claims && threadIdx.x == 0) drop(h, needs[i].to_claim(h));
    if (threadIdx.x == 0) turn.leave(needs[i].thing);
  }
}

// `team` is the lifetime of the handle.
#define MULTIPEER_CALL(name, ...) \
  extern "C" __global__ void __launch_bounds__(1024) name(Handle h, Lifetime team, ##__VA_ARGS__)

// A host whose token is being withdrawn lets the blocks that it has queued end first.
MULTIPEER_FN Status count_end(const Window& far, Status status) {
  const detail::WindowData& w = detail::Access::data(far);
  if (detail::form_of(w) == detail::Form::opened && threadIdx.x == 0)
    detail::add_release(&detail::opened_part(w)->blocks_ended, 1);
  return status;
}

// The blocks of a put or a get share its bytes, on one channel.
MULTIPEER_CALL(mp_call_put, Turn turn, Path to, Window dst, size_t dst_offset, Window src,
               size_t src_offset, size_t bytes) {
  beside_others(h, turn, to, detail::alive(team, dst, src), [&] {
    const auto block = with_scratch(this_block());
    const Range part = block.share(bytes);
    return count_end(dst, to.open(h).put(block, dst, dst_offset + part.offset, src,
                                         src_offset + part.offset, part.bytes));
  });
}

MULTIPEER_CALL(mp_call_get, Turn turn, Path from, Window dst, size_t dst_offset, Window src,
               size_t src_offset, size_t bytes) {
  beside_others(h, turn, from, detail::alive(team, dst, src), [&] {
    const auto block = with_scratch(this_block());
    const Range part = block.share(bytes);
    return count_end(src, from.open(h).get(block, dst, dst_offset + part.offset, src,
                                           src_offset + part.offset, part.bytes));
  });
}

// `list_memory` is the lifetime of the window that holds the list, if any.
MULTIPEER_CALL(mp_call_batch, Turn turn, Path path, Window dst, Window src, Lifetime list_memory,
               List list) {
  beside_others(h, turn, path, detail::alive(team, dst, src, list_memory), [&]() -> Status {
    const Peer peer = list.outcome ? h.peer(path.peer).lenient() : h.peer(path.peer);
    const Window far = list.gets ? src : dst;
    const auto move = [&](const Channel& channel, const Window& plain) {
      return BatchMove(list, channel, list.gets ? dst : plain, list.gets ? plain : src).run();
    };
    Status status = count_end(far, peer.channel(path.channel).visit(this_block(), far, move));
    if (status) status = peer.flush(this_block());
    if (!list.outcome || !detail::is_refusal(status.code())) return status;
    if (threadIdx.x == 0) detail::store_relaxed(&list.outcome->code, uint32_t(status.code()));
    return Code::ok;
  });
}

MULTIPEER_CALL(mp_call_signal, Turn turn, Path to, uint32_t slot, bool adds, uint64_t value) {
  beside_others(h, turn, to, detail::alive(team),
                [&] { return to.open(h).signal(this_block(), {slot, adds, value}); });
}

MULTIPEER_CALL(mp_call_wait, int32_t peer, uint32_t slot, Compare compare, uint64_t value) {
  conclude(h, detail::alive(team) ? h.peer(peer).wait(this_block(), slot, compare, value)
                                  : detail::refuse_freed(h));
}

MULTIPEER_CALL(mp_call_consume, Turn turn, uint32_t thing, int32_t peer, uint32_t slot,
               uint64_t count) {
  const Need need{Need::kConsume, thing, peer, slot,
                  "two calls that consume signal {} from {peer}" MULTIPEER_CLASH "its own signal"};
  alone(h, turn, {need}, detail::changes(team),
        [&] { return h.peer(peer).consume(this_block(), slot, count); });
}

// Go gives it as calls.Probe: the test of whether a wait, a consume or a receive would have to
// wait.
struct Probe {
  enum Kind : uint32_t { kWait, kConsume, kRecv } kind;
  int32_t peer;
  uint32_t index;  // of the signal or the channel
  Compare compare;
  uint64_t value;
  const uint64_t* thing;  // its word in the order of calls, or null
  uint32_t ended;         // that word's count once all queued calls have ended
  uint32_t ready;         // the result

  // Work that has come while an earlier call is queued or running belongs to that call.
  MULTIPEER_FN bool test(const Handle& h) const {
    if (thing && detail::load_acquire(thing) != uint64_t{ended} << 32) return false;
    const Peer from = h.peer(peer);
    return static_cast<bool>(kind == kWait      ? from.test(this_thread(), index, compare, value)
                             : kind == kConsume ? from.test_consume(this_thread(), index, value)
                                                : from.channel(index).test_recv(this_thread()));
  }
};

MULTIPEER_CALL(mp_call_probe, Probe* probes, uint32_t count) {
  if (!detail::alive(team)) return conclude(h, detail::refuse_freed(h));
  MULTIPEER_NO_UNROLL
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) probes[i].ready = probes[i].test(h);
}

MULTIPEER_CALL(mp_call_flush) {
  conclude(h, detail::alive(team) ? h.flush(this_block()) : detail::refuse_freed(h));
}

// A barrier's state is kept for each pair, so it needs a thing for each other member: that of the
// job's rank r is `first_thing + r * stride`.
MULTIPEER_CALL(mp_call_barrier, Turn turn, uint32_t first_thing, uint32_t stride, uint32_t id) {
  if (!detail::alive(team)) return conclude(h, detail::refuse_freed(h));
  const auto block = this_block();
  const auto for_others = [&](auto use) {
    MULTIPEER_NO_UNROLL
    for (int i = block.rank(); i < h.size(); i += block.size()) {
      if (i != h.rank()) use(i, first_thing + h.to_world(i) * stride);
    }
  };
  const auto to_claim = [&](int member) {
    return detail::barrier_with(detail::Access::data(h.peer(member)), id);
  };
  Status status;
  for_others([&](int member, uint32_t thing) {
    if (!turn.enter(thing)) {
      status = refuse_clash(
          h, member, "two barriers with the id {} and {peer}" MULTIPEER_CLASH "its own id", id);
    } else if (is_checked(h) && !claim(h, "barrier", to_claim(member))) {
      status = Code::aborted;
    }
  });
  if (block.all(static_cast<bool>(status))) {
    // The puts before it may have gone to a rank that is no member.
    status = detail::check_deliveries(block, detail::Access::data(h));
    conclude(h, status ? h.barrier(block, id) : status);
  }
  block.sync();
  for_others([&](int member, uint32_t thing) {
    if (is_checked(h)) drop(h, to_claim(member));
    turn.leave(thing);
  });
}

// A buffer's lifetime is that of the window which holds it, if any.
MULTIPEER_CALL(mp_call_send, Turn turn, Path first, Lifetime buffer, const char* src,
               size_t bytes) {
  const Path to = first.of_block();
  alone(h, turn, {to_send(to)}, detail::changes(team, buffer), [&] {
    const auto block = with_scratch(this_block());
    const Range part = block.share(bytes);
    return to.open(h).send(block, src + part.offset, part.bytes);
  });
}

MULTIPEER_CALL(mp_call_recv, Turn turn, Path first, Lifetime buffer, char* dst, size_t bytes) {
  const Path from = first.of_block();
  alone(h, turn, {to_receive(from)}, detail::changes(team, buffer), [&] {
    const auto block = with_scratch(this_block());
    const Range part = block.share(bytes);
    return from.open(h).recv(block, dst + part.offset, part.bytes);
  });
}

MULTIPEER_CALL(mp_call_send_recv, Turn turn, Path first_to, Lifetime src_buffer, const char* src,
               size_t send_bytes, Path first_from, Lifetime dst_buffer, char* dst,
               size_t recv_bytes) {
  const Path to = first_to.of_block(), from = first_from.of_block();
  const uint32_t changes = detail::changes(team, src_buffer, dst_buffer);
  alone(h, turn, {to_send(to), to_receive(from)}, changes, [&] {
    const auto block = with_scratch(this_block());
    const Range out = block.share(send_bytes), in = block.share(recv_bytes);
    return send_recv(block, to.open(h), src + out.offset, out.bytes, from.open(h), dst + in.offset,
                     in.bytes);
  });
}

}  // namespace multipeer::calls
