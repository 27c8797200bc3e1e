// A consumer of queues that is as late as their contract allows, for ranks in one address space.
#pragma once

#include <endian.h>
#include <infiniband/mlx5dv.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <multipeer/device.cuh>
#include <thread>
#include <vector>

// Serves one queue. A write completes as soon as its source is copied, and lands after the delay.
class SlowNic {
 public:
  SlowNic(const multipeer::detail::Queue& queue, std::chrono::microseconds delay)
      : q_(queue), delay_(delay), thread_([this] { serve(); }) {}

  ~SlowNic() {
    stop_ = true;
    thread_.join();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Block {
    mlx5_wqe_ctrl_seg control;
    mlx5_wqe_raddr_seg remote;
    union {
      mlx5_wqe_data_seg data;
      struct {
        mlx5_wqe_inl_data_seg head;
        char bytes[28];
      } inlined;
      struct {
        mlx5_wqe_atomic_seg operands;
        mlx5_wqe_data_seg result;
      } atomic;
    };
  };

  struct InFlight {
    Clock::time_point due;
    char* to;
    std::vector<char> bytes;
  };

  static char* pointer(__be64 address) { return reinterpret_cast<char*>(be64toh(address)); }

  void serve() {
    for (uint16_t next = 0; !stop_; std::this_thread::sleep_for(std::chrono::microseconds(20))) {
      const uint16_t end = be32toh(__atomic_load_n(q_.record + 1, __ATOMIC_ACQUIRE));
      for (; next != end; ++next)
        execute(reinterpret_cast<const Block*>(q_.ring)[next % q_.depth], next);
      while (!in_flight_.empty() && in_flight_.front().due < Clock::now()) land();
    }
  }

  void execute(const Block& block, uint16_t index) {
    char* remote = pointer(block.remote.raddr);
    const uint8_t opcode = be32toh(block.control.opmod_idx_opcode);
    const uint32_t count = be32toh(block.data.byte_count), bytes = count & ~MLX5_INLINE_SEG;
    if (opcode == MLX5_OPCODE_RDMA_WRITE) {
      const char* from = count & MLX5_INLINE_SEG ? block.inlined.bytes : pointer(block.data.addr);
      in_flight_.push_back({Clock::now() + delay_, remote, {from, from + bytes}});
    } else {
      while (!in_flight_.empty()) land();
      if (opcode == MLX5_OPCODE_RDMA_READ) {
        store(pointer(block.data.addr), remote, bytes);
      } else {
        const uint64_t old =
            apply(opcode, block.atomic.operands, reinterpret_cast<uint64_t*>(remote));
        store(pointer(block.atomic.result.addr), reinterpret_cast<const char*>(&old), sizeof(old));
      }
    }
    if (block.control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) complete(index);
  }

  static uint64_t apply(uint8_t opcode, const mlx5_wqe_atomic_seg& operands, uint64_t* word) {
    const uint64_t operand = be64toh(operands.swap_add);
    if (opcode == MLX5_OPCODE_ATOMIC_FA) return __atomic_fetch_add(word, operand, __ATOMIC_ACQ_REL);
    uint64_t old = be64toh(operands.compare);
    __atomic_compare_exchange_n(word, &old, operand, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return old;
  }

  void land() {
    const InFlight& write = in_flight_.front();
    std::this_thread::sleep_until(write.due);
    store(write.to, write.bytes.data(), write.bytes.size());
    in_flight_.pop_front();
  }

  template <class Word>
  static bool store_word(char* to, const char* from, size_t bytes) {
    if (bytes != sizeof(Word) || reinterpret_cast<uintptr_t>(to) % sizeof(Word) != 0) return false;
    Word word;
    memcpy(&word, from, sizeof(word));
    __atomic_store_n(reinterpret_cast<Word*>(to), word, __ATOMIC_RELEASE);
    return true;
  }

  static void store(char* to, const char* from, size_t bytes) {
    if (store_word<uint32_t>(to, from, bytes) || store_word<uint64_t>(to, from, bytes)) return;
    memcpy(to, from, bytes);
  }

  void complete(uint16_t index) {
    mlx5_cqe64 entry{};
    entry.wqe_counter = htobe16(index);
    entry.op_own = MLX5_CQE_REQ << 4 | completed_ / q_.completion_depth % 2;
    char* slot = reinterpret_cast<char*>(const_cast<uint64_t*>(q_.completions)) +
                 completed_++ % q_.completion_depth * sizeof(entry);
    store(slot + 56, reinterpret_cast<char*>(&entry) + 56, 8);
  }

  const multipeer::detail::Queue q_;
  const std::chrono::microseconds delay_;
  std::deque<InFlight> in_flight_;
  uint32_t completed_ = 0;
  std::atomic<bool> stop_{false};
  std::thread thread_;
};
