// Send, recv, send_recv and forward, where at least one of the channels leads to a network peer.
//
// The leader alone follows the protocols. It describes each step to the group, which copies it
// between two barriers.
#pragma once

#include <multipeer/detail/direct.cuh>
#include <multipeer/detail/stream.cuh>

namespace multipeer::detail {

// One end of a transfer: a stream, or the staging ring of a mapped channel, or nothing.
template <bool kSends>
class Leg : StreamEnd<kSends> {
  using Stream = StreamEnd<kSends>;
  using Stream::at_;
  using Stream::bytes_;
  using Stream::channel_;
  using Stream::head_;

 public:
  MULTIPEER_FN Leg(const ChannelData& channel, size_t bytes, bool exists)
      : Stream(channel, exists ? bytes : 0), exists_(exists) {
    if (!exists) head_ = 0;
  }

  using Stream::abandon;
  using Stream::at;
  using Stream::finished;
  using Stream::left;

  MULTIPEER_FN uint32_t max_step() const { return channel_.shape.staging_bytes / 4; }

  MULTIPEER_FN bool start() {
    if (!exists_) return true;
    if (!queued()) return !kSends || send_head(LeaderOnly{}, channel_, bytes_);
    Stream::start();
    return true;
  }

  MULTIPEER_FN uint32_t span() const {
    return queued() ? Stream::span() : staging().span(max_step());
  }

  MULTIPEER_FN bool await(uint32_t step) {
    if (queued()) return Stream::await(step);
    if (!kSends && head_ != 0 && !recv_head(LeaderOnly{}, channel_, bytes_)) return false;
    StagingEnd<kSends> end = staging();
    if (!end.await(end.mark_after(step))) return false;
    end.commit();
    return true;
  }

  MULTIPEER_FN char* open(uint32_t step) {
    return queued() ? Stream::open(step) : staging().position();
  }

  MULTIPEER_FN bool close(uint32_t step) {
    if (queued()) {
      if (!Stream::close(step)) return false;
      if (finished()) Stream::commit();
      return true;
    }
    StagingEnd<kSends> end = staging();
    end.advance(step);
    end.report_progress(end.mark(), true);
    end.commit();
    at_ += step, head_ = 0;
    return true;
  }

 private:
  MULTIPEER_FN bool queued() const { return channel_.entry.queued; }
  // A staging ring's cursor stays in memory between steps.
  MULTIPEER_FN StagingEnd<kSends> staging() const { return {channel_, left()}; }

  bool exists_;
};

// The leader's state. A transfer that does not forward sends and receives in turn, as ExchangeRoute
// does.
struct StreamTransfer {
  Leg<false> in;
  Leg<true> out;
  const char* src;  // of what is sent, unless the transfer forwards
  char* dst;        // of what is received, likewise
  bool forwards;

  bool started = false, receives = false, sends = false;  // the last two describe the open step
  uint32_t step = 0;
};

// Opens the next step and describes it. After a failure, call close_step too.
MULTIPEER_OUTLINE bool open_step(StreamTransfer* transfer, StreamStep* described) {
  StreamTransfer& t = *transfer;
  if (!t.started && !(t.out.start() && t.in.start())) return false;
  t.started = true;
  t.sends = !t.out.finished() &&
            (t.forwards || t.in.finished() || t.out.at() <= t.in.at() + t.in.max_step());
  t.receives = t.forwards || !t.sends;
  t.step = least(t.receives ? t.in.span() : ~0u, t.sends ? t.out.span() : ~0u);
  if ((t.receives && !t.in.await(t.step)) || (t.sends && !t.out.await(t.step))) return false;

  const char* src = t.src + t.out.at();
  char* dst = t.dst + t.in.at();
  if (t.receives && !(src = t.in.open(t.step))) return false;
  if (t.sends && !(dst = t.out.open(t.step))) return false;
  const bool last = (t.receives ? t.in.left() == t.step : t.in.finished()) &&
                    (t.sends ? t.out.left() == t.step : t.out.finished());
  *described = {src, dst, t.receives ? t.in.at() : t.out.at(), t.step, t.receives, last};
  return true;
}

// Sends or releases the open step if it was `copied`. Either way, no slot stays taken.
MULTIPEER_OUTLINE bool close_step(StreamTransfer* transfer, bool copied) {
  StreamTransfer& t = *transfer;
  const bool ok =
      copied && (!t.sends || t.out.close(t.step)) && (!t.receives || t.in.close(t.step));
  t.out.abandon();
  t.in.abandon();
  return ok;
}

// The messages of a transfer. A null channel means that there is no such message.
struct Messages {
  const ChannelData *from, *to;
  char* dst;
  size_t recv_bytes;
  const char* src;
  size_t send_bytes;
  bool forwards;
};

// Carries out a transfer with `copy_step(step)`, which all threads call and which may fail. The
// group must have passed a barrier. All threads get one answer, after a last barrier.
template <class Group, class Copy>
MULTIPEER_FN bool run_steps(const Group& group, const Messages& m, const Copy& copy_step) {
  // Only the leader makes the state, which lies in local memory.
  union Lazy {
    MULTIPEER_FN Lazy() {}
    StreamTransfer transfer;
  } leader;
  if (group.is_leader()) {
    leader.transfer = {{m.from ? *m.from : *m.to, m.recv_bytes, m.from != nullptr},
                       {m.to ? *m.to : *m.from, m.send_bytes, m.to != nullptr},
                       m.src,
                       m.dst,
                       m.forwards};
  }
  StreamStep* described = m.to && m.to->entry.queued ? &StreamEnd<true>::saved(*m.to)->step
                                                     : &StreamEnd<false>::saved(*m.from)->step;
  for (bool ok = true;;) {
    bool last = true;
    if ((ok = group.all(!group.is_leader() || (ok && open_step(&leader.transfer, described))))) {
      const StreamStep step = *described;
      last = step.last;
      ok = group.all(copy_step(step));
    }
    last |= !ok;
    if (group.is_leader()) ok = close_step(&leader.transfer, ok);
    if (last) return group.all(ok);
  }
}

// Carries out a transfer whose mapped messages, if any, are staged. `keep` is as in forward. If the
// transfer both sends and receives in turn, the functor sees only what it receives.
template <class Group, class F>
MULTIPEER_FN bool stream(const Group& group, const Messages& m, char* keep, const F& f) {
  const bool sees_sends = m.from == nullptr;
  return run_steps(group, m, [&](const StreamStep& step) {
    if (keep || (!F::kIsIdentity && (step.receives || sees_sends))) {
      copy({group.rank(), group.size()},
           {step.src, step.dst, keep ? keep + step.at : nullptr, step.bytes, step.at}, f);
    } else {
      copy_general(group, step.src, step.dst, step.bytes);
    }
    return true;
  });
}

// Forwards a small message from a stream to a packet ring.
template <class Group, class F>
MULTIPEER_FN bool stream_to_packets(const Group& group, const ChannelData& from,
                                    const ChannelData& to, char* keep, uint32_t bytes, const F& f) {
  PacketWriter writer(to, bytes);
  const bool ok =
      writer.reserve(group) &&
      run_steps(
          group, {&from, nullptr, nullptr, bytes, nullptr, 0, false}, [&](const StreamStep& step) {
            return copy_lines(group, writer.lines(), bytes, f, Lines<const char>{step.src, bytes},
                              writer, Lines<char>{keep, bytes});
          });
  if (ok && group.is_leader()) writer.commit();
  return ok;
}

// Forwards a small message from a packet ring to a stream. The slot is taken only when the first
// line has come, and the sender then writes the others without waiting.
template <class Group, class F>
MULTIPEER_FN bool packets_to_stream(const Group& group, const ChannelData& from,
                                    const ChannelData& to, char* keep, uint32_t bytes, const F& f) {
  const PacketReader reader(from, bytes);
  uint64_t first;
  const bool ok =
      group.all(!group.is_leader() || reader.read(0, first)) &&
      run_steps(group, {nullptr, &to, nullptr, 0, nullptr, bytes, false},
                [&](const StreamStep& step) {
                  return copy_lines(group, reader.lines(), bytes, f, reader,
                                    Lines<char>{step.dst, bytes}, Lines<char>{keep, bytes});
                });
  if (ok && group.is_leader()) reader.return_credit(), reader.commit();
  return ok;
}

}  // namespace multipeer::detail
