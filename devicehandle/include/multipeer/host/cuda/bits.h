// Reads the bits of one type as another.
#pragma once

namespace multipeer::host::detail {

template <class To, class From>
To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace multipeer::host::detail
