#include "failure.h"

#include <multipeer_nvshmem/library.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace multipeer::nvshmem {
namespace {

// A cause that has this text is no failure. The status follows, and kernels write the same.
constexpr char kGlobalExit[] = "nvshmem_global_exit(";

std::atomic<uint64_t> watched;
std::atomic<int> pe{-1};
std::atomic<bool> ending;

[[noreturn]] void await_the_end() {
  for (;;) pause();
}

// A program may leave without nvshmem_finalize. Only an error then concerns the others.
void at_exit(int status, void* process) {
  if (reinterpret_cast<intptr_t>(process) != getpid()) return;
  if (ending) await_the_end();
  if (watched == 0) return;
  if (status == 0) return close_watched();
  ending = true;
  mp_transport_abort({watched}, ("it has exited with status " + std::to_string(status)).c_str());
}

}  // namespace

void fail(const std::string& cause) {
  if (ending.exchange(true)) await_the_end();
  const size_t asked = cause.find(kGlobalExit);
  const int status = asked == cause.npos ? 1 : atoi(&cause[asked + sizeof(kGlobalExit) - 1]);
  const std::string who = pe < 0 ? "a PE" : "PE " + std::to_string(pe);
  if (status != 0) dprintf(STDERR_FILENO, "multipeer: %s ends: %s\n", who.c_str(), cause.c_str());
  // The thread that holds the lock may be waiting for a kernel.
  if (ftrylockfile(stdout) == 0) fflush(stdout);
  if (const mp_transport transport{watched}; transport.id != 0) {
    mp_transport_abort(transport, cause.c_str());
    mp_transport_exit(transport, status);
  }
  _exit(status);
}

void check(mp_result result) {
  if (result != MP_OK) fail(mp_error_message());
}

void name_pe(int rank) { pe = rank; }

void watch(mp_transport transport) {
  [[maybe_unused]] static const int once =
      on_exit(at_exit, reinterpret_cast<void*>(intptr_t{getpid()}));
  watched = transport.id;
  std::thread([transport] {
    if (mp_transport_await_failure(MP_BACKGROUND, transport) != MP_CLOSED) fail(mp_error_message());
  }).detach();
}

void close_watched() {
  check(mp_transport_close({watched}));
  watched = 0;
}

void library::global_exit(int status) { fail(kGlobalExit + std::to_string(status & 0xff) + ")"); }

}  // namespace multipeer::nvshmem
