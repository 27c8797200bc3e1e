// Copies by threads: 16-byte stores whatever the alignment of source and destination.
#pragma once

#include <multipeer/detail/primitives.cuh>
#include <multipeer/functor.cuh>

namespace multipeer::detail {

// A contiguous part of a transfer.
struct Piece {
  const char* src;
  char* dst;
  char* also;  // a second destination, or null
  size_t bytes;
  size_t at;  // the piece's offset in its message
};

// The threads that share a copy: the calling thread's number among them, and how many they are.
struct Threads {
  unsigned rank, size;
};

// What a thread has under way in one round of an aligned copy.
constexpr uint32_t kRoundVectors = 4, kRoundBytes = kRoundVectors * sizeof(Vector);

// Up to two rounds, threads are quicker than the copy engine, and take no longer than a report.
constexpr uint32_t kStepBytes = 2 * kRoundBytes;

// Loads up to eight bytes from any address, as the low bytes of a word.
MULTIPEER_COLD uint64_t load_bytes(const char* p, uint32_t bytes) {
  uint64_t word = 0;
  MULTIPEER_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    if (i < bytes) word |= uint64_t{static_cast<uint8_t>(p[i])} << 8 * i;
  }
  return word;
}

MULTIPEER_COLD void store_bytes(char* p, uint64_t word, uint32_t bytes) {
  for (uint32_t i = 0; i < bytes; ++i) p[i] = static_cast<char>(word >> 8 * i);
}

MULTIPEER_FN uint64_t load_word(const char* p, uint32_t bytes) {
  return bytes == 8 && address(p) % 8 == 0 ? load<uint64_t>(p) : load_bytes(p, bytes);
}

MULTIPEER_FN void store_word(char* p, uint64_t word, uint32_t bytes) {
  if (bytes == 8 && address(p) % 8 == 0) return store(p, word);
  store_bytes(p, word, bytes);
}

MULTIPEER_FN void store_anywhere(char* p, Vector v) {
  if (address(p) % 16 == 0) return store(p, v);
  store_word(p, v.low, 8);
  store_word(p + 8, v.high, 8);
}

// Loads the 16 bytes at `p` from the two aligned vectors that they straddle.
MULTIPEER_FN Vector load_straddling(const char* p) {
  uint32_t skew = address(p) % 16, bits = skew % 8 * 8;
  Vector a = load<Vector>(p - skew), b = load<Vector>(p - skew + 16);
  uint64_t w0 = skew < 8 ? a.low : a.high;
  uint64_t w1 = skew < 8 ? a.high : b.low;
  uint64_t w2 = skew < 8 ? b.low : b.high;
  // Two shifts, because one of 64 bits is undefined.
  return {w0 >> bits | w1 << 1 << (63 - bits), w1 >> bits | w2 << 1 << (63 - bits)};
}

// Copies bytes [begin, end) of a piece, where its destination is aligned. Each thread has kDepth
// loads in flight before its first store.
template <int kDepth, bool kStraddles, class F>
MULTIPEER_FN void copy_vectors(Threads threads, const Piece& p, size_t begin, size_t end,
                               const F& f) {
  const uint32_t stride = threads.size * 16;
  MULTIPEER_NO_UNROLL
  for (size_t at = begin + threads.rank * 16; at < end; at += kDepth * stride) {
    const uint32_t left = static_cast<uint32_t>(least<size_t>(end - at, kDepth * stride));
    Vector v[kDepth] = {};
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kDepth; ++k) {
      if (k * stride >= left) continue;
      const char* src = p.src + at + k * stride;
      v[k] = kStraddles ? load_straddling(src) : load<Vector>(src);
    }
    // Apply the functor before any store. A store might alias what the functor loads, so the
    // compiler would hold those loads back behind it.
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kDepth; ++k) {
      if (k * stride < left) v[k] = apply(f, v[k], p.at + at + k * stride);
    }
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kDepth; ++k) {
      if (k * stride >= left) continue;
      store(p.dst + at + k * stride, v[k]);
      if (p.also) store_anywhere(p.also + at + k * stride, v[k]);
    }
  }
}

// Copies a piece. It reads and writes nothing outside it, and has no barrier.
template <class F>
MULTIPEER_FN void copy(Threads threads, const Piece& p, const F& f) {
  // The body starts where the destination is aligned. If the source is then misaligned, its aligned
  // loads reach past the bytes that they need, so the body keeps clear of both ends of the piece.
  size_t head = -address(p.dst) % 16;
  const size_t skew = address(p.src + head) % 16;
  if (head < skew) head += 16;
  const size_t edges = head + -skew % 16;
  const size_t body = p.bytes < edges ? 0 : (p.bytes - edges) / 16 * 16;

  if (skew == 0) {
    copy_vectors<kRoundVectors, false>(threads, p, head, head + body, f);
  } else {
    copy_vectors<2, true>(threads, p, head, head + body, f);
  }

  // The last threads copy the bytes before and after the body, as they had the least of it.
  using T = typename F::Element;
  const uint32_t rest = static_cast<uint32_t>(p.bytes - body);
  MULTIPEER_NO_UNROLL
  for (uint32_t i = (threads.size - 1 - threads.rank) * sizeof(T); i < rest;
       i += threads.size * sizeof(T)) {
    const size_t at = i < head ? i : i + body;
    const T element = apply(f, load<T>(p.src + at), p.at + at);
    store(p.dst + at, element);
    if (p.also) store(p.also + at, element);
  }
}

}  // namespace multipeer::detail
