// A kernel's way to the job: the state, the heap's segments and the teams.
#pragma once

#include <multipeer/detail/platform.cuh>

// With device linking a function is compiled without knowing its callers, and a kernel gets the
// registers of the greediest that it can reach. The limits keep room for blocks of 1,024 threads.
#if defined(__CUDACC_RDC__) && defined(__local_maxnreg__)
#undef MULTIPEER_COLD
#define MULTIPEER_COLD inline __device__ __noinline__ __local_maxnreg__(32)
#define MULTIPEER_COLLECTIVE inline __device__ __noinline__ __local_maxnreg__(56)
#else
#define MULTIPEER_COLLECTIVE MULTIPEER_OUTLINE
#endif

#include <multipeer/device.cuh>

#include "calls.h"

namespace multipeer::nvshmem {
using State = Layout<Handle, Window>::State;
using Team = Layout<Handle, Window>::Team;
}  // namespace multipeer::nvshmem

// Without device linking each source file has its own. The library finds a module's by this name.
#if MULTIPEER_CUDA && !defined(__CUDACC_RDC__)
static __constant__ multipeer::nvshmem::State multipeer_nvshmem_state;
#else
inline __constant__ multipeer::nvshmem::State multipeer_nvshmem_state;
#endif

namespace multipeer::nvshmem {

MULTIPEER_FN const Handle& world() { return multipeer_nvshmem_state.world; }
MULTIPEER_FN const Window& heap() { return multipeer_nvshmem_state.heap; }

// A failed call is held while the host ends the process. If it is released, so that its kernel can
// end first, the thread must not go on with the program.
[[noreturn]] MULTIPEER_FN void stop() {
#if MULTIPEER_CUDA
  asm volatile("exit;");
  __builtin_unreachable();
#else
  for (;;) detail::pause(~0u);
#endif
}

MULTIPEER_FN void require(Status status) {
  if (!MULTIPEER_LIKELY(status)) stop();
}

template <class... Values>
[[noreturn]] MULTIPEER_FN void refuse(const char* text, Values... values) {
  (void)detail::refuse(world(), Code::bad_argument, text, values...);
  stop();
}

// The world's handle, for the calls that would give a wrong answer from an empty one.
MULTIPEER_FN const Handle& started_world() {
  if (!MULTIPEER_LIKELY(world().size() != 0)) detail::trap_on_empty_handle();
  return world();
}

MULTIPEER_FN size_t offset_in(const Window& segment, const void* at) {
  return detail::address(at) - detail::address(segment.data());
}

MULTIPEER_FN bool holds(const Window& segment, const void* at) {
  return offset_in(segment, at) < segment.size();
}

// Returns null if the address is not symmetric.
MULTIPEER_COLD const Window* find_segment(const void* at) {
  (void)started_world();
  const auto& tables = *multipeer_nvshmem_state.tables;
  MULTIPEER_NO_UNROLL
  for (uint64_t i = 0; i < tables.segment_count; ++i) {
    if (holds(tables.segments[i], at)) return &tables.segments[i];
  }
  return nullptr;
}

MULTIPEER_FN const Window& segment_of(const void* at) {
  const Window* segment = find_segment(at);
  if (segment) return *segment;
  refuse("the address {x} is not symmetric; use memory from nvshmem_malloc", detail::address(at));
}

MULTIPEER_FN void* peer_address(const void* at, int pe) {
  if (pe < 0 || pe >= started_world().size()) return nullptr;
  const Window* segment = holds(heap(), at) ? &heap() : find_segment(at);
  return segment ? world().peer(pe).pointer(*segment, offset_in(*segment, at)) : nullptr;
}

// Returns null if there is no such team.
MULTIPEER_FN Team* find_team(nvshmem_team_t id) {
  (void)started_world();
  Team* teams = detail::in_global(multipeer_nvshmem_state.tables)->teams;
  return id >= 0 && id < kMaxTeams && teams[id].handle.size() != 0 ? &teams[id] : nullptr;
}

MULTIPEER_FN int team_rank(nvshmem_team_t id) {
  if (id == NVSHMEM_TEAM_WORLD) return started_world().rank();
  const Team* team = find_team(id);
  return team ? team->handle.rank() : -1;
}

MULTIPEER_FN int team_size(nvshmem_team_t id) {
  if (id == NVSHMEM_TEAM_WORLD) return started_world().size();
  const Team* team = find_team(id);
  return team ? team->handle.size() : -1;
}

MULTIPEER_FN int translate(nvshmem_team_t from, int pe, nvshmem_team_t to) {
  const Team *source = find_team(from), *target = find_team(to);
  if (!source || !target) return -1;
  const int wanted = source->handle.to_world(pe);
  int member = target->handle.size() - 1;
  while (member >= 0 && target->handle.to_world(member) != wanted) --member;
  return member;
}

// Every PE's host finds the status in this text.
MULTIPEER_FN void global_exit(int status) {
  refuse("nvshmem_global_exit({}); the program has asked to end", status & 0xff);
}

}  // namespace multipeer::nvshmem
