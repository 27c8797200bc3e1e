// Runs the users of one queue, and its NIC, under many seeded schedules. They are the threads of
// one block, which take turns on one OS thread, so a seed always gives the same run. Any of them
// can be stopped, for a short time or a long one, before each of its accesses to the queue.

#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <multipeer/host/runtime.h>

#include <cstdio>
#include <cstring>
#include <random>

#include "seed.h"

static void interrupt();

#define __atomic_load_n(...) (interrupt(), __atomic_load_n(__VA_ARGS__))
#define __atomic_store_n(...) (interrupt(), __atomic_store_n(__VA_ARGS__))
#define __atomic_fetch_add(...) (interrupt(), __atomic_fetch_add(__VA_ARGS__))
#define __atomic_compare_exchange_n(...) (interrupt(), __atomic_compare_exchange_n(__VA_ARGS__))
#define __builtin_memcpy(...) (interrupt(), __builtin_memcpy(__VA_ARGS__))

#include <multipeer/detail/network.cuh>

namespace {

using namespace multipeer::detail;

constexpr uint32_t kSchedules = 150, kUsers = 12, kCalls = 16, kMostDepth = 64;
constexpr uint64_t kMostIdleTurns = 1'000'000;

// What the NIC has done with one user's transfers.
struct Counts {
  uint32_t puts, visible_puts, gets, visible_gets;
};

class Run {
 public:
  explicit Run(uint64_t schedule) : schedule_(schedule), random_(schedule) {
    q_.ring = ring_;
    q_.record = record_;
    q_.doorbell = &doorbell_;
    q_.completions = reinterpret_cast<uint64_t*>(completions_);
    q_.completion_record = &completion_record_;
    q_.depth = 16 << random_() % 3;
    q_.completion_depth = q_.depth << random_() % 2;
    for (mlx5_cqe64& entry : completions_) entry.op_own = MLX5_CQE_INVALID << 4;
    remote_.queues = &q_;
    remote_.marks = &marks_;
    remote_.queue_count = 1;
    rarity_ = 4 << random_() % 5;
  }

  void interrupt() {
    require(q_.completed <= finished_, "more requests count as complete than the NIC has finished");
    if (random_() % rarity_ != 0) return;
    for (uint32_t turns = 1 << random_() % 9; turns; --turns) multipeer::host::yield(0);
  }

  void start(uint32_t thread) { thread < kUsers ? use(thread) : serve(); }

 private:
  void require(bool holds, const char* fault) const {
    if (holds) return;
    printf("schedule %lu: %s\n", schedule_, fault);
    fflush(stdout);
    _Exit(1);
  }

  // A transfer's remote address is its user's number, counted from kFirstUser. A notice's is 0.
  static constexpr uint64_t kFirstUser = 1 << 20;

  void use(uint32_t user) {
    const QueuePath path{{&rank_, ~uint64_t{0}, 1}, &remote_, nullptr, 0};
    const Region region{kFirstUser + user, {}};
    const Counts& done = counts_[user];
    uint32_t puts = 0, gets = 0;
    for (uint32_t call = 0; call < kCalls; ++call) {
      const bool reads = random_() % 3 == 0, blocks = random_() % 4 == 0;
      const Transfer transfer{
          reads ? Opcode::read : Opcode::write, blocks, nullptr, &region, &region, 0, 64};
      const WordUpdate update{reads || random_() % 2 ? nullptr : &remote_.inbox, 0, 1,
                              random_() % 2 == 0};
      ++(reads ? gets : puts);
      require(post(path, transfer, update), "a transfer has failed");
      require(!blocks || (reads ? done.visible_gets == gets : done.puts == puts),
              "a blocking transfer has returned early");
      if (random_() % 6 != 0) continue;
      require(start_flush(path) && finish_flush(path), "a flush has failed");
      require(done.visible_puts == puts && done.visible_gets == gets, "a flush has returned early");
    }
    ++users_done_;
  }

  void serve() {
    for (uint64_t idle = 0; users_done_ < kUsers || finished_ < q_.reserved; ++idle) {
      require(idle < kMostIdleTurns, "the queue is stuck");
      multipeer::host::yield(0);
      if (doorbell_ == 0) continue;
      const uint16_t rung = (be32toh(static_cast<uint32_t>(doorbell_)) >> 8) + 1;
      require(static_cast<uint16_t>(be32toh(record_[1]) - rung) <= q_.depth,
              "the doorbell is ahead of its record");
      require(static_cast<uint16_t>(rung - finished_) <= q_.depth, "the doorbell has gone back");
      for (; static_cast<uint16_t>(finished_) != rung; idle = 0) execute();
    }
  }

  void execute() {
    interrupt();
    struct {
      mlx5_wqe_ctrl_seg control;
      mlx5_wqe_raddr_seg remote;
      mlx5_wqe_data_seg data;
    } request;
    memcpy(&request, ring_ + finished_ % q_.depth * kRequestSegments, sizeof(request));
    const uint32_t head = be32toh(request.control.opmod_idx_opcode);
    require(head >> 8 == (finished_ & 0xffff), "a request is not in its slot");
    const bool writes = (head & 0xff) == MLX5_OPCODE_RDMA_WRITE;
    const bool shows_results = writes && request.control.fm_ce_se & MLX5_WQE_CTRL_FENCE &&
                               !(be32toh(request.data.byte_count) & MLX5_INLINE_SEG);
    const bool sets = writes && be64toh(request.remote.raddr) == 0;
    require(!sets || (follows_read_ && request.control.fm_ce_se & MLX5_WQE_CTRL_FENCE),
            "an update can pass its data");
    follows_read_ = (head & 0xff) == MLX5_OPCODE_RDMA_READ;
    for (Counts& count : counts_) {
      if (!writes) count.visible_puts = count.puts;
      if (shows_results) count.visible_gets = count.gets;
    }
    if (const uint64_t user = be64toh(request.remote.raddr) - kFirstUser; user < kUsers)
      ++(writes ? counts_[user].puts : counts_[user].gets);
    ++finished_;
    if (request.control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) complete();
  }

  void complete() {
    interrupt();
    require(produced_ - be32toh(completion_record_) < q_.completion_depth,
            "the completion queue has overrun");
    mlx5_cqe64& entry = completions_[produced_ % q_.completion_depth];
    entry.wqe_counter = htobe16(finished_ - 1);
    entry.op_own = MLX5_CQE_REQ << 4 | produced_++ / q_.completion_depth % 2;
  }

  const uint64_t schedule_;
  std::mt19937_64 random_;
  uint32_t rarity_;  // of interruptions

  HostPage page_{};
  RankState& rank_ = [this]() -> RankState& {
    alignas(kStateBlockBytes) static RankState block[kStateBlockBytes / sizeof(RankState) + 1];
    return block[0] = {&page_, 0, 0, 0, 0, nullptr};
  }();
  Remote remote_{};
  Queue q_{};
  FlushMarks marks_{};
  Vector ring_[kMostDepth * kRequestSegments] = {};
  alignas(64) mlx5_cqe64 completions_[2 * kMostDepth] = {};
  uint32_t record_[2] = {}, completion_record_ = 0;
  uint64_t doorbell_ = 0;

  uint64_t finished_ = 0;
  uint32_t produced_ = 0, users_done_ = 0;
  bool follows_read_ = false;
  Counts counts_[kUsers] = {};
};

Run* current;

}  // namespace

static void interrupt() { current->interrupt(); }

int main() {
  for (uint32_t i = 0; i < kSchedules; ++i) {
    Run run(given_seed() * kSchedules + i);
    current = &run;
    multipeer::host::launch(1, kUsers + 1, 0, [&] { run.start(threadIdx.x); });
  }
  puts("passed");
}
