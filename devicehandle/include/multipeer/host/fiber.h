// Stacks for fibers, and the switch from one fiber to another.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include "multipeer/host/sanitizer.h"

// Pushes the registers that a callee must keep, stores the stack pointer in *from, and resumes the
// fiber whose stack pointer is `to`. Unlike swapcontext, it makes no system call.
extern "C" __attribute__((visibility("hidden"))) void multipeer_host_switch(void** from, void* to);

// The section is a COMDAT group, so that every file which includes this may define the function.
asm(R"(
  .pushsection .text.multipeer_host_switch,"axG",%progbits,multipeer_host_switch,comdat
  .weak multipeer_host_switch
  .hidden multipeer_host_switch
  .type multipeer_host_switch,%function
  .p2align 4
multipeer_host_switch:
)"
#if defined(__x86_64__)
    R"(
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)"
#elif defined(__aarch64__)
    R"(
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]; stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]; stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #16]; ldp x21, x22, [sp, #32]; ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]; ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  ldp x29, x30, [sp], #160
  ret
)"
#else
#error "multipeer's host device runs on amd64 and arm64"
#endif
    R"(
  .size multipeer_host_switch, . - multipeer_host_switch
  .popsection
)");

namespace multipeer::host::detail {

// Keeps the last few mappings for later blocks, since page faults are most of a launch's cost.
class IdleMappings {
 public:
  ~IdleMappings() {
    for (size_t*& slot : slots_) unmap(exchange(slot, nullptr));
  }

  // Returns a mapping of that size, or null.
  char* take(size_t bytes) {
    for (size_t*& slot : slots_) {
      size_t* found = exchange(slot, nullptr);
      if (found && *found == bytes) return reinterpret_cast<char*>(found);
      if (found) unmap(exchange(slot, found));
    }
    return nullptr;
  }

  void give(char* base, size_t bytes) {
    auto* mapping = reinterpret_cast<size_t*>(base);
    *mapping = bytes;
    // ThreadSanitizer would mistake the reuse for synchronisation between two blocks.
    if (tsan::kEnabled) return unmap(mapping);
    for (size_t*& slot : slots_) {
      if (mapping) mapping = exchange(slot, mapping);
    }
    unmap(mapping);
  }

 private:
  static size_t* exchange(size_t*& slot, size_t* with) {
    return __atomic_exchange_n(&slot, with, tsan::kEnabled ? __ATOMIC_RELAXED : __ATOMIC_ACQ_REL);
  }
  static void unmap(size_t* mapping) {
    if (mapping) munmap(mapping, *mapping);
  }

  size_t* slots_[16] = {};  // each mapping starts with its size
};

// The stacks of one block's fibers, in one mapping whose pages are committed when touched.
//
// A guard page for each fiber would split the mapping past the kernel's limit on a process, so a
// word below each stack is checked instead. One guard below them all stops an endless recursion.
class Stacks {
 public:
  static constexpr size_t kBytes = 128 << 10;

  explicit Stacks(unsigned count) : bytes_(kFirst + count * kStride), base_(idle_.take(bytes_)) {
    if (base_) return;
    void* at = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (at == MAP_FAILED) return;
    madvise(at, bytes_, MADV_NOHUGEPAGE);
    base_ = static_cast<char*>(at);
    mprotect(base_ + kGuard, kBytes, PROT_NONE);
  }
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() {
    if (base_) idle_.give(base_, bytes_);
  }

  bool ok() const { return base_ != nullptr; }

  // Returns a stack pointer at which multipeer_host_switch enters `entry`, which must not return.
  MULTIPEER_HOST_UNTRACED void* prepare(unsigned i, void (*entry)()) {
    *bottom(i) = kCanary;
#if defined(__x86_64__)
    constexpr int kWords = 8, kReturn = 6;  // six registers, the entry, its own null return address
#else
    constexpr int kWords = 20, kReturn = 1;
#endif
    uintptr_t* frame = bottom(i + 1) - kWords;
    for (int word = 0; word < kWords; word++) frame[word] = 0;
    frame[kReturn] = reinterpret_cast<uintptr_t>(entry);
    return frame;
  }

  MULTIPEER_HOST_UNTRACED bool overflowed(unsigned i) { return *bottom(i) != kCanary; }

 private:
  // The odd cache line spreads the stacks' tops over all cache sets.
  static constexpr size_t kStride = kBytes + 64;
  // The mapping starts with a page for IdleMappings, the guard, and a spare stack.
  static constexpr size_t kGuard = 64 << 10, kFirst = kGuard + 2 * kBytes;
  static constexpr uintptr_t kCanary = 0x6d756c7469706565;

  // Fiber 0 has a spare stack below it, so that its overflow too is caught before it does harm.
  MULTIPEER_HOST_UNTRACED uintptr_t* bottom(unsigned i) {
    return reinterpret_cast<uintptr_t*>(base_ + kFirst + i * kStride);
  }

  static inline IdleMappings idle_;

  size_t bytes_;
  char* base_;
};

}  // namespace multipeer::host::detail
