// Functors: work that send, recv and forward do on the data as it passes.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer {

template <class T, class F>
struct Each {
  static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8,
                "an element has 1, 2, 4 or 8 bytes");

  using Element = T;
  static constexpr bool kIsIdentity = false;

  F f;
};

// Replaces every element by `f(element, index)`, where the index counts elements from the start of
// the message. Some thread of the group calls f once for each, in no particular order, before the
// element is stored. So f may read the destination's old value at that index:
//
//   channel.recv(block, sum, bytes, each<float>([=](float x, size_t i) { return sum[i] + x; }));
template <class T, class F>
MULTIPEER_FN Each<T, F> each(F f) {
  return {f};
}

namespace detail {

struct Identity {
  using Element = uint8_t;
  static constexpr bool kIsIdentity = true;
};

// Applies a functor to the elements in the first `bytes` of a value found `at` bytes into the
// message.
template <class F, class Value>
MULTIPEER_FN Value apply([[maybe_unused]] const F& functor, Value value, [[maybe_unused]] size_t at,
                         [[maybe_unused]] uint32_t bytes = sizeof(Value)) {
  if constexpr (!F::kIsIdentity) {
    using T = typename F::Element;
    T elements[sizeof(Value) / sizeof(T)];
    memcpy(elements, &value, sizeof(Value));
    MULTIPEER_UNROLL
    for (uint32_t i = 0; i < sizeof(Value) / sizeof(T); ++i) {
      if (i * sizeof(T) < bytes) elements[i] = functor.f(elements[i], at / sizeof(T) + i);
    }
    memcpy(&value, elements, sizeof(Value));
  }
  return value;
}

// Whether a buffer exists and holds whole, aligned elements.
template <class F>
MULTIPEER_FN bool suits(const void* buffer, size_t bytes) {
  return (buffer != nullptr || bytes == 0) &&
         (address(buffer) | bytes) % sizeof(typename F::Element) == 0;
}

}  // namespace detail
}  // namespace multipeer
