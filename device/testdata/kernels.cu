// One source for the GPU and the host.
#include <stdint.h>

#include <cstddef>
#include <cstdint>

struct alignas(16) Mixed {
  int8_t tag;
  double weight;
  uint32_t list[4];
};

extern "C" __global__ void nothing() {}

extern "C" __global__ void echo(int64_t* out, int8_t a, int64_t b, int16_t c, float d, bool e,
                                Mixed m, std::uint32_t f) {
  int64_t got[] = {a, b, c, int64_t(d), e, m.tag, int64_t(m.weight), m.list[3], f};
  for (int i = 0; i < 9; i++) out[i] = got[i];
}

// Each thread writes its six coordinates, a hexadecimal digit each, at its place in the grid.
extern "C" __global__ void locate(uint32_t* out) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = blockIdx.z << 20 | blockIdx.y << 16 |
                                                               blockIdx.x << 12 | threadIdx.z << 8 |
                                                               threadIdx.y << 4 | threadIdx.x;
}

namespace sums {

// A tree sum of each block's slice, whose last steps are one warp's.
extern "C" __global__ void __launch_bounds__(1024) sum(uint32_t* out, const uint32_t* in) {
  __shared__ uint32_t part[1024];
  unsigned t = threadIdx.x, step = blockDim.x / 2;
  part[t] = in[blockIdx.x * blockDim.x + t];
  __syncthreads();
  for (; step >= 32; step /= 2) {
    if (t < step) part[t] += part[t + step];
    __syncthreads();
  }
  if (t >= 32) return;
  for (; step > 0; step /= 2) {
    if (t < step) part[t] += part[t + step];
    __syncwarp();
  }
  if (t == 0) out[blockIdx.x] = part[0];
}

}  // namespace sums

extern "C" {

__global__ void reverse(uint32_t* data, std::size_t n) {
  extern __shared__ __align__(16) uint32_t staged[];
  for (size_t i = threadIdx.x; i < n; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  for (size_t i = threadIdx.x; i < n; i += blockDim.x) data[i] = staged[n - 1 - i];
}

__global__ void add(uint32_t* counter, uint32_t amount) { *counter += amount; }

}  // extern "C"

__device__ __noinline__ void await(volatile uint32_t* word, uint32_t value) {
  for (uint64_t polls = 0; *word != value; polls++) {
#ifndef __CUDA_ARCH__
    multipeer::host::yield(polls);
#endif
  }
}

// Says that it runs in words[0], and ends when words[1] is 1.
extern "C" __global__ void hold(volatile uint32_t* words) {
  words[0] = 1;
  await(&words[1], 1);
}

// Passes a token from the last block down to the first, which works only if they all run at once.
extern "C" __global__ void relay(volatile uint32_t* token) {
  if (threadIdx.x == blockDim.x - 1) {
    await(token, gridDim.x - 1 - blockIdx.x);
    *token = gridDim.x - blockIdx.x;
  }
  __syncthreads();
}

#define STORE_KERNEL(name, value) \
  extern "C" __global__ void store_##name(uint32_t* out) { *out = value; }
STORE_KERNEL(seven, 7)
