// Small collectives, in one step: every member sends its piece straight to every other's slot.
//
// Calls use the two halves of the slots in turn. Each call needs something from every member, so
// none can be two calls ahead of another, and no slot is overwritten before it is read.
#pragma once

#include <multipeer/collective/combine.cuh>

namespace multipeer::collective::detail {

// Who sends what: member i gets `bytes` from `src + i * src_stride`. With a root, only that sends.
struct Trade {
  Place dst, src;
  size_t dst_stride, src_stride;
  uint32_t bytes;
  int root;  // or -1

  MULTIPEER_FN uint32_t bytes_from(int member) const {
    return root < 0 || member == root ? bytes : 0;
  }
};

MULTIPEER_COLD uint64_t load_ragged(const char* p, uint32_t bytes) {
  uint64_t word = 0;
  for (uint32_t i = 0; i < bytes && i < 8; ++i)
    word |= uint64_t{static_cast<uint8_t>(p[i])} << 8 * i;
  return word;
}

MULTIPEER_COLD void store_ragged(char* p, uint32_t bytes, uint64_t word) {
  for (uint32_t i = 0; i < bytes && i < 8; ++i) p[i] = static_cast<char>(word >> 8 * i);
}

// For the word at `p`, which is `left` bytes before the end.
MULTIPEER_FN bool is_whole(const char* p, uint32_t left) {
  return (left >= 8) & (reinterpret_cast<size_t>(p) % 8 == 0);
}

MULTIPEER_FN uint64_t load_word(const char* p, uint32_t left) {
  return MULTIPEER_LIKELY(is_whole(p, left)) ? load_unit<uint64_t>(p) : load_ragged(p, left);
}

MULTIPEER_FN void store_word(char* p, uint32_t left, uint64_t word) {
  MULTIPEER_LIKELY(is_whole(p, left)) ? store_unit(p, word) : store_ragged(p, left, word);
}

// Puts member i's piece at `dst + i * dst_stride`.
struct Keep {
  const Trade& trade;

  MULTIPEER_FN void take(int member, uint32_t at, uint64_t word) const {
    if (at < trade.bytes_from(member))
      store_word(trade.dst.here() + member * trade.dst_stride + at, trade.bytes - at, word);
  }
  MULTIPEER_FN void finish(uint32_t) const {}

  template <class Group>
  MULTIPEER_FN bool take_slots(const Call<Group>& call, uint32_t half) const {
    for (int i = 0; i < call.size; ++i) {
      if (!call.put(call.rank, parcel(trade.dst + i * trade.dst_stride, call.slot(half, i),
                                      trade.bytes_from(i))))
        return false;
    }
    return true;
  }
};

// Reduces the pieces into `dst`, in the order of ranks.
template <class T>
struct Reduce {
  const Trade& trade;
  Op op;
  Total<T, uint64_t> total = {};

  MULTIPEER_FN void take(int member, uint32_t, uint64_t word) {
    member == 0 ? total.start(word) : total.take(op, word);
  }
  MULTIPEER_FN void finish(uint32_t at) const {
    store_word(trade.dst.here() + at, trade.bytes - at, total.result());
  }

  template <class Group>
  MULTIPEER_FN bool take_slots(const Call<Group>& call, uint32_t half) const {
    return combine<T>(
        call, op, call.size, [&](int i) { return call.slot(half, i).here(); }, 1,
        [&](int) { return trade.dst.here(); }, trade.bytes);
  }
};

// A packet's tag is 16 bits of the call's signature, and a count that comes round after this many.
constexpr uint32_t kCallsPerLap = 0x8000;

// A trade in packets, for members that are all mapped. It needs no fence. The packets of kBatch
// members make the trip from memory together.
template <int kBatch, class Group>
class PacketTrade {
 public:
  MULTIPEER_FN PacketTrade(const Call<Group>& call, const Trade& trade)
      : call_(call),
        trade_(trade),
        slots_(call.slot(call.small_calls() % 2, 0).offset),
        tag_(call.signature() << 16 | kCallsPerLap | call.small_calls() % kCallsPerLap) {}

  // A thread sends one word ahead of the one that it receives, so that packets go both ways at
  // once. A word's sender waits only for earlier words, so the earliest can always move.
  template <class Sink>
  MULTIPEER_FN Status run(Sink& sink) const {
    const uint32_t first = 8 * call_.group.rank(), stride = 8 * call_.group.size();
    uint32_t out = first;
    MULTIPEER_NO_UNROLL
    for (uint32_t at = first; at < trade_.bytes; at += stride) {
      const uint32_t end = smaller(trade_.bytes, at + 2 * stride);
      MULTIPEER_NO_UNROLL
      for (; out < end; out += stride) send(out);
      if (const Status came = receive(at, sink); !MULTIPEER_LIKELY(came)) return came;
    }
    return Code::ok;
  }

 private:
  static constexpr uint32_t kBriefPolls = 64;

  // A member with nothing to say still sends one packet.
  MULTIPEER_FN void send(uint32_t at) const {
    const bool speaks = trade_.bytes_from(call_.rank) != 0;
    if (!speaks && at != 0) return;
    const size_t offset = slot_offset(call_.rank, at);
    Packet packet(speaks ? word_for(0, at) : 0, tag_);
    MULTIPEER_NO_UNROLL
    for (int first = 0; first < batches_end(); first += kBatch) {
      char* bases[kBatch] = {};
      MULTIPEER_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (is_peer(first + k)) bases[k] = call_.w.seats()[first + k].workspace;
      }
      MULTIPEER_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (!is_peer(first + k)) continue;
        if (trade_.src_stride != 0) packet = Packet(word_for(first + k, at), tag_);
        packet.store(reinterpret_cast<Packet*>(bases[k] + offset));
      }
    }
  }

  template <class Sink>
  MULTIPEER_FN Status receive(uint32_t at, Sink& sink) const {
    const uint64_t own = trade_.bytes_from(call_.rank) ? word_for(call_.rank, at) : 0;
    MULTIPEER_NO_UNROLL
    for (int first = 0; first < batches_end(); first += kBatch) {
      Packet got[kBatch];
      for (uint32_t polls = 0; !MULTIPEER_LIKELY(poll(first, at, got));) {
        if (++polls < kBriefPolls) continue;
        for (int i = first; i < smaller(first + kBatch, call_.size); ++i) {
          if (!expects(i, at)) continue;
          const Status came = await(call_.w.team.peer(i), packet_at(i, at), tag_);
          if (!came) return came;
        }
      }
      MULTIPEER_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (first + k < call_.size)
          sink.take(first + k, at, first + k == call_.rank ? own : got[k].data());
      }
    }
    sink.finish(at);
    return Code::ok;
  }

  // Smaller batches are chosen only if one holds all members.
  MULTIPEER_FN int batches_end() const { return kBatch < 8 ? 1 : call_.size; }
  MULTIPEER_FN bool is_peer(int member) const {
    return (member < call_.size) & (member != call_.rank);
  }

  MULTIPEER_FN size_t slot_offset(int member, uint32_t at) const {
    return slots_ + 2 * (member * call_.w.small_bytes + at);
  }
  MULTIPEER_FN const Packet* packet_at(int member, uint32_t at) const {
    return reinterpret_cast<const Packet*>(call_.w.window.data() + slot_offset(member, at));
  }
  MULTIPEER_FN bool expects(int member, uint32_t at) const {
    return is_peer(member) & (at == 0 || trade_.bytes_from(member) != 0);
  }
  MULTIPEER_FN uint64_t word_for(int member, uint32_t at) const {
    return load_word(trade_.src.here() + member * trade_.src_stride + at, trade_.bytes - at);
  }

  MULTIPEER_FN bool poll(int first, uint32_t at, Packet (&got)[kBatch]) const {
    MULTIPEER_UNROLL
    for (int k = 0; k < kBatch; ++k)
      got[k] = expects(first + k, at) ? Packet::load(packet_at(first + k, at)) : Packet(0, tag_);
    bool all = true;
    MULTIPEER_UNROLL
    for (int k = 0; k < kBatch; ++k) all &= got[k].has(tag_);
    return all;
  }

  // A packet with this call's count and another signature is from another call.
  static MULTIPEER_OUTLINE Status await(Peer peer, const Packet* at, uint32_t tag) {
    Packet packet;
    const Status came = peer.wait_packet(at, tag, packet, 0xffff);
    return came && !packet.has(tag) ? Code::mismatch : came;
  }

  const Call<Group>& call_;
  const Trade& trade_;
  const size_t slots_;
  const uint32_t tag_;
};

// Wipes the slots before old tags come round again. It is also when a run of calls that never wait
// long learns of an abort.
template <class Group>
MULTIPEER_OUTLINE bool wipe_slots(Group group, const Workspace& w, uint32_t lane) {
  Call<Group> call(group, w, lane, 0);
  if (!call.agree(w.team.status()) || !call.meet()) return false;
  Packet* packets = reinterpret_cast<Packet*>(call.slot(0, 0).here());
  const size_t count = (call.stage().offset - call.slot(0, 0).offset) / sizeof(Packet);
  for (size_t i = group.rank(); i < count; i += group.size()) Packet(0, 0).store(packets + i);
  return call.meet();
}

// With network peers, a slot's first half takes what arrives and its second what is to be sent. So
// no put need be awaited.
template <class Group>
MULTIPEER_OUTLINE bool trade_by_puts(Call<Group> call, Trade trade) {
  const uint32_t half = call.small_calls() % 2, bytes = trade.bytes_from(call.rank);
  const auto outgoing = [&](int peer) {
    return call.slot(half, trade.src_stride ? peer : 0) + call.w.small_bytes;
  };
  for (int i = 0; i < (trade.src_stride ? call.size : 1); ++i) {
    if (!call.put(call.rank, parcel(outgoing(i), trade.src + i * trade.src_stride, bytes)))
      return false;
  }
  return call.deliver([&](int peer) {
    return parcel(call.slot(half, call.rank), outgoing(peer), bytes);
  }) && call.enter();
}

template <class Group, class Sink>
MULTIPEER_FN bool trade_small(Call<Group>& call, const Trade& trade, Sink sink) {
  const Group& group = call.group;
  if (!MULTIPEER_LIKELY(group.all(call.w.team.healthy()))) return false;
  call.count_small_call();
  if (!MULTIPEER_LIKELY(call.w.domains == 1))
    return trade_by_puts(call, trade) && sink.take_slots(call, call.small_calls() % 2);

  const Status status = call.size <= 2   ? PacketTrade<2, Group>(call, trade).run(sink)
                        : call.size <= 4 ? PacketTrade<4, Group>(call, trade).run(sink)
                                         : PacketTrade<8, Group>(call, trade).run(sink);
  if (!MULTIPEER_LIKELY(call.agree(status))) return false;
  return MULTIPEER_LIKELY(call.small_calls() % kCallsPerLap != 0) ||
         wipe_slots(group, call.w, call.lane());
}

}  // namespace multipeer::collective::detail
