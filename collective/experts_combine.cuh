// Combine. The send declares the rank's outputs ready, and sums and ships those of its domain for
// the tokens that it has relayed. The receive sums for the rank's own tokens.
#pragma once

#include "experts_exchange.cuh"
#include "experts_rows.cuh"

namespace multipeer::collective::experts {

template <bool kAcross>
class Combiner {
 public:
  MULTIPEER_FN Combiner(const Communicator& comm, const Layer& layer, const Request& request)
      : x_(comm, layer, request, Kind::combine), layer_(layer), request_(request) {}

  MULTIPEER_FN void run() {
    x_.run(
        [&] {
          return (!request_.has(kSends) || send()) && (!request_.has(kReceives) || receive());
        },
        [&](bool whole) {
          spoil(whole ? Span{0, x_.route.given} : Span::of(layer_, x_.route.given));
        });
  }

 private:
  MULTIPEER_FN Rows in_box(uint32_t box) const {
    return Rows::in_box(layer_, x_.half_of(box), layer_.row_bytes(),
                        request_.has(kReturnsWeights) ? layer_.top_k : 0);
  }

  MULTIPEER_FN bool send() const {
    x_.note(kCombined);
    if constexpr (kAcross) {
      x_.signal(kReady);
      if (!x_.block.all(x_.meet() && x_.await(kReady))) return false;
      const uint32_t end = layer_.outboxes + layer_.sources;
      for (uint32_t box = layer_.outboxes; box < end; ++box) {
        gather({}, x_.parts.relayed(box), Span::of(layer_, x_.parts.crossing()[box]), in_box(box),
               false, [] { return true; });
      }
      return x_.confirm() && x_.ship(kRecords, layer_.outboxes, end, in_box(0).stride, true);
    }
    return true;
  }

  MULTIPEER_FN bool receive() const {
    for (uint32_t box = 0, tokens; kAcross && box < layer_.outboxes; ++box) {
      if (!x_.await_box(box, tokens)) return false;
    }
    const Rows sums{request_.rows, layer_.row_bytes(), request_.weights, layer_.top_k};
    const Span span = Span::of(layer_, x_.route.summary.sent);
    const Crew crew = crew_for(span);
    bool ok = kAcross || x_.meet();
    // A mate's "ready" may be from a send alone, and then does not show that its receive has room.
    // So block 0 must have met it, and a receive alone keeps the next kernel back to its end.
    const bool sends = request_.has(kSends);
    if (sends && !crew.has_this_thread()) stream::let_next_kernel_start();
    const auto may_start = [&] {
      if (kAcross) return true;
      const bool ready = crew.all(ok && x_.await(kReady, crew));
      if (sends && crew.size == x_.block.size()) stream::let_next_kernel_start();
      return ready;
    };
    if (crew.has_this_thread()) ok = gather(crew, x_.parts.own(), span, sums, kAcross, may_start);
    if (!x_.block.all(ok)) return false;
    x_.signal(kDone);
    if (x_.route.summary.status != Code::ok) spoil(Span::of(layer_, x_.route.given));
    return x_.block.all(x_.await(kDone) && x_.await_meeting(0));
  }

  // A meeting takes as long as summing a few rows. So the warp that meets sits those out.
  MULTIPEER_FN Crew crew_for(Span span) const {
    constexpr size_t kFewBytes = 64 << 10;
    const bool few = (span.end - span.first) * layer_.row_bytes() <= kFewBytes;
    return !kAcross && x_.block.id() == 0 && few ? Crew::without_last_warp() : Crew{};
  }

  // Sums the domain's outputs for some tokens, and `with_returns` what the relays have returned.
  template <class MayStart>
  MULTIPEER_FN bool gather(Crew crew, const Choice* choices, Span span, const Rows& to,
                           bool with_returns, const MayStart& may_start) const {
    const auto end_of = [&](uint32_t i) {
      const Choice choice = choices[i];
      End end{};
      if (choice.rank < 0) return end;
      if (const Member at = layer_.member(choice.rank); at.base) {
        end.row =
            Rows{at.base + layer_.outputs, layer_.row_bytes(), nullptr, 0}.row(choice.assignment);
        end.weight = request_.has(kUnweighted) ? 1 : choice.weight;
      } else if (with_returns && choice.first_of_domain == layer_.place_in_token(i)) {
        end.row = in_box(at.outbox).row(choice.record), end.weight = 1;
      }
      return end;
    };
    if (!sum(crew, layer_, to, span, end_of, may_start)) return false;
    if (!request_.has(kReturnsWeights)) return true;
    crew.for_each(span.first * layer_.top_k, span.end * layer_.top_k, [&](uint32_t i) {
      const uint32_t k = i % layer_.top_k;
      const Choice choice = choices[i];
      const Member at = choice.rank < 0 ? Member{nullptr, -1} : layer_.member(choice.rank);
      float weight = 0;
      if (at.base) {
        weight = reinterpret_cast<const float*>(at.base + layer_.weights)[choice.assignment];
      } else if (with_returns && at.outbox >= 0) {
        weight = in_box(at.outbox).floats_of(choices[i - k + choice.first_of_domain].record)[k];
      }
      to.floats_of(i / layer_.top_k)[k] = weight;
    });
    return true;
  }

  MULTIPEER_FN void spoil(Span span) const {
    const size_t rows = span.end - span.first;
    fill_with_nan(request_.rows + span.first * layer_.row_bytes(), rows * layer_.row_bytes());
    if (request_.has(kReturnsWeights))
      fill_with_nan(request_.weights + span.first * layer_.top_k,
                    rows * layer_.top_k * sizeof(float));
  }

  Exchange<kAcross> x_;
  const Layer& layer_;
  const Request& request_;
};

}  // namespace multipeer::collective::experts
