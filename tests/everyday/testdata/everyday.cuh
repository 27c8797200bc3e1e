// Everyday CUDA. Each SAME or NEAR fills a row with what every thread makes of its random words.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math_constants.h>

namespace cg = cooperative_groups;
using u64 = unsigned long long;
using bf16 = __nv_bfloat16;

constexpr int kThreads = 1024;

struct Row {
  char text[112];
  double relative, absolute;  // the error allowed; with neither, the bits must be the same
  u64 values[kThreads];
};

__device__ u64 bits(double x) { return x != x ? 0x7ff8000000000000 : __double_as_longlong(x); }
__device__ u64 bits(float x) { return bits(double{x}); }
__device__ u64 bits(half x) { return bits(__half2float(x)); }
__device__ u64 bits(bf16 x) { return bits(__bfloat162float(x)); }
__device__ u64 bits(float2 a) { return bits(a.x) | bits(a.y) >> 32; }
__device__ u64 bits(half2 a) { return bits(__half22float2(a)); }
__device__ u64 bits(nv_bfloat162 a) { return bits(__bfloat1622float2(a)); }
__device__ u64 bits(float4 a) {
  return bits(make_float2(a.x, a.y)) * 3 + bits(make_float2(a.z, a.w));
}
template <class T>
__device__ u64 bits(T x) {
  return x;
}

__constant__ double kEdges[] = {0,       0.5,     1,       1.5,      2.5,      127.5,
                                448,     464,     480,     57344,    61440,    65504,
                                65520,   32767.5, 0x1p31,  0x1p32,   0x1p63,   0x1p64,
                                0x1p-10, 0x1p-17, 0x1p-25, 0x1p-134, 0x1p-149, 0x1.fffffep127};

struct Probe {
  Row* row;
  unsigned thread;
  u64 state;

  __device__ Probe(Row* rows, const u64* seeds)
      : row(rows), thread(cg::this_grid().thread_rank()), state(seeds[thread]) {}

  __device__ __noinline__ void note(const char* text, double relative, double absolute, u64 value) {
    for (int i = 0; thread == 0 && i < 112 && text[i]; i++) row->text[i] = text[i];
    if (thread == 0) row->relative = relative, row->absolute = absolute;
    row++->values[thread] = value;
  }

  __device__ __noinline__ u64 word() {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state ^ state >> 32) * 0x9e3779b97f4a7c15 ^ state >> 29;
  }

  // An integer of any length, often one with few bits set or clear.
  __device__ __noinline__ u64 integer() {
    const u64 r = word();
    u64 n = word() >> r % 64;
    if (r & 64)
      n = (1ull << r % 64) + (r >> 8 & 1) * (1ull << r % 64 >> (r >> 9) % 26) + (r >> 20) % 3 - 1;
    return r & 128 ? -n : n;
  }

  // Any number: often an edge of some format, or one with few digits, which makes ties.
  __device__ __noinline__ double number() {
    const u64 r = word();
    double x =
        __longlong_as_double((1003 + (r >> 8) % 40) << 52 | word() >> 12 >> r % 53 << r % 53);
    if (r % 7 < 2) x = kEdges[(r >> 8) % (sizeof kEdges / sizeof x)];
    if (r % 7 == 2) x = __uint_as_float(word());
    if (r % 29 == 0) x = r & 256 ? CUDART_INF : CUDART_NAN;
    return r >> 63 ? -x : x;
  }

  // A number between 0 and 4.
  __device__ float modest() { return (word() % 0xffff + 1) / 16384.f; }
};

#define NOTE(relative, absolute, ...) p.note(#__VA_ARGS__, relative, absolute, bits(__VA_ARGS__));
#define SAME(...) NOTE(0, 0, __VA_ARGS__)
#define NEAR(ulps, ...) NOTE(ulps * (sizeof(__VA_ARGS__) == 4 ? 0x1p-23 : 0x1p-52), 0, __VA_ARGS__)
#define ROUNDED(name, ...)     \
  SAME(name##_rn(__VA_ARGS__)) \
  SAME(name##_rz(__VA_ARGS__)) SAME(name##_ru(__VA_ARGS__)) SAME(name##_rd(__VA_ARGS__))
#define KERNEL(name) extern "C" __global__ void name(Row* rows, const u64* seeds)

// clang-format off
KERNEL(integers) {
  Probe p(rows, seeds);
  const u64 U = p.integer(), V = p.integer();
  const long long I = U, J = V;
  const unsigned u = p.integer(), v = p.integer(), w = p.word();
  const int i = u, j = v;
  SAME(min(i, j)) SAME(max(i, v)) SAME(min(u, j)) SAME(max(u, v)) SAME(min(I, J)) SAME(max(U, J)) SAME(min(size_t(U), size_t(V)))
  SAME(min(short(i), short(j))) SAME(umin(i, j)) SAME(llmax(I, J)) SAME(ullmin(U, V)) SAME(abs(i / 2)) SAME(abs(I / 2))
  SAME(__popc(u)) SAME(__popcll(U)) SAME(__clz(i)) SAME(__clzll(I)) SAME(__ffs(i)) SAME(__ffsll(I)) SAME(__brev(u)) SAME(__brevll(U))
  SAME(__fns(w, v % 32, i % 9)) SAME(__byte_perm(u, v, w))
  SAME(__funnelshift_l(u, v, w)) SAME(__funnelshift_r(u, v, w)) SAME(__funnelshift_lc(u, v, w % 40)) SAME(__funnelshift_rc(u, v, w % 40))
  SAME(__mulhi(i, j)) SAME(__umulhi(u, v)) SAME(__mul64hi(I, J)) SAME(__umul64hi(U, V)) SAME(__mul24(i, j)) SAME(__umul24(u, v))
  SAME(__hadd(i, j)) SAME(__rhadd(i, j)) SAME(__uhadd(u, v)) SAME(__urhadd(u, v)) SAME(__sad(i, j, w)) SAME(__usad(u, v, w))
  SAME(__dp4a(i, int(w), j)) SAME(__dp4a(u, w, v))
#define SHAPE(T) (sizeof(T) << 8 | alignof(T))
#define SHAPES(T) SAME(SHAPE(T##1) << 48 | SHAPE(T##2) << 32 | SHAPE(T##3) << 16 | SHAPE(T##4))
  SHAPES(char) SHAPES(ushort) SHAPES(int) SHAPES(uint) SHAPES(long) SHAPES(ulonglong) SHAPES(float) SHAPES(double)
  SAME(SHAPE(half) << 48 | SHAPE(nv_bfloat162) << 32 | SHAPE(__nv_fp8_e4m3) << 16 | SHAPE(__nv_fp8x4_e5m2))
  SAME(make_char4(i, j, 1, 2).y) SAME(make_uint3(u, v, w).z)
  SAME(__ldg(seeds + u % kThreads)) SAME(__ldcs(reinterpret_cast<const uint4*>(seeds) + u % 512).w) SAME(__ldcv(seeds + 1))
}

KERNEL(rounding) {
  Probe p(rows, seeds);
  const double X = p.number(), Y = p.number(), Z = p.number();
  const float x = X, y = Y, z = Z;
  const u64 n = p.integer();
  ROUNDED(__float2int, x) ROUNDED(__float2uint, x) ROUNDED(__float2ll, x) ROUNDED(__float2ull, x)
  ROUNDED(__double2int, X) ROUNDED(__double2uint, X) ROUNDED(__double2ll, X) ROUNDED(__double2ull, X)
  ROUNDED(__int2float, n) ROUNDED(__uint2float, n) ROUNDED(__ll2float, n) ROUNDED(__ull2float, n)
  ROUNDED(__ll2double, n) ROUNDED(__ull2double, n) ROUNDED(__double2float, X) SAME(__int2double_rn(n))
  ROUNDED(__fadd, x, y) ROUNDED(__fsub, x, y) ROUNDED(__fmul, x, y) ROUNDED(__fdiv, x, y) ROUNDED(__frcp, x) ROUNDED(__fsqrt, x) ROUNDED(__fmaf, x, y, z)
  ROUNDED(__dadd, X, Y) ROUNDED(__dmul, X, Y) ROUNDED(__ddiv, X, Y) ROUNDED(__dsqrt, X) ROUNDED(__fma, X, Y, Z)
  SAME(__frsqrt_rn(x)) SAME(__saturatef(x)) SAME(min(x, y)) SAME(max(x, y)) SAME(min(X, y)) SAME(max(X, Y)) SAME(fmaxf(x, 1)) SAME(abs(x))
  SAME(sqrt(x)) SAME(rint(x)) SAME(round(x)) SAME(floor(x)) SAME(fmod(x, y)) SAME(fma(x, y, z)) SAME(ldexp(x, 3))
  SAME(bool(isnan(x))) SAME(bool(isinf(X))) SAME(bool(isfinite(x))) SAME(x == x && signbit(x))
  SAME(__float_as_int(__uint_as_float(n >> 34))) SAME(__hiloint2double(n >> 32, n)) SAME(__double2hiint(double(n)))
  SAME(CUDART_PI_F) SAME(CUDART_L2E_F) SAME(CUDART_LN2_F) SAME(CUDART_MAX_NORMAL_F) SAME(CUDART_PI) SAME(__float_as_int(CUDART_NAN_F))
}

// Each error is CUDA's documented one, and one more for the host's.
KERNEL(maths) {
  Probe p(rows, seeds);
  const float a = p.modest(), b = p.modest(), s = p.modest() - 2;
  const double A = a, S = s;
  NEAR(3, rsqrtf(a)) NEAR(2, rsqrt(A)) NEAR(3, rsqrt(a)) NEAR(2, rcbrtf(a)) NEAR(6, normcdff(s)) NEAR(6, normcdf(S))
  NEAR(2, sinpif(s)) NEAR(2, cospif(s)) NEAR(3, sinpi(S)) NEAR(3, cospi(S)) NEAR(3, rhypotf(a, s)) NEAR(4, norm3df(a, b, s)) NEAR(3, rnorm3df(a, b, s))
  NEAR(3, exp(s)) NEAR(2, log(a)) NEAR(3, sin(s)) NEAR(4, tanh(s)) NEAR(3, erf(s)) NEAR(5, pow(a, s)) NEAR(4, atan2(s, a)) NEAR(3, exp10f(s))
  NEAR(5, __expf(s)) NEAR(8, __exp10f(s)) NEAR(3, __fdividef(s, a)) NEAR(3, fdividef(s, a)) NOTE(1e-5, 0, __powf(a, s))
  NOTE(4e-7, 5e-7, __logf(a)) NOTE(4e-7, 5e-7, __log2f(a)) NOTE(4e-7, 5e-7, __log10f(a))
  NOTE(0, 6e-7, __sinf(s)) NOTE(0, 6e-7, __cosf(s)) NOTE(1e-5, 1e-6, __tanf(s / 2)) SAME(__powf(-a, 2))
  SAME(sinpif(p.thread * 0.5f) + 0.f) SAME(cospi(p.thread * -0.5))
}

#define FLOAT16(word, T, T2, ulp) \
  Probe p(rows, seeds); \
  const double X = p.number(); \
  const float x = X, y = p.number(); \
  const u64 n = p.integer(); \
  const T a = x, b = y, c = p.number(), m = p.modest(); \
  const T2 ab{a, b}, ca{c, a}, bb{b, b}, mm{m, c}; \
  SAME(__double2##word(X)) SAME(__float2##word(x)) ROUNDED(__float2##word, x) SAME(T(int(n))) SAME(T(n)) \
  ROUNDED(__int2##word, n) ROUNDED(__ull2##word, n) SAME(__ll2##word##_rd(n)) SAME(__short2##word##_ru(n)) \
  ROUNDED(__##word##2int, a) SAME(__##word##2uint_ru(a)) SAME(__##word##2ll_rn(a)) SAME(__##word##2ull_rz(a)) \
  SAME(__##word##2short_rd(a)) SAME(__##word##2ushort_rn(a)) SAME(int(a)) SAME(bool(a)) SAME(float(a)) SAME(double(a)) \
  SAME(__ushort_as_##word(n)) SAME(__##word##_as_short(T(n))) \
  SAME(a + b) SAME(a - b) SAME(a * b) SAME(-a) SAME(__habs(a)) SAME(__hfma(a, b, c)) SAME(__hfma_relu(a, b, c)) \
  SAME(__hadd_sat(a, b)) SAME(__hmul_sat(a, b)) SAME(__hfma_sat(a, b, c)) SAME(__hmul_rn(a, b)) \
  SAME(__hmax(a, b)) SAME(__hmin(a, b)) SAME(__hmax_nan(a, b)) SAME(__hmin_nan(a, b)) SAME(__hisnan(a)) SAME(__hisinf(a)) \
  SAME(a == b) SAME(a != b) SAME(a < b) SAME(__hne(a, b)) SAME(__hge(a, b)) SAME(__hleu(a, b)) \
  SAME(hceil(a)) SAME(hfloor(a)) SAME(hrint(a)) SAME(htrunc(a)) \
  NOTE(ulp, 0, T(3) / m) NOTE(ulp, 0, hexp(m)) NOTE(ulp, 0, hexp2(m)) NOTE(ulp, 1e-6, hlog(m)) NOTE(ulp, 0, hsqrt(m)) \
  NOTE(ulp, 0, hrsqrt(m)) NOTE(ulp, 0, hrcp(m)) NOTE(ulp, 1e-6, hsin(m)) NOTE(ulp, 0, h2exp(mm).x) NOTE(ulp, 0, (T2{T(1), b} / mm).x) \
  SAME(ab + ca) SAME(ab * ca) SAME(-ab) SAME(__hsub2(ab, ca)) SAME(__hfma2(ab, ca, mm)) SAME(__hmax2(ab, ca)) SAME(__habs2(ab)) \
  SAME(__hlt2(ab, ca)) SAME(__hgeu2(ab, ca)) SAME(__hgt2_mask(ab, ca)) SAME(__hble2(ab, bb)) SAME(ab == bb) SAME(ab != bb) SAME(ab < ca) SAME(__hisnan2(ab)) \
  SAME(__floats2##word##2_rn(x, y)) SAME(__float2##word##2_rn(x)) SAME(__float22##word##2_rn(make_float2(x, y))) \
  SAME(__low2float(ab)) SAME(__high2##word(ab)) SAME(__lowhigh2highlow(ab)) SAME(__lows2##word##2(ab, ca)) SAME(__highs2##word##2(ab, ca)) \
  SAME(__shfl_xor_sync(~0u, a, 5)) SAME(__shfl_down_sync(~0u, ab, 3)) \
  __shared__ T2 sums[256]; \
  sums[threadIdx.x] = ab; \
  SAME(atomicAdd(&sums[threadIdx.x], ca)) SAME(atomicAdd(&sums[threadIdx.x].y, m)) SAME(sums[threadIdx.x])

KERNEL(fp16) { FLOAT16(half, half, half2, 0x1p-10) SAME(bf16(a)) }
KERNEL(bfloat16) { FLOAT16(bfloat16, bf16, nv_bfloat162, 0x1p-7) SAME(half(a)) }

KERNEL(fp8) {
  Probe p(rows, seeds);
  const double X = p.number();
  const float x = X, y = p.number();
  const float2 xy = {x, y};
  const int n = p.integer();
#define FP8(format, FORMAT) \
  SAME(float(__nv_fp8_##format(x))) SAME(float(__nv_fp8_##format(X))) SAME(float(__nv_fp8_##format(n))) \
  SAME(half(__nv_fp8_##format(half(x)))) SAME(bf16(__nv_fp8_##format(bf16(x)))) SAME(int(__nv_fp8_##format(x))) \
  SAME(float2(__nv_fp8x2_##format(xy))) SAME(half2(__nv_fp8x2_##format(__float22half2_rn(xy)))) \
  SAME(float4(__nv_fp8x4_##format(make_float4(x, y, 1, -y)))) SAME(__nv_fp8x2_##format(make_float2(n, 3)).__x) \
  SAME(half(__nv_cvt_fp8_to_halfraw(p.thread, FORMAT))) \
  SAME(half(__nv_cvt_fp8_to_halfraw(__nv_cvt_float_to_fp8(x, __NV_NOSAT, FORMAT), FORMAT))) \
  SAME(half2(__nv_cvt_fp8x2_to_halfraw2(__nv_cvt_float2_to_fp8x2(xy, __NV_SATFINITE, FORMAT), FORMAT)))
  FP8(e4m3, __NV_E4M3)
  FP8(e5m2, __NV_E5M2)
}

template <class T, class Change>
__device__ u64 alone(T first, Change change) {
  __shared__ T words[256];
  words[threadIdx.x] = first;
  const u64 old = bits(change(&words[threadIdx.x]));
  return old * 0x9e3779b97f4a7c15 + bits(words[threadIdx.x]);
}
#define ALONE(T, name, ...) p.note(#name " of " #T, 0, 0, alone<T>(a, [&](T* at) { return name(at, __VA_ARGS__); }));

__device__ unsigned finished, total;

KERNEL(atomics) {
  Probe p(rows, seeds);
  const long long a = p.integer(), b = p.word() % 4 ? p.integer() : a;
  ALONE(int, atomicAdd, b) ALONE(u64, atomicAdd_block, b) ALONE(float, atomicAdd_system, b) ALONE(double, atomicAdd, b)
  ALONE(int, atomicSub, b) ALONE(unsigned, atomicSub, b) ALONE(float, atomicExch, b) ALONE(u64, atomicExch, b)
  ALONE(int, atomicMin, b) ALONE(unsigned, atomicMin, b) ALONE(long long, atomicMin, b) ALONE(int, atomicMax_block, b) ALONE(u64, atomicMax, b)
  ALONE(unsigned, atomicInc, b) ALONE(unsigned, atomicDec, b) ALONE(int, atomicAnd, b) ALONE(u64, atomicOr, b) ALONE(unsigned, atomicXor, b)
  ALONE(int, atomicCAS, b, 7) ALONE(u64, atomicCAS_system, b, 7) ALONE(unsigned short, atomicCAS, b, 7)

  // The last block to finish sees what all have added.
  __shared__ bool last;
  atomicAdd(&total, unsigned(a));
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicInc(&finished, ~0u) == gridDim.x - 1;
  __syncthreads();
  if (last && threadIdx.x == 0) p.thread = 0, SAME(__ldcv(&total))
}

// Its blocks have three dimensions, and their last warp has 6 lanes.
KERNEL(warps) {
  Probe p(rows, seeds);
  const unsigned rank = cg::this_thread_block().thread_rank(), lane = rank % 32;
  const unsigned u = p.integer(), r = p.word(), all = ~0u;
  const int i = u, width = 1 << blockIdx.x * 2 % 6;
  const double x = p.number();
  SAME(threadIdx.x | threadIdx.y << 8 | threadIdx.z << 16 | blockIdx.x << 24 | blockIdx.y << 28)
  SAME(__syncthreads_count(r % 3)) SAME(__syncthreads_and(r % 200)) SAME(__syncthreads_or(r % 200 == 0))
  SAME(__ballot_sync(all, r & 1)) SAME(__any_sync(all, r % 40 == 0)) SAME(__all_sync(all, r % 40)) SAME(__uni_sync(all, r % 40))
  SAME(__match_any_sync(all, r % 5)) SAME(__match_any_sync(all, u64(r % 3) << 40)) SAME(__shfl_up_sync(all, x, 2))
  SAME(__reduce_add_sync(all, i)) SAME(__reduce_min_sync(all, i)) SAME(__reduce_max_sync(all, u))
  SAME(__reduce_and_sync(all, ~(1u << r % 32))) SAME(__reduce_or_sync(all, 1u << r % 32)) SAME(__reduce_xor_sync(all, u))

  // The two sides of a branch make different calls.
  const unsigned side = __ballot_sync(all, r & 2);
  u64 got;
  if (r & 2) {
    got = __reduce_add_sync(side, u) + __shfl_sync(side, u, __ffs(side) - 1);
    __syncwarp(side);
  } else {
    got = __ballot_sync(~side, r & 4);
  }
  SAME(got)
  __syncwarp();
  if (r & 8) got = __activemask();
  SAME(got)

  if (rank >= 64) return;
  int same;
  SAME(__match_all_sync(all, r % 50 == 0, &same)) SAME(same)
  SAME(__shfl_sync(all, u, r)) SAME(__shfl_sync(all, x, r % 64, width)) SAME(__shfl_sync(all, short(u), lane - 1))
  SAME(__shfl_up_sync(all, u, r % 40, width)) SAME(__shfl_down_sync(all, float(x), r % 40, width)) SAME(__shfl_xor_sync(all, p.state, r % 32, width))
  SAME(__shfl_down_sync(all, u, r % 32)) SAME(__shfl_xor_sync(all, i, 16))

  if (lane && r % 3 == 0) return;
  SAME(__ballot_sync(all, 1)) SAME(__reduce_add_sync(all, u)) SAME(__all_sync(all, r % 3 || !lane)) SAME(__match_any_sync(all, r & 16))
}

KERNEL(groups) {
  Probe p(rows, seeds);
  const unsigned r = p.word();
  const float x = p.modest() / 3;
  const auto block = cg::this_thread_block();
  const auto warp = cg::tiled_partition<32>(block);
  const cg::thread_block_tile<8> tile = cg::tiled_partition<8>(warp);
  const cg::thread_group four = cg::tiled_partition(block, 4);
  SAME(block.size()) SAME(block.group_index().x) SAME(cg::this_grid().size()) SAME(four.thread_rank()) SAME(four.size())
  SAME(warp.meta_group_rank()) SAME(warp.meta_group_size()) SAME(tile.meta_group_rank()) SAME(tile.meta_group_size()) SAME(tile.thread_rank())
  SAME(tile.shfl(r, r)) SAME(tile.shfl_up(r, 3)) SAME(tile.shfl_down(x, 3)) SAME(tile.shfl_xor(r, 5)) SAME(warp.shfl(make_float4(x, 1, 2, r), 9))
  SAME(tile.ballot(r & 1)) SAME(tile.any(r % 9 == 0)) SAME(tile.all(r % 9)) SAME(tile.match_any(r % 3))
  SAME(cg::reduce(warp, x, cg::plus<float>())) SAME(cg::reduce(tile, x, cg::greater<float>())) SAME(cg::reduce(tile, r, cg::bit_xor<unsigned>()))
  SAME(cg::inclusive_scan(warp, x)) SAME(cg::exclusive_scan(tile, r)) SAME(cg::inclusive_scan(tile, r, cg::less<unsigned>()))
  const auto some = cg::labeled_partition(warp, r % 3);
  SAME(some.size()) SAME(some.thread_rank()) SAME(some.shfl(r, 0)) SAME(some.shfl_up(r, 1)) SAME(some.ballot(r & 8))
  SAME(cg::reduce(some, r, cg::plus<unsigned>())) SAME(cg::exclusive_scan(some, r)) SAME(cg::binary_partition(tile, r & 1).size())
  cg::sync(block);
  SAME(r & 1 ? cg::coalesced_threads().thread_rank() : 99)
}
// clang-format on

KERNEL(waits) {
  Probe p(rows, seeds);
  extern __shared__ unsigned table[][2];
  __shared__ volatile unsigned turn;
  __shared__ unsigned lock, sum;
  const unsigned me = threadIdx.x, last = blockDim.x - 1;
  table[me][1] = p.word();
  if (me == 0) turn = last, lock = sum = 0;
  __syncthreads();
  SAME(table[last - me][1]);

  // The turn goes against the order in which the host starts threads, through each kind of loop.
  if (me % 4 == 0) {
    while (turn != me);
  } else if (me % 4 == 1) {
    do {
    } while (turn != me);
  } else if (me % 4 == 2) {
    for (;;)
      if (turn == me) break;
  } else {
  again:
    if (turn != me) goto again;
  }
  __threadfence_block();
  const unsigned before = sum;
  sum = before * 3 + me;
  __threadfence_block();
  turn = me - 1;
  SAME(before);
  __syncthreads();

  // A lock is held across a sleep.
  while (atomicCAS(&lock, 0, 1)) {
  }
  __threadfence_block();
  const unsigned seen = sum;
  const long long start = clock64();
  __nanosleep(100);
  sum = seen + (clock64() > start);
  __threadfence_block();
  atomicExch(&lock, 0);
  __syncthreads();
  SAME(sum);
  assert(lock == 0);
  if (lock) printf("the lock is %u\n", lock);
}
