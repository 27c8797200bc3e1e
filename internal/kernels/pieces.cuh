// Test data of the collectives. Rank i's seed is `seed + i`, and a piece of the output comes from
// the ranks' inputs at the offset `from`.
#pragma once

#include "pattern.cuh"

namespace multipeer::builtin {

// Counts the wrong bytes of `pieces` that lie end to end, one from each of the first ranks.
extern "C" __global__ void mp_verify_pieces(Handle, Result* results, Window window, size_t bytes,
                                            uint64_t seed, size_t from, size_t pieces) {
  uint64_t wrong = 0;
  MULTIPEER_NO_UNROLL
  for (size_t piece = 0; piece < pieces; ++piece) {
    for_grid(bytes, [&](size_t i) {
      const uint64_t word = pattern(seed + piece, (from + i) / 8 * 8);
      wrong += window.data<uint8_t>()[piece * bytes + i] != (word >> (from + i) % 8 * 8 & 0xff);
    });
  }
  if (wrong != 0) results[this_block().id()].add(wrong);
}

// Whole numbers, so small that their sum over 65,536 ranks is exact in any order.
MULTIPEER_FN float addend(uint64_t seed, size_t offset) {
  return static_cast<float>(1 + pattern(seed, offset) % 255);
}

extern "C" __global__ void mp_fill_addends(Handle, Result*, Window window, size_t bytes,
                                           uint64_t seed) {
  for_grid(bytes / 4, [&](size_t i) { window.data<float>()[i] = addend(seed, 4 * i); });
}

// Counts the bytes of the floats that are not the sum of all ranks' addends.
extern "C" __global__ void mp_verify_sums(Handle h, Result* results, Window window, size_t bytes,
                                          uint64_t seed, size_t from) {
  uint64_t wrong = 0;
  for_grid(bytes / 4, [&](size_t i) {
    float sum = 0;
    MULTIPEER_NO_UNROLL
    for (int rank = 0; rank < h.size(); ++rank) sum += addend(seed + rank, from + 4 * i);
    wrong += window.data<float>()[i] == sum ? 0 : 4;
  });
  if (wrong != 0) results[this_block().id()].add(wrong);
}

}  // namespace multipeer::builtin
