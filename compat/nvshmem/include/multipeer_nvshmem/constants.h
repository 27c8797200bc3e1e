// NVSHMEM's constants and plain types.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The versions of OpenSHMEM and of NVSHMEM whose API these headers follow.
#define NVSHMEM_MAJOR_VERSION 1
#define NVSHMEM_MINOR_VERSION 3
#define NVSHMEM_VENDOR_MAJOR_VERSION 3
#define NVSHMEM_VENDOR_MINOR_VERSION 4
#define NVSHMEM_VENDOR_PATCH_VERSION 5
#define NVSHMEM_VENDOR_VERSION 30405
#define NVSHMEM_VENDOR_STRING "multipeer, with the API of NVSHMEM v3.4.5"
#define NVSHMEM_MAX_NAME_LEN 256

enum nvshmemx_cmp_type_t {
  NVSHMEM_CMP_EQ,
  NVSHMEM_CMP_NE,
  NVSHMEM_CMP_GT,
  NVSHMEM_CMP_LE,
  NVSHMEM_CMP_LT,
  NVSHMEM_CMP_GE
};

enum nvshmemx_signal_op_t { NVSHMEM_SIGNAL_SET = 9, NVSHMEM_SIGNAL_ADD };

enum nvshmemx_thread_support_t {
  NVSHMEM_THREAD_SINGLE,
  NVSHMEM_THREAD_FUNNELED,
  NVSHMEM_THREAD_SERIALIZED,
  NVSHMEM_THREAD_MULTIPLE
};

enum nvshmemx_init_status_t {
  NVSHMEM_STATUS_NOT_INITIALIZED,
  NVSHMEM_STATUS_IS_BOOTSTRAPPED,
  NVSHMEM_STATUS_IS_INITIALIZED,
  NVSHMEM_STATUS_LIMITED_MPG,
  NVSHMEM_STATUS_FULL_MPG
};

enum nvshmemx_status {
  NVSHMEMX_SUCCESS,
  NVSHMEMX_ERROR_INVALID_VALUE,
  NVSHMEMX_ERROR_OUT_OF_MEMORY,
  NVSHMEMX_ERROR_NOT_SUPPORTED,
  NVSHMEMX_ERROR_SYMMETRY,
  NVSHMEMX_ERROR_GPU_NOT_SELECTED,
  NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED,
  NVSHMEMX_ERROR_INTERNAL
};

enum {
  NVSHMEMX_INIT_WITH_MPI_COMM = 2,
  NVSHMEMX_INIT_WITH_SHMEM = 4,
  NVSHMEMX_INIT_WITH_UNIQUEID = 8
};

using nvshmem_team_t = int32_t;
using nvshmemx_team_t = nvshmem_team_t;

enum {
  NVSHMEM_TEAM_INVALID = -1,
  NVSHMEM_TEAM_WORLD,
  NVSHMEM_TEAM_SHARED,
  NVSHMEMX_TEAM_NODE,
  NVSHMEMX_TEAM_SAME_MYPE_NODE
};

struct nvshmem_team_config_t {
  int num_contexts;
};
#define NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS 1

struct nvshmemx_uniqueid_t {
  unsigned char bytes[128];
};

struct nvshmemx_init_attr_t {
  void* mpi_comm;  // points to an MPI_Comm
  const nvshmemx_uniqueid_t* id;
  int rank, size;
};

// clang-format off
#define NVSHMEM_TEAM_CONFIG_INITIALIZER {}
#define NVSHMEMX_UNIQUEID_INITIALIZER {}
#define NVSHMEMX_INIT_ATTR_INITIALIZER {}
// clang-format on
