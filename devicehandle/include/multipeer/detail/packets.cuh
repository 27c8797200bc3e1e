// The packet ring: small messages with the flag inside the data, and the heads of large ones.
//
// A line is two packets. A packet is four bytes of data and a four-byte tag in one atomic word, so
// a receiver that sees the tag has the data, on any link and with no fence. The tag is
//
//   bit 31      phase: 1 on even laps of the ring, 0 on odd
//   bit 30      set on a message's first packet if it was stored with release order
//   bits 15-29  the message's sequence number
//   bits 0-14   its length, or kStaged: then the data of its one line is the length
//
// Messages follow each other without gaps. Every line is thus rewritten on every lap, a stale line
// always has the wrong phase, and the ring needs no cleaning when a counter wraps.
#pragma once

#include <multipeer/detail/copy.cuh>
#include <multipeer/detail/lane.cuh>

namespace multipeer::detail {

#ifndef TUNE_PACKETS
#define TUNE_PACKETS 8192
#endif

// Longer messages go through the staging ring.
constexpr size_t kMaxPacketBytes = TUNE_PACKETS;
// A receiver returns credit, which costs a fence, once it has taken this many lines.
constexpr uint32_t kCreditLines = kLines / 2;
// Lines that one thread has in flight.
constexpr uint32_t kLineBatch = 4;

static_assert(kMaxPacketBytes / 8 + kCreditLines <= kLines, "a drained ring must hold any message");

constexpr uint32_t kPhase = 1u << 31, kFenced = 1u << 30, kStaged = (1u << 15) - 1;

MULTIPEER_FN bool is_staged(size_t bytes) { return bytes > kMaxPacketBytes; }
MULTIPEER_FN uint32_t tag_of(uint64_t packet) { return static_cast<uint32_t>(packet >> 32); }
MULTIPEER_FN uint64_t data_of(Vector line) { return (line.low & 0xffffffff) | line.high << 32; }

// One message's place in a packet ring. Every thread of the group holds an equal copy.
class Packets {
 public:
  MULTIPEER_FN uint32_t lines() const { return lines_; }

 protected:
  MULTIPEER_FN Packets(const Lane& lane, PacketCursor* home, size_t bytes)
      : lane_(lane),
        home_(home),
        cursor_(*home),
        length_(is_staged(bytes) ? kStaged : static_cast<uint32_t>(bytes)),
        lines_(is_staged(bytes) || bytes == 0 ? 1 : (length_ + 7) / 8) {}

  MULTIPEER_FN uint32_t slot(uint32_t line) const { return (cursor_.line + line) % kLines; }

  MULTIPEER_FN uint32_t tag(uint32_t line) const {
    uint32_t phase = (cursor_.line + line) & kLines ? 0 : kPhase;
    return phase | (cursor_.sequence & kStaged) << 15 | length_;
  }

  const Lane& lane_;
  PacketCursor* home_;
  PacketCursor cursor_;
  uint32_t length_, lines_;
};

class PacketWriter : public Packets {
 public:
  MULTIPEER_FN PacketWriter(const Lane& lane, size_t bytes)
      : Packets(lane, &lane.state()->send.packets, bytes) {}

  // Waits until the message fits. The whole group calls it and gets one answer.
  template <class Group>
  MULTIPEER_FN bool reserve(const Group& group) {
    const uint32_t needed = cursor_.line + lines_ - kLines;
    if (reached(cursor_.credit, needed)) return true;
    return group.all(!group.is_leader() ||
                     await_counter(lane_.watch, Wait::packet_room, lane_.channel,
                                   &lane_.here()->lines_taken, needed, cursor_.credit));
  }

  MULTIPEER_FN void write(uint32_t line, uint64_t data) const {
    const uint64_t tag_bits = uint64_t{tag(line)} << 32;
    const Vector packets{tag_bits | (data & 0xffffffff), tag_bits | data >> 32};
    Vector* to = &lane_.there()->lines[slot(line)];
    if (line != 0 || !cursor_.unfenced) return store_halves(to, packets);
    // The channel's earlier puts and signals happen before this store, through the call's opening
    // barrier, and so before whatever follows the receiver's acquire.
    store_release(&to->low, packets.low | uint64_t{kFenced} << 32);
    store_relaxed(&to->high, packets.high);
  }

  // By the leader, after a barrier that follows every thread's construction.
  MULTIPEER_FN void commit() const {
    *home_ = {cursor_.line + lines_, cursor_.credit, cursor_.sequence + 1, 0};
  }
};

class PacketReader : public Packets {
 public:
  MULTIPEER_FN PacketReader(const Lane& lane, size_t bytes)
      : Packets(lane, &lane.state()->recv.packets, bytes), bytes_(bytes) {}

  // Waits for those of lines first, first + stride, ... that belong to the message. It polls them
  // all together: they are sent together, and each poll is a trip to memory.
  template <uint32_t kCount>
  MULTIPEER_FN bool read(uint32_t first, uint32_t stride, uint64_t (&data)[kCount]) const {
    const Vector* ring = lane_.here()->lines;
    Vector got[kCount] = {};
    for (Spin spin;;) {
      uint32_t wrong = 0;
      MULTIPEER_UNROLL
      for (uint32_t k = 0; k < kCount; ++k) {
        if (first + k * stride < lines_) got[k] = load_halves(&ring[slot(first + k * stride)]);
      }
      MULTIPEER_UNROLL
      for (uint32_t k = 0; k < kCount; ++k) {
        if (first + k * stride < lines_) wrong |= tag_error(got[k], first + k * stride);
      }
      if (wrong == 0) break;
      // Only the first line is sure to be of the message that is really there.
      const uint32_t head_error = tag_error(got[0], 0);
      if (first == 0 && head_error != 0 && !(head_error & kPhase)) return mismatch(got[0]);
      if (!spin.again(lane_.watch, {Wait::packet, lane_.channel, cursor_.sequence + uint64_t{1},
                                    cursor_.sequence})) {
        return false;
      }
    }
    if (tag_of(got[0].low) & kFenced) load_acquire(&ring[slot(0)].low);
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kCount; ++k) data[k] = data_of(got[k]);
    return true;
  }

  // Waits for the head of a staged message.
  MULTIPEER_FN bool read_head() const {
    uint64_t length[1] = {};
    return read(0, 0, length) && (length[0] == bytes_ || mismatch(length[0]));
  }

  // By the leader, after a barrier that follows every thread's reads. The release keeps the
  // sender's next lap from overtaking them.
  MULTIPEER_FN void commit() const {
    PacketCursor next{cursor_.line + lines_, cursor_.credit, cursor_.sequence + 1, 0};
    if (next.line - next.credit >= kCreditLines) {
      next.credit = next.line;
      store_release(&lane_.there()->lines_taken, next.credit);
    }
    *home_ = next;
  }

 private:
  MULTIPEER_FN uint32_t tag_error(Vector got, uint32_t line) const {
    return ((tag_of(got.low) ^ tag(line)) | (tag_of(got.high) ^ tag(line))) & ~kFenced;
  }

  MULTIPEER_FN bool mismatch(Vector head) const {
    const uint32_t length = tag_of(head.low) & kStaged;
    return mismatch(length == kStaged ? data_of(head) : length);
  }

  MULTIPEER_FN bool mismatch(uint64_t sent) const {
    fail(lane_.watch.rank, Code::mismatch, lane_.watch.peer,
         {Wait::packet, lane_.channel, bytes_, sent});
    return false;
  }

  size_t bytes_;
};

// A small message's bytes in the caller's memory, line by line.
template <class Byte>
struct Lines {
  Byte* buffer;
  uint32_t bytes;

  MULTIPEER_FN uint32_t bytes_in(uint32_t line) const { return least(8u, bytes - 8 * line); }

  MULTIPEER_FN bool read(uint32_t first, uint32_t stride, uint64_t (&data)[kLineBatch]) const {
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kLineBatch; ++k) {
      const uint32_t line = first + k * stride;
      data[k] = 8 * line < bytes ? load_word(buffer + 8 * line, bytes_in(line)) : 0;
    }
    return true;
  }

  MULTIPEER_FN void write(uint32_t line, uint64_t data) const {
    if (buffer) store_word(buffer + 8 * line, data, bytes_in(line));
  }
};

// Moves this thread's lines of a small message from a source to every sink.
template <class Group, class F, class Source, class... Sinks>
MULTIPEER_FN bool relay_lines(const Group& group, uint32_t lines, uint32_t bytes, const F& f,
                              const Source& source, const Sinks&... sinks) {
  MULTIPEER_NO_UNROLL
  for (uint32_t first = group.rank(); first < lines; first += kLineBatch * group.size()) {
    uint64_t data[kLineBatch] = {};
    if (!source.read(first, group.size(), data)) return false;
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kLineBatch; ++k) {
      const uint32_t line = first + k * group.size();
      if (line >= lines) break;
      const uint64_t result = apply(f, data[k], 8 * line, bytes - 8 * line);
      (sinks.write(line, result), ...);
    }
  }
  return true;
}

}  // namespace multipeer::detail
