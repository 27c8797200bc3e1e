// The handle: a kernel's way to every peer.
#pragma once

#include <multipeer/detail/barrier.cuh>
#include <multipeer/peer.cuh>

namespace multipeer {

// Made by the transport's DeviceHandle, and passed to a kernel by value.
class Handle {
 public:
  // bad_version if the kernel's headers do not match the library; else the rank's failure, if any.
  MULTIPEER_FN Status status() const {
    return usable() ? watch(rank()).state() : Code::bad_version;
  }

  MULTIPEER_FN int rank() const { return data_.rank; }
  MULTIPEER_FN int size() const { return data_.size; }

  // The NVL set is this rank and its mapped peers, numbered by ascending global rank.
  MULTIPEER_FN int nvl_rank() const { return data_.nvl_rank; }
  MULTIPEER_FN int nvl_size() const { return data_.nvl_size; }

  // Translations between the two numberings. Both give -1 for a rank outside the set.
  MULTIPEER_FN int to_nvl(int rank) const { return has(rank) ? data_.peers[rank].nvl_rank : -1; }
  MULTIPEER_FN int to_global(int nvl_rank) const {
    return usable() && nvl_rank >= 0 && nvl_rank < nvl_size() ? data_.nvl_ranks[nvl_rank] : -1;
  }

  // Type::none for a rank outside the job.
  MULTIPEER_FN Type type(int rank) const { return has(rank) ? data_.peers[rank].type : Type::none; }

  // How many there are for each peer.
  MULTIPEER_FN uint32_t channels() const { return data_.channels; }
  MULTIPEER_FN uint32_t signals() const { return data_.signals; }
  MULTIPEER_FN uint32_t barriers() const { return data_.barriers; }

  // The longest send that returns with no receiver, on a channel with no message unread.
  MULTIPEER_FN size_t buffered_bytes() const { return data_.staging_bytes - shape().staging_lag(); }

  // The same handle with another deadline for each wait.
  MULTIPEER_FN Handle within(uint64_t timeout_ns) const {
    Handle handle = *this;
    handle.data_.timeout_ns = timeout_ns;
    return handle;
  }

  // Any rank, this one included. A bad rank shows in the status of the peer and of its calls.
  MULTIPEER_FN Peer peer(int rank) const { return detail::Access::make<Peer>(link(rank)); }

  // A peer that is known to be mapped: this rank or one of its NVL set. Any other is unconnected.
  // Its calls are built without the code for queues.
  MULTIPEER_FN Peer nvl(int rank) const {
    detail::Link mapped = link(rank);
    if (mapped.status == Code::ok && mapped.entry.queued) mapped.status = Code::unconnected;
    mapped.entry.queued = false;
    return detail::Access::make<Peer>(mapped);
  }

  // A peer through its queue, whether a NIC or a proxy serves it. For a mapped peer this is a
  // second path, with channels and signals of its own, and is unconnected unless the host asked for
  // it.
  MULTIPEER_FN Peer ibgda(int rank) const {
    detail::Link queued = unconnected(rank);
    if (has(rank) && data_.queued_peers)
      connect(queued, detail::read_queued_entry(&data_.queued_peers[rank]));
    queued.entry.queued = true;
    return detail::Access::make<Peer>(queued);
  }

  // Peer::flush for all peers.
  template <class Group>
  MULTIPEER_FN Status flush(const Group& group) const {
    return usable() ? detail::flush_all(group, watch(rank()), data_) : Code::bad_version;
  }

  // Returns when one group of every rank has called it with this id. All that those groups did
  // before, their puts on every channel included, is then visible to each of them.
  template <class Group>
  MULTIPEER_FN Status barrier(const Group& group, uint32_t id = 0) const {
    if (!usable()) return Code::bad_version;
    if (id >= barriers()) return Code::bad_barrier;
    return detail::barrier(group, watch(rank()), data_, id, size(), [&](int i) { return link(i); });
  }

 private:
  friend struct detail::Access;

  MULTIPEER_FN bool usable() const { return data_.version == detail::kVersion; }
  MULTIPEER_FN bool has(int rank) const { return usable() && rank >= 0 && rank < size(); }

  MULTIPEER_FN detail::Shape shape() const {
    return {data_.channels, data_.signals, data_.barriers, data_.staging_bytes};
  }
  MULTIPEER_FN detail::Watch watch(int peer) const { return {data_.state, data_.timeout_ns, peer}; }

  MULTIPEER_FN detail::Link unconnected(int rank) const {
    const Code status = has(rank)  ? Code::unconnected
                        : usable() ? Code::bad_rank
                                   : Code::bad_version;
    return {status, watch(rank), shape(), {}};
  }

  MULTIPEER_FN static void connect(detail::Link& link, const detail::PeerEntry& entry) {
    link.entry = entry;
    if (entry.inbox) link.status = Code::ok;
  }

  MULTIPEER_FN detail::Link link(int rank) const {
    detail::Link link = unconnected(rank);
    if (!has(rank)) return link;
    const detail::PeerEntry entry = *detail::in_global(&data_.peers[rank]);
    connect(link, entry.nvl_rank >= 0 ? entry : detail::read_queued_entry(&data_.peers[rank]));
    return link;
  }

  detail::HandleData data_;
};

static_assert(sizeof(Handle) == 64 && sizeof(Window) == 32, "the host passes these by value");

}  // namespace multipeer
