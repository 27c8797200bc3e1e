// The quick kernels for large calls in one domain of 2 to 8 members. They reach the mates' buffers
// where multipeer/collective/direct.cuh would, and otherwise use the halves of the stages by the
// rules of staged.cuh.
#pragma once

#include "quick.cuh"

namespace multipeer::collective::stream {

using detail::Entry;

// What a block has looked up about its mates, from its own rank on.
struct Mates {
  static constexpr int kMost = 8;
  char *workspace[kMost], *src[kMost], *dst[kMost];
  int32_t world[kMost];
};

template <class T>
class QuickWithin {
 public:
  MULTIPEER_FN QuickWithin(Call& call, const Job& job, Mates& mates)
      : call_(call),
        w_(call.w),
        job_(job),
        mates_(mates),
        size_(call.size),
        sum_(job.how.op, call.size) {}

  // A barrier must follow.
  MULTIPEER_FN static void look_up_workspaces(const detail::Workspace& w, Mates& mates) {
    const Block block = this_block();
    MULTIPEER_NO_UNROLL
    for (int i = block.rank(); i < w.mates; i += block.size()) {
      const int mate = w.index + i - (w.index + i < w.mates ? 0 : w.mates);
      mates.workspace[i] = w.at_mate(mate, 0), mates.world[i] = w.world(mate);
    }
  }

  MULTIPEER_FN bool run() {
    MULTIPEER_ASSUME(kSums<T> ? job_.kind == Kind::all_reduce || job_.kind == Kind::reduce_scatter
                              : job_.kind == Kind::all_gather || job_.kind == Kind::all_to_all);
    const bool offers = detail::can_offer_buffers(w_, job_);
    const Pieces pieces =
        kSums<T> && job_.kind == Kind::all_reduce
            ? slices_of(job_.src.here(), job_.bytes, size_)
            : Pieces::apart(job_.src.here(), spreads<T>(job_) ? job_.stride : 0, job_.bytes);
    if (offers) {
      const Entry entry = enter(detail::places_of(job_), true);
      if (entry == Entry::failed) return false;
      if (MULTIPEER_LIKELY(entry == Entry::same)) {
        size_ == 2 ? direct<2>(pieces) : size_ <= 4 ? direct<4>(pieces) : direct<8>(pieces);
        return step();
      }
    }
    return staged(pieces, offers);
  }

 private:
  MULTIPEER_FN int mate(int i) const {
    return call_.rank + i - (call_.rank + i < size_ ? 0 : size_);
  }

  // Calls f(i) for each mate from `first` on, in the first threads of a warp. Different warps can
  // then wait at the same time. A small block does it all in its first threads.
  template <class F>
  MULTIPEER_FN bool in_warp(uint32_t warp, int first, const F& f) const {
    const uint32_t threads = call_.group.size(), start = threads >= 128 ? 32 * warp : 0;
    MULTIPEER_NO_UNROLL
    for (uint32_t i = call_.group.rank() - start; i < static_cast<uint32_t>(size_ - first);
         i += threads) {
      if (!f(first + i)) return false;
    }
    return true;
  }

  // The fence has acquire order too. So a thread that then finds a mate's flag still set knows that
  // the block's reads of that mate were valid, and no Call::confirm need follow.
  MULTIPEER_FN void set_flags(uint64_t number) const {
    in_warp(0, 1, [&](int i) {
      base::fence();
      base::store_after_fence(
          reinterpret_cast<uint64_t*>(mates_.workspace[i] + w_.rows_at(call_.lane())) + call_.rank,
          number);
      return true;
    });
  }

  MULTIPEER_FN bool await_flags(uint64_t number) const {
    return in_warp(0, 1, [&](int i) {
      uint64_t seen;
      return base::await_counter(w_.watch(mates_.world[i]), base::Wait::flag, call_.lane(),
                                 w_.row(call_.lane(), detail::kFlags) + mate(i), number, seen);
    });
  }

  MULTIPEER_FN bool step() {
    call_.group.sync();
    const uint64_t number = call_.count_step();
    set_flags(number);
    return call_.group.all(await_flags(number));
  }

  // As Call::enter. The block must have passed a barrier since its last store.
  MULTIPEER_FN Entry enter(const detail::Places& places, bool looks_up) {
    const uint64_t number = call_.count_step();
    const detail::Slots slots = call_.slots();
    const auto header = detail::header_of(call_.signature(), places);
    set_flags(number);
    in_warp(1, 1, [&](int i) {
      header.announce(slots, mate(i));
      return true;
    });
    in_warp(2, 0, [&](int i) {
      if (looks_up) mates_.src[i] = at_mate(job_.src, i), mates_.dst[i] = at_mate(job_.dst, i);
      return true;
    });
    Entry entry = Entry::same;
    const bool came =
        in_warp(1, 1,
                [&](int i) {
                  return (entry = smaller(entry, header.check(slots, mate(i)))) != Entry::failed;
                }) &&
        await_flags(number);
    if (MULTIPEER_LIKELY(call_.group.all(came & (entry == Entry::same)))) {
      let_next_kernel_start();
      return Entry::same;
    }
    return call_.group.all(came) ? Entry::other_places : Entry::failed;
  }

  MULTIPEER_FN char* at_mate(Place place, int i) const {
    if (i == 0 || !detail::is_in_window(w_, place)) return place.here();
    const base::WindowData& data = base::Access::data(*place.window);
    return data.parts[mates_.world[i]].mapped + data.offset + place.offset;
  }

  template <int kMates>
  MULTIPEER_FN void direct(const Pieces& pieces) const {
    const Bytes mine = pieces(call_.rank);
    if constexpr (kSums<T>) {
      const size_t offset = mine.at - pieces.start;
      const bool to_all = job_.kind == Kind::all_reduce;
      sweep<T>(call_.threads(), sum_,
               Pointers<kMates>(size_, [&](int i) { return mates_.src[i] + offset; }),
               Pointers<kMates>(to_all ? size_ : 1,
                                [&](int i) { return mates_.dst[i] + (to_all ? offset : 0); }),
               mine.size);
    } else {
      copy_out<kMates>(pieces, 0, job_.bytes,
                       [&](int i) { return mates_.dst[i] + call_.rank * job_.stride; });
    }
  }

  // Copies a range of each mate's piece to `target(i)`, and the rank's own too. One piece for all
  // is read only once.
  template <int kMates, class F>
  MULTIPEER_FN void copy_out(const Pieces& pieces, size_t at, size_t most, const F& target) const {
    const Bytes own = pieces(call_.rank).part(at, most);
    const int first = target(0) == own.at;
    if (!kSums<T> && pieces.stride == 0) {
      const Pointers<1> from(1, [&](int) { return own.at; });
      const Pointers<kMates> to(size_ - first, [&](int i) { return target(first + i); });
      if (from.are_aligned() && to.are_aligned())
        return sweep<NoType>(call_.threads(), sum_, from, to, own.size);
    }
    copy_side_by_side(size_ - first, [&](int i) {
      return detail::Copy{target(first + i), pieces(mate(first + i)).part(at, most)};
    });
  }

  // The next round's input then comes from memory while this round's step is taken.
  MULTIPEER_FN void fetch_ahead(const Pieces& pieces, size_t at, uint32_t cell) const {
    const uint32_t offset = call_.group.rank() / size_ * detail::kLine;
    const Bytes rest = pieces(call_.group.rank() % size_).part(at + offset, 1);
    if (offset < cell && rest.size != 0) base::prefetch(rest.at);
  }

  // A half of the stage has a cell for what each mate sends this rank. In an all-reduce it has as
  // many again for their results, which travel with the next round's terms.
  MULTIPEER_FN bool staged(const Pieces& pieces, bool has_entered) {
    const bool returns = kSums<T> && job_.kind == Kind::all_reduce;
    const uint32_t half = w_.stage_bytes / 2,
                   cell = half / (size_ << returns) / detail::kLine * detail::kLine;
    const Pieces outputs =
        returns ? pieces.in(job_.dst.here())
                : Pieces::apart(job_.dst.here(), kSums<T> ? 0 : job_.stride, job_.bytes);
    const auto cells = [&](int i, uint64_t step) {
      return mates_.workspace[i] + w_.stage_at(call_.lane()) + step % 2 * half;
    };
    for (size_t at = 0;;) {
      const uint64_t next = call_.steps() + 1;
      const bool sends = at < pieces.bytes || at == 0;
      const auto target = [&](int i) {
        return i != 0 ? cells(i, next) + call_.rank * cell
                      : (kSums<T> ? pieces : outputs)(call_.rank).part(at, cell).at;
      };
      if (sends) copy_out<Mates::kMost>(pieces, at, cell, target);
      fetch_ahead(pieces, at + cell, cell);
      if (has_entered) {
        if (!step()) return false;
      } else {
        call_.group.sync();
        const Entry entry = enter({}, false);
        if (entry == Entry::failed) return false;
        has_entered = true;
        if (entry != Entry::same) continue;  // some mate has offered its buffers, and sent nothing
      }

      char* const arrived = cells(0, next);
      if (!kSums<T> || (returns && at != 0)) {
        copy_side_by_side(size_ - 1, [&](int i) {
          const Bytes to = outputs(mate(1 + i)).part(at - returns * cell, cell);
          return detail::Copy{to.at, {arrived + (returns * size_ + mate(1 + i)) * cell, to.size}};
        });
      }
      if constexpr (kSums<T>) {
        const Bytes own = pieces(call_.rank).part(at, cell);
        const auto term = [&](int i) { return i == 0 ? own.at : arrived + mate(i) * cell; };
        const auto result = [&](int i) {
          return i == 0 ? outputs(call_.rank).part(at, cell).at
                        : cells(i, next + 1) + (size_ + call_.rank) * cell;
        };
        const int results = returns ? size_ : 1;
        size_ == 2   ? sweep<T>(call_.threads(), sum_, Pointers<2>(2, term),
                                Pointers<2>(results, result), own.size)
        : size_ <= 4 ? sweep<T>(call_.threads(), sum_, Pointers<4>(size_, term),
                                Pointers<4>(results, result), own.size)
                     : sweep<T>(call_.threads(), sum_, Pointers<8>(size_, term),
                                Pointers<8>(results, result), own.size);
      }
      at += cell;
      if (!sends || (!returns && at >= pieces.bytes)) return call_.group.all(true);
    }
  }

  Call& call_;
  const detail::Workspace& w_;
  const Job& job_;
  Mates& mates_;
  const int size_;
  const Sum sum_;
};

template <class T>
MULTIPEER_FN void quick_within(const Communicator& c, const Lifetimes& lifetimes, const Turn& turn,
                               const Task& task) {
  Mates& mates = block_object<Mates>();
  run_quick(
      c, lifetimes, turn, task,
      [&] { QuickWithin<T>::look_up_workspaces(base::Access::data(c), mates); },
      [&](Call& call, const Job& job) { return QuickWithin<T>(call, job, mates).run(); });
}

}  // namespace multipeer::collective::stream
