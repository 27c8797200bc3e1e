// NVSHMEM's side of collectives.py: start-up, and the barrier and all-reduce of one block inside a
// kernel, as JSON. Each figure is the slowest rank's, in microseconds.
//
// NVSHMEM gets its best case: the best median over the forms of a call and several block sizes.

#include "nvshmem_job.cuh"

namespace {

constexpr size_t kFirstBytes = 1 << 20;
constexpr int kBarriers = 400, kReductions = 40;  // in a sample

// The first call is not timed: it lines the ranks up.
template <class Call>
__device__ void time_calls(int count, unsigned long long* ns, Call call) {
  uint64_t start = 0;
  for (int i = 0; i <= count; ++i) {
    if (i == 1) start = now_ns();
    call();
  }
  if (threadIdx.x == 0) *ns = now_ns() - start;
}

template <Scope kScope>
__global__ void __launch_bounds__(1024) barrier(int count, unsigned long long* ns) {
  time_calls(count, ns, [] {
    if constexpr (kScope == Scope::thread) {
      nvshmem_barrier_all();
    } else if constexpr (kScope == Scope::warp) {
      nvshmemx_barrier_all_warp();
    } else {
      nvshmemx_barrier_all_block();
    }
  });
}

__global__ void __launch_bounds__(1024)
    all_reduce(float* dst, const float* src, size_t floats, int count, unsigned long long* ns) {
  time_calls(count, ns,
             [=] { nvshmemx_float_sum_reduce_block(NVSHMEM_TEAM_WORLD, dst, src, floats); });
}

double slowest(double mine) {
  double most;
  MPI_Allreduce(&mine, &most, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return most;
}

class Bench {
 public:
  explicit Bench(float* memory) : src_(memory), dst_(memory + kFirstBytes / 2 / sizeof(float)) {
    check(cudaHostAlloc(&ns_, sizeof(*ns_), cudaHostAllocMapped));
  }

  double barrier_us() {
    return std::min({
        time(kBarriers, [&] { barrier<Scope::thread><<<1, 1>>>(kBarriers, ns_); }),
        time(kBarriers, [&] { barrier<Scope::warp><<<1, 32>>>(kBarriers, ns_); }),
        time(kBarriers, [&] { barrier<Scope::block><<<1, 32>>>(kBarriers, ns_); }),
        time(kBarriers, [&] { barrier<Scope::block><<<1, 64>>>(kBarriers, ns_); }),
    });
  }

  double all_reduce_us(size_t bytes) {
    return std::min({all_reduce_us(bytes, 128), all_reduce_us(bytes, 256),
                     all_reduce_us(bytes, 512), all_reduce_us(bytes, 1024)});
  }

 private:
  template <class Launch>
  double time(int count, Launch launch) {
    return median([&] {
      launch();
      check(cudaGetLastError());
      check(cudaDeviceSynchronize());
      return slowest(*ns_ / 1e3 / count);
    });
  }

  // Rank r gives (r + 1) times a small whole number, so the sums are exact.
  double all_reduce_us(size_t bytes, int threads) {
    const int rank = nvshmem_my_pe(), ranks = nvshmem_n_pes();
    std::vector<float> data(bytes / sizeof(float));
    for (size_t i = 0; i < data.size(); ++i) data[i] = (rank + 1) * (1 + i % 251);
    check(cudaMemcpy(src_, data.data(), bytes, cudaMemcpyHostToDevice));
    check(cudaMemset(dst_, 0, bytes));
    check(cudaDeviceSynchronize());
    MPI_Barrier(MPI_COMM_WORLD);

    const double us = time(kReductions, [&] {
      all_reduce<<<1, threads>>>(dst_, src_, data.size(), kReductions, ns_);
    });
    check(cudaMemcpy(data.data(), dst_, bytes, cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < data.size(); ++i) {
      if (data[i] == ranks * (ranks + 1) / 2 * (1 + i % 251)) continue;
      fprintf(stderr, "rank %d: element %zu of %zu is wrong\n", rank, i, data.size());
      nvshmem_global_exit(1);
    }
    return us;
  }

  float *src_, *dst_;
  unsigned long long* ns_;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  check(cudaSetDevice(0));
  check(cudaFree(nullptr));  // makes the context
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  start_nvshmem();
  void* first = nvshmem_malloc(kFirstBytes);
  const double startup_us = slowest((MPI_Wtime() - start) * 1e6);
  if (!first) check(cudaErrorMemoryAllocation);

  Bench bench(static_cast<float*>(first));
  const double barrier_us = bench.barrier_us();
  const double small_us = bench.all_reduce_us(1 << 10), large_us = bench.all_reduce_us(16 << 10);
  if (nvshmem_my_pe() == 0) {
    printf("{\"startup\": %f, \"barrier\": %f, \"allreduce 1024\": %f, \"allreduce 16384\": %f}\n",
           startup_us, barrier_us, small_us, large_us);
    fflush(stdout);
  }
  nvshmem_finalize();
  MPI_Finalize();
}
