// The process's one job, from nvshmem_init to nvshmem_finalize.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "gpu.h"

namespace multipeer::nvshmem {

template <size_t kBytes>
struct Opaque {
  alignas(8) char bytes[kBytes];
};
using Shared = Layout<Opaque<MP_HANDLE_BYTES>, Opaque<MP_WINDOW_BYTES>>;

// A part of the symmetric heap. Every PE makes the same calls, and so has the same gaps.
struct Segment {
  mp_window window;
  char* start;
  size_t bytes;
  bool registered;                 // it is the program's own buffer
  std::map<size_t, size_t> taken;  // the end of each allocation, by its offset

  size_t offset(const void* at) const {
    return reinterpret_cast<size_t>(at) - reinterpret_cast<size_t>(start);
  }
  bool holds(const void* at, size_t length) const {
    return offset(at) < bytes && length <= bytes - offset(at);
  }
};

struct HostTeam {
  std::vector<int> members;  // empty if there is no such team
  mp_team team;
  mp_window slots;
  mp_communicator communicator;
  int contexts;
};

struct Job {
  // Once the PEs have met:
  int inits = 1, rank = 0;
  bool on_host_device = false;
  mp_bootstrap bootstrap{};
  HostTeam teams[kMaxTeams]{};

  // Once they are connected:
  mp_transport transport{};
  std::optional<Gpu> gpu;
  Shared::State state{};
  std::vector<Segment> segments;
  std::map<void*, bool> buffers;  // those registered as local, and whether that pinned them

  std::mutex streams_mutex;
  std::map<std::pair<CUstream_st*, std::thread::id>, mp_stream> streams;
};

// Both end the program before nvshmem_init. The second connects the PEs at its first call.
Job& met_job();
Job& job();

// Returns null unless the range is in a segment.
const Segment* find_segment(const Job& j, const void* at, size_t bytes);

// Ends the program unless all PEs are making this call with this value. It is a barrier of hosts.
void agree(const Job& j, const char* call, uint64_t value);

// Each sets up its part of a job: the first before the PEs connect, and the others after.
void list_predefined_teams(Job& j);
void open_predefined_teams(Job& j);
void open_heap(Job& j);

// Makes it at the first call, together with the other members.
mp_communicator communicator_of(HostTeam& team);

// Ends the program if this PE is in no such team.
HostTeam& team_for(nvshmem_team_t id);

}  // namespace multipeer::nvshmem
