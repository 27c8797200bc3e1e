// Memory that peers reach by offset.
#pragma once

#include <multipeer/detail/checks.cuh>

namespace multipeer {

// Memory of one rank or more, each of which has a part. Pass it to a kernel by value.
class Window {
 public:
  Window() = default;

  // This rank's part. A window that was opened from a token has none: it gives null and 0.
  template <class T = char>
  MULTIPEER_FN T* data(detail::Caller caller = {}) const {
    if (detail::is_freed(data_)) detail::report_freed_data(data_, caller);
    return reinterpret_cast<T*>(data_.local);
  }

  // The size of this rank's part. Peer::size gives that of another's.
  MULTIPEER_FN size_t size() const { return data_.bytes; }

 private:
  friend struct detail::Access;

  MULTIPEER_FN explicit Window(const detail::WindowData& data) : data_(data) {}

  detail::WindowData data_;
};

namespace detail {

// How a window's other parts are reached. The form is kept in the lowest bits of WindowData::owner,
// so the test of the owner that every call makes also finds out that a window is plain.
enum class Form : uint64_t {
  plain,         // all parts have one size, and every mapped peer's part is mapped
  uneven,        // each Part says how large it is, and how to reach it
  uneven_slice,  // the same, but no part reaches beyond the slice's size
  opened,        // from a token: `parts` points to one OpenedPart
};
constexpr uint64_t kFormBits = 3;

MULTIPEER_FN Form form_of(const WindowData& w) { return Form{address(w.owner) & kFormBits}; }

MULTIPEER_FN bool owns(const WindowData& w, const RankState* owner) {
  return (address(w.owner) & ~kFormBits) == address(transport_state(owner)) && !is_freed(w);
}

MULTIPEER_FN bool fits(size_t size, size_t offset, size_t bytes) {
  return (offset <= size) & (bytes <= size - offset);
}

// Whether a range lies in this rank's part.
MULTIPEER_FN bool holds(const WindowData& w, const RankState* owner, size_t offset, size_t bytes) {
  return owns(w, owner) & fits(w.bytes, offset, bytes);
}

MULTIPEER_FN bool holds_word(const WindowData& w, const RankState* owner, size_t offset) {
  return holds(w, owner, offset, 8) & (offset % 8 == 0);
}

// Whether the window is plain, and a range lies in its parts. It loads nothing.
MULTIPEER_FN bool holds_plainly(const WindowData& w, const RankState* owner, size_t offset,
                                size_t bytes) {
  return (w.owner == transport_state(owner) && !is_freed(w)) & fits(w.bytes, offset, bytes);
}

MULTIPEER_FN OpenedPart* opened_part(const WindowData& w) {
  return reinterpret_cast<OpenedPart*>(const_cast<Part*>(w.parts));
}

// Returns the window's multicast address, or null unless that reaches just so many parts. The
// caller must know that each of its members has a part.
MULTIPEER_FN char* multicast_among(const WindowData& w, int members) {
  return w.multicast && w.parts->bound == static_cast<uint64_t>(members) ? w.multicast : nullptr;
}

// The size of a rank's part, or 0 if it has none. The window must be this transport's.
MULTIPEER_FN size_t bytes_at(const WindowData& w, int32_t rank) {
  const Form form = form_of(w);
  if (form == Form::opened) return opened_part(w)->owner == rank ? w.parts->bytes : 0;
  const size_t whole = w.parts[rank].bytes, rest = whole - least(whole, w.offset);
  return form == Form::uneven ? rest : least(rest, w.bytes);
}

}  // namespace detail
}  // namespace multipeer
