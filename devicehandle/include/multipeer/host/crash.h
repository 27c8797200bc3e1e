// Says which kernel, block and thread has crashed, before the crash ends the program.
//
// Each library of kernels has its own copy of this runtime and may be unloaded, so the signal
// handler is not here. The Go library installs it when it opens the host device (hostdev/crash.c).
// It finds a block's CrashReporter at the start of the crashed thread's signal stack.
#pragma once

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>
#include <unistd.h>

#include "multipeer/host/fiber.h"
#include "multipeer/host/keywords.h"

namespace multipeer::host::detail {

// Lives on a block's OS thread while that runs the kernel.
class CrashReporter {
 public:
  explicit CrashReporter(const char* kernel) : kernel_(kernel) {
    const stack_t own = {this, 0, kStackBytes};
    sigaltstack(&own, &earlier_stack_);
  }
  CrashReporter(const CrashReporter&) = delete;
  CrashReporter& operator=(const CrashReporter&) = delete;
  ~CrashReporter() { sigaltstack(&earlier_stack_, nullptr); }

 private:
  static constexpr uint64_t kMark = 0x6d70206372617368;

  static constexpr size_t kStackBytes = (64 << 10) + 208;  // which no other signal stack has

  __attribute__((cold)) static void report(const CrashReporter& self, const siginfo_t& info,
                                           const ucontext_t& context) {
    static bool taken;
    if (__atomic_exchange_n(&taken, true, __ATOMIC_RELAXED)) {
      sleep(10);  // the first block to crash ends the program
    }
#if defined(__x86_64__)
    const uintptr_t stack_pointer = context.uc_mcontext.gregs[REG_RSP];
#else
    const uintptr_t stack_pointer = context.uc_mcontext.sp;
#endif
    const uintptr_t address = reinterpret_cast<uintptr_t>(info.si_addr);
    char at[48], line[512];
    const char* cause = at;
    if (info.si_signo == SIGABRT) {
      cause = "a failed assert, or abort";
    } else if (info.si_signo == SIGFPE) {
      cause = "an integer division by zero, or one that overflows";
    } else if (info.si_signo == SIGILL || info.si_signo == SIGTRAP) {
      cause = "a trap";
    } else if (info.si_code == SI_KERNEL || info.si_code == SI_TKILL) {
      cause = "a bad or misaligned address";  // the system does not say which
    } else if (address - stack_pointer + Stacks::kBytes < 2 * Stacks::kBytes) {
      cause = "the thread overflowed its stack";
    } else {
      snprintf(at, sizeof at, "the bad address 0x%lx", address);
    }
    const int bytes = snprintf(
        line, sizeof line,
        "multipeer: kernel %.256s crashed in block (%u, %u, %u), thread (%u, %u, %u): %s\n",
        self.kernel_, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z,
        cause);
    if (ftrylockfile(stdout) == 0) {  // its holder may have crashed too
      fflush(stdout);
      funlockfile(stdout);
    }
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line, bytes);
  }

  uint64_t mark_ = kMark;
  decltype(&report) report_ = report;  // the copy that sees this library's blockIdx
  const char* kernel_;
  stack_t earlier_stack_;
  char stack_[kStackBytes];
};

}  // namespace multipeer::host::detail
