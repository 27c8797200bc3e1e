// Tests of the host runtime. The argument names the one to run; with none, all that must pass run.
#include <multipeer/host/runtime.h>

#include <atomic>
#include <multipeer/group.cuh>
#include <string>

namespace host = multipeer::host;

#define CHECK(condition) \
  ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

// Values that the compiler keeps in registers across a change of lane.
void registers_survive() {
  double results[40];
  auto compute = [](unsigned seed, auto between) {
    double a = seed, b = 1, c = 2, d = 3;
    uint64_t i = seed, j = 5, k = 6, l = 7;
    for (int step = 0; step < 9; step++) {
      a += b, b += c * 0.5, c += d, d += a, i += j, j ^= k * 3, k += l, l += i;
      between();
    }
    return a + b + c + d + static_cast<double>(i + j + k + l);
  };
  host::launch(1, 40, 0, [&] { results[threadIdx.x] = compute(threadIdx.x, __syncthreads); });
  for (unsigned lane = 0; lane < 40; lane++) CHECK(results[lane] == compute(lane, [] {}));
}

void votes_are_counted() {
  host::launch(2, 70, 0, [] {
    for (unsigned dissenter = 0; dissenter <= 70; dissenter++) {
      bool vote = threadIdx.x != dissenter;
      CHECK(host::barrier(0, 70, vote) == (dissenter == 70));
      CHECK(host::warp_barrier(vote) == (dissenter == 70 || dissenter / 32 != threadIdx.x / 32));
      CHECK(__syncthreads_or(!vote) == (dissenter < 70));
    }
  });
}

// The halves of a block pass different numbers of barriers.
void named_barriers_are_independent() {
  host::launch(1, 128, 2 * sizeof(unsigned), [] {
    CHECK(host::dynamic_shared_bytes() == 8);
    CHECK(reinterpret_cast<uintptr_t>(host::dynamic_shared()) % 128 == 0);
    unsigned half = threadIdx.x / 64;
    unsigned& word = static_cast<unsigned*>(host::dynamic_shared())[half];
    for (unsigned round = 0; round < 3 + 5 * half; round++) {
      if (threadIdx.x % 64 == round) word = round;
      host::barrier(14 + half, 64, true);
      CHECK(word == round);
      host::barrier(14 + half, 64, true);
    }
  });
}

void barriers_skip_lanes_that_returned() {
  std::atomic<int> passed = 0;
  host::launch(1, 64, 0, [&] {
    for (unsigned round = 0; round < threadIdx.x % 5; round++) {
      __syncwarp();
      __syncthreads();
    }
    passed++;
  });
  CHECK(passed == 64);
}

// Each half of a warp passes plain data through a barrier of its own.
void parts_of_a_warp_synchronise() {
  host::launch(1, 40, 0, [] {
    __shared__ unsigned words[40];
    const unsigned mask = threadIdx.x % 2 ? 0xaaaaaaaa : 0x55555555;
    for (unsigned round = 0; round < 2 + threadIdx.x % 2; round++) {
      words[threadIdx.x] = round;
      __syncwarp(mask);
      CHECK(words[threadIdx.x ^ 2] == round);
      __syncwarp(mask);
    }
  });
}

// A turn passes backwards through every lane of every block, and carries plain data with it.
void lanes_and_blocks_wait_for_each_other() {
  constexpr unsigned kBlocks = 8, kLanes = 33;
  std::atomic<unsigned> turn = kBlocks * kLanes;
  unsigned count = 0;
  host::launch(kBlocks, kLanes, 0, [&] {
    unsigned mine = blockIdx.x * kLanes + threadIdx.x + 1;
    for (uint64_t polls = 0; turn.load(std::memory_order_acquire) != mine; polls++) {
      threadIdx.x % 2 ? host::yield(polls) : host::yield();
    }
    count++;
    turn.store(mine - 1, std::memory_order_release);
  });
  CHECK(count == kBlocks * kLanes);
}

// The last block can start only in the place of one that has ended, which the first has not.
void any_block_makes_room() {
  std::atomic<unsigned> ended = 0;
  host::launch(host::kResidentBlocks + 2, 1, 0, [&] {
    for (uint64_t polls = 0; blockIdx.x == 0 && ended != gridDim.x - 1; polls++) host::yield(polls);
    ended++;
  });
  CHECK(ended == host::kResidentBlocks + 2);
}

template <class Fn>
void check_fails(const char* text, dim3 block, Fn fn) {
  const char* error = host::try_launch(2, block, 0, fn);
  CHECK(error && strstr(error, text));
}

void mistakes_are_reported() {
  check_fails("1024", {32, 33}, [] {});
  check_fails("never reach", 64, [] { host::barrier(1 + threadIdx.x % 2, 33, true); });
  check_fails("over 15", 1, [] { host::barrier(16, 1, true); });
  check_fails("leaves out the thread that makes it, in block (0, 0, 0), thread (0, 2, 0)", {8, 4},
              [] { __syncwarp(0xffff); });
  check_fails("never reach, in block (0, 0, 0), thread (32, 0, 0)", 64, [] {
    if (threadIdx.x / 2 == 16) __syncwarp(threadIdx.x % 2 ? 3 : 7);
  });
  CHECK(!host::try_launch(1, 16, 0, [] { __syncwarp(0xffff); }));
  check_fails("left out a call", 64, [] {
    if (threadIdx.x == 0) multipeer::this_block().sync();
  });
  check_fails("left out a call", 64, [] {
    if (threadIdx.x != 40) multipeer::this_warp().sync();
  });
  check_fails("overflowed", 2, [] {
    volatile char big[140 << 10];
    for (volatile char& c : big) c = 1;
  });
}

// Built without Compile, this loop never gives up its turn.
void endless_turn() {
  static volatile bool set;
  host::longest_turn_ms = 20;
  host::launch(
      3, 8, 0,
      [] {
        while (blockIdx.x == 2 && threadIdx.x == 5 && !set) {
        }
      },
      "spinner");
}

void wait_for_failed_block() {
  host::longest_turn_ms = 20;
  host::launch(2, 2, 0, [] {
    while (blockIdx.x == 0) host::yield();
    __syncwarp(1);
  });
}

// The second barrier is missing, so a lane's next write races with its neighbour's read.
void missing_barrier() {
  static unsigned seen[2];
  host::launch(1, 2, 0, [] {
    __shared__ unsigned words[2];
    for (unsigned round = 0; round < 2; round++) {
      words[threadIdx.x] = round;
      __syncthreads();
      seen[threadIdx.x] += words[1 - threadIdx.x];
    }
  });
}

// A warp's barrier orders nothing between warps.
void wrong_barrier() {
  static unsigned seen;
  host::launch(1, 64, 0, [] {
    __shared__ unsigned word;
    if (threadIdx.x == 0) word = 1;
    __syncwarp();
    if (threadIdx.x == 63) seen = word;
  });
  printf("%u\n", seen);
}

int main(int argc, char** argv) {
  if (argc > 1) {
    const std::string name = argv[1];
    if (name == "any_block_makes_room") any_block_makes_room();
    if (name == "endless_turn") endless_turn();
    if (name == "wait_for_failed_block") wait_for_failed_block();
    if (name == "missing_barrier") missing_barrier();
    if (name == "wrong_barrier") wrong_barrier();
    return 0;
  }
  registers_survive();
  votes_are_counted();
  named_barriers_are_independent();
  barriers_skip_lanes_that_returned();
  parts_of_a_warp_synchronise();
  lanes_and_blocks_wait_for_each_other();
#ifndef MULTIPEER_HOST_TSAN  // an overflow is a race
  mistakes_are_reported();
#endif
  puts("passed");
}
