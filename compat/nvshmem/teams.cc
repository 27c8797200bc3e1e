// Teams. Each has a barrier of its own, so that the collectives of two teams can run at once.

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "job.h"

namespace multipeer::nvshmem {
namespace {

int index_of(const std::vector<int>& members, int pe) {
  const auto found = std::find(members.begin(), members.end(), pe);
  return found == members.end() ? -1 : found - members.begin();
}

HostTeam* find_team(nvshmem_team_t id) {
  // Only the connected PEs know which of them map each other.
  Job& j = id == NVSHMEM_TEAM_SHARED ? job() : met_job();
  return id >= 0 && id < kMaxTeams && !j.teams[id].members.empty() ? &j.teams[id] : nullptr;
}

void write_team(const Job& j, nvshmem_team_t id, const Shared::Team& entry) {
  check(mp_device_write(j.transport, &j.state.tables->teams[id], &entry, sizeof(entry)));
}

constexpr size_t kRowBytes = 192 << 10, kLeastSlotBytes = 512;

size_t slot_bytes(const HostTeam& team) {
  return std::max(kRowBytes / team.members.size() / 16 * 16, kLeastSlotBytes);
}

size_t slots_bytes(const HostTeam& team) { return 2 * team.members.size() * slot_bytes(team); }

void make_engine_team(const Job& j, HostTeam& team) {
  check(mp_team_subset(mp_transport_world(j.transport), team.members.data(), team.members.size(),
                       &team.team));
}

// Lets kernels use a team, with one of the barriers of `meeting`.
void show_team(const Job& j, nvshmem_team_t id, mp_team meeting, uint32_t barrier) {
  Shared::Team entry{};
  entry.barrier = barrier;
  entry.slot_bytes = slot_bytes(j.teams[id]);
  check(mp_window_handle(j.teams[id].slots, &entry.slots, sizeof(entry.slots)));
  check(mp_team_device_handle(meeting, &entry.handle, sizeof(entry.handle)));
  write_team(j, id, entry);
}

}  // namespace

mp_communicator communicator_of(HostTeam& team) {
  if (team.communicator.id == 0)
    check(mp_communicator_new(MP_BACKGROUND, team.team, nullptr, &team.communicator));
  return team.communicator;
}

HostTeam& team_for(nvshmem_team_t id) {
  HostTeam* team = find_team(id);
  if (!team) fail("a collective on team " + std::to_string(id) + "; this PE is in no such team");
  return *team;
}

void list_predefined_teams(Job& j) {
  struct Host {
    char name[128];
  } mine{};
  gethostname(mine.name, sizeof(mine.name) - 1);
  std::vector<Host> hosts(mp_bootstrap_size(j.bootstrap));
  check(mp_bootstrap_all_gather(MP_BACKGROUND, j.bootstrap, &mine, hosts.data(), sizeof(mine)));
  std::map<std::string, int> counts;
  std::vector<int> places;  // of each PE on its host
  for (const Host& host : hosts) places.push_back(counts[host.name]++);
  for (size_t pe = 0; pe < hosts.size(); ++pe) {
    j.teams[NVSHMEM_TEAM_WORLD].members.push_back(pe);
    if (strcmp(hosts[pe].name, mine.name) == 0) j.teams[NVSHMEMX_TEAM_NODE].members.push_back(pe);
    if (places[pe] == places[j.rank]) j.teams[NVSHMEMX_TEAM_SAME_MYPE_NODE].members.push_back(pe);
  }
}

void open_predefined_teams(Job& j) {
  mp_team domain;
  check(mp_team_domain(mp_transport_world(j.transport), &domain));
  for (int i = 0; i < mp_team_size(domain); ++i)
    j.teams[NVSHMEM_TEAM_SHARED].members.push_back(mp_team_to_world(domain, i));
  mp_team_free(domain);

  // One window holds the slots of all four, each in a share that is enough for any team, and then
  // the tables. Each team has the transport's barrier of its own number.
  const size_t share = std::max(2 * kRowBytes, slots_bytes(j.teams[NVSHMEM_TEAM_WORLD]));
  mp_window window;
  check(mp_transport_new_window(MP_BACKGROUND, j.transport,
                                kPredefinedTeams * share + sizeof(Shared::Tables), &window));
  j.state.tables = reinterpret_cast<Shared::Tables*>(static_cast<char*>(mp_window_ptr(window)) +
                                                     kPredefinedTeams * share);
  for (nvshmem_team_t id = 0; id < kPredefinedTeams; ++id) {
    make_engine_team(j, j.teams[id]);
    check(mp_window_slice(window, id * share, share, &j.teams[id].slots));
    show_team(j, id, j.teams[id].team, id);
  }
  communicator_of(j.teams[NVSHMEM_TEAM_WORLD]);
}

int library::team_rank(nvshmem_team_t id) {
  if (id == NVSHMEM_TEAM_WORLD) return met_job().rank;
  const HostTeam* team = find_team(id);
  return team ? index_of(team->members, met_job().rank) : -1;
}

int library::team_size(nvshmem_team_t id) {
  const HostTeam* team = find_team(id);
  return team ? team->members.size() : -1;
}

int library::translate(nvshmem_team_t from, int pe, nvshmem_team_t to) {
  const HostTeam* target = find_team(to);
  if (!target || pe < 0 || pe >= team_size(from)) return -1;
  return index_of(target->members, find_team(from)->members[pe]);
}

}  // namespace multipeer::nvshmem

using namespace multipeer::nvshmem;

int nvshmem_team_split_strided(nvshmem_team_t parent, int start, int stride, int size,
                               const nvshmem_team_config_t* config, long mask,
                               nvshmem_team_t* team) {
  Job& j = job();
  *team = NVSHMEM_TEAM_INVALID;
  const long last = start + (size - 1L) * stride;
  if (size < 1 || (stride == 0 && size > 1) || std::min<long>(start, last) < 0 ||
      std::max<long>(start, last) >= library::team_size(parent))
    return NVSHMEMX_ERROR_INVALID_VALUE;
  std::vector<int> members;
  for (int i = 0; i < size; ++i) members.push_back(j.teams[parent].members[start + i * stride]);
  if (index_of(members, j.rank) < 0) return NVSHMEMX_SUCCESS;

  nvshmem_team_t id = kPredefinedTeams;
  while (id < kMaxTeams && find_team(id)) ++id;
  if (id == kMaxTeams) fail("it is in " + std::to_string(id) + " teams already; destroy some");
  HostTeam& made = j.teams[*team = id];
  made.members = members;
  if (config && (mask & NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS))
    made.contexts = config->num_contexts;
  make_engine_team(j, made);
  check(mp_team_new_window(MP_BACKGROUND, made.team, slots_bytes(made), &made.slots));
  // The members may give the team different numbers, so its barrier is its communicator's.
  show_team(j, id, mp_communicator_team(communicator_of(made)), 0);
  return NVSHMEMX_SUCCESS;
}

int nvshmem_team_split_2d(nvshmem_team_t parent, int width, const nvshmem_team_config_t* row_config,
                          long row_mask, nvshmem_team_t* row,
                          const nvshmem_team_config_t* column_config, long column_mask,
                          nvshmem_team_t* column) {
  *row = *column = NVSHMEM_TEAM_INVALID;
  const int rank = library::team_rank(parent), size = library::team_size(parent);
  if (width < 1 || rank < 0) return NVSHMEMX_ERROR_INVALID_VALUE;
  width = std::min(width, size);
  const int x = rank % width, first = rank - x;
  nvshmem_team_split_strided(parent, first, 1, std::min(width, size - first), row_config, row_mask,
                             row);
  return nvshmem_team_split_strided(parent, x, width, (size - x + width - 1) / width, column_config,
                                    column_mask, column);
}

void nvshmem_team_get_config(nvshmem_team_t id, nvshmem_team_config_t* config) {
  if (const HostTeam* team = find_team(id)) config->num_contexts = team->contexts;
}

void nvshmem_team_destroy(nvshmem_team_t id) {
  if (id == NVSHMEM_TEAM_INVALID) return;
  Job& j = job();
  if (id < kPredefinedTeams || !find_team(id))
    fail("nvshmem_team_destroy of team " + std::to_string(id) + ", which no split has made");
  HostTeam& team = j.teams[id];
  library::await_kernels();  // they may be using the team
  write_team(j, id, {});
  check(mp_communicator_close(MP_BACKGROUND, team.communicator));
  check(mp_window_free(MP_BACKGROUND, team.slots));
  mp_team_free(team.team);
  team = {};
}
