// The API's functions for starting and ending, for memory, and for asking about PEs and teams.
#pragma once

#include "issue.h"

// Calls the kernels' or the library's function of this name.
#define MULTIPEER_ASK(call) \
  MULTIPEER_EITHER(multipeer::nvshmem::call, multipeer::nvshmem::library::call)

inline int nvshmemx_init_attr(unsigned flags, nvshmemx_init_attr_t* attr) {
  multipeer::nvshmem::library::init(flags, attr, multipeer::nvshmem::kOnHostDevice);
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_hostlib_init_attr(unsigned flags, nvshmemx_init_attr_t* attr) {
  return nvshmemx_init_attr(flags, attr);
}

inline void nvshmem_init() { nvshmemx_init_attr(0, nullptr); }
inline void nvshmem_query_thread(int* provided) { *provided = NVSHMEM_THREAD_SERIALIZED; }

inline int nvshmem_init_thread(int /*requested*/, int* provided) {
  nvshmem_query_thread(provided);
  return nvshmemx_init_attr(0, nullptr);
}

inline int nvshmemx_set_attr_uniqueid_args(int rank, int size, const nvshmemx_uniqueid_t* id,
                                           nvshmemx_init_attr_t* attr) {
  *attr = {nullptr, id, rank, size};
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_set_attr_mpi_comm_args(void* mpi_comm, nvshmemx_init_attr_t* attr) {
  attr->mpi_comm = mpi_comm;
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_cumodule_finalize(CUmod_st*) { return NVSHMEMX_SUCCESS; }
inline int nvshmemx_culibrary_finalize(CUlib_st*) { return NVSHMEMX_SUCCESS; }

MULTIPEER_ANYWHERE void nvshmem_quiet() { multipeer::nvshmem::issue(multipeer::nvshmem::Quiet{}); }
MULTIPEER_ANYWHERE void nvshmem_fence() { multipeer::nvshmem::issue(multipeer::nvshmem::Fence{}); }

inline void nvshmem_finalize() {
  if (nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED) {
    multipeer::nvshmem::library::await_kernels();
    nvshmem_quiet();
  }
  multipeer::nvshmem::library::finalize();
}

inline void nvshmemx_hostlib_finalize() { nvshmem_finalize(); }

MULTIPEER_ANYWHERE void nvshmem_global_exit(int status) { MULTIPEER_ASK(global_exit(status)); }

MULTIPEER_ANYWHERE void nvshmem_info_get_version(int* major, int* minor) {
  *major = NVSHMEM_MAJOR_VERSION;
  *minor = NVSHMEM_MINOR_VERSION;
}

MULTIPEER_ANYWHERE void nvshmem_info_get_name(char* name) {
  memcpy(name, NVSHMEM_VENDOR_STRING, sizeof(NVSHMEM_VENDOR_STRING));
}

MULTIPEER_ANYWHERE void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = NVSHMEM_VENDOR_MAJOR_VERSION;
  *minor = NVSHMEM_VENDOR_MINOR_VERSION;
  *patch = NVSHMEM_VENDOR_PATCH_VERSION;
}

// The library's functions for memory meet the other PEs. With the quiet that makes a barrier.
inline void* nvshmem_align(size_t alignment, size_t bytes) {
  nvshmem_quiet();
  return multipeer::nvshmem::library::allocate(bytes, alignment, false);
}

inline void* nvshmem_malloc(size_t bytes) { return nvshmem_align(1, bytes); }

inline void* nvshmem_calloc(size_t count, size_t bytes) {
  if (bytes != 0 && count > SIZE_MAX / bytes) return nullptr;
  nvshmem_quiet();
  return multipeer::nvshmem::library::allocate(count * bytes, 1, true);
}

inline void nvshmem_free(void* memory) {
  if (!memory) return;
  nvshmem_quiet();
  multipeer::nvshmem::library::release(memory);
}

MULTIPEER_ANYWHERE void* nvshmem_ptr(const void* at, int pe) {
  return MULTIPEER_ASK(peer_address(at, pe));
}

// The heap is bound to no multicast object.
MULTIPEER_ANYWHERE void* nvshmemx_mc_ptr(nvshmem_team_t, const void*) { return nullptr; }

MULTIPEER_ANYWHERE int nvshmem_team_my_pe(nvshmem_team_t team) {
  return MULTIPEER_ASK(team_rank(team));
}

MULTIPEER_ANYWHERE int nvshmem_team_n_pes(nvshmem_team_t team) {
  return MULTIPEER_ASK(team_size(team));
}

MULTIPEER_ANYWHERE int nvshmem_team_translate_pe(nvshmem_team_t from, int pe, nvshmem_team_t to) {
  return MULTIPEER_ASK(translate(from, pe, to));
}

MULTIPEER_ANYWHERE int nvshmem_my_pe() { return nvshmem_team_my_pe(NVSHMEM_TEAM_WORLD); }
MULTIPEER_ANYWHERE int nvshmem_n_pes() { return nvshmem_team_n_pes(NVSHMEM_TEAM_WORLD); }

#undef MULTIPEER_ASK

#ifndef MULTIPEER_HOST_DEVICE

// These two are here because they need the program's own CUDA runtime, which knows its kernels.
inline int nvshmemx_collective_launch_query_gridsize(const void* kernel, dim3 block,
                                                     void** /*args*/, size_t shared_bytes,
                                                     int* blocks) {
  multipeer::nvshmem::library::connect();
  int gpu = 0, multiprocessors = 0, each = 0;
  const bool failed =
      cudaGetDevice(&gpu) ||
      cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu) ||
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x * block.y * block.z,
                                                    shared_bytes);
  *blocks = multiprocessors * each;
  return failed ? NVSHMEMX_ERROR_INTERNAL : NVSHMEMX_SUCCESS;
}

// An empty grid means the largest that fits.
inline int nvshmemx_collective_launch(const void* kernel, dim3 grid, dim3 block, void** args,
                                      size_t shared_bytes, cudaStream_t stream) {
  multipeer::nvshmem::library::connect();
  if (int blocks; grid.x * grid.y * grid.z == 0 && !nvshmemx_collective_launch_query_gridsize(
                                                       kernel, block, args, shared_bytes, &blocks))
    grid = dim3(blocks);
  const cudaError_t error =
      cudaLaunchCooperativeKernel(kernel, grid, block, args, shared_bytes, stream);
  if (error == cudaSuccess) return NVSHMEMX_SUCCESS;
  fprintf(stderr, "multipeer: PE %d: nvshmemx_collective_launch: %s\n", nvshmem_my_pe(),
          cudaGetErrorString(error));
  return NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED;
}

#endif

// This is not in the documented API, but NVIDIA's own performance tests expect it.
#define NVSHMEMI_ERROR_PRINT(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr))
