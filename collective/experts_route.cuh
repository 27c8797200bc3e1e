// Routing: each block works out where its span of the tokens goes, and writes that into the handle.
//
// Choices are counted into buckets: one for each expert, one for each rank, and one for bad ids,
// which the members share; then one for each outbox. A rank or an outbox counts a token once. A
// choice's place in a bucket follows from the counts of the earlier ranks, blocks and choices, so
// it is the same in every run. Counts travel two in a packet, whose tag is the epoch.
#pragma once

#include "experts_exchange.cuh"

namespace multipeer::collective::experts {

constexpr uint32_t kNoBucket = ~0u;

// Gives the threads of a warp their places in their buckets, in the order of their lanes.
class Queue {
 public:
  MULTIPEER_FN explicit Queue(uint32_t bucket) : bucket_(bucket) {
#if MULTIPEER_CUDA
    const uint32_t same = __match_any_sync(~0u, bucket);
    before_ = __popc(same & ((1u << lane_in_warp()) - 1)), size_ = __popc(same);
#endif
  }

  MULTIPEER_FN uint32_t take(uint32_t* next) const {
    const uint32_t place = bucket_ == kNoBucket ? 0 : next[bucket_] + before_;
#if MULTIPEER_CUDA
    __syncwarp();
#endif
    if (bucket_ != kNoBucket && before_ + 1 == size_) next[bucket_] = place + 1;
    return place;
  }

 private:
  uint32_t bucket_, before_ = 0, size_ = 1;
};

// Returns `sum` plus the values of the earlier lanes, and adds those of the whole warp to it.
MULTIPEER_FN uint32_t running_sum(uint32_t value, uint32_t& sum) {
  uint32_t through = value, all = value;
#if MULTIPEER_CUDA
  MULTIPEER_UNROLL
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0u, through, distance);
    if (lane_in_warp() >= distance) through += earlier;
  }
  all = __shfl_sync(~0u, through, kWarp - 1);
#endif
  sum += all;
  return sum - all + through - value;
}

MULTIPEER_FN void count_in(uint32_t* counters, uint32_t bucket) {
  if (bucket == kNoBucket) return;
#if MULTIPEER_CUDA
  atomicAdd(counters + bucket, 1);
#else
  ++counters[bucket];
#endif
}

// What a block routes in, as far as it fits.
struct Desk {
  static constexpr uint32_t kChoices = 256;

  uint32_t counters[kSharedCounters];
  Choice choices[kChoices];
};

MULTIPEER_FN uint32_t counters_of(const Layer& layer, uint32_t members) {
  return 2 * layer.buckets + members;
}

// Returns the block's counters: on its desk, or else in the window.
MULTIPEER_FN uint32_t* find_counters(const Layer& layer, uint32_t members) {
  const uint32_t count = counters_of(layer, members);
  return count <= kSharedCounters
             ? stream::block_object<Desk>().counters
             : layer.local<uint32_t>(layer.counters) + this_block().id() * count;
}

// All threads of a crew call its methods.
template <bool kAcross>
class Router {
 public:
  // `choices` has room for those of the block's span, and may be their place in the handle.
  MULTIPEER_FN Router(const Exchange<kAcross>& x, Crew crew, uint32_t* counters, Choice* choices)
      : x_(x),
        layer_(x.layer),
        crew_(crew),
        members_(x.comm.team().size()),
        rank_(x.comm.team().rank()),
        first_(Span::of(layer_, x.request.count).first * layer_.top_k),
        end_(Span::of(layer_, x.request.count).end * layer_.top_k),
        choices_(choices),
        next_(counters),
        total_(next_ + layer_.buckets),
        loads_(total_ + layer_.buckets) {}

  // Gives each choice its places among those of this rank.
  MULTIPEER_FN bool begin() const {
    if (!count()) return false;
    send_counts();
    crew_.sync();
    if (kAcross && x_.block.id() + 1 == x_.block.count()) {
      crew_.for_each(0, layer_.outboxes, [&](uint32_t box) {
        x_.parts.crossing()[box] = total_[layer_.shared_buckets + box];
      });
    }
    place();
    return true;
  }

  // Moves those places behind the earlier ranks'. `moves` is false if the batch cannot be routed,
  // and the caller has allowed that.
  MULTIPEER_FN bool finish(bool& moves) const {
    if (!await_counts()) return false;
    const bool fits = crew_.all(lay_out());
    moves = fits && total_[bad_bucket()] == 0;
    if (!MULTIPEER_LIKELY(moves || x_.request.allowed & kFailedRouting)) return blame();
    if (x_.block.id() == 0 && x_.block.rank() + 1 == crew_.size) summarise(moves);
    crew_.for_each(first_, end_, [&](uint32_t i) {
      Choice choice = choices_[i - first_];
      if (choice.rank >= 0) {
        choice.assignment += next_[choice.rank * layer_.experts_per_rank + choice.expert];
        choice.row += next_[layer_.experts + choice.rank];
      }
      x_.parts.own()[i] = choices_[i - first_] = choice;
    });
    return true;
  }

 private:
  // Up to this many choices, each block counts them all, which is quicker than asking the others.
  static constexpr uint32_t kFewChoices = 2048;

  struct Buckets {
    uint32_t expert, rank, outbox;
  };

  MULTIPEER_FN uint32_t bad_bucket() const { return layer_.experts + members_; }
  MULTIPEER_FN uint32_t tag() const { return static_cast<uint32_t>(x_.epoch()); }
  MULTIPEER_FN Packet totals(uint32_t pair) const {
    return {uint64_t{total_[2 * pair + 1]} << 32 | total_[2 * pair], tag()};
  }

  // Fills in all that a choice's own token decides.
  MULTIPEER_FN Buckets sort(uint32_t i, Choice& choice) const {
    const int64_t* ids = in_global(x_.request.ids);
    const uint64_t id = ids[i];
    if (id >= layer_.experts)
      return {id == ~uint64_t{0} ? kNoBucket : bad_bucket(), kNoBucket, kNoBucket};
    const uint32_t each = layer_.experts_per_rank, rank = layer_.by_experts_per_rank.divide(id);
    const uint32_t token = layer_.by_top_k.divide(i), k = i - token * layer_.top_k;
    const int32_t outbox = kAcross ? layer_.member(rank).outbox : -1;
    choice.rank = rank, choice.expert = id - rank * each, choice.token = token;
    choice.first_of_rank = choice.first_of_domain = k;
    MULTIPEER_NO_UNROLL
    for (uint32_t j = k; j-- > 0;) {
      const uint64_t other = ids[i - k + j];
      if (other - rank * each < each) choice.first_of_rank = j;
      if (outbox >= 0 && other < layer_.experts &&
          layer_.member(layer_.by_experts_per_rank.divide(other)).outbox == outbox)
        choice.first_of_domain = j;
    }
    return {
        static_cast<uint32_t>(id), choice.first_of_rank == k ? layer_.experts + rank : kNoBucket,
        outbox >= 0 && choice.first_of_domain == k ? layer_.shared_buckets + outbox : kNoBucket};
  }

  // Leaves the rank's counts in total_, and those of the earlier blocks in next_. A thread may read
  // its own pairs of those before the next barrier.
  MULTIPEER_FN bool count() const {
    const uint32_t choices = x_.request.count * layer_.top_k, pairs = layer_.buckets / 2;
    const bool few = choices <= kFewChoices;
    crew_.for_each(0, 2 * layer_.buckets, [&](uint32_t i) { next_[i] = 0; });
    crew_.sync();
    crew_.for_each(few ? 0 : first_, few ? choices : end_, [&](uint32_t i) {
      Choice unused;
      const Buckets b = sort(i, unused);
      uint32_t* counters = i < first_ ? next_ : total_;
      count_in(counters, b.expert), count_in(counters, b.rank), count_in(counters, b.outbox);
    });
    crew_.sync();
    if (few) {
      crew_.for_each(0, pairs, [&](uint32_t pair) {
        total_[2 * pair] += next_[2 * pair], total_[2 * pair + 1] += next_[2 * pair + 1];
      });
      return true;
    }
    Packet* table = layer_.local<Packet>(layer_.block_counts);
    crew_.for_each(
        0, pairs, [&](uint32_t pair) { totals(pair).store(table + x_.block.id() * pairs + pair); });
    return crew_.all(add_up(table, x_.block.count(), pairs, x_.block.id(),
                            [&](uint32_t) { return x_.own_watch(); }));
  }

  MULTIPEER_FN void send_counts() const {
    const uint32_t pairs = layer_.shared_buckets / 2;
    const auto send = [&](char* base) {
      Packet* row = reinterpret_cast<Packet*>(base + layer_.rank_counts) + rank_ * pairs;
      crew_.for_each(0, pairs, [&](uint32_t pair) { totals(pair).store(row + pair); });
    };
    if constexpr (kAcross) {
      if (x_.block.id() == 0) send(layer_.window.data());
    } else {
      MULTIPEER_NO_UNROLL
      for (uint32_t i = x_.block.count() - 1 - x_.block.id(); i < members_; i += x_.block.count())
        send(x_.mate(i));
    }
  }

  // Leaves the earlier ranks' counts in next_, and those of all ranks in total_.
  MULTIPEER_FN bool await_counts() const {
    const uint32_t pairs = layer_.shared_buckets / 2;
    return crew_.all((!kAcross || x_.meet(pairs * sizeof(Packet))) &&
                     add_up(layer_.local<Packet>(layer_.rank_counts), members_, pairs, rank_,
                            [&](uint32_t member) { return x_.watch(member); }));
  }

  // Waits for the rows of a table. Their sum replaces total_, and that of the rows before `own`
  // next_. It returns the thread's vote.
  template <class WatchOf>
  MULTIPEER_FN bool add_up(const Packet* table, uint32_t rows, uint32_t pairs, uint32_t own,
                           const WatchOf& watch_of) const {
    constexpr uint32_t kAtOnce = 8;
    MULTIPEER_NO_UNROLL
    for (uint32_t pair = x_.block.rank(); pair < pairs; pair += crew_.size) {
      uint64_t before = 0, all = 0;
      MULTIPEER_NO_UNROLL
      for (uint32_t first = 0; first < rows; first += kAtOnce) {
        Packet got[kAtOnce];
        for (base::Spin spin;;) {
          MULTIPEER_UNROLL
          for (uint32_t k = 0; k < kAtOnce; ++k)
            got[k] = Packet::load(table + smaller(first + k, rows - 1) * pairs + pair);
          uint32_t missing = rows;
          MULTIPEER_UNROLL
          for (uint32_t k = 0; k < kAtOnce; ++k) {
            if (!got[k].has(tag())) missing = smaller(first + k, rows - 1);
          }
          if (missing == rows) break;
          if (!spin.again(watch_of(missing), {base::Wait::flag, x_.block.id(), tag(), 0}))
            return false;
        }
        MULTIPEER_UNROLL
        for (uint32_t k = 0; k < kAtOnce; ++k) {
          if (first + k < rows) all += got[k].data();
          if (first + k < own) before += got[k].data();
        }
      }
      next_[2 * pair] = static_cast<uint32_t>(before), next_[2 * pair + 1] = before >> 32;
      total_[2 * pair] = static_cast<uint32_t>(all), total_[2 * pair + 1] = all >> 32;
    }
    return true;
  }

  // A warp lays the assignments of a member's experts end to end. It returns whether they fit.
  MULTIPEER_FN bool lay_out() const {
    const uint32_t each = layer_.experts_per_rank;
    bool fits = true;
    MULTIPEER_NO_UNROLL
    for (uint32_t member = warp_in_block(); member < members_; member += crew_.size / kWarp) {
      uint32_t load = 0;
      MULTIPEER_NO_UNROLL
      for (uint32_t i = lane_in_warp(); i < round_up(each, kWarp); i += kWarp) {
        const uint32_t expert = member * each + i;
        const bool exists = i < each && expert < layer_.experts;
        const uint32_t count = exists ? total_[expert] : 0;
        const uint32_t start = running_sum(round_up(count, layer_.alignment), load);
        if (exists) next_[expert] += start;
        if (member == rank_ && i < each && i % x_.block.count() == x_.block.id())
          x_.parts.offsets()[i] = start, x_.parts.counts()[i] = count;
      }
      if (lane_in_warp() == 0) loads_[member] = load;
      fits &= load <= layer_.capacity;
    }
    return fits;
  }

  MULTIPEER_FN uint32_t busiest() const {
    uint32_t found = 0;
    MULTIPEER_NO_UNROLL
    for (uint32_t member = 1; member < members_; ++member)
      found = loads_[member] > loads_[found] ? member : found;
    return found;
  }

  MULTIPEER_FN void summarise(bool moves) const {
    const uint32_t count = x_.request.count;
    Summary summary{Code::ok, count, total_[layer_.experts + rank_], loads_[rank_], 0};
    if (!moves)
      summary = {total_[bad_bucket()] != 0 ? Code::bad_argument : Code::no_room, 0, 0, 0, 0};
    summary.needed = loads_[busiest()];
    *x_.parts.route = {layer_.identity, tag() * layer_.batches + layer_.batch, count, summary};
  }

  // The warps take their places one after another.
  MULTIPEER_FN void place() const {
    MULTIPEER_NO_UNROLL
    for (uint32_t first = first_; first < end_; first += crew_.size) {
      const uint32_t i = first + x_.block.rank(), count = smaller(end_ - first, crew_.size);
      Choice choice = {};
      choice.rank = -1;
      Buckets b{kNoBucket, kNoBucket, kNoBucket};
      if (i < end_) choice.weight = in_global(x_.request.weights)[i], b = sort(i, choice);
      const Queue expert(b.expert), rank(b.rank), outbox(kAcross ? b.outbox : kNoBucket);
      MULTIPEER_NO_UNROLL
      for (uint32_t warp = 0; warp * kWarp < count; ++warp) {
        if (warp == warp_in_block()) {
          choice.assignment = expert.take(next_), choice.row = rank.take(next_);
          if (kAcross) choice.record = outbox.take(next_);
        }
        crew_.sync();
      }
      if (i < end_) choices_[i - first_] = choice;
    }
  }

  // Blames the first member that gave a bad id, or else the first that would get the most.
  MULTIPEER_FN bool blame() const {
    if (total_[bad_bucket()] == 0) {
      return detail::blame(x_.comm.team(), busiest(), detail::Mistake::over_capacity,
                           loads_[busiest()], layer_.capacity);
    }
    const Packet* counts = layer_.local<Packet>(layer_.rank_counts) + bad_bucket() / 2;
    for (uint32_t member = 0;; ++member, counts += layer_.shared_buckets / 2) {
      if (const uint32_t bad = Packet::load(counts).data() >> bad_bucket() % 2 * 32) {
        return detail::blame(x_.comm.team(), member, detail::Mistake::no_such_expert, bad,
                             layer_.experts);
      }
    }
  }

  const Exchange<kAcross>& x_;
  const Layer& layer_;
  const Crew crew_;
  const uint32_t members_, rank_;
  const uint32_t first_, end_;  // the block's choices
  Choice* const choices_;
  uint32_t *const next_, *const total_, *const loads_;
};

}  // namespace multipeer::collective::experts
