#include <multipeer/element.cuh>

namespace mp = multipeer;
using mp::uint16_t;

extern "C" __global__ void widen(float* wide, const uint16_t* bits, size_t count, bool half) {
  for (size_t i = threadIdx.x; i < count; i += blockDim.x)
    wide[i] = half ? mp::to_float(mp::Half{bits[i]}) : mp::to_float(mp::BFloat16{bits[i]});
}

extern "C" __global__ void narrow(uint16_t* bits, const float* wide, size_t count, bool half) {
  for (size_t i = threadIdx.x; i < count; i += blockDim.x)
    bits[i] = half ? mp::to_half(wide[i]).bits : mp::to_bfloat16(wide[i]).bits;
}
