// Waits and tests for integers in this rank's global memory, which any rank may write. One thread
// makes each call. They acquire, so the thread then sees what came before the writes that it saw.
#pragma once

#include <multipeer/handle.cuh>

namespace multipeer {

// A list of words, and the condition that each is to meet. A signed type is compared as such.
template <class T>
struct Words {
  const T* at;
  size_t count;
  Compare compare;
  T value;
  const T* values = nullptr;  // if given, word i is compared with values[i]
  const int* skip = nullptr;  // if given, word i is left out unless skip[i] is 0
};

// The index of no word.
constexpr size_t kNoWord = ~size_t{0};

template <class T>
MULTIPEER_FN T read_word(const T* word) {
  return static_cast<T>(detail::load_acquire(reinterpret_cast<const detail::Bits<T>*>(word)));
}

namespace detail {

template <class T>
struct SatisfiesAs {
  Compare compare;

  MULTIPEER_FN bool operator()(Bits<T> word, Bits<T> value) const {
    return Satisfies{compare}(static_cast<T>(word), static_cast<T>(value));
  }
};

MULTIPEER_FN Watch watch_of(const Handle& handle) {
  return {Access::data(handle).state, Access::data(handle).timeout_ns, -1};
}

// Returns ok, or the status with which a call on these words must end at once.
template <class T>
MULTIPEER_FN Code check_words(const Handle& handle, const T* at, size_t count) {
  const Watch watch = watch_of(handle);
  if (!MULTIPEER_LIKELY((Access::data(handle).version == kVersion) &
                        (((at != nullptr) & (address(at) % sizeof(T) == 0)) | (count == 0)))) {
    return refuse(handle, Code::bad_argument, "wait or test for {} words of {} bytes at {x}", count,
                  sizeof(T), address(at));
  }
  return MULTIPEER_LIKELY(watch.healthy()) ? Code::ok : watch.failure();
}

// How many words of a list must meet their condition.
enum class Quorum { all, any, some };

// Looks at the words once or, if `waits`, until enough have met their conditions. For `all` it goes
// on from the word that it last missed. For the others it lists in `indices` what one pass has
// found. A list that leaves out every word has nothing to wait for.
template <class T>
MULTIPEER_FN Status look_at(const Handle& handle, const Words<T>& words, Quorum quorum, bool waits,
                            size_t* indices, size_t& found) {
  found = 0;
  if (const Code code = check_words(handle, words.at, words.count); code != Code::ok) return code;
  const Watch watch = watch_of(handle);
  size_t first = 0;
  for (Spin spin;;) {
    Awaited missed{Wait::none, 0, 0, 0};
    MULTIPEER_NO_UNROLL
    for (size_t i = first; i < words.count; ++i) {
      if (words.skip && words.skip[i] != 0) continue;
      const T want = words.values ? words.values[i] : words.value, seen = read_word(words.at + i);
      if (Satisfies{words.compare}(seen, want)) {
        if (quorum != Quorum::all) indices[found++] = i;
        if (quorum == Quorum::any) break;
      } else if (missed.wait == Wait::none) {
        missed = {Wait::word, static_cast<uint32_t>(i), static_cast<Bits<T>>(want),
                  static_cast<Bits<T>>(seen)};
        first = i;
        if (quorum == Quorum::all) break;
      }
    }
    if (found != 0 || missed.wait == Wait::none) return Code::ok;
    if (!waits) return answer_test(Thread(), watch, false, missed);
    if (!spin.again(watch, missed)) return watch.failure();
  }
}

}  // namespace detail

// Waits until the comparison of a word (on the left) with `value` is true, and leaves what the word
// then held in `seen`.
template <class T>
MULTIPEER_FN Status wait_until(const Handle& handle, const T* word, Compare compare, T value,
                               T& seen) {
  using Bits = detail::Bits<T>;
  if (const Code code = detail::check_words(handle, word, 1); code != Code::ok) return code;
  const detail::Watch watch = detail::watch_of(handle);
  Bits bits;
  const bool met =
      detail::await_word(watch, detail::Wait::word, 0, reinterpret_cast<const Bits*>(word),
                         detail::SatisfiesAs<T>{compare}, static_cast<Bits>(value), bits, false);
  seen = static_cast<T>(bits);
  return MULTIPEER_LIKELY(met) ? Code::ok : watch.failure();
}

template <class T>
MULTIPEER_FN Status wait_until(const Handle& handle, const T* word, Compare compare, T value) {
  T seen;
  return wait_until(handle, word, compare, value, seen);
}

// Waits until each word has met its condition at some time.
template <class T>
MULTIPEER_FN Status wait_all(const Handle& handle, const Words<T>& words) {
  size_t found;
  return detail::look_at(handle, words, detail::Quorum::all, true, nullptr, found);
}

// Waits until a word meets its condition, and gives the index of the first that does. That is
// kNoWord if the list leaves out every word.
template <class T>
MULTIPEER_FN Status wait_any(const Handle& handle, const Words<T>& words, size_t& index) {
  size_t found;
  return detail::look_at(handle, words, detail::Quorum::any, true, &(index = kNoWord), found);
}

// The same, but it gives the indices of all that do, and their number.
template <class T>
MULTIPEER_FN Status wait_some(const Handle& handle, const Words<T>& words, size_t* indices,
                              size_t& found) {
  return detail::look_at(handle, words, detail::Quorum::some, true, indices, found);
}

// The tests return Code::pending where those calls would wait.
template <class T>
MULTIPEER_FN Status test_all(const Handle& handle, const Words<T>& words) {
  size_t found;
  return detail::look_at(handle, words, detail::Quorum::all, false, nullptr, found);
}

template <class T>
MULTIPEER_FN Status test_any(const Handle& handle, const Words<T>& words, size_t& index) {
  size_t found;
  return detail::look_at(handle, words, detail::Quorum::any, false, &(index = kNoWord), found);
}

template <class T>
MULTIPEER_FN Status test_some(const Handle& handle, const Words<T>& words, size_t* indices,
                              size_t& found) {
  return detail::look_at(handle, words, detail::Quorum::some, false, indices, found);
}

template <class T>
MULTIPEER_FN Status test_word(const Handle& handle, const T* word, Compare compare, T value) {
  return test_all(handle, Words<T>{word, 1, compare, value});
}

}  // namespace multipeer
