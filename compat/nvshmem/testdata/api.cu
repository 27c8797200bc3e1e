// A program for NVSHMEM that checks its results, for a GPU or the host device. It needs 3 PEs.
//
//   api SCENARIO                  under a launcher
//   api SCENARIO RANK ID_FILE     by a unique id, which PE 0 writes to the file
#include <nvshmem.h>
#include <nvshmemx.h>
#include <unistd.h>

#include <string>
#include <vector>

namespace {

constexpr int kPes = 3, kThreads = 64, kCount = 30011;  // a reduction of so many takes rounds

#ifdef MULTIPEER_HOST_DEVICE
template <class... Args>
void run(void (*kernel)(Args...), int blocks, int threads, Args... args) {
  multipeer::host::launch(blocks, threads, 0, [=] { kernel(args...); });
}
void copy(void* dst, const void* src, size_t bytes) { memcpy(dst, src, bytes); }
int* private_ints(size_t count) { return new int[count]; }
#else
void await_stream() {
  if (cudaDeviceSynchronize() == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(cudaGetLastError()));
  exit(1);
}
template <class... Args>
void run(void (*kernel)(Args...), int blocks, int threads, Args... args) {
  void* pointers[] = {&args...};
  if (nvshmemx_collective_launch((const void*)kernel, blocks, threads, pointers, 0, nullptr))
    exit(1);
  await_stream();
}
void copy(void* dst, const void* src, size_t bytes) {
  cudaMemcpy(dst, src, bytes, cudaMemcpyDefault);
  await_stream();
}
int* private_ints(size_t count) {
  int* memory = nullptr;
  cudaMalloc(&memory, count * sizeof(int));
  return memory;
}
#endif

struct Memory {
  int wrong_line;
  int in[kPes * kCount], out[kPes * kCount];
  uint64_t arrived, flags[kPes], total, lock, guarded;
  unsigned bits;
  short shorts[kPes];
  double number;
  char letters[kThreads];
  __half halves[2];
};

#define EXPECT(condition)                                            \
  do {                                                               \
    if (condition) break;                                            \
    fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition); \
    exit(1);                                                         \
  } while (0)
#define EXPECT_IN_KERNEL(condition) ((condition) ? void() : void(m->wrong_line = __LINE__))
#define EACH(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

__host__ __device__ int value(int pe, int i) { return (pe + 1) * (i % 1000) + pe; }
__host__ __device__ int sum_at(int i) { return value(0, i) + value(1, i) + value(2, i); }
__host__ __device__ int next() { return (nvshmem_my_pe() + 1) % kPes; }
__host__ __device__ int previous() { return (nvshmem_my_pe() + kPes - 1) % kPes; }

template <class T>
T read(const T* at) {
  T result;
  copy(&result, at, sizeof(T));
  return result;
}

template <class Want>
bool holds(const int* at, int count, Want want) {
  std::vector<int> got(count);
  copy(got.data(), at, count * sizeof(int));
  for (int i = 0; i < count; ++i) {
    if (got[i] != want(i)) return false;
  }
  return true;
}

__global__ void reset(Memory* m, int* own) {
  EACH(i, kPes * kCount) m->in[i] = own[i] = value(nvshmem_my_pe(), i), m->out[i] = -1;
  EACH(i, kPes) m->flags[i] = m->shorts[i] = m->arrived = m->total = m->guarded = m->bits = 0;
  nvshmemx_barrier_all_block();
}

// Each kind of transfer, with a local end that is not symmetric.
__global__ void transfers(Memory* m, int* own) {
  const int me = nvshmem_my_pe(), from = previous(), t = threadIdx.x;
  __shared__ int shared[kThreads];
  shared[t] = me + t;
  nvshmemx_int_put_signal_nbi_block(m->out, own, kCount, &m->arrived, 1, NVSHMEM_SIGNAL_ADD,
                                    next());
  nvshmemx_putmem_signal_block(m->out + kCount, shared, sizeof(shared), &m->flags[0], 7,
                               NVSHMEM_SIGNAL_SET, next());
  EXPECT_IN_KERNEL(nvshmem_signal_wait_until(&m->arrived, NVSHMEM_CMP_NE, 0) == 1);
  EACH(i, kCount) EXPECT_IN_KERNEL(m->out[i] == value(from, i));
  nvshmem_uint64_wait_until(&m->flags[0], NVSHMEM_CMP_EQ, 7);
  EXPECT_IN_KERNEL(m->out[kCount + t] == from + t);
  nvshmemx_barrier_all_block();

  int few[3] = {me, t, -t};
  nvshmem_int_put(m->out + 3 * t, few, 3, next());
  nvshmem_char_p(m->letters + t, 'a' + me, next());
  if (t < 32) nvshmemx_int_iput_warp(m->out + kCount, own, 3, 2, 100, next());
  nvshmemx_barrier_all_block();
  EXPECT_IN_KERNEL(m->out[3 * t] == from && m->out[3 * t + 2] == -t && m->letters[t] == 'a' + from);
  EXPECT_IN_KERNEL(m->out[kCount + 3 * t] == value(from, 2 * t));

  EXPECT_IN_KERNEL(nvshmem_int_g(m->in + t, from) == value(from, t));
  nvshmem_get32(few, m->in + t, 3, from);
  EXPECT_IN_KERNEL(few[2] == value(from, t + 2));
  nvshmemx_int_iget_block(shared, m->in, 1, 5, kThreads, from);
  EXPECT_IN_KERNEL(shared[t] == value(from, 5 * t));
  nvshmemx_getmem_nbi_block(own, m->in + 1, kCount * sizeof(int), from);
  if (t == 0) nvshmem_quiet();
  __syncthreads();
  EACH(i, kCount) EXPECT_IN_KERNEL(own[i] == value(from, i + 1));
  nvshmem_putmem(nullptr, nullptr, 0, from);
}

// A fence orders a put before a value, round after round.
__global__ void fences(Memory* m, int* own) {
  if (threadIdx.x != 0) return;
  for (int round = 1; round <= 8; ++round) {
    nvshmem_int_put_nbi(m->out, (round % 2 ? own : m->in) + round, kCount, next());
    nvshmem_fence();
    nvshmem_short_p(m->shorts, -round, next());
    nvshmem_short_wait_until(m->shorts, NVSHMEM_CMP_LE, -round);
    EXPECT_IN_KERNEL(m->out[kCount - 1] == value(previous(), kCount - 1 + round));
    nvshmem_barrier_all();
  }
}

// All threads of several blocks call at once.
__global__ void atomics(Memory* m, int*) {
  nvshmem_uint64_atomic_add(&m->total, 2, 0);
  EXPECT_IN_KERNEL(nvshmem_uint64_atomic_fetch_inc(&m->total, 0) < 3 * 2 * kThreads * kPes);
  nvshmemx_signal_op(&m->arrived, 1, NVSHMEM_SIGNAL_ADD, 0);
  if (threadIdx.x != 0) return;
  nvshmem_uint_atomic_or(&m->bits, 1u << (2 * nvshmem_my_pe() + blockIdx.x), 0);
  while (nvshmem_uint64_atomic_compare_swap(&m->lock, 0, 1, 0) != 0) continue;
  nvshmem_uint64_p(&m->guarded, nvshmem_uint64_g(&m->guarded, 0) + 1, 0);
  nvshmem_quiet();
  EXPECT_IN_KERNEL(nvshmem_uint64_atomic_swap(&m->lock, 0, 0) == 1);
}

__global__ void lists(Memory* m, int*) {
  if (threadIdx.x != 0) return;
  const int me = nvshmem_my_pe(), all[kPes] = {1, 1, 1};
  int skip[kPes] = {};
  size_t found[kPes];
  uint64_t wanted[kPes] = {1, 2, 3};
  skip[me] = 1;
  EXPECT_IN_KERNEL(!nvshmem_uint64_test(m->flags, NVSHMEM_CMP_GT, 0));
  EXPECT_IN_KERNEL(nvshmem_uint64_test_any(m->flags, kPes, skip, NVSHMEM_CMP_GT, 0) == SIZE_MAX);
  nvshmem_sync_all();
  nvshmem_uint64_p(m->flags + me, me + 1, next());
  EXPECT_IN_KERNEL(nvshmem_uint64_wait_until_any(m->flags, kPes, skip, NVSHMEM_CMP_GT, 0) ==
                   size_t(previous()));
  EXPECT_IN_KERNEL(!nvshmem_uint64_test_all(m->flags, kPes, skip, NVSHMEM_CMP_GT, 0));
  nvshmem_sync_all();
  nvshmem_uint64_atomic_set(m->flags + me, me + 1, previous());
  nvshmem_uint64_wait_until_all_vector(m->flags, kPes, skip, NVSHMEM_CMP_EQ, wanted);
  EXPECT_IN_KERNEL(
      nvshmem_uint64_wait_until_some(m->flags, kPes, found, nullptr, NVSHMEM_CMP_LT, 1) == 1 &&
      found[0] == size_t(me));
  EXPECT_IN_KERNEL(nvshmem_uint64_test_some(m->flags, kPes, found, all, NVSHMEM_CMP_GE, 0) == 0);
}

__global__ void collectives(Memory* m, int*) {
  const int me = nvshmem_my_pe();
  nvshmemx_int_broadcast_block(NVSHMEM_TEAM_WORLD, m->out, m->in, kCount, 1);
  EACH(i, kCount) EXPECT_IN_KERNEL(m->out[i] == value(1, i));
  nvshmemx_int_fcollect_block(NVSHMEM_TEAM_WORLD, m->out, m->in, kCount);
  EACH(i, kPes * kCount) EXPECT_IN_KERNEL(m->out[i] == value(i / kCount, i % kCount));
  nvshmemx_int_alltoall_block(NVSHMEMX_TEAM_NODE, m->out, m->in, kCount);
  EACH(i, kPes * kCount) EXPECT_IN_KERNEL(m->out[i] == value(i / kCount, me * kCount + i % kCount));
  nvshmemx_int_max_reducescatter_block(NVSHMEM_TEAM_WORLD, m->out, m->in, kCount);
  EACH(i, kCount) EXPECT_IN_KERNEL(m->out[i] == value(2, me * kCount + i));
  nvshmemx_int_sum_reduce_block(NVSHMEM_TEAM_WORLD, m->in, m->in, kCount);
  EACH(i, kCount) EXPECT_IN_KERNEL(m->in[i] == sum_at(i));
  if (threadIdx.x >= 32) return;
  m->halves[0] = __float2half(me + 1.5f);
  nvshmemx_half_prod_reduce_warp(NVSHMEM_TEAM_WORLD, m->halves + 1, m->halves, 1);
  EXPECT_IN_KERNEL(__half2float(m->halves[1]) == 1.5f * 2.5f * 3.5f);
}

// The two blocks use two teams at once.
__global__ void two_teams(Memory* m, nvshmem_team_t ends) {
  if (blockIdx.x == 0) {
    nvshmemx_int_sum_reduce_block(NVSHMEM_TEAM_WORLD, m->out, m->in, kCount);
    EACH(i, kCount) EXPECT_IN_KERNEL(m->out[i] == sum_at(i));
  } else if (ends != NVSHMEM_TEAM_INVALID) {
    EXPECT_IN_KERNEL(nvshmem_team_translate_pe(NVSHMEM_TEAM_WORLD, nvshmem_my_pe(), ends) ==
                     nvshmem_team_my_pe(ends));
    nvshmemx_int_sum_reduce_block(ends, m->out + kCount, m->in, kCount);
    EACH(i, kCount) EXPECT_IN_KERNEL(m->out[kCount + i] == value(0, i) + value(2, i));
  }
}

void finish_kernel(const Memory* m) {
  const int line = read(&m->wrong_line);
  if (line != 0) fprintf(stderr, "line %d is false in a kernel\n", line);
  EXPECT(line == 0);
  nvshmem_barrier_all();
}

void in_kernels(Memory* m, int* own) {
  for (auto kernel : {transfers, fences, lists, collectives, atomics}) {
    run(reset, 1, kThreads, m, own);
    run(kernel, kernel == atomics ? 2 : 1, kThreads, m, own);
    finish_kernel(m);
  }
  EXPECT(nvshmem_uint64_atomic_fetch(&m->total, 0) == 3 * 2 * kThreads * kPes);
  EXPECT(nvshmem_uint64_g(&m->arrived, 0) == 2 * kThreads * kPes);
  EXPECT(nvshmem_uint_g(&m->bits, 0) == 0x3f && nvshmem_uint64_g(&m->guarded, 0) == 2 * kPes);
  nvshmem_barrier_all();
}

void from_the_host(Memory* m, int* own) {
  const int me = nvshmem_my_pe(), from = previous();
  run(reset, 1, kThreads, m, own);
  nvshmemx_int_put_signal_on_stream(m->out, own, kCount, &m->arrived, 5, NVSHMEM_SIGNAL_SET, next(),
                                    nullptr);
  nvshmemx_signal_wait_until_on_stream(&m->arrived, NVSHMEM_CMP_EQ, 5, nullptr);
  EXPECT(holds(m->out, kCount, [&](int i) { return value(from, i); }));
  EXPECT(nvshmem_signal_fetch(&m->arrived) == 5);
  nvshmem_int_iget(own, m->in, 1, 2, 100, from);
  EXPECT(holds(own, 100, [&](int i) { return value(from, 2 * i); }));
  nvshmem_int_get_nbi(own, m->in, kCount, from);
  nvshmem_double_p(&m->number, me + 0.5, next());
  nvshmem_barrier_all();
  EXPECT(holds(own, kCount, [&](int i) { return value(from, i); }));
  EXPECT(nvshmem_double_atomic_swap(&m->number, 0, me) == from + 0.5);

  nvshmem_int_sum_reduce(NVSHMEM_TEAM_WORLD, m->out, m->in, kCount);
  EXPECT(holds(m->out, kCount, sum_at));
  nvshmemx_int_fcollect_on_stream(NVSHMEMX_TEAM_NODE, m->out, m->in, kCount, nullptr);
  EXPECT(holds(m->out, kPes * kCount, [](int i) { return value(i / kCount, i % kCount); }));
  nvshmem_short_p(m->shorts, -me, me);
  nvshmem_short_min_reduce(NVSHMEM_TEAM_WORLD, m->shorts + 1, m->shorts, 1);
  EXPECT(read(m->shorts + 1) == -2);
}

void teams(Memory* m, int* own) {
  const int me = nvshmem_my_pe();
  nvshmem_team_t row, column, none;
  EXPECT(nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, 1, 2, 2, nullptr, 0, &none) != 0);
  EXPECT(none == NVSHMEM_TEAM_INVALID && nvshmem_team_my_pe(none) == -1);
  EXPECT(nvshmem_team_split_2d(NVSHMEM_TEAM_WORLD, 2, nullptr, 0, &row, nullptr, 0, &column) == 0);
  EXPECT(nvshmem_team_n_pes(row) == (me < 2 ? 2 : 1) && nvshmem_team_my_pe(column) == me / 2);
  EXPECT(nvshmem_team_translate_pe(column, 0, NVSHMEM_TEAM_WORLD) == me % 2);
  EXPECT((nvshmem_team_n_pes(NVSHMEM_TEAM_SHARED) == kPes) == !!nvshmem_ptr(m, next()));
  run(reset, 1, kThreads, m, own);
  run(two_teams, 2, kThreads, m, me == 1 ? none : column);
  finish_kernel(m);
  nvshmem_team_destroy(row);
  nvshmem_team_destroy(column);
}

void all() {
  int* own = private_ints(kPes * kCount);
  void* used = nvshmem_malloc(sizeof(Memory));
  nvshmem_int_p(static_cast<int*>(used), -1, next());
  nvshmem_free(used);
  Memory* first = static_cast<Memory*>(nvshmem_calloc(1, sizeof(Memory)));
  EXPECT(first == used && nvshmem_malloc(0) == nullptr);
  in_kernels(first, own);
  from_the_host(first, own);
  teams(first, own);

  // The heap must grow for this, and the same calls then take the way for later segments.
  char* later = static_cast<char*>(nvshmem_align(4096, 4 << 20));
  EXPECT(later && reinterpret_cast<uintptr_t>(later) % 4096 == 0);
  in_kernels(reinterpret_cast<Memory*>(later), own);

  int* shared = static_cast<int*>(nvshmemx_buffer_register_symmetric(own, kCount * sizeof(int), 0));
  EXPECT(shared);
  nvshmem_int_p(shared + 9, nvshmem_my_pe(), next());
  nvshmem_barrier_all();
  EXPECT(read(shared + 9) == previous());
  EXPECT(nvshmemx_buffer_unregister_symmetric(shared, kCount * sizeof(int)) == 0);
}

enum Mistake { kNotSymmetric, kNoSuchPe, kGlobalExit, kNoSignal };

// PE 1 makes the mistake, while the others wait for a word that never changes.
__global__ void mistake(Mistake which, uint64_t* word, int* own) {
  if (nvshmem_my_pe() == 1) {
    if (which == kNotSymmetric) nvshmem_int_p(own, 1, 0);
    if (which == kNoSuchPe) nvshmem_uint64_p(word, 1, kPes);
    if (which == kGlobalExit) nvshmem_global_exit(42);
  }
  nvshmem_signal_wait_until(word, NVSHMEM_CMP_NE, 0);
}

void go_wrong(const std::string& scenario) {
  const bool mine = nvshmem_my_pe() == 1;
  uint64_t* word = static_cast<uint64_t*>(nvshmem_calloc(1, scenario == "sizes" && mine ? 16 : 8));
  if (scenario == "host-exit" && mine) nvshmem_global_exit(0);
  if (scenario == "death" && mine) _exit(9);
  while (scenario == "death" || scenario == "host-exit") pause();  // no call notices anything
  run(mistake, 1, 1,
      scenario == "address" ? kNotSymmetric
      : scenario == "pe"    ? kNoSuchPe
      : scenario == "exit"  ? kGlobalExit
                            : kNoSignal,
      word, private_ints(1));
  puts("the program has gone on");
}

void start_by_id(int rank, const std::string& path) {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (rank == 0) {
    nvshmemx_get_uniqueid(&id);
    FILE* file = fopen((path + ".new").c_str(), "w");
    EXPECT(fwrite(&id, sizeof(id), 1, file) == 1 && fclose(file) == 0);
    EXPECT(rename((path + ".new").c_str(), path.c_str()) == 0);
  }
  while (access(path.c_str(), F_OK) != 0) usleep(1000);
  EXPECT(fread(&id, sizeof(id), 1, fopen(path.c_str(), "r")) == 1);
  nvshmemx_init_attr_t attr = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_set_attr_uniqueid_args(rank, kPes, &id, &attr);
  nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attr);
}

}  // namespace

int main(int argc, char** argv) {
  EXPECT(argc == 2 || argc == 4);
  setenv("NVSHMEM_SYMMETRIC_SIZE", "2M", 1);
  argc == 4 ? start_by_id(atoi(argv[2]), argv[3]) : nvshmem_init();
  EXPECT(nvshmem_n_pes() == kPes && nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) == nvshmem_my_pe());
  const std::string scenario = argv[1];
  if (scenario == "leave") return usleep(300'000 * nvshmem_my_pe());  // with no nvshmem_finalize
  scenario == "all" ? all() : go_wrong(scenario);
  nvshmem_finalize();
}
