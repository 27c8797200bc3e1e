// Work requests in the format of mlx5 NICs: one big-endian block of 64 bytes, in 16-byte segments.
#pragma once

#include <multipeer/detail/primitives.cuh>

namespace multipeer::detail {

enum class Opcode : uint32_t {
  write = 0x08,
  read = 0x10,
  compare_swap = 0x11,
  fetch_add = 0x12,
  // These are for this rank's proxy itself.
  fetch = 0xf0,   // a read from this rank's own rings
  bind = 0xf1,    // sets Remote::binding
  attach = 0xf2,  // sets StreamBox::peer_ring
  // These atomics need Remote::every_atomic.
  band = 0xf3,
  bor = 0xf4,
  bxor = 0xf5,
  swap = 0xf6,
};

constexpr uint32_t kRequestSegments = 4;
constexpr uint32_t kMaxInlineBytes = 28;
constexpr uint32_t kMaxRequestBytes = 1u << 30;

// A place in registered memory.
struct Address {
  uint64_t at;
  uint32_t key;
};

class Request {
 public:
  // A write or a read of 1 to kMaxRequestBytes.
  MULTIPEER_FN static Request transfer(Opcode opcode, Address remote, Address local,
                                       uint32_t bytes) {
    return {opcode, 3, remote, buffer(local, bytes), {}};
  }

  // A write of the low bytes of a word.
  MULTIPEER_FN static Request write_word(Address remote, uint64_t word, uint32_t bytes) {
    return {Opcode::write, 3, remote, {inline_head(bytes) | word << 32, word >> 32}, {}};
  }

  // A write of 1 to kMaxInlineBytes, whose data is inside the request.
  MULTIPEER_FN static Request write_inline(Address remote, const char* src, uint32_t bytes) {
    uint64_t words[4] = {inline_head(bytes)};
    MULTIPEER_UNROLL
    for (uint32_t i = 0; i < kMaxInlineBytes; ++i) {
      if (i < bytes)
        words[(i + 4) / 8] |= uint64_t{static_cast<uint8_t>(src[i])} << (i + 4) % 8 * 8;
    }
    return {
        Opcode::write, bytes <= 12 ? 3u : 4u, remote, {words[0], words[1]}, {words[2], words[3]}};
  }

  // An atomic on a word of so many bytes. The word's old value lands in `result`.
  MULTIPEER_FN static Request atomic(Opcode opcode, Address remote, Address result,
                                     uint64_t operand, uint64_t compare = 0, uint32_t bytes = 8) {
    return {opcode, 4, remote, {big_endian(operand), big_endian(compare)}, buffer(result, bytes)};
  }

  // The same request, held back until the queue's earlier reads and atomics have ended.
  MULTIPEER_FN Request fenced() const {
    Request request = *this;
    request.flags_ = kFence;
    return request;
  }

  // The same write, which a proxy may copy together with its neighbours, in any order of bytes.
  MULTIPEER_FN Request loose_if(bool is) const {
    Request request = *this;
    request.flags_ = is ? kLoose : 0;
    return request;
  }

  // Writes the request into a block of the ring, as number `index` of a queue pair. Returns its
  // first word, which is the value to store in the doorbell register. A shared queue needs the
  // destination's rank, which takes the place of the immediate data.
  MULTIPEER_FN uint64_t encode(Vector* block, uint64_t index, uint32_t queue_number, bool signalled,
                               uint32_t destination = 0) const {
    const uint32_t head =
        static_cast<uint32_t>(index & 0xffff) << 8 | static_cast<uint32_t>(opcode_);
    const uint64_t first = pair(head, queue_number << 8 | segments_);
    store(block, Vector{first, pair(flags_ | (signalled ? kCompletionWanted : 0), destination)});
    store(block + 1, Vector{big_endian(remote_.at), pair(remote_.key, 0)});
    store(block + 2, third_);
    if (segments_ == 4) store(block + 3, fourth_);
    return first;
  }

 private:
  static constexpr uint32_t kLoose = 0x02, kCompletionWanted = 0x08, kFence = 0x80;

  MULTIPEER_FN Request(Opcode opcode, uint32_t segments, Address remote, Vector third,
                       Vector fourth)
      : opcode_(opcode), segments_(segments), remote_(remote), third_(third), fourth_(fourth) {}

  MULTIPEER_FN static uint64_t pair(uint32_t first, uint32_t second) {
    return big_endian(uint64_t{first} << 32 | second);
  }
  MULTIPEER_FN static Vector buffer(Address local, uint32_t bytes) {
    return {pair(bytes, local.key), big_endian(local.at)};
  }
  MULTIPEER_FN static uint64_t inline_head(uint32_t bytes) { return pair(1u << 31 | bytes, 0); }

  Opcode opcode_;
  uint32_t segments_, flags_ = 0;
  Address remote_;
  Vector third_, fourth_;
};

}  // namespace multipeer::detail
