// A GPU's bulk copy engine. One thread drives it; sizes and addresses are multiples of 16.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer::detail {

#if __CUDA_ARCH__ >= 900
#define MULTIPEER_BULK_COPY 1

MULTIPEER_FN bool bulk_reaches(const void* p) { return __isGlobal(p); }
MULTIPEER_FN bool bulk_stages_in(const void* p) { return __isShared(p); }

MULTIPEER_FN uint32_t shared_address(const void* p) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(p));
}

// Orders this thread's ordinary accesses, and all that they are ordered after, before the engine's.
// The other direction needs no fence: a bulk copy's completion implies one.
MULTIPEER_FN void bulk_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }
MULTIPEER_FN void bulk_fence_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Release and acquire within a block, on a word of shared memory.
MULTIPEER_FN void release_shared(uint64_t* p, uint64_t value) {
  asm volatile("st.release.cta.shared.u64 [%0], %1;" ::"r"(shared_address(p)), "l"(value)
               : "memory");
}

MULTIPEER_FN uint64_t acquire_shared(const uint64_t* p) {
  uint64_t value;
  asm volatile("ld.acquire.cta.shared.u64 %0, [%1];"
               : "=l"(value)
               : "r"(shared_address(p))
               : "memory");
  return value;
}

// An mbarrier is a word of shared memory that tells when a bulk load has landed.
MULTIPEER_FN void mbarrier_init(uint64_t* mbarrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mbarrier)) : "memory");
}

MULTIPEER_FN void mbarrier_invalidate(uint64_t* mbarrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

// The form for a cluster is the only one before CUDA 12.8. On sm_120 it is a slow call into the
// driver's own code.
#if MULTIPEER_CUDA_AT_LEAST(12, 8)
#define MULTIPEER_BULK_LOAD "cp.async.bulk.shared::cta.global"
#else
#define MULTIPEER_BULK_LOAD "cp.async.bulk.shared::cluster.global"
#endif

MULTIPEER_FN void bulk_load(void* stage, const void* src, uint32_t bytes, uint64_t* mbarrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
      "r"(bytes)
      : "memory");
  if (bytes == 0) return;
  asm volatile(MULTIPEER_BULK_LOAD
               ".mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(stage)),
               "l"(src), "r"(bytes), "r"(shared_address(mbarrier))
               : "memory");
}

// Waits for the mbarrier's load number `use`, counted from 0. No peer is involved, so the wait
// needs no deadline.
MULTIPEER_FN void bulk_await_load(uint64_t* mbarrier, uint32_t use) {
  uint32_t landed;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(landed)
        : "r"(shared_address(mbarrier)), "r"(use % 2)
        : "memory");
  } while (!landed);
}

MULTIPEER_FN void bulk_store(void* dst, const void* stage, uint32_t bytes) {
  if (bytes == 0) return;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(dst),
               "r"(shared_address(stage)), "r"(bytes)
               : "memory");
}

// Ends a batch of stores, and waits until all but the last kPending batches have read their stages.
template <int kPending>
MULTIPEER_FN void bulk_await_stages() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read %0;" ::"n"(kPending)
               : "memory");
}

// Waits until all but the last kPending batches are written. Over a link that is a round trip
// later.
template <int kPending>
MULTIPEER_FN void bulk_await_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

#else
#define MULTIPEER_BULK_COPY 0
#endif

}  // namespace multipeer::detail
