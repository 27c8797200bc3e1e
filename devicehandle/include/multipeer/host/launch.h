// Runs a grid, with an OS thread for each block.
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "multipeer/host/block.h"
#include "multipeer/host/crash.h"

namespace multipeer::host {

// How many blocks of a grid run at once. As on a GPU, later ones start when earlier ones end.
inline constexpr unsigned kResidentBlocks = 1024;

// A thread that keeps the rest of its block from running for this long is named on stderr.
inline unsigned longest_turn_ms = 10'000;

namespace detail {

struct Grid {
  const char* kernel;
  Body body;
  dim3 size, block;
  size_t shared_bytes;
  mutable uint64_t arrivals = 0;  // of blocks, at barriers of the whole grid

  static inline thread_local const Grid* current;
};

struct alignas(64) BlockThread {
  const Grid* grid;
  uint64_t number;
  pthread_t thread;
  const char* error;
  Progress progress;
  bool named;            // whether report_trouble has spoken
  uint64_t turn_cpu_ns;  // the thread's time on a CPU when a turn was last seen

  static void* main(void* arg) {
    auto& self = *static_cast<BlockThread*>(arg);
    const Grid& grid = *self.grid;
    Grid::current = &grid;
    gridDim = grid.size;
    blockDim = grid.block;
    blockIdx = coordinates(self.number, grid.size);
    CrashReporter reporter(grid.kernel);
    Block block(grid.body, grid.block.x * grid.block.y * grid.block.z, grid.shared_bytes,
                self.progress);
    __atomic_store_n(&self.error, block.run(), __ATOMIC_RELEASE);
    return nullptr;
  }

  // Adds the block and thread to a text. The result lasts until the calling thread's next call.
  const char* locate(const char* text) const {
    static thread_local char located[256];
    const uint3 b = coordinates(number, grid->size);
    const uint3 t = coordinates(__atomic_load_n(&progress.thread, __ATOMIC_RELAXED), grid->block);
    snprintf(located, sizeof located, "%s, in block (%u, %u, %u), thread (%u, %u, %u)", text, b.x,
             b.y, b.z, t.x, t.y, t.z);
    return located;
  }

  // Returns false if the block has not ended within that time.
  bool join(unsigned ms) const {
    if (ms == 0) return pthread_tryjoin_np(thread, nullptr) == 0;
    timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    const uint64_t ns = until.tv_nsec + ms * uint64_t{1'000'000};
    until.tv_sec += ns / 1'000'000'000;
    until.tv_nsec = ns % 1'000'000'000;
    return pthread_timedjoin_np(thread, nullptr, &until) == 0;
  }

  // While the grid does not end, says once if this block may be the cause.
  void report_trouble() {
    if (named) return;
    if (const char* failure = __atomic_load_n(&error, __ATOMIC_ACQUIRE)) {
      fprintf(stderr, "multipeer: kernel %s: %s; other blocks still run\n", grid->kernel,
              locate(failure));
      named = true;
      return;
    }
    clockid_t clock;
    timespec used;
    if (grid->block.x * grid->block.y * grid->block.z == 1) return;
    if (pthread_getcpuclockid(thread, &clock) || clock_gettime(clock, &used)) return;
    const uint64_t ns = used.tv_sec * uint64_t{1'000'000'000} + used.tv_nsec;
    if (__atomic_exchange_n(&progress.turned, false, __ATOMIC_RELAXED)) turn_cpu_ns = ns;
    named = ns - turn_cpu_ns > longest_turn_ms * uint64_t{1'000'000};
    if (!named) return;
    fprintf(stderr, "multipeer: kernel %s: %s; if it waits, call __nanosleep in its loop\n",
            grid->kernel, locate("one thread keeps the others from running"));
  }
};

// The blocks that have started and are yet to be joined, oldest first.
class RunningBlocks {
 public:
  bool empty() const { return first_ == end_; }
  bool full() const { return end_ - first_ == kResidentBlocks; }

  bool start(const Grid& grid, uint64_t number) {
    BlockThread& next = at(end_) = {&grid, number, {}, nullptr, {}, false, 0};
    if (pthread_create(&next.thread, nullptr, BlockThread::main, &next) != 0) return false;
    end_++;
    return true;
  }

  // These return a block that has ended, or null after that time.
  const BlockThread* join_oldest(unsigned ms) {
    return at(first_).join(ms) ? &at(first_++) : nullptr;
  }

  // The ring must be full, so that skipping its oldest block makes that its newest.
  const BlockThread* join_any(unsigned ms) {
    for (; ms > 0; ms--) {
      for (unsigned i = 0; i < kResidentBlocks; i++, first_++, end_++) {
        if (const BlockThread* ended = join_oldest(i == 0 ? 1 : 0)) return ended;
      }
    }
    return nullptr;
  }

  void report_trouble() {
    for (uint64_t i = first_; i < end_; i++) at(i).report_trouble();
  }

 private:
  BlockThread& at(uint64_t i) { return ring_[i % kResidentBlocks]; }

  BlockThread ring_[kResidentBlocks];
  uint64_t first_ = 0, end_ = 0;
};

// Returns null, or why a block failed. No block starts after that is known.
inline const char* run(const Grid& grid) {
  uint64_t blocks = uint64_t{grid.size.x} * grid.size.y * grid.size.z;
  uint64_t threads = uint64_t{grid.block.x} * grid.block.y * grid.block.z;
  if (threads < 1 || threads > Block::kMaxThreads) return "a block has from 1 to 1024 threads";

  RunningBlocks running;
  BlockThread failed = {};  // the first that has
  const char* error = nullptr;
  for (uint64_t started = 0;;) {
    const bool starts = !error && !failed.error && started < blocks;
    const unsigned patience = longest_turn_ms / 4 + 1;
    if (starts && !running.full()) {
      if (!running.start(grid, started++))
        error = "cannot start a thread for each block; launch fewer, or raise `ulimit -u`";
    } else if (running.empty()) {
      break;
    } else if (auto* ended = starts ? running.join_any(patience) : running.join_oldest(patience)) {
      if (!failed.error) failed = *ended;
    } else {
      if (failed.error) failed.report_trouble();
      running.report_trouble();
    }
  }
  fflush(stdout);  // for the kernel's printf, since a Go program's exit does not
  return failed.error ? failed.locate(failed.error) : error;
}

template <class Fn>
Body body_of(Fn& fn) {
  return {[](void* state) { (*static_cast<Fn*>(state))(); }, &fn};
}

}  // namespace detail

// Calls fn() in every thread of a grid and waits for them all. Returns null, or what went wrong,
// which lasts until the calling thread's next launch. `kernel` is the name that a crash reports.
template <class Fn>
[[nodiscard]] const char* try_launch(dim3 grid, dim3 block, size_t shared_bytes, Fn fn,
                                     const char* kernel = "(unnamed)") {
  return detail::run({kernel, detail::body_of(fn), grid, block, shared_bytes});
}

// The same, but a failure ends the program.
template <class Fn>
void launch(dim3 grid, dim3 block, size_t shared_bytes, Fn fn, const char* kernel = "(unnamed)") {
  if (const char* error = try_launch(grid, block, shared_bytes, fn, kernel)) {
    fprintf(stderr, "multipeer: kernel %s failed: %s\n", kernel, error);
    abort();
  }
}

}  // namespace multipeer::host
