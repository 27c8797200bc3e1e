// The functions of the host library. None returns after a failure of the job.
#pragma once

#include "calls.h"

struct CUstream_st;
struct CUmod_st;
struct CUlib_st;

#pragma GCC visibility push(default)

namespace multipeer::nvshmem::library {

// Meets the other PEs, and connects them too if this thread has chosen its GPU.
void init(unsigned flags, const nvshmemx_init_attr_t* attr, bool on_host_device);
// Connects the PEs unless they are connected.
void connect();
void await_kernels();
void finalize();
[[noreturn]] void global_exit(int status);

// Copies the state to one source file's variable. Returns null, or why it could not.
using StateWriter = const char* (*)(const void* state);
void add_writer(StateWriter writer);
void remove_writer(StateWriter writer);

void* allocate(size_t bytes, size_t alignment, bool zeroes);
void release(void* memory);
void* peer_address(const void* at, int pe);

int team_rank(nvshmem_team_t team);
int team_size(nvshmem_team_t team);
int translate(nvshmem_team_t from, int pe, nvshmem_team_t to);

// The stream of a call: one of the program's, or the library's own.
struct Place {
  CUstream_st* stream;
  bool own;
};

// Queues a call, and waits for it if it has a result or `waits` is set.
uint64_t launch(Place place, KernelCall call, bool has_result, bool waits);
// Copies by the GPU's copy engine. Returns false, and does nothing, unless the peer is mapped.
bool copy_mapped(Place place, const void* at, int pe, const void* local, size_t bytes, bool puts,
                 bool waits);
void spread(Place place, const Spread& call);
void reduce(Place place, const Reduction& call, uint32_t type);

}  // namespace multipeer::nvshmem::library

// These have C++ linkage, so that they cannot be mistaken for NVIDIA's in a process that has both.
int nvshmemx_init_status();
int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t* id);

int nvshmemx_cumodule_init(CUmod_st* module);
int nvshmemx_culibrary_init(CUlib_st* library);

int nvshmemx_buffer_register(void* buffer, size_t bytes);
int nvshmemx_buffer_unregister(void* buffer);
void nvshmemx_buffer_unregister_all();
void* nvshmemx_buffer_register_symmetric(void* buffer, size_t bytes, int flags);
int nvshmemx_buffer_unregister_symmetric(void* buffer, size_t bytes);

int nvshmem_team_split_strided(nvshmem_team_t parent, int start, int stride, int size,
                               const nvshmem_team_config_t* config, long mask,
                               nvshmem_team_t* team);
int nvshmem_team_split_2d(nvshmem_team_t parent, int width, const nvshmem_team_config_t* row_config,
                          long row_mask, nvshmem_team_t* row,
                          const nvshmem_team_config_t* column_config, long column_mask,
                          nvshmem_team_t* column);
void nvshmem_team_get_config(nvshmem_team_t team, nvshmem_team_config_t* config);
void nvshmem_team_destroy(nvshmem_team_t team);

#pragma GCC visibility pop
