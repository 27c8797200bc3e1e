// The work of the all-to-alls whose pieces differ in size. Block i takes lane i, and its part of
// every piece.
#pragma once

#include "list.cuh"
#include "task.cuh"

namespace multipeer::collective::stream {

// Mirrors `uneven` in task.go. If the host knows the sizes, the list has what is sent to
// each member, and then what is received from each. Otherwise the list is empty.
struct Uneven {
  Buffer dst, src;
  const uint64_t* send;
  uint64_t* received;
  size_t element_bytes, capacity, input_bytes;
  uint32_t* status;  // gets a Code
  List list;
};

// A caller who gives a status handles a lack of room. A failure of any block must show in the
// status, so block 0 stores ok before the call, and every block stores a failure after it. If block
// 0 starts late, its ok cannot hide a failure: its own call then fails too.
template <bool kAcross>
MULTIPEER_FN void run_varying(const detail::Workspace& w, const Uneven& v) {
  const Block block = this_block();
  uint32_t* const outcome = block.is_leader() ? v.status : nullptr;
  if (outcome && block.id() == 0) base::store_relaxed(outcome, static_cast<uint32_t>(Code::ok));
  const Counts counts{v.send,     v.received,    v.element_bytes, v.capacity,
                      block.id(), block.count(), v.input_bytes};
  const Signature whole = Signature::of(Kind::all_to_all_v, v.element_bytes);
  bool fits = true;
  const Status status = detail::run(
      block, w, block.id(), detail::share_of(whole), whole,
      [&](const Call& call) {
        return detail::all_to_all_v<kAcross>(call, v.dst.exact_place(), v.src.exact_place(), counts,
                                             v.status, fits);
      },
      [&] {
        return detail::Output{v.dst.exact_place().here(), v.capacity * v.element_bytes, 0, 1};
      });
  if (outcome && !(fits && status))
    base::store_relaxed(outcome, static_cast<uint32_t>(fits ? status.code() : Code::no_room));
}

// The receivers tell the senders where the pieces go, and how long they expect them to be.
template <bool kAcross>
MULTIPEER_FN bool exchange_sized(Call& call, const Uneven& s) {
  const Block& block = call.group;
  const Counts counts{nullptr, nullptr, 1, 0, block.id(), block.count()};
  detail::Uneven<kAcross, Block> u(call, s.dst.exact_place(), s.src.exact_place(), counts);
  const Message *sent = s.list.begin(), *received = sent + u.members;
  if (!u.enter()) return false;
  size_t longest = 0;
  MULTIPEER_NO_UNROLL
  for (int i = 0; i < u.members; ++i) longest = detail::larger(longest, received[i].range.bytes);
  longest = detail::part_of({nullptr, nullptr, 1, 0, 0, counts.parts}, 0, longest).bytes;
  MULTIPEER_NO_UNROLL
  for (int i = block.rank(); i < u.members; i += block.size()) {
    const size_t to = received[i].range.offset - base::address(s.dst.exact_place().here()),
                 from = sent[i].range.offset - base::address(s.src.exact_place().here());
    u.mine[i] = {to, received[i].range.bytes, longest};
    u.in[i] = detail::part_of(counts, to, received[i].range.bytes);
    u.out[i] = detail::part_of(counts, from, sent[i].range.bytes);
  }
  block.sync();
  if (!u.exchange_rows(u.answers, u.mine, sizeof(detail::Answer))) return false;
  bool agreed = true;
  MULTIPEER_NO_UNROLL
  for (int i = block.rank(); agreed && i < u.members; i += block.size()) {
    agreed = u.answers[i].elements == sent[i].range.bytes ||
             detail::blame_size(call.w.team, call.w.team.rank(), i, sent[i].range.bytes,
                                u.answers[i].elements);
  }
  return block.all(agreed) && u.move();
}

template <bool kAcross>
MULTIPEER_FN void run_sized(const detail::Workspace& w, const Uneven& s) {
  const Block block = this_block();
  const Signature whole = Signature::of(Kind::all_to_all_sized);
  const int members = w.team.size();
  with_list(w.team, s.list, [&] {
    static_cast<void>(detail::run(
        block, w, block.id(), detail::share_of(whole), whole,
        [&](Call& call) { return exchange_sized<kAcross>(call, s); },
        [&] {
          return detail::Output{w.window.data(), 0,  sizeof(Message),
                                members,         -1, &s.list[members].range};
        }));
  });
}

template <bool kAcross>
MULTIPEER_FN void run_uneven(const Communicator& c, const Lifetimes& lifetimes, const Turn& turn,
                             const Uneven& u) {
  const detail::Workspace& w = base::Access::data(c);
  const auto work = [&] {
    u.list.count == 0 ? run_varying<kAcross>(w, u) : run_sized<kAcross>(w, u);
  };
  guarded(c, lifetimes, turn, work, u.dst.window, u.src.window);
  if (u.list.uploaded && this_block().is_leader()) turn.end(kListTurn);
}

}  // namespace multipeer::collective::stream
