// NVSHMEM's side of the comparison: the work of `multipeer bench`, for two ranks, as JSON.
//
// NVSHMEM gets its best case. Each row is run with several block sizes and, for latency, with the
// thread, warp and block forms of the call; the best median is reported.

#include <string>

#include "nvshmem_job.cuh"

namespace {

constexpr size_t kPutBytes = 256 << 20;
constexpr size_t kMaxLatencyBytes = 256 << 10;

__device__ uint32_t pattern(size_t word, int rank) { return word * 2654435761u + rank + 1; }

__global__ void fill(uint32_t* words, size_t count, int rank) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = pattern(i, rank);
  }
}

// Counts wrong words, and clears them all for the next run.
__global__ void verify(uint32_t* words, size_t count, int rank, unsigned long long* wrong) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (words[i] != pattern(i, rank)) atomicAdd(wrong, 1);
    words[i] = 0;
  }
}

// The first round trip is not timed: it lines the ranks up.
template <Scope kScope>
__global__ void __launch_bounds__(1024)
    ping_pong(char* dst, const char* src, size_t bytes, uint64_t* signal, uint64_t base, int trips,
              int rank, unsigned long long* ns) {
  uint64_t start = 0;
  for (int half = 0; half < 2 * (trips + 1); ++half) {
    const uint64_t value = base + half / 2 + 1;
    if (half == 2) start = now_ns();
    if (half % 2 != rank) {
      if (threadIdx.x == 0) nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, value);
      if constexpr (kScope != Scope::thread) __syncthreads();
    } else if constexpr (kScope == Scope::thread) {
      nvshmem_putmem_signal_nbi(dst, src, bytes, signal, value, NVSHMEM_SIGNAL_SET, 1 - rank);
    } else if constexpr (kScope == Scope::warp) {
      nvshmemx_putmem_signal_nbi_warp(dst, src, bytes, signal, value, NVSHMEM_SIGNAL_SET, 1 - rank);
    } else {
      nvshmemx_putmem_signal_nbi_block(dst, src, bytes, signal, value, NVSHMEM_SIGNAL_SET,
                                       1 - rank);
    }
  }
  if (threadIdx.x == 0) *ns = now_ns() - start;
}

__global__ void __launch_bounds__(1024) put(char* dst, const char* src, size_t bytes, int times) {
  const size_t each = bytes / gridDim.x, at = blockIdx.x * each;
  for (int i = 0; i < times; ++i) nvshmemx_putmem_nbi_block(dst + at, src + at, each, 1);
  __syncthreads();
  if (threadIdx.x == 0) nvshmem_quiet();
}

class Bench {
 public:
  Bench()
      : rank_(nvshmem_my_pe()),
        src_(static_cast<char*>(nvshmem_malloc(kPutBytes))),
        dst_(static_cast<char*>(nvshmem_calloc(kPutBytes, 1))),
        signal_(static_cast<uint64_t*>(nvshmem_calloc(1, sizeof(uint64_t)))) {
    check(cudaHostAlloc(&result_, sizeof(*result_), cudaHostAllocMapped));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&end_));
    fill<<<64, 1024>>>(reinterpret_cast<uint32_t*>(src_), kPutBytes / 4, rank_);
    check(cudaDeviceSynchronize());
  }

  // Microseconds one way.
  double latency(size_t bytes) {
    double best = latency<Scope::warp>(bytes, 32);
    if (bytes <= 64) best = std::min(best, latency<Scope::thread>(bytes, 1));
    for (int threads : {128, 256, 512, 1024}) {
      best = std::min(best, latency<Scope::block>(bytes, threads));
    }
    require_data(bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    return best;
  }

  // GB/s, on rank 0. Rank 1 waits on the CPU, so that it takes nothing from the GPU.
  double bandwidth(int blocks) {
    double best = 0;
    for (int threads : {512, 1024}) {
      if (rank_ == 0) best = std::max(best, bandwidth(blocks, threads));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank_ == 1) require_data(kPutBytes);
    MPI_Barrier(MPI_COMM_WORLD);
    return best;
  }

 private:
  template <Scope kScope>
  double latency(size_t bytes, int threads) {
    const int trips = bytes <= 16384 ? 1000 : 100;
    return median([&] {
      ping_pong<kScope><<<1, threads>>>(dst_, src_, bytes, signal_, sent_, trips, rank_, result_);
      check(cudaDeviceSynchronize());
      sent_ += trips + 1;
      return *result_ / 2e3 / trips;
    });
  }

  double bandwidth(int blocks, int threads) {
    constexpr int kTimes = 4;
    return median([&] {
      float ms;
      check(cudaEventRecord(start_));
      put<<<blocks, threads>>>(dst_, src_, kPutBytes, kTimes);
      check(cudaEventRecord(end_));
      check(cudaEventSynchronize(end_));
      check(cudaEventElapsedTime(&ms, start_, end_));
      return kTimes * kPutBytes / (ms * 1e6);
    });
  }

  void require_data(size_t bytes) {
    *result_ = 0;
    verify<<<64, 1024>>>(reinterpret_cast<uint32_t*>(dst_), bytes / 4, 1 - rank_, result_);
    check(cudaDeviceSynchronize());
    if (*result_ == 0) return;
    fprintf(stderr, "rank %d: %llu wrong words in %zu bytes\n", rank_, *result_, bytes);
    nvshmem_global_exit(1);
  }

  int rank_;
  char *src_, *dst_;
  uint64_t* signal_;
  uint64_t sent_ = 0;
  unsigned long long* result_;
  cudaEvent_t start_, end_;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  check(cudaSetDevice(0));
  start_nvshmem();
  if (nvshmem_n_pes() != 2) {
    fprintf(stderr, "this program needs two ranks\n");
    return 1;
  }

  Bench bench;
  std::string latency, bandwidth;
  auto add = [](std::string& rows, size_t key, double value) {
    rows += (rows.empty() ? "\"" : ", \"") + std::to_string(key) + "\": " + std::to_string(value);
  };
  for (size_t bytes = 8; bytes <= kMaxLatencyBytes; bytes *= 2) {
    add(latency, bytes, bench.latency(bytes));
  }
  for (int blocks : {1, 4, 16}) add(bandwidth, blocks, bench.bandwidth(blocks));
  if (nvshmem_my_pe() == 0) {
    printf("{\"put_signal_us\": {%s}, \"put_gbps\": {%s}}\n", latency.c_str(), bandwidth.c_str());
  }
  nvshmem_finalize();
  MPI_Finalize();
}
