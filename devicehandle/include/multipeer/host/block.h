// One block of a grid. It runs on one OS thread, and each of its CUDA threads is a fiber. This file
// schedules the fibers, implements their barriers, and gives up the CPU when they all wait.
#pragma once

#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "multipeer/host/clock.h"
#include "multipeer/host/fiber.h"
#include "multipeer/host/keywords.h"
#include "multipeer/host/sanitizer.h"

namespace multipeer::host::detail {

// A kernel with its arguments.
struct Body {
  void (*call)(void*);
  void* state;
};

MULTIPEER_HOST_UNTRACED inline uint3 coordinates(uint64_t index, const dim3& size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

// What the thread that launched a block can see of it.
struct Progress {
  unsigned thread;  // the fiber that runs, or has failed
  bool turned;  // set whenever a fiber offers its turn to the others, and cleared by the launcher
};

// What the lanes of a warp have brought to a meeting. The values of absent lanes are 0.
struct Gathered {
  unsigned lanes;
  uint64_t values[warpSize];
};

class Block {
 public:
  static constexpr unsigned kMaxThreads = 1024;

  Block(Body body, unsigned threads, size_t shared_bytes, Progress& progress)
      : body_(body),
        progress_(progress),
        size_(threads),
        live_(threads),
        shared_bytes_(shared_bytes),
        shared_(aligned_alloc(1024, (shared_bytes | 1023) + 1)),
        fibers_(static_cast<Fiber*>(calloc(threads, sizeof(Fiber)))) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    free(fibers_);
    free(shared_);
  }

  MULTIPEER_HOST_UNTRACED static Block& current() { return *current_; }
  MULTIPEER_HOST_UNTRACED void* shared() const { return shared_; }
  MULTIPEER_HOST_UNTRACED size_t shared_bytes() const { return shared_bytes_; }

  // Runs every fiber on the calling OS thread. Returns null, or why the block failed.
  MULTIPEER_HOST_UNTRACED const char* run() {
    if (!shared_ || !fibers_) return "no memory for a block";
    current_ = this;
    running_ = &os_thread_;
    for (unsigned i = 0; i < size_; i++) warps_[i / warpSize].live |= 1u << i % warpSize;
    if (size_ > 1) return run_fibers();
    running_ = &fibers_[0];
    body_.call(body_.state);
    return error_;
  }

  MULTIPEER_HOST_UNTRACED bool barrier(unsigned id, unsigned threads, bool vote) {
    if (id >= kNamedBarriers) {
      fail("a barrier's id is over 15");
      return vote;
    }
    named_[id].whole_block = threads >= size_;
    return arrive(named_[id], threads >= size_ ? live_ : threads, vote);
  }

  // How many threads voted true at the caller's last barrier.
  MULTIPEER_HOST_UNTRACED unsigned true_votes() const { return running_->true_votes; }

  // Fails the block if fewer threads than these have come to the caller's last barrier.
  MULTIPEER_HOST_UNTRACED void require_arrivals(unsigned threads) {
    if (running_->arrivals < threads)
      fail("some threads of a group have returned, and so left out a call that the others make");
  }

  MULTIPEER_HOST_UNTRACED unsigned lane() const { return fiber_number() % warpSize; }

  MULTIPEER_HOST_UNTRACED bool warp_barrier(bool vote) {
    Warp& warp = own_warp();
    return arrive(warp.barrier, __builtin_popcount(warp.live), vote);
  }

  // Waits until each lane of the mask has come with the same mask, or has returned.
  MULTIPEER_HOST_UNTRACED void meet(unsigned mask, uint64_t value, Gathered& gathered) {
    if (!(mask >> lane() & 1)) {
      gathered = {};
      return fail("the mask of a warp's call leaves out the thread that makes it");
    }
    Warp& warp = own_warp();
    running_->mask = mask;
    running_->value = value;
    running_->gathered = &gathered;
    warp.meeting |= 1u << lane();
    if (!end_meeting(warp, mask)) suspend();
  }

  // A meeting that orders the lanes' accesses to memory.
  MULTIPEER_HOST_UNTRACED void sync_lanes(unsigned mask) {
    for (unsigned rest = mask & own_warp().live; tsan::kEnabled && rest; rest &= rest - 1) {
      tsan::release(&first_lane(rest));
    }
    Gathered gathered;
    meet(mask, 0, gathered);
    tsan::acquire(running_);
  }

  // Gives the other fibers a turn, and returns the lanes that have come to the same place by then.
  MULTIPEER_HOST_UNTRACED unsigned lanes_at(uint64_t place) {
    Warp& warp = own_warp();
    const unsigned own = 1u << lane();
    running_->value = place;
    warp.asking |= own;
    pass();
    if (warp.asking & own) {
      unsigned lanes = 0;
      for (unsigned rest = warp.asking; rest; rest &= rest - 1) {
        if (first_lane(rest).value == place) lanes |= rest & -rest;
      }
      for (unsigned rest = lanes; rest; rest &= rest - 1) first_lane(rest).mask = lanes;
      warp.asking &= ~lanes;
    }
    return running_->mask;
  }

  // Whether a function is the outermost of each fiber.
  static bool starts_fibers(uintptr_t function) {
    return function == reinterpret_cast<uintptr_t>(&fiber_main);
  }

  // Gives the other fibers a turn, for a caller that may be working and so keeps the CPU. Outside a
  // kernel it does nothing.
  MULTIPEER_HOST_UNTRACED static void pass() {
    Block* block = current_;
    if (!block) return;
    if (!block->ready_.head) return block->note_turn();
    block->passed_ = true;
    block->ready_.push(block->running_);
    block->suspend();
  }

  MULTIPEER_HOST_UNTRACED void fail(const char* why) {
    error_ = why;
    if (stacks_) suspend();
  }

  MULTIPEER_HOST_UNTRACED void yield(uint64_t polls) {
    Fiber* self = running_;
    if (polls < kSpinPolls) yielded_ns_ = 0;
    if (self->round == round_) end_round();
    self->round = round_;
    self->polled = true;
    if (polls < fewest_polls_) fewest_polls_ = polls;
    if (!ready_.head) return note_turn();
    ready_.push(self);
    suspend();
  }

  MULTIPEER_HOST_UNTRACED void yield() {
    yielded_ns_ = 0;  // this wait does not count its polls, so it may have just begun
    yield(running_->uncounted_polls++ % (kPollsBeforeSleep + 64));
  }

 private:
  static constexpr unsigned kNamedBarriers = 16;
  static constexpr uint64_t kSpinPolls = 16;           // before the CPU is offered to other threads
  static constexpr uint64_t kPollsBeforeSleep = 2048;  // before the first sleep
  static constexpr uint64_t kLongestSleepNs = 500'000;
  // A yield that takes this long has run another OS thread. Once one wait has spent kYieldBudgetNs
  // in such yields, it sleeps instead. Elapsed time would not do: a wait that has its core to
  // itself should stay awake.
  static constexpr uint64_t kContextSwitchNs = 10'000;
  static constexpr uint64_t kYieldBudgetNs = 200'000;

  struct Fiber {
    void* stack_pointer;
    void* tsan;
    Fiber* next;  // in the ready queue or in a barrier's
    uint3 index;
    uint64_t round;  // the round in which it last polled
    unsigned uncounted_polls;
    bool polled;    // whether it has polled since its last barrier
    bool all_true;  // the result of that barrier's vote
    unsigned true_votes, arrivals;
    unsigned mask;  // these three are for meet and lanes_at
    uint64_t value;
    Gathered* gathered;
  };

  struct Queue {
    Fiber* head;
    Fiber* tail;

    MULTIPEER_HOST_UNTRACED void push(Fiber* fiber) {
      fiber->next = nullptr;
      (head ? tail->next : head) = fiber;
      tail = fiber;
    }
    MULTIPEER_HOST_UNTRACED Fiber* pop() {
      Fiber* fiber = head;
      if (fiber) head = fiber->next;
      return fiber;
    }
  };

  struct Barrier {
    Queue waiting;
    unsigned arrived, true_votes;
    unsigned phase;
    bool whole_block, polled;
    // ThreadSanitizer is told of releases and acquires on these two words in turn. With one word, a
    // fiber that is slow to leave would seem ordered after one that has reached the barrier again.
    uint64_t order[2];
  };

  struct Warp {
    Barrier barrier;
    unsigned live, meeting, asking;  // the lanes that have not returned, are in meet, in lanes_at
  };

  MULTIPEER_HOST_UNTRACED unsigned fiber_number() const {
    return static_cast<unsigned>(running_ - fibers_);
  }
  MULTIPEER_HOST_UNTRACED Warp& own_warp() { return warps_[fiber_number() / warpSize]; }
  // The first of some lanes of the caller's warp.
  MULTIPEER_HOST_UNTRACED Fiber& first_lane(unsigned lanes) {
    return (running_ - lane())[__builtin_ctz(lanes)];
  }

  MULTIPEER_HOST_UNTRACED const char* run_fibers() {
    Stacks stacks(size_);
    if (!stacks.ok()) return "no memory for the threads' stacks";
    stacks_ = &stacks;
    os_thread_.tsan = tsan::current();
    for (unsigned i = 0; i < size_; i++) {
      fibers_[i].stack_pointer = stacks.prepare(i, fiber_main);
      fibers_[i].tsan = tsan::create();
      fibers_[i].index = coordinates(i, blockDim);
      ready_.push(&fibers_[i]);
    }
    resume(ready_.pop());
    tsan::acquire(&os_thread_);
    for (unsigned i = 0; i < size_; i++) tsan::destroy(fibers_[i].tsan);
    stacks_ = nullptr;
    if (error_ || live_ == 0) return error_;
    unsigned warp = 0;
    while (!warps_[warp].live) warp++;
    progress_.thread = warp * warpSize + __builtin_ctz(warps_[warp].live);
    return "threads wait at a barrier that the others never reach";
  }

  MULTIPEER_HOST_UNTRACED static void fiber_main() {
    Block& block = current();
    block.body_.call(block.body_.state);
    block.retire();
  }

  // Ends the running fiber, which barriers then stop waiting for.
  MULTIPEER_HOST_UNTRACED void retire() {
    Warp& warp = own_warp();
    live_--;
    warp.live &= ~(1u << lane());
    if (static_cast<int>(warp.barrier.arrived) == __builtin_popcount(warp.live)) open(warp.barrier);
    for (unsigned rest = warp.meeting; rest; rest &= (rest - 1) & warp.meeting) {
      end_meeting(warp, first_lane(rest).mask);
    }
    for (Barrier& b : named_) {
      if (b.whole_block && b.arrived == live_) open(b);
    }
    tsan::release(&os_thread_);
    suspend();
  }

  MULTIPEER_HOST_UNTRACED bool arrive(Barrier& b, unsigned expected, bool vote) {
    Fiber* self = running_;
    void* order = &b.order[b.phase % 2];
    tsan::release(order);
    b.true_votes += vote;
    b.polled |= self->polled;
    self->polled = false;
    if (++b.arrived >= expected) {
      self->true_votes = b.true_votes;
      self->arrivals = b.arrived;
      self->all_true = open(b);
    } else {
      b.waiting.push(self);
      suspend();
    }
    tsan::acquire(order);
    return self->all_true;
  }

  MULTIPEER_HOST_UNTRACED bool open(Barrier& b) {
    bool all_true = b.true_votes == b.arrived;
    while (Fiber* fiber = b.waiting.pop()) {
      fiber->all_true = all_true;
      fiber->true_votes = b.true_votes;
      fiber->arrivals = b.arrived;
      ready_.push(fiber);
    }
    worked_ |= !b.polled;  // a barrier among fibers that poll is part of their wait
    b.arrived = b.true_votes = 0;
    b.phase++;
    b.polled = false;
    return all_true;
  }

  // If all lanes of the mask have come, gives each the values of all, and lets them go on.
  MULTIPEER_HOST_UNTRACED bool end_meeting(Warp& warp, unsigned mask) {
    const unsigned lanes = mask & warp.live;
    if (lanes & ~warp.meeting) return false;
    Gathered gathered = {lanes, {}};
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
      if (first_lane(rest).mask != mask) return false;
      gathered.values[__builtin_ctz(rest)] = first_lane(rest).value;
    }
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
      Fiber& fiber = first_lane(rest);
      *fiber.gathered = gathered;
      if (&fiber != running_) ready_.push(&fiber);
    }
    warp.meeting &= ~lanes;
    worked_ |= !running_->polled;
    running_->polled = false;
    return true;
  }

  // A round ends when a fiber polls for the second time, by when every ready fiber has had a turn.
  //
  // Where threads outnumber cores, a wait sleeps early. The OS scheduler counts a thread that only
  // yields as busy, so it might leave that thread a core of its own while the two proxies that it
  // waits for share another.
  MULTIPEER_HOST_UNTRACED void end_round() {
    if (worked_) yielded_ns_ = 0;
    if (passed_) {
      yielded_ns_ = 0;
    } else if (fewest_polls_ >= kPollsBeforeSleep && !worked_) {
      sleep_for((fewest_polls_ - kPollsBeforeSleep) * 100);
    } else if (yielded_ns_ >= kYieldBudgetNs) {
      sleep_for(0);
    } else if (fewest_polls_ >= kSpinPolls || size_ > 1) {
      yield_cpu();
    }
    round_++;
    fewest_polls_ = UINT64_MAX;
    worked_ = passed_ = false;
  }

  // The system adds its timer slack, usually 50 us.
  MULTIPEER_HOST_UNTRACED static void sleep_for(uint64_t ns) {
    const timespec span = {0, static_cast<long>(ns < kLongestSleepNs ? ns + 1 : kLongestSleepNs)};
    nanosleep(&span, nullptr);
  }

  MULTIPEER_HOST_UNTRACED void yield_cpu() {
    const uint64_t start = now_ns();
    sched_yield();
    if (const uint64_t ns = now_ns() - start; ns >= kContextSwitchNs) yielded_ns_ += ns;
  }

  // Switches to the next ready fiber, or back to run_fibers when there is none.
  MULTIPEER_HOST_UNTRACED void suspend() {
    if (stacks_->overflowed(fiber_number())) error_ = "a thread overflowed its stack of 128 KiB";
    resume(ready_.head && !error_ ? ready_.pop() : &os_thread_);
  }

  MULTIPEER_HOST_UNTRACED void note_turn() {
    __atomic_store_n(&progress_.turned, true, __ATOMIC_RELAXED);
  }

  MULTIPEER_HOST_UNTRACED void resume(Fiber* next) {
    Fiber* self = running_;
    running_ = next;
    threadIdx = next->index;
    note_turn();
    if (next != &os_thread_) __atomic_store_n(&progress_.thread, fiber_number(), __ATOMIC_RELAXED);
    tsan::switch_to(next->tsan);
    multipeer_host_switch(&self->stack_pointer, next->stack_pointer);
  }

  static inline thread_local Block* current_;

  const Body body_;
  Progress& progress_;
  const unsigned size_;
  unsigned live_;
  const size_t shared_bytes_;
  void* const shared_;
  Fiber* const fibers_;
  Stacks* stacks_ = nullptr;  // none for a block of one thread
  Fiber os_thread_ = {};
  Fiber* running_ = nullptr;
  Queue ready_ = {};
  Barrier named_[kNamedBarriers] = {};
  Warp warps_[kMaxThreads / warpSize] = {};
  const char* error_ = nullptr;

  uint64_t round_ = 1;
  uint64_t fewest_polls_ = UINT64_MAX;  // among the waits that polled in this round
  uint64_t yielded_ns_ = 0;  // given to other OS threads since the newest of those waits began
  bool worked_ = false;      // whether fibers that were not polling passed a barrier in this round
  bool passed_ = false;      // whether a fiber has called pass in this round
};

}  // namespace multipeer::host::detail
