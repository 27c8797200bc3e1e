// The description of a call, which its members compare. The host turns it into an error's text.
#pragma once

#include <multipeer/collective/reduction.cuh>

namespace multipeer::collective {

// Where a buffer starts: in this rank's part of a window, or anywhere in the device's global
// memory.
struct Place {
  const Window* window;  // or null, and the offset is then an address
  size_t offset;

  MULTIPEER_FN Place(const Window& in, size_t at) : window(&in), offset(at) {}
  MULTIPEER_FN Place(const void* p) : window(nullptr), offset(multipeer::detail::address(p)) {}

  MULTIPEER_FN char* here() const {
    return reinterpret_cast<char*>(multipeer::detail::address(window ? window->data() : nullptr) +
                                   offset);
  }
  MULTIPEER_FN Place operator+(size_t bytes) const {
    Place later = *this;
    later.offset += bytes;
    return later;
  }
};

namespace detail {

enum class Kind : uint32_t {
  barrier,
  broadcast,
  all_gather,
  all_to_all,
  all_to_all_v,
  all_reduce,
  reduce_scatter,
  dispatch,
  combine,
  reduce,
  gather,
  scatter,
  all_to_all_sized,
};

MULTIPEER_FN bool reduces(Kind kind) {
  return (kind == Kind::all_reduce) | (kind == Kind::reduce_scatter) | (kind == Kind::reduce);
}

// Whether only the root has an output.
MULTIPEER_FN bool gathers_at_root(Kind kind) {
  return (kind == Kind::reduce) | (kind == Kind::gather);
}

// Whether the input has a piece for each member.
MULTIPEER_FN bool has_piece_for_each(Kind kind) {
  return (kind == Kind::all_to_all) | (kind == Kind::reduce_scatter) | (kind == Kind::scatter);
}

// A stream call's sum in which each member first multiplies its input by a number of its own.
constexpr Op kScaledSum = static_cast<Op>(8);

// The arguments that must be equal on all members. They are compared exactly, and not by a hash.
struct Signature {
  // Elements of a reduction, bytes of a copy or of an all_to_all_v's element, or a layer's number.
  uint64_t count;
  // From the lowest bit: the kind (5 bits), whether it is a stream call (1), the type (5), the
  // operation (5), and the root, or an all_to_all_v's part and parts (24 each).
  uint64_t form;

  static constexpr uint32_t kOnStream = 1 << 5, kMaxParts = (1 << 24) - 1;

  MULTIPEER_FN static Signature of(Kind kind, uint64_t count = 0, uint64_t root_or_parts = 0) {
    return {count, static_cast<uint32_t>(kind) | root_or_parts << 16};
  }

  MULTIPEER_FN static Signature of(Kind kind, uint64_t count, uint64_t root, Element type, Op op) {
    return {count, of(kind, count, root).form | static_cast<uint32_t>(type) << 6 |
                       static_cast<uint32_t>(op) << 11};
  }

  // A packet has only 32 bits for the signature. Where can_pack() holds, packed() loses nothing:
  // the root takes the bits of the type and the operation, which a call that copies does not have.
  // The kind's top bit says that the count is in units of 128. All other calls get a value that is
  // no kind's, and compare their headers too.
  MULTIPEER_FN bool can_pack() const {
    return (count < (count % 128 == 0 ? 1u << 24 : 1u << 17)) &
           (form >> 16 < (form % 32 == uint32_t(Kind::reduce) ? 1u : 1u << 9));
  }
  MULTIPEER_FN uint32_t packed() const {
    const uint32_t low = static_cast<uint32_t>(count),
                   counted = low % 128 == 0 ? low << 8 | 16 : low << 15;
    return can_pack() ? static_cast<uint32_t>(counted | form >> 16 << 6 | (form & 0x7fff)) : 31;
  }

  MULTIPEER_FN bool operator==(const Signature& other) const {
    return (count == other.count) & (form == other.form);
  }
};

// Names a place in the same way on every rank, whatever slice of its window it was given in.
struct PlaceId {
  uint64_t window = 0, offset = 0;

  PlaceId() = default;
  MULTIPEER_FN PlaceId(Place place)
      : window(base::Access::data(*place.window).identity),
        offset(base::Access::data(*place.window).offset + place.offset) {}
};

// The buffers that mates would write and read directly in a large call. They do so only if all give
// the same Places. A member whose buffers they cannot reach gives all zeros.
struct Places {
  PlaceId written, read;
  uint64_t shape = 0;  // odd; it holds whatever else must be the same everywhere, such as a stride
};

// How a call moves its data. In one domain a step is an exchange of packets, and across domains it
// is a pass along the rails. Only a call in one domain can be large. So is a reduce whose root
// reads all inputs itself, which spares steps but loads that one member's links.
enum class Algorithm : uint32_t { by_size, one_step, two_steps, large, root_reads };

// A lane's share of a stream call. The library's own kernels spread such a call over the first
// `lanes` lanes, and each lane compares the signature of the whole call.
struct Share {
  uint32_t lanes = 0;  // 0 in a user's kernel, where each lane's call stands by itself
  Signature whole = {};
  size_t offset = 0, whole_bytes = 0;  // the share's offset in a piece, and a piece's size
  bool ends_reads = false;             // a barrier that follows reads of mates' memory
};

// A lane's part of a call whose pieces have one size. Its arguments have been checked.
struct Job {
  Kind kind;
  Place dst, src;
  size_t bytes, stride;  // of a piece, and between those of a buffer that has one for each member
  int root = -1;
  Reduction how = {};
  Algorithm algorithm = Algorithm::by_size;
};

}  // namespace detail
}  // namespace multipeer::collective
