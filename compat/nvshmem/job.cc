#include "job.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace multipeer::nvshmem {
namespace {

Job* current_job = nullptr;

// The root that nvshmemx_get_uniqueid has opened.
mp_root root;
nvshmemx_uniqueid_t root_id;

// Each source file's writer, and whether it has run for this job. Files add theirs before main.
std::map<library::StateWriter, bool>& writers() {
  static auto& all = *new std::map<library::StateWriter, bool>;
  return all;
}
bool has_late_writer = false;

// Returns null, or why some file has no state yet.
const char* write_states(const Job& j) {
  std::optional<Gpu::Current> current;
  if (j.gpu) current.emplace(*j.gpu);
  for (auto& [writer, done] : writers()) {
    if (const char* why = done ? nullptr : writer(&j.state)) return why;
    done = true;
  }
  return nullptr;
}

// The library links no MPI, so it finds the program's. Open MPI's handles are addresses, and those
// of MPICH and its relatives are numbers.
template <class Object>
mp_result meet_by_mpi(Object comm, Object byte, mp_bootstrap* bootstrap) {
  using Query = int (*)(Object, int*);
  using AllGather = int (*)(const void*, int, Object, void*, int, Object, Object);
  const auto rank_of = reinterpret_cast<Query>(dlsym(RTLD_DEFAULT, "MPI_Comm_rank"));
  const auto size_of = reinterpret_cast<Query>(dlsym(RTLD_DEFAULT, "MPI_Comm_size"));
  struct Mpi {
    AllGather all_gather;
    Object comm, byte;
  } mpi{reinterpret_cast<AllGather>(dlsym(RTLD_DEFAULT, "MPI_Allgather")), comm, byte};
  int rank, size;
  if (!rank_of || !size_of || !mpi.all_gather || rank_of(comm, &rank) || size_of(comm, &size))
    fail("NVSHMEMX_INIT_WITH_MPI_COMM: the program has loaded no MPI that knows the communicator");
  const auto gather = [](void* user, const void* mine, void* all, size_t bytes) {
    const Mpi& m = *static_cast<Mpi*>(user);
    return m.all_gather(mine, bytes, m.byte, all, bytes, m.byte, m.comm);
  };
  return mp_bootstrap_from_all_gather(MP_BACKGROUND, rank, size, gather, &mpi, bootstrap);
}

mp_result meet_by_id(const nvshmemx_init_attr_t& attr, mp_bootstrap* bootstrap) {
  static_assert(sizeof(mp_unique_id) == sizeof(nvshmemx_uniqueid_t));
  if (attr.rank != 0) {
    return mp_bootstrap_join(MP_BACKGROUND, reinterpret_cast<const mp_unique_id*>(attr.id),
                             attr.rank, attr.size, bootstrap);
  }
  if (root.id == 0 || memcmp(attr.id, &root_id, sizeof(root_id)) != 0)
    fail("the unique id must be the latest that PE 0 has got from nvshmemx_get_uniqueid");
  return mp_root_meet(MP_BACKGROUND, std::exchange(root, {}), attr.size, bootstrap);
}

mp_result meet(unsigned flags, const nvshmemx_init_attr_t* attr, mp_bootstrap* bootstrap) {
  constexpr int kMpichByte = 0x4c00010d;
  if (flags == NVSHMEMX_INIT_WITH_UNIQUEID && attr && attr->id) return meet_by_id(*attr, bootstrap);
  if (flags == NVSHMEMX_INIT_WITH_MPI_COMM && attr && attr->mpi_comm) {
    void* byte = dlsym(RTLD_DEFAULT, "ompi_mpi_byte");
    return byte ? meet_by_mpi(*static_cast<void**>(attr->mpi_comm), byte, bootstrap)
                : meet_by_mpi(*static_cast<int*>(attr->mpi_comm), kMpichByte, bootstrap);
  }
  if (flags != 0 && flags != NVSHMEMX_INIT_WITH_SHMEM)
    fail("nvshmemx_init_attr: give one flag, and the communicator or the id that it needs");
  const mp_result result = mp_bootstrap_from_env(MP_BACKGROUND, bootstrap);
  if (result != MP_NO_LAUNCHER) return result;
  const auto alone = [](void*, const void* mine, void* all, size_t bytes) {
    memcpy(all, mine, bytes);
    return 0;
  };
  return mp_bootstrap_from_all_gather(MP_BACKGROUND, 0, 1, alone, nullptr, bootstrap);
}

void connect_pes(Job& j) {
  // As CUDA's runtime does, take the first GPU if the thread has chosen none.
  const int ordinal = j.on_host_device ? -1 : std::max(chosen_gpu(), 0);
  const std::string gpu = std::to_string(ordinal);
  mp_config config{};
  config.struct_size = sizeof(config);
  config.device_kind = j.on_host_device ? "host" : "cuda";
  config.gpu = j.on_host_device ? nullptr : gpu.c_str();
  config.channels = 1;
  config.on_failure = MP_END_PROCESS;
  check(mp_transport_new(MP_BACKGROUND, j.bootstrap, &config, &j.transport));
  check(mp_bootstrap_close(j.bootstrap));
  check(mp_transport_exchange(MP_BACKGROUND, j.transport));
  watch(j.transport);
  if (!j.on_host_device) j.gpu.emplace(ordinal);

  check(mp_transport_device_handle(j.transport, &j.state.world, sizeof(j.state.world)));
  open_predefined_teams(j);
  open_heap(j);
  if (j.gpu && nvshmemx_cumodule_init(j.gpu->module()) != 0) fail("its own kernel has no state");
  for (auto& [writer, done] : writers()) done = false;
  has_late_writer = true;
}

// `find` is cuModuleGetGlobal or the like.
template <class Find>
int write_state_by_name(Find find) {
  const Job& j = job();
  if (!j.gpu) return NVSHMEMX_ERROR_NOT_SUPPORTED;
  const Gpu::Current current(*j.gpu);
  void* variable;
  size_t bytes;
  if (find(&variable, &bytes, "multipeer_nvshmem_state") != 0 || bytes != sizeof(j.state))
    return NVSHMEMX_ERROR_INVALID_VALUE;
  DRIVER(cuMemcpyHtoDAsync_v2, variable, &j.state, bytes, j.gpu->stream({nullptr, true}));
  j.gpu->await({nullptr, true});
  return NVSHMEMX_SUCCESS;
}

}  // namespace

Job& met_job() {
  if (!current_job) fail("NVSHMEM is not initialised; call nvshmem_init first");
  return *current_job;
}

Job& job() {
  Job& j = met_job();
  if (j.transport.id == 0) connect_pes(j);
  if (has_late_writer) {
    has_late_writer = false;
    if (const char* why = write_states(j))
      fail(std::string("cannot give its kernels their state: ") + why);
  }
  return j;
}

void agree(const Job& j, const char* call, uint64_t value) {
  struct Text {
    char text[64];
  } mine{};
  snprintf(mine.text, sizeof(mine.text), "%s(%lu)", call, value);
  std::vector<Text> all(j.teams[NVSHMEM_TEAM_WORLD].members.size());
  check(mp_transport_all_gather(MP_BACKGROUND, j.transport, &mine, all.data(), sizeof(mine)));
  for (size_t pe = 1; pe < all.size(); ++pe) {
    if (strcmp(all[pe].text, all[0].text) == 0) continue;
    fail("PE " + std::to_string(pe) + " called " + all[pe].text + ", but PE 0 called " +
         all[0].text + "; all PEs must make the same calls");
  }
}

void library::init(unsigned flags, const nvshmemx_init_attr_t* attr, bool on_host_device) {
  if (current_job) {
    ++current_job->inits;
  } else {
    Job& j = *(current_job = new Job);
    j.on_host_device = on_host_device;
    check(meet(flags, attr, &j.bootstrap));
    name_pe(j.rank = mp_bootstrap_rank(j.bootstrap));
    list_predefined_teams(j);
  }
  if (on_host_device || chosen_gpu() >= 0) job();
}

void library::connect() { job(); }

void library::await_kernels() {
  const Job& j = job();
  if (!j.gpu) return;
  const Gpu::Current current(*j.gpu);
  check_driver("cuCtxSynchronize",
               reinterpret_cast<int (*)()>(driver_function("cuCtxSynchronize"))());
}

void library::finalize() {
  Job& j = met_job();
  if (--j.inits > 0) return;
  if (j.transport.id != 0) {
    agree(j, "nvshmem_finalize", 0);
    nvshmemx_buffer_unregister_all();
    close_watched();
  }
  check(mp_bootstrap_close(j.bootstrap));
  delete std::exchange(current_job, nullptr);
}

// CUDA may not know the code of a library that is just being loaded. The next call then tries
// again.
void library::add_writer(StateWriter writer) {
  writers()[writer] = false;
  if (current_job && current_job->transport.id != 0)
    has_late_writer = write_states(*current_job) != nullptr;
}

void library::remove_writer(StateWriter writer) { writers().erase(writer); }

}  // namespace multipeer::nvshmem

using namespace multipeer::nvshmem;

int nvshmemx_init_status() {
  return !current_job                     ? NVSHMEM_STATUS_NOT_INITIALIZED
         : current_job->transport.id == 0 ? NVSHMEM_STATUS_IS_BOOTSTRAPPED
                                          : NVSHMEM_STATUS_IS_INITIALIZED;
}

int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t* id) {
  check(mp_root_close(root));
  check(mp_bootstrap_listen(&root, reinterpret_cast<mp_unique_id*>(id)));
  root_id = *id;
  return NVSHMEMX_SUCCESS;
}

int nvshmemx_cumodule_init(CUmod_st* module) {
  return write_state_by_name([&](void** at, size_t* bytes, const char* name) {
    return TRY_DRIVER(cuModuleGetGlobal_v2, at, bytes, module, name);
  });
}

int nvshmemx_culibrary_init(CUlib_st* library) {
  return write_state_by_name([&](void** at, size_t* bytes, const char* name) {
    return TRY_DRIVER(cuLibraryGetGlobal, at, bytes, library, name);
  });
}
