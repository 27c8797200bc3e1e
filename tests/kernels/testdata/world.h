// Ranks in one address space, wired as a transport would wire them, for programs without Go.
#pragma once

#include <cstring>
#include <multipeer/device.cuh>
#include <vector>

// `Memory` has `char* zeroed(size_t)`, which it frees in time, and `write(to, from, bytes)`.
template <class Memory>
class World {
 public:
  World(Memory& memory, int size, multipeer::detail::Shape shape)
      : memory_(memory), size_(size), handles_(size) {
    using namespace multipeer::detail;
    const size_t slots = 2 * kAlign + 16 * shape.signals + 4 * shape.barriers;
    std::vector<char*> inboxes(size * size);
    for (char*& inbox : inboxes) {
      inbox = memory.zeroed(slots + shape.channels * (sizeof(Mailbox) + shape.staging_bytes));
    }
    std::vector<int32_t> ranks(size);
    for (int r = 0; r < size; ++r) ranks[r] = r;

    for (int r = 0; r < size; ++r) {
      std::vector<PeerEntry> peers;
      for (int p = 0; p < size; ++p) {
        peers.push_back({inboxes[r * size + p], inboxes[p * size + r],
                         memory.zeroed(slots + shape.channels * sizeof(ChannelState)), p,
                         p == r ? multipeer::Type::self : multipeer::Type::nvl, true, false});
      }
      HandleData& h = handles_[r];
      h.version = kVersion;
      h.channels = shape.channels;
      h.signals = shape.signals;
      h.barriers = shape.barriers;
      h.rank = h.nvl_rank = r;
      h.size = h.nvl_size = size;
      h.staging_bytes = shape.staging_bytes;
      h.timeout_ns = 20'000'000'000;
      h.peers = upload(peers);
      h.nvl_ranks = upload(ranks);
      h.state = upload<RankState>({{reinterpret_cast<HostPage*>(memory.zeroed(4096)), 0}});
    }
  }

  multipeer::Handle handle(int rank) const { return as<multipeer::Handle>(handles_[rank]); }

  // One for each rank.
  std::vector<multipeer::Window> window(size_t bytes) {
    std::vector<multipeer::detail::Part> parts(size_);
    for (auto& part : parts) part.mapped = memory_.zeroed(bytes);
    std::vector<multipeer::Window> windows;
    for (int r = 0; r < size_; ++r) {
      windows.push_back(as<multipeer::Window>(
          multipeer::detail::WindowData{parts[r].mapped, bytes, upload(parts), handles_[r].state}));
    }
    return windows;
  }

 private:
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
};
