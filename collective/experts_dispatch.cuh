// Dispatch. The send routes the rank's tokens, ships them to the other domains, and stores them at
// its mates. The receive stores the tokens that it relays, and waits for all that its mates store.
#pragma once

#include "experts_route.cuh"
#include "experts_rows.cuh"

namespace multipeer::collective::experts {

template <bool kAcross>
class Dispatcher {
 public:
  MULTIPEER_FN Dispatcher(const Communicator& comm, const Layer& layer, const Request& request)
      : x_(comm, layer, request, Kind::dispatch), layer_(layer), request_(request) {}

  MULTIPEER_FN void run() {
    x_.run(
        [&] {
          return (!request_.has(kSends) || send()) && (!request_.has(kReceives) || receive());
        },
        [&](bool whole) { spoil(whole); });
  }

 private:
  MULTIPEER_FN size_t row_bytes() const {
    return request_.has(kFloat8) ? layer_.hidden : layer_.row_bytes();
  }
  MULTIPEER_FN uint32_t scales() const {
    return request_.has(kFloat8) ? layer_.hidden / kScaled : 0;
  }
  MULTIPEER_FN Rows in_box(uint32_t box) const {
    return Rows::in_box(layer_, x_.half_of(box), row_bytes(), scales());
  }
  MULTIPEER_FN Rows received_at(char* base) const {
    return {base + layer_.received, row_bytes(), reinterpret_cast<float*>(base + layer_.scales),
            scales()};
  }
  MULTIPEER_FN Rows tokens() const {
    return {request_.rows, request_.has(kCasts) ? layer_.row_bytes() : row_bytes(), request_.scales,
            scales()};
  }
  MULTIPEER_FN static End end_in(const Rows& rows, uint32_t i) {
    return {rows.row(i), {rows.floats_of(i)}};
  }

  MULTIPEER_FN bool send() const {
    x_.signal(kReady);
    bool moves = x_.routes() || x_.route.summary.status == Code::ok;
    const Span span = own_span(true);
    const uint32_t first = span.first * layer_.top_k;
    const bool on_desk =
        !kAcross && x_.routes() && span.end * layer_.top_k - first <= Desk::kChoices;
    Choice* const choices = on_desk ? stream::block_object<Desk>().choices : x_.parts.own() + first;
    if constexpr (kAcross) {
      if (!begin_across(choices, moves)) return false;
    } else {
      if (!begin_within(choices, moves)) return false;
      stream::let_next_kernel_start();
    }
    x_.note(moves ? kDispatched : kUnrouted);
    spread(layer_, tokens(), request_.mode, own_span(moves),
           [&](uint32_t i) { return assign(choices, i - first, x_.comm.team().rank()); });
    if (!kAcross) x_.signal(kDone);
    describe(moves);
    return true;
  }

  // The last warp meets the mates while the others route.
  MULTIPEER_FN bool begin_within(Choice* choices, bool& moves) const {
    const Crew crew = Crew::without_last_warp();
    const auto route = [&](uint32_t* counters) {
      const Router<false> router(x_, crew, counters, choices);
      return router.begin() && router.finish(moves);
    };
    bool ok = x_.meet();
    if (x_.routes() && crew.has_this_thread()) {
      // In the usual case the compiler then knows that the counters are in shared memory.
      const uint32_t members = x_.comm.team().size();
      ok &= MULTIPEER_LIKELY(counters_of(layer_, members) <= kSharedCounters)
                ? route(stream::block_object<Desk>().counters)
                : route(find_counters(layer_, members));
    }
    if (!x_.block.all(ok && x_.await(kReady))) return false;
    moves = x_.block.all(moves);
    return true;
  }

  // The rows are shipped as soon as this rank has counted, and their choices once all have.
  MULTIPEER_FN bool begin_across(Choice* choices, bool& moves) const {
    const Router<true> router(x_, {}, find_counters(layer_, x_.comm.team().size()), choices);
    if (x_.routes() && !x_.block.all(router.begin())) return false;
    spread(layer_, tokens(), request_.mode, own_span(moves), [&](uint32_t i) {
      const Choice choice = x_.parts.own()[i];
      const int32_t box = outbox_of(choice, i);
      return box < 0 ? End{} : end_in(in_box(box), choice.record);
    });
    return x_.ship(kRecords, 0, layer_.outboxes, in_box(0).stride, moves) &&
           x_.block.all((x_.routes() ? router.finish(moves) : x_.meet()) && x_.await(kReady)) &&
           (!x_.routes() || ship_choices(moves));
  }

  MULTIPEER_FN bool receive() const {
    if constexpr (kAcross) {
      for (uint32_t box = layer_.outboxes; box < layer_.outboxes + layer_.sources; ++box) {
        if (!relay(box)) return false;
      }
      x_.signal(kDone);
    }
    return x_.block.all(x_.await(kDone));
  }

  MULTIPEER_FN Span own_span(bool moves) const {
    return Span::of(layer_, moves ? request_.count : 0);
  }

  // Returns the outbox into which the rank's choice i brings its token, or -1.
  MULTIPEER_FN int32_t outbox_of(const Choice& choice, uint32_t i) const {
    const bool first = choice.rank >= 0 && choice.first_of_domain == layer_.place_in_token(i);
    return first ? layer_.member(choice.rank).outbox : -1;
  }

  MULTIPEER_FN Choice* choices_in(uint32_t box) const {
    return layer_.local<Choice>(layer_.choices_of(x_.half_of(box)));
  }

  MULTIPEER_FN bool ship_choices(bool moves) const {
    const uint32_t top_k = layer_.top_k;
    const Choice* choices = x_.parts.own();
    for_each(own_span(moves).first * top_k, own_span(moves).end * top_k, [&](uint32_t i) {
      const int32_t box = outbox_of(choices[i], i);
      for (uint32_t k = 0; box >= 0 && k < top_k; ++k)
        choices_in(box)[choices[i].record * top_k + k] = choices[i - i % top_k + k];
    });
    return x_.ship(kChoices, 0, layer_.outboxes, top_k * sizeof(Choice), moves);
  }

  // Tells a mate of choice i, if it is one of its experts, and returns the row that it leads to.
  MULTIPEER_FN End assign(const Choice* choices, uint32_t i, int source) const {
    const Choice choice = choices[i];
    char* const base = choice.rank < 0 ? nullptr : layer_.member(choice.rank).base;
    if (!base) return {};
    const uint32_t k = layer_.place_in_token(i), a = choice.assignment;
    const uint32_t row = layer_.grouped ? a : choices[i - k + choice.first_of_rank].row;
    record(base, a, row, choice.weight,
           {source, static_cast<int32_t>(choice.token), static_cast<int32_t>(k),
            static_cast<int32_t>(choice.expert)});
    return layer_.grouped || choice.first_of_rank == k ? end_in(received_at(base), row) : End{};
  }

  MULTIPEER_FN void record(char* base, uint32_t a, uint32_t row, float weight,
                           Origin origin) const {
    in_global(reinterpret_cast<uint32_t*>(base + layer_.rows))[a] = row;
    in_global(reinterpret_cast<float*>(base + layer_.weights))[a] = weight;
    in_global(reinterpret_cast<Origin*>(base + layer_.origins))[a] = origin;
  }

  MULTIPEER_FN bool relay(uint32_t box) const {
    uint32_t tokens;
    if (!x_.await_box(box, tokens)) return false;
    const Span span = Span::of(layer_, x_.routes() ? tokens : x_.parts.crossing()[box]);
    Choice* choices = x_.parts.relayed(box);
    if (x_.routes()) {
      const Choice* arrived = choices_in(box);
      for_each(span.first * layer_.top_k, span.end * layer_.top_k,
               [&](uint32_t i) { choices[i] = arrived[i]; });
      if (x_.block.id() == 0 && x_.block.is_leader()) x_.parts.crossing()[box] = tokens;
      x_.block.sync();
    }
    spread(layer_, in_box(box), request_.mode & ~kCasts, span,
           [&](uint32_t i) { return assign(choices, i, layer_.link(box).member); });
    return true;
  }

  // Fills in what no other rank writes. A block takes the experts that it has laid out.
  MULTIPEER_FN void describe(bool moves) const {
    const uint32_t each = layer_.experts_per_rank, id = x_.block.id(), blocks = x_.block.count();
    uint32_t* offsets = layer_.local<uint32_t>(layer_.offsets);
    MULTIPEER_NO_UNROLL
    for (uint32_t i = id + x_.block.rank() * blocks; i < each; i += x_.block.size() * blocks) {
      offsets[i] = moves ? x_.parts.offsets()[i] : 0;
      layer_.local<uint32_t>(layer_.counts)[i] = moves ? x_.parts.counts()[i] : 0;
    }
    if (id == 0 && x_.block.rank() == x_.block.size() / 2) {
      const Summary summary = x_.parts.route->summary;
      *layer_.local<Summary>(layer_.summary) = summary;
      offsets[each] = summary.assignments;
    }
    for (uint32_t i = id; moves && layer_.alignment > 1 && i < each; i += blocks) {
      const uint32_t start = x_.parts.offsets()[i], count = x_.parts.counts()[i];
      pad(start + count, start + round_up(count, layer_.alignment));
    }
  }

  MULTIPEER_FN void pad(uint32_t first, uint32_t end) const {
    char* const base = layer_.window.data();
    const Rows rows = received_at(base);
    for_each(first, end, [&](uint32_t a) { record(base, a, a, 0, {-1, -1, -1, -1}); });
    for_each(0, (end - first) * scales(), [&](uint32_t i) { rows.floats_of(first)[i] = 0; });
    for_each(0, (end - first) * (row_bytes() / sizeof(Unit)),
             [&](uint32_t i) { rows.row(first)[i] = {}; });
  }

  // Leaves nothing that could be mistaken for this batch.
  MULTIPEER_FN void spoil(bool whole) const {
    if (whole)
      fill_with_nan(layer_.local<char>(layer_.received), layer_.received_rows * layer_.row_bytes());
    for_each(0, layer_.experts_per_rank, [&](uint32_t i) {
      layer_.local<uint32_t>(layer_.offsets)[i + 1] = layer_.local<uint32_t>(layer_.counts)[i] = 0;
    });
    if (x_.block.is_leader())
      *layer_.local<Summary>(layer_.summary) = {x_.comm.team().status().code(), 0, 0, 0, 0};
  }

  Exchange<kAcross> x_;
  const Layer& layer_;
  const Request& request_;
};

}  // namespace multipeer::collective::experts
