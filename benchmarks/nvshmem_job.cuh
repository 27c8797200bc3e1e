// What NVSHMEM's programs share: starting on GPU 0, the clock and the median.
#pragma once

#include <mpi.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

// After MPI_Init and cudaSetDevice.
inline void start_nvshmem() {
  static MPI_Comm world = MPI_COMM_WORLD;
  nvshmemx_init_attr_t attr = NVSHMEMX_INIT_ATTR_INITIALIZER;
  attr.mpi_comm = &world;
  if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attr) == 0) return;
  fprintf(stderr, "cannot start NVSHMEM\n");
  exit(1);
}

__device__ inline uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

enum class Scope { thread, warp, block };

// The first sample only warms up.
template <class Sample>
double median(Sample sample) {
  sample();
  std::vector<double> samples(5);
  std::generate(samples.begin(), samples.end(), sample);
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}
