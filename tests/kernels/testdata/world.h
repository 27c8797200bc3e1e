// Ranks in one address space, wired as a transport would wire them, for programs without Go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <multipeer/device.cuh>
#include <vector>

// `Memory` has `char* zeroed(size_t)`, which it frees in time, and `write(to, from, bytes)`. The
// first `mapped` ranks map each other. All other pairs use queues, which the caller must serve
// as `promises` say.
template <class Memory>
class World {
 public:
  World(Memory& memory, int size, int mapped, multipeer::detail::Shape shape,
        multipeer::detail::Promises promises = {})
      : memory_(memory), size_(size), handles_(size) {
    using namespace multipeer::detail;
    const size_t slots = 2 * kAlign + 16 * shape.signals + 8 * shape.barriers;
    const size_t inbox_bytes =
        std::max(shape.mailbox_offset(shape.channels), shape.ring_offset(shape.channels));
    std::vector<char*> inboxes(size * size);
    for (char*& inbox : inboxes) inbox = memory.zeroed(inbox_bytes);

    for (int r = 0; r < size; ++r) {
      std::vector<PeerEntry> peers;
      std::vector<int32_t> ranks;
      for (int p = 0; p < size; ++p) {
        char *inbox = inboxes[r * size + p], *theirs = inboxes[p * size + r];
        char* state = memory.zeroed(slots + shape.channels * sizeof(ChannelState));
        if (p == r || (p < mapped && r < mapped)) {
          const auto type = p == r ? multipeer::Type::self : multipeer::Type::nvl;
          peers.push_back(
              {inbox, theirs, state, static_cast<int32_t>(ranks.size()), type, true, false, false});
          ranks.push_back(p);
          continue;
        }
        Remote remote{};
        remote.queues = upload<Queue>({new_queue(0), new_queue(1), new_queue(0)});
        remote.marks = upload(std::vector<FlushMarks>(remote.queue_count = 3));
        remote.promises = promises;
        remote.inbox.remote = address_of(theirs);
        memory.write(state + kRemoteOffset, &remote, sizeof(remote));
        peers.push_back({inbox, memory.zeroed(3 * kAlign), state, -1, multipeer::Type::ibgda, false,
                         true, false});
      }
      HandleData& h = handles_[r];
      h.version = kVersion;
      h.channels = shape.channels;
      h.signals = shape.signals;
      h.barriers = shape.barriers;
      h.rank = r;
      h.size = h.world_size = size;
      h.nvl_rank = peers[r].nvl_rank;
      h.nvl_size = ranks.size();
      h.staging_bytes = shape.staging_bytes;
      h.timeout_ns = 20'000'000'000;
      h.peers = upload(peers);
      h.queued_peers = mapped < size ? h.peers : nullptr;
      h.nvl_ranks = upload(ranks);
      RankState state{};
      state.host_page = reinterpret_cast<HostPage*>(memory.zeroed(sizeof(HostPage)));
      char* around = memory.zeroed(2 * kStateBlockBytes);
      h.state = transport_state(reinterpret_cast<RankState*>(around + kStateBlockBytes));
      memory.write(h.state, &state, sizeof(state));
    }
  }

  multipeer::Handle handle(int rank) const { return as<multipeer::Handle>(handles_[rank]); }

  const std::vector<multipeer::detail::Queue>& queues() const { return queues_; }

  // One for each rank.
  std::vector<multipeer::Window> window(size_t bytes) {
    std::vector<multipeer::detail::Part> parts(size_);
    for (auto& part : parts) {
      part.region.remote = address_of(part.mapped = memory_.zeroed(bytes));
      part.bytes = bytes;
    }
    std::vector<multipeer::Window> windows;
    for (int r = 0; r < size_; ++r) {
      windows.push_back(as<multipeer::Window>(multipeer::detail::WindowData{
          parts[r].mapped, bytes, upload(parts), handles_[r].state, 0, nullptr, nullptr, 0, 0}));
    }
    return windows;
  }

 private:
  static uint64_t address_of(const void* p) { return reinterpret_cast<uint64_t>(p); }

  // As shallow as may be, so that it is often full.
  multipeer::detail::Queue new_queue(uint32_t rail) {
    multipeer::detail::Queue q{};
    q.depth = q.completion_depth = 16;
    q.number = queues_.size();
    q.rail = rail;
    q.slot_bytes = multipeer::detail::kMinPageBytes;
    q.slots = memory_.zeroed((multipeer::detail::kSendSlots + 1) * q.slot_bytes);
    q.ring = reinterpret_cast<multipeer::detail::Vector*>(memory_.zeroed(64 * q.depth));
    q.completions = upload(std::vector<uint64_t>(8 * q.depth, ~uint64_t{0}));
    q.record = reinterpret_cast<uint32_t*>(memory_.zeroed(8));
    q.completion_record = reinterpret_cast<uint32_t*>(memory_.zeroed(8));
    return queues_.emplace_back(q);
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    char* copy = memory_.zeroed(values.size() * sizeof(T));
    memory_.write(copy, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(copy);
  }

  template <class T, class Data>
  static T as(const Data& data) {
    T object;
    std::memcpy(static_cast<void*>(&object), &data, sizeof(T));
    return object;
  }

  Memory& memory_;
  int size_;
  std::vector<multipeer::detail::HandleData> handles_;
  std::vector<multipeer::detail::Queue> queues_;
};
