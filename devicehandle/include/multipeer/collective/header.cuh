// A call starts with a header from each mate to every other, so members whose calls differ find out
// before any of them can succeed. An exchange of packets skips the header if its packets' tags can
// describe the call. It then sends one only after it has seen a packet of another call.
//
// A header is a run of packets that ends where the sender's piece starts in its slot. The last two
// packets hold the signature. A large call puts its Places before them.
#pragma once

#include <multipeer/collective/mistake.cuh>

namespace multipeer::collective::detail {

// The tags of packets repeat after this many calls.
constexpr uint32_t kCallsPerLap = 0x8000;
// The bits of a packet's tag that tell one call from the next.
constexpr uint32_t kTagMask = 2 * kCallsPerLap - 1;

// The slots that one call uses. A lane has two sets of them, and its calls alternate between the
// sets. A call needs something from every mate, so none can be two calls ahead of another, and no
// slot is overwritten before it is read.
struct Slots {
  const Workspace& w;
  uint32_t lane, tag;
  size_t start;

  // Where the piece from a mate starts.
  MULTIPEER_FN size_t from(int mate) const { return start + mate * w.slot_bytes(); }

  MULTIPEER_FN Packet* packets(size_t offset) const {
    return reinterpret_cast<Packet*>(w.window.data() + offset);
  }

  // That of a header which has come.
  MULTIPEER_FN Signature signature_from(int mate) const {
    const Packet* end = packets(from(mate));
    return {Packet::load(end - 2).data(), Packet::load(end - 1).data()};
  }
};

// Returns false if the rank has failed.
MULTIPEER_OUTLINE bool await_packet(const Workspace& w, int mate, const Packet* at, uint32_t tag) {
  const base::Watch watch = w.watch(w.world(mate));
  for (base::Spin spin; !Packet::load(at).has(tag, kTagMask);) {
    if (!spin.again(watch, {base::Wait::flag, 0, tag, 0})) return false;
  }
  return true;
}

// Called by a thread that has seen a signature other than its own, in a team of one domain. It
// waits for the signatures of all members, and then fails the transport with the one that differs
// at fault.
MULTIPEER_COLD void blame_difference(Slots slots, Signature mine) {
  const Workspace& w = slots.w;
  MULTIPEER_NO_UNROLL
  for (int i = 0; i < 2 * w.mates; ++i) {
    const Packet* at = slots.packets(slots.from(i / 2)) - 2 + i % 2;
    if (i / 2 != w.index && !await_packet(w, i / 2, at, slots.tag)) return;
  }
  blame_odd_member(w.team, slots.lane, [&](int member) {
    return member == w.index ? mine : slots.signature_from(member);
  });
}

// How a mate's header compares with this rank's. The lowest of several stands for them all.
enum class Entry : uint32_t { failed, other_call, other_places, same };

template <int kWords>
struct Header {
  static_assert(kWords * sizeof(Packet) <= kHeaderBytes);

  uint64_t words[kWords];

  MULTIPEER_FN void send(const Slots& slots, int mate) const {
    Packet* end = reinterpret_cast<Packet*>(slots.w.at_mate(mate, slots.from(slots.w.index)));
    MULTIPEER_UNROLL
    for (int k = 0; k < kWords; ++k) Packet(words[k], slots.tag).store(end - kWords + k);
  }

  // The same for a call that sends no packets of data. A mate that expects those polls only the
  // first, which this fills so as to show it that the calls differ.
  MULTIPEER_FN void announce(const Slots& slots, int mate) const {
    send(slots, mate);
    Packet(0, slots.tag)
        .store(reinterpret_cast<Packet*>(slots.w.at_mate(mate, slots.from(slots.w.index))));
  }

  // Waits for a mate's header. In a team of one domain, one of another call fails the transport.
  MULTIPEER_FN Entry check(const Slots& slots, int mate) const {
    constexpr uint32_t kQuickPolls = 64;
    const Signature mine{words[kWords - 2], words[kWords - 1]};
    const Packet* at = slots.packets(slots.from(mate)) - kWords;
    for (uint32_t polls = 0;; ++polls) {
      Packet got[kWords];
      MULTIPEER_UNROLL
      for (int k = 0; k < kWords; ++k) got[k] = Packet::load(at + k);
      int missing = -1;
      bool same = true;
      MULTIPEER_UNROLL
      for (int k = 0; k < kWords; ++k) {
        if (!got[k].has(slots.tag)) missing = k;
        same &= got[k].data() == words[k];
      }
      const Signature theirs{got[kWords - 2].data(), got[kWords - 1].data()};
      if (missing < kWords - 2 && !MULTIPEER_LIKELY(theirs == mine)) {
        if (slots.w.domains > 1) return Entry::other_call;
        blame_difference(slots, mine);
        return Entry::failed;
      }
      if (MULTIPEER_LIKELY(missing < 0)) return same ? Entry::same : Entry::other_places;
      if (polls >= kQuickPolls && !await_packet(slots.w, mate, at + missing, slots.tag))
        return Entry::failed;
    }
  }
};

MULTIPEER_FN Header<2> header_of(Signature s) { return {{s.count, s.form}}; }

MULTIPEER_FN Header<7> header_of(Signature s, const Places& p) {
  return {
      {p.written.window, p.written.offset, p.read.window, p.read.offset, p.shape, s.count, s.form}};
}

}  // namespace multipeer::collective::detail
