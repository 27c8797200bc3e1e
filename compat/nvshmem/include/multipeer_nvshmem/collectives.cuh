// Collectives in kernels, as puts and barriers.
//
// They do not use a communicator's lanes, which are slow to compile and want 128 registers.
// An NVSHMEM program may launch 1,024 threads with no launch bounds, and so has only 64.
#pragma once

#include <multipeer/detail/total.cuh>

#include "mapped.cuh"

namespace multipeer::nvshmem {

MULTIPEER_FN Team& team_of(nvshmem_team_t id) {
  Team* team = find_team(id);
  if (team) return *team;
  refuse("a collective on team {}; this PE is in no such team", static_cast<uint32_t>(id));
}

template <class Group>
MULTIPEER_COLLECTIVE void barrier(Group group, nvshmem_team_t id) {
  const Team& team = team_of(id);
  // Such a team's barrier is a communicator's, which flushes only toward its members.
  if (id >= kPredefinedTeams) require(world().flush(group));
  require(team.handle.barrier(group, team.barrier));
}

template <class Group>
MULTIPEER_FN uint64_t perform(const Group& group, const Barrier& call) {
  if (call.team == NVSHMEM_TEAM_WORLD) {
    require(world().barrier(group, NVSHMEM_TEAM_WORLD));
  } else {
    barrier(group, call.team);
  }
  return 0;
}

// Puts the bytes at `src + i * stride` to member i, for every i. A barrier must follow. The warps
// of a block take different members and pieces, since small puts in turn would wait for each other.
template <class Group>
MULTIPEER_COLLECTIVE void put_to_members(Group group, const Team& team, const Window& window,
                                         size_t offset, const char* src, size_t stride,
                                         size_t bytes) {
  constexpr size_t kPieceUnit = 2048;
  const unsigned members = team.handle.size(), warps = (group.size() + 31) / 32;
  const unsigned pieces = warps > members ? warps / members : 1;
  const size_t each = detail::round_up((bytes + pieces - 1) / pieces, kPieceUnit);
  group.sync();
  MULTIPEER_NO_UNROLL
  for (unsigned i = group.rank() / 32; i < members * pieces; i += warps) {
    const unsigned member = (i + team.handle.rank()) % members;
    const size_t at = i / members * each;
    if (at >= bytes) return;
    const Target target(world(), team.handle.to_world(member), window);
    const Put put{nullptr, 0, src + member * stride + at, detail::least(each, bytes - at), false};
    if constexpr (detail::kSame<Group, Thread>) {
      apply(group, target, offset + at, put);
    } else {
      apply(this_warp(), target, offset + at, put);
    }
  }
}

// The first barrier lets a member use its output until it makes the call.
template <class Group>
MULTIPEER_COLLECTIVE void spread(Group group, Spread call) {
  const Team& team = team_of(call.team);
  const int rank = team.handle.rank(), size = team.handle.size();
  const bool has_root = call.kind == Spread::kBroadcast, exchanges = call.kind == Spread::kAllToAll;
  if (has_root && (call.root < 0 || call.root >= size))
    refuse("broadcast from root {}; the team has {} PEs", static_cast<uint32_t>(call.root), size);
  const size_t gap = detail::address(call.dst) - detail::address(call.src);
  if (exchanges && detail::least(gap, -gap) < size * call.bytes)
    refuse("alltoall in a kernel; give it two buffers that do not overlap");
  barrier(group, call.team);
  if (call.bytes != 0 && (!has_root || rank == call.root)) {
    const Window& segment = segment_of(call.dst);
    put_to_members(group, team, segment,
                   offset_in(segment, call.dst) + (has_root ? 0 : rank * call.bytes),
                   static_cast<const char*>(call.src), exchanges ? call.bytes : 0, call.bytes);
  }
  barrier(group, call.team);
}

template <class Group>
MULTIPEER_FN uint64_t perform(const Group& group, const Spread& call) {
  spread(group, call);
  return 0;
}

// A value and where it was found, laid out as a double2.
struct alignas(16) Located {
  double value, place;
};

// Combines `count` terms that lie `stride` apart, with a communicator's arithmetic.
template <class T>
MULTIPEER_FN T combined(Op op, const T* terms, uint32_t stride, uint32_t count) {
  detail::Total<T, T> total;
  total.start(terms[0]);
  for (uint32_t i = 1; i < count; ++i) total.take(op, terms[i * stride]);
  return total.result();
}

MULTIPEER_FN Located combined(Op, const Located* terms, uint32_t stride, uint32_t count) {
  Located most = terms[0];
  for (uint32_t i = 1; i < count; ++i) {
    if (terms[i * stride].value > most.value) most = terms[i * stride];
  }
  return most;
}

// In each round every member fills its slot at all the others, and each then combines its slots in
// the order of ranks. Rounds take the two rows in turn. A member that fills a row again has passed
// the barrier in between, which the others enter only when they have read that row.
template <class T, class Group>
MULTIPEER_COLLECTIVE void reduce(Group group, Reduction call) {
  Team& team = team_of(call.team);
  const uint32_t members = team.handle.size(), slot = team.slot_bytes / sizeof(T);
  uint64_t round = team.rounds;
  MULTIPEER_NO_UNROLL
  for (size_t done = 0; done < call.count; done += slot, ++round) {
    const uint32_t count = detail::least<size_t>(call.count - done, slot);
    const size_t row = round % 2 * members * slot;
    put_to_members(group, team, team.slots, (row + team.handle.rank() * slot) * sizeof(T),
                   static_cast<const char*>(call.src) + done * sizeof(T),
                   call.scatters ? call.count * sizeof(T) : 0, count * sizeof(T));
    barrier(group, call.team);
    const T* slots = detail::in_global(team.slots.data<T>()) + row;
    MULTIPEER_NO_UNROLL
    for (uint32_t i = group.rank(); i < count; i += group.size())
      static_cast<T*>(call.dst)[done + i] = combined(call.op, slots + i, slot, members);
  }
  if (group.is_leader() && call.count != 0) team.rounds = round;
  group.sync();
}

template <class Group, class T>
MULTIPEER_FN uint64_t perform(const Group& group, const Reduce<T>& call) {
  reduce<T>(group, call);
  return 0;
}

}  // namespace multipeer::nvshmem
