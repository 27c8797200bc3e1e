// Combine: each token's weighted sum of its experts' results, in floats and in the order of its
// choices.
#pragma once

#include "experts.cuh"

namespace multipeer::collective::experts {

constexpr uint32_t kSumDeep = 2, kSumWide = 4;  // eight loads in flight

template <class TermOf>
MULTIPEER_FN void sum_strip(Octet* dst, Strip<kSumDeep> strip, uint32_t terms,
                            const TermOf& term_of) {
  float sums[kSumDeep][8] = {};
  MULTIPEER_NO_UNROLL
  for (uint32_t first = 0; first < terms; first += kSumWide) {
    Term batch[kSumWide];
    Octet held[kSumWide][kSumDeep];
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kSumWide; ++k)
      batch[k] = first + k < terms ? term_of(first + k) : Term{nullptr, 0};
    MULTIPEER_UNROLL
    for (uint32_t k = 0; k < kSumWide; ++k) strip.load(batch[k].row, held[k]);
    MULTIPEER_UNROLL
    for (uint32_t n = 0; n < kSumWide * kSumDeep * 8; ++n) {
      const uint32_t k = n / 8 / kSumDeep, i = n / 8 % kSumDeep, lane = n % 8;
      const BFloat16 value{static_cast<uint16_t>(held[k][i].pairs[lane / 2] >> lane % 2 * 16)};
      sums[i][lane] += batch[k].weight * to_float(value);
    }
  }
  Octet result[kSumDeep] = {};
  MULTIPEER_UNROLL
  for (uint32_t n = 0; n < kSumDeep * 8; ++n) {
    result[n / 8].pairs[n % 8 / 2] |= uint32_t{to_bfloat16(sums[n / 8][n % 8]).bits} << n % 2 * 16;
  }
  strip.store(dst, result);
}

// Sums this rank's results for each token that came over the network, and returns one row for it.
MULTIPEER_FN void give_back(const Block& block, const Communicator& comm, const Layer& layer) {
  const int rank = comm.team().rank();
  const Span rows(block, layer.summary->received);
  const auto header = [&](uint32_t row) {
    return layer.local<Choice>(layer.headers) + size_t{row} * layer.top_k;
  };
  const auto partial = [&](uint32_t row) { return layer.partials + row * layer.row_bytes(); };

  for_strips<kSumDeep>(block, layer, rows, [&](uint32_t row, Strip<kSumDeep> strip) {
    if (layer.bases[header(row)->source]) return;
    sum_strip(layer.local<Octet>(partial(row)), strip, layer.top_k, [&](uint32_t k) -> Term {
      const Choice choice = header(row)[k];
      if (choice.rank != rank) return {nullptr, 0};
      return {layer.local<Octet>(layer.outputs + choice.assignment * layer.row_bytes()),
              choice.weight};
    });
  });
  block.sync();
  Status status;
  for_each(block, rows.count, [&](uint32_t i) {
    const Choice* choice = header(rows.first + i);
    if (!status || layer.bases[choice->source]) return;
    while (choice->rank != rank) ++choice;
    status = put(comm, choice->source,
                 {layer.window, layer.returns + choice->return_row * layer.row_bytes()},
                 {layer.window, partial(rows.first + i)}, layer.row_bytes());
  });
  conclude(block, comm, layer, status);
}

// The first step tells that every rank's results are ready, and the second that no one reads them.
MULTIPEER_FN void gather(const Block& block, const Communicator& comm, const Layer& layer,
                         Octet* dst) {
  const Status ready = comm.lane(block.id()).barrier(block);
  if (ready) {
    for_strips<kSumDeep>(block, layer, Span(block, layer.summary->sent),
                         [&](uint32_t token, Strip<kSumDeep> strip) {
                           const Term* terms = layer.terms + token * layer.top_k;
                           sum_strip(dst + size_t{token} * layer.octets, strip, layer.top_k,
                                     [=](uint32_t k) { return terms[k]; });
                         });
  }
  conclude(block, comm, layer, ready);
}

}  // namespace multipeer::collective::experts
