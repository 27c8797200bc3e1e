// Moving rows: copying or casting one to several places, and summing several into one.
//
// A block takes its tokens a tile at a time. It first looks up where each choice of the tile leads,
// and leaves that in shared memory. Each warp then takes a strip of a row at a time.
#pragma once

#include "experts.cuh"

namespace multipeer::collective::experts {

// Where a choice's row is stored or loaded. It has none if `row` is null.
struct alignas(16) End {
  Unit* row;
  union {
    float* scales;
    float weight;
  };
};

struct Tile {
  static constexpr uint32_t kChoices = 1024;

  End ends[kChoices];
};

// Rows, and the floats that go with each: its scales or its weights.
struct Rows {
  char* start;
  size_t stride;
  float* floats;
  size_t float_stride;

  MULTIPEER_FN Unit* row(uint32_t i) const {
    return in_global(reinterpret_cast<Unit*>(start + i * stride));
  }
  MULTIPEER_FN float* floats_of(uint32_t i) const { return floats + i * float_stride; }

  // In a box, a token's record is its row and then its floats.
  MULTIPEER_FN static Rows in_box(const Layer& layer, uint32_t half, size_t row_bytes,
                                  uint32_t floats) {
    char* start = layer.local<char>(layer.records_of(half));
    const size_t stride = row_bytes + round_up(floats * sizeof(float), sizeof(Unit));
    return {start, stride, reinterpret_cast<float*>(start + row_bytes), stride / sizeof(float)};
  }
};

// A thread's part of a row: kDeep units, a warp apart, as far as the row goes.
template <uint32_t kDeep>
struct Strip {
  uint32_t first, units;

  MULTIPEER_FN uint32_t at(uint32_t i) const { return first + i * kWarp; }
  MULTIPEER_FN bool has(uint32_t i) const { return at(i) < units; }

  // Past the row's end it repeats the last unit, so that no load needs a condition.
  MULTIPEER_FN uint32_t within(uint32_t i) const { return smaller(at(i), units - 1); }

  MULTIPEER_FN void load(const Unit* row, Unit (&held)[kDeep]) const {
    MULTIPEER_UNROLL
    for (uint32_t i = 0; i < kDeep; ++i) held[i] = in_global(row)[within(i)];
  }

  MULTIPEER_FN void store(Unit* row, const Unit (&held)[kDeep]) const {
    MULTIPEER_UNROLL
    for (uint32_t i = 0; i < kDeep; ++i) {
      if (has(i)) in_global(row)[at(i)] = held[i];
    }
  }
};

// Calls `move(token, ends, strip)` for the strips of a span's tokens, whose choice i leads to
// `end_of(i)`. Before the first it needs every thread's vote from `may_start()`.
template <uint32_t kDeep, class EndOf, class MayStart, class Move>
MULTIPEER_FN bool for_strips(Crew crew, const Layer& layer, Span span, uint32_t units,
                             const EndOf& end_of, const MayStart& may_start, const Move& move) {
  End* const ends = stream::block_object<Tile>().ends;
  const uint32_t top_k = layer.top_k, strips = (units + kDeep * kWarp - 1) / (kDeep * kWarp);
  uint32_t first = span.first;
  do {
    const uint32_t tokens = smaller(span.end - first, layer.by_top_k.divide(Tile::kChoices));
    crew.for_each(0, tokens * top_k, [&](uint32_t i) { ends[i] = end_of(first * top_k + i); });
    if (!crew.all(first != span.first || may_start())) return false;
    MULTIPEER_NO_UNROLL
    for (uint32_t token = 0, strip = warp_in_block();; strip += crew.size / kWarp) {
      MULTIPEER_NO_UNROLL
      for (; strip >= strips; strip -= strips) ++token;
      if (token >= tokens) break;
      move(first + token, ends + token * top_k,
           Strip<kDeep>{strip * kDeep * kWarp + lane_in_warp(), units});
    }
    crew.sync();
    first += tokens;
  } while (first < span.end);
  return true;
}

MULTIPEER_FN float value_in(const Unit& unit, uint32_t i) {
  const uint32_t word = unit.words[i / 2];
  return base::bit_cast<float>(i % 2 ? word & 0xffff0000 : word << 16);
}

constexpr float kLargestFloat8 = 448;
constexpr uint32_t kUnitsScaled = kScaled / sizeof(Unit);  // of FP8, under one scale

// Returns the largest magnitude among the values of bf16 that share a scale with FP8 unit `at`. On
// a GPU the neighbouring lanes hold the others.
MULTIPEER_FN float largest_near([[maybe_unused]] const Unit* row, [[maybe_unused]] uint32_t at,
                                [[maybe_unused]] const Unit (&own)[2]) {
  float largest = 1e-4f;  // so that zeros have a scale too
#if MULTIPEER_CUDA
  MULTIPEER_UNROLL
  for (uint32_t i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(value_in(own[i / 8], i % 8)));
  MULTIPEER_UNROLL
  for (uint32_t distance = 1; distance < kUnitsScaled; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
#else
  row += at / kUnitsScaled * kUnitsScaled * 2;
  for (uint32_t i = 0; i < kScaled; ++i)
    largest = detail::larger(largest, __builtin_fabsf(value_in(row[i / 8], i % 8)));
#endif
  return largest;
}

MULTIPEER_FN uint32_t two_float8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return both;
#else
  return to_float8_e4m3(high).bits << 8 | to_float8_e4m3(low).bits;
#endif
}

// Casts a strip of a row of bf16, so that the largest value under each scale becomes FP8's largest.
template <uint32_t kDeep>
MULTIPEER_FN void cast(const Unit* row, Strip<kDeep> strip, Unit (&held)[kDeep],
                       float (&largest)[kDeep]) {
  Unit wide[kDeep][2];
  MULTIPEER_UNROLL
  for (uint32_t n = 0; n < 2 * kDeep; ++n)
    wide[n / 2][n % 2] = row[2 * strip.within(n / 2) + n % 2];
  MULTIPEER_UNROLL
  for (uint32_t i = 0; i < kDeep; ++i) {
    largest[i] = largest_near(row, strip.within(i), wide[i]);
    const float factor = kLargestFloat8 / largest[i];
    const auto value = [&](uint32_t n) { return value_in(wide[i][n / 8], n % 8) * factor; };
    MULTIPEER_UNROLL
    for (uint32_t n = 0; n < 16; n += 4) {
      held[i].words[n / 4] =
          two_float8(value(n), value(n + 1)) | two_float8(value(n + 2), value(n + 3)) << 16;
    }
  }
}

// Stores each token of a span at the ends of its choices. It ends with a barrier.
template <class EndOf>
MULTIPEER_FN void spread(const Layer& layer, const Rows& from, uint32_t mode, Span span,
                         const EndOf& end_of) {
  constexpr uint32_t kDeep = 2;
  const uint32_t units = (mode & kFloat8 ? layer.hidden : layer.row_bytes()) / sizeof(Unit);
  const auto move = [&](uint32_t token, const End* ends, Strip<kDeep> strip) {
    // Each of a strip's scales is stored by another of the lanes that share it.
    const uint32_t mine = strip.first % kUnitsScaled, scale_at = strip.at(mine) / kUnitsScaled;
    const bool scaled = mode & kFloat8 && mine < (kWarp == 1 ? 1 : kDeep) && strip.has(mine);
    Unit held[kDeep];
    float scale = 0;
    if (mode & kCasts) {
      float largest[kDeep];
      cast(from.row(token), strip, held, largest);
      MULTIPEER_UNROLL
      for (uint32_t i = 0; i < kDeep; ++i) scale = i == mine ? largest[i] : scale;
      scale /= kLargestFloat8;
    } else {
      strip.load(from.row(token), held);
      if (scaled) scale = in_global(from.floats_of(token))[scale_at];
    }
    MULTIPEER_NO_UNROLL
    for (uint32_t k = 0; k < layer.top_k; ++k) {
      const End end = ends[k];
      if (!end.row) continue;
      strip.store(end.row, held);
      if (scaled) in_global(end.scales)[scale_at] = scale;
    }
  };
  for_strips<kDeep>({}, layer, span, units, end_of, [] { return true; }, move);
}

// Sums the ends of each token's choices by their weights: in floats, and in the order of the
// choices. It ends with the crew's barrier.
template <class EndOf, class MayStart>
MULTIPEER_FN bool sum(Crew crew, const Layer& layer, const Rows& to, Span span, const EndOf& end_of,
                      const MayStart& may_start) {
  constexpr uint32_t kDeep = 2, kWide = 8;  // sixteen loads in flight
  const auto move = [&](uint32_t token, const End* ends, Strip<kDeep> strip) {
    float sums[kDeep][8] = {};
    MULTIPEER_NO_UNROLL
    for (uint32_t first = 0; first < layer.top_k; first += kWide) {
      Unit held[kWide][kDeep] = {};
      float weights[kWide] = {};
      MULTIPEER_UNROLL
      for (uint32_t k = 0; k < kWide; ++k) {
        const End end = first + k < layer.top_k ? ends[first + k] : End{};
        if (end.row) strip.load(end.row, held[k]), weights[k] = end.weight;
      }
      MULTIPEER_UNROLL
      for (uint32_t n = 0; n < kWide * kDeep * 8; ++n) {
        const uint32_t k = n / 8 / kDeep, i = n / 8 % kDeep;
        sums[i][n % 8] += weights[k] * value_in(held[k][i], n % 8);
      }
    }
    Unit result[kDeep] = {};
    MULTIPEER_UNROLL
    for (uint32_t n = 0; n < kDeep * 8; ++n)
      result[n / 8].words[n % 8 / 2] |= uint32_t{to_bfloat16(sums[n / 8][n % 8]).bits}
                                        << n % 2 * 16;
    strip.store(to.row(token), result);
  };
  return for_strips<kDeep>(crew, layer, span, layer.row_bytes() / sizeof(Unit), end_of, may_start,
                           move);
}

MULTIPEER_FN void fill_with_nan(void* start, size_t bytes) {
  const Block block = this_block();
  detail::fill_with_nan(block.rank(), block.size(), static_cast<char*>(start), bytes);
}

}  // namespace multipeer::collective::experts
