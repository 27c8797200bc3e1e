// Large collectives in one domain. If all members give the same places in windows, they read and
// write each other's buffers directly, between two steps. Every byte then crosses each link once.
#pragma once

#include <multipeer/collective/staged.cuh>

namespace multipeer::collective::detail {

// Whether mates might reach a place. They do if they name it in the same way.
MULTIPEER_FN bool is_in_window(const Workspace& w, Place place) {
  if (!place.window) return false;
  const base::WindowData& data = base::Access::data(*place.window);
  return data.parts && base::owns(data, w.watch(-1).rank) &&
         base::form_of(data) != base::Form::opened;
}

// Notes where each mate's part of a place's window is mapped. The next barrier publishes the row.
template <class Group>
MULTIPEER_FN void look_up(const Call<Group>& call, Row row, Place place) {
  const base::Part* parts = base::Access::data(*place.window).parts;
  MULTIPEER_NO_UNROLL
  for (int mate = call.group.rank(); mate < call.size; mate += call.group.size())
    call.w.row(call.lane(), row)[mate] = base::address(parts[call.w.world(mate)].mapped);
}

// A place at all mates, from this rank on, once it has been looked up. Each has checked its bounds.
template <class Group>
MULTIPEER_FN Buffers at_mates(const Call<Group>& call, Row row, Place place, bool by_switch) {
  const base::WindowData& data = base::Access::data(*place.window);
  char* all = by_switch ? base::multicast_among(data, call.size) : nullptr;
  return {call.size, nullptr,   call.w.row(call.lane(), row),      data.offset + place.offset, 0,
          call.rank, call.size, all ? all + place.offset : nullptr};
}

// Copies to a place at all mates.
template <class Group>
MULTIPEER_FN void spread_to_mates(const Call<Group>& call, Place dst, Bytes src) {
  Buffers to = at_mates(call, kTargets, dst, true);
  if (dst.here() == src.at) ++to.first, --to.count;
  spread(call.group, to, src);
}

template <class Group>
MULTIPEER_FN bool direct_copies(Call<Group>& call, const Job& job) {
  const Place dst = job.dst;
  const int rank = call.rank;
  const Bytes input{job.src.here(), job.bytes};
  if (job.kind == Kind::all_gather) {
    spread_to_mates(call, dst + rank * job.stride, input);
    return call.step();
  }
  const bool broadcasts = job.kind == Kind::broadcast, gathers = job.kind == Kind::gather;
  if (broadcasts && (call.size == 2 || at_mates(call, kTargets, dst, true).all)) {
    if (rank == job.root) spread_to_mates(call, dst, input);
    return call.step();
  }

  // The root of a broadcast scatters slices, and then all gather them. That of a gather reads.
  const Pieces pieces = broadcasts
                            ? Pieces::slices(input.at, job.bytes, call.size)
                            : Pieces::apart(gathers ? dst.here() : input.at, job.stride, job.bytes);
  if (job.root < 0 || job.root == rank) {
    const Buffers far =
        gathers ? at_mates(call, kSources, job.src, false)
                : at_mates(call, kTargets, dst + (job.root < 0 ? rank * job.stride : 0), false);
    copy_each(call.threads(), call.size, pieces.bytes, [&](int i) -> Copy {
      const Bytes piece = pieces((rank + i) % call.size);
      if (gathers) return {piece.at, {far.at(i), piece.size}};
      return {far.at(i) + (broadcasts ? piece.at - input.at : 0), piece};
    });
  }
  if (!call.step()) return false;
  if (!broadcasts) return !gathers || call.confirm();
  const Bytes mine = pieces.in(dst.here())(rank);
  spread_to_mates(call, dst + (mine.at - dst.here()), mine);
  return call.step();
}

// Each mate reads its slice or piece of every input, and writes the result to every output. In a
// reduce only the root knows the output, so it reads all.
template <class T, class Group>
MULTIPEER_FN bool direct_reduction(Call<Group>& call, const Job& job) {
  char* src = job.src.here();
  const bool to_all = job.kind == Kind::all_reduce;
  const Bytes mine = (to_all ? Pieces::slices(src, job.bytes, call.size)
                             : Pieces::apart(src, job.stride, job.bytes))(call.rank);
  const size_t offset = mine.at - src;
  if (job.root < 0 || job.root == call.rank) {
    combine<T>(
        call.group, job.how,
        at_mates(call, kSources, job.src + offset, suits_switch(call.w, job.how)),
        to_all ? at_mates(call, kTargets, job.dst + offset, true) : Buffers::one(job.dst.here()),
        mine.size);
  }
  return call.step() && call.confirm();
}

// Whether a direct call reads the mates' inputs, and whether it writes their outputs.
MULTIPEER_FN bool reads_mates(Kind kind) { return reduces(kind) || kind == Kind::gather; }
MULTIPEER_FN bool writes_mates(Kind kind) {
  return kind != Kind::reduce_scatter && !gathers_at_root(kind);
}

MULTIPEER_FN bool can_offer_buffers(const Workspace& w, const Job& job) {
  return (job.kind != Kind::reduce || job.algorithm == Algorithm::root_reads) &&
         (job.kind != Kind::all_to_all || job.dst.here() != job.src.here()) &&
         (!reads_mates(job.kind) || (w.traits & kReadsMates && is_in_window(w, job.src))) &&
         (!writes_mates(job.kind) || is_in_window(w, job.dst));
}

MULTIPEER_FN Places places_of(const Job& job) {
  const bool strides = job.kind != Kind::scatter && job.kind != Kind::gather;  // or only the root's
  return {writes_mates(job.kind) ? job.dst : PlaceId(), reads_mates(job.kind) ? job.src : PlaceId(),
          strides ? 2 * job.stride + 1 : 1};
}

// Offers this rank's buffers to its mates, if the call suits that. Unless it returns other_places,
// the call has entered or failed.
template <class Group>
MULTIPEER_FN Entry offer_buffers(Call<Group>& call, const Job& job) {
  if (call.has_entered() || !can_offer_buffers(call.w, job)) return Entry::other_places;
  if (reads_mates(job.kind)) look_up(call, kSources, job.src);
  if (writes_mates(job.kind)) look_up(call, kTargets, job.dst);
  return call.enter(places_of(job));
}

template <class T, class Group>
MULTIPEER_FN bool within_domain(Call<Group>& call, Job job) {
  const Entry entry = offer_buffers(call, job);
  if (entry == Entry::failed) return false;
  if constexpr (!kSame<T, NoType>) {
    if (!kSame<T, AnyType> || reduces(job.kind)) {
      job.how = Levels(job.how, call.size).next(call.size, true);
      return entry == Entry::same ? direct_reduction<T>(call, job)
                                  : staged_reductions<T>(call, job);
    }
  }
  return entry == Entry::same ? direct_copies(call, job) : staged_copies(call, job);
}

}  // namespace multipeer::collective::detail
