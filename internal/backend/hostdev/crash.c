// The signal handler that lets a crashed block say who it is. It then passes the signal on.
#define _GNU_SOURCE
#include <signal.h>
#include <stddef.h>
#include <stdint.h>

// These mirror CrashReporter in multipeer/host/crash.h.
static const uint64_t kMark = 0x6d70206372617368;
static const size_t kStackBytes = (64 << 10) + 208;
struct reporter {
  uint64_t mark;
  void (*report)(const struct reporter*, const siginfo_t*, const void* context);
};

static struct sigaction earlier[NSIG];

static void handle(int number, siginfo_t* info, void* context) {
  stack_t stack;
  const int own_doing = info->si_code > 0 || info->si_code == SI_TKILL;
  if (own_doing && sigaltstack(NULL, &stack) == 0 && stack.ss_size == kStackBytes) {
    struct reporter* reporter = stack.ss_sp;
    if (reporter->mark == kMark) {
      reporter->mark = 0;  // one report is enough
      reporter->report(reporter, info, context);
    }
  }
  const struct sigaction* next = &earlier[number];
  if (next->sa_handler == SIG_IGN && info->si_code <= 0) return;
  if (next->sa_handler == SIG_DFL || next->sa_handler == SIG_IGN) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (next->sa_flags & SA_SIGINFO) {
    next->sa_sigaction(number, info, context);
  } else {
    next->sa_handler(number);
  }
}

void multipeer_report_crashes(void) {
  static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
  struct sigaction action = {.sa_sigaction = handle,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  sigfillset(&action.sa_mask);
  for (size_t i = 0; i < sizeof crashes / sizeof crashes[0]; i++) {
    sigaction(crashes[i], NULL, &earlier[crashes[i]]);
    sigaction(crashes[i], &action, NULL);
  }
}
