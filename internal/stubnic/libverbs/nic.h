// The thread that plays a host's NICs: it carries requests out, in order, some time after they
// came.
#pragma once

#include <algorithm>

#include "ring.h"

constexpr uint16_t kPartitions[] = {0xffff, 0x8012, 0x0034};

// Returns the queue pair that a queue pair's packets reach, or null if they are lost.
inline Qp* destination(const Qp& from) {
  const auto found = world->pairs.find(from.attr.dest_qp_num);
  if (found == world->pairs.end()) return nullptr;
  Qp& to = *found->second;
  const ibv_ah_attr& address = from.attr.ah_attr;
  const std::string gid(reinterpret_cast<const char*>(address.grh.dgid.raw), sizeof(ibv_gid));
  const bool routed = from.nic->ethernet == to.nic->ethernet &&
                      (from.nic->ethernet || address.dlid == to.nic->lid) &&
                      (!address.is_global || gid == to.gid) && !from.nic->has("cut off") &&
                      !to.nic->has("cut off");
  const bool accepted = (to.state == IBV_QPS_RTR || to.state == IBV_QPS_RTS) &&
                        to.attr.dest_qp_num == from.qp_num && to.attr.rq_psn == from.attr.sq_psn &&
                        to.attr.pkey_index == from.attr.pkey_index;
  return routed && accepted ? &to : nullptr;
}

inline bool covers(const Qp& qp, uint32_t key, bool remote, uint64_t address, uint32_t length,
                   unsigned access) {
  const auto found = world->regions.find(key);
  if (found == world->regions.end()) return false;
  const Mr& mr = *found->second;
  return mr.pd == qp.pd && key == (remote ? mr.rkey : mr.lkey) && (mr.access & access) == access &&
         length <= mr.length && address - reinterpret_cast<uint64_t>(mr.addr) <= mr.length - length;
}

inline bool is_atomic(const Work& w) {
  return w.opcode != IBV_WR_RDMA_WRITE && w.opcode != IBV_WR_RDMA_READ;
}

inline ibv_wc_status check(const Qp& qp, const Qp* peer, const Work& w) {
  const bool writes = w.opcode == IBV_WR_RDMA_WRITE;
  const unsigned access = writes         ? IBV_ACCESS_REMOTE_WRITE
                          : is_atomic(w) ? IBV_ACCESS_REMOTE_ATOMIC
                                         : IBV_ACCESS_REMOTE_READ;
  if (qp.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
  if (w.local.length > qp.nic->max_message() || (is_atomic(w) && w.local.length != 8))
    return IBV_WC_LOC_LEN_ERR;
  if (w.data.empty() && !covers(qp, w.local.lkey, false, w.local.addr, w.local.length,
                                writes ? 0 : IBV_ACCESS_LOCAL_WRITE)) {
    return IBV_WC_LOC_PROT_ERR;
  }
  if (!peer) return IBV_WC_RETRY_EXC_ERR;
  if (peer->attr.path_mtu != qp.attr.path_mtu ||
      peer->attr.max_dest_rd_atomic < qp.attr.max_rd_atomic ||
      !(peer->attr.qp_access_flags & access) || (is_atomic(w) && w.remote % 8)) {
    return IBV_WC_REM_INV_REQ_ERR;
  }
  return covers(*peer, w.key, true, w.remote, w.local.length, access) ? IBV_WC_SUCCESS
                                                                      : IBV_WC_REM_ACCESS_ERR;
}

// On a GPU that reorders, data is visible only after a read, which a later request awaits only if
// it is fenced. A write of a few words, as in a trial, is no flag's data.
inline void check_flush(Qp& qp, const Work& w) {
  if (w.fenced && qp.writes == Qp::kFlushing) qp.writes = Qp::kVisible;
  if (is_atomic(w) || !w.data.empty()) {
    if (qp.writes != Qp::kVisible) record("broke a flag may overtake its data");
  } else if (w.opcode == IBV_WR_RDMA_WRITE && w.local.length > 64) {
    qp.writes = Qp::kUnflushed;
  } else if (w.opcode == IBV_WR_RDMA_READ && qp.writes == Qp::kUnflushed) {
    qp.writes = Qp::kFlushing;
  }
}

template <class Word>
bool store_word(char* to, const std::string& data) {
  Word word;
  if (data.size() != sizeof word || reinterpret_cast<uintptr_t>(to) % sizeof word) return false;
  memcpy(&word, data.data(), sizeof word);
  __atomic_store_n(reinterpret_cast<Word*>(to), word, __ATOMIC_RELEASE);
  return true;
}

inline void carry_out(const Nic& target, const Work& w) {
  char *local = reinterpret_cast<char*>(w.local.addr), *remote = reinterpret_cast<char*>(w.remote);
  if (is_atomic(w)) {
    // Not atomic with a kernel's own atomics, as on hardware.
    auto order = [&](uint64_t v) {
      return target.has("big-endian atomics") ? __builtin_bswap64(v) : v;
    };
    auto* word = reinterpret_cast<uint64_t*>(remote);
    const uint64_t old = order(__atomic_load_n(word, __ATOMIC_ACQUIRE));
    const bool adds = w.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (adds || old == w.compare)
      __atomic_store_n(word, order(adds ? old + w.operand : w.operand), __ATOMIC_RELEASE);
    memcpy(local, &old, sizeof old);
  } else if (w.opcode == IBV_WR_RDMA_READ) {
    memmove(local, remote, w.local.length);
  } else if (!store_word<uint32_t>(remote, w.data) && !store_word<uint64_t>(remote, w.data)) {
    memmove(remote, w.data.empty() ? local : w.data.data(), w.local.length);
    if (target.has("corrupting")) remote[w.local.length - 1] ^= 0x10;
  }
  std::atomic_thread_fence(std::memory_order_release);
}

inline void complete(Qp& qp, const Work& w, ibv_wc_status status) {
  Cq& cq = *static_cast<Cq*>(qp.send_cq);
  if (qp.direct) return write_completion(cq, w.id, status);
  rule(cq.waiting.size() < cq.depth, "the completion queue has overrun");
  Completion& c = cq.waiting.emplace_back();
  c.wr_id = w.id, c.status = status, c.qp_num = qp.qp_num, c.covers = qp.executed;
}

inline void serve(Qp& qp) {
  if (qp.direct) answer_doorbell(qp);
  while (!qp.queue.empty() && !qp.nic->has("stalled")) {
    const Work w = std::move(qp.queue.front());
    qp.queue.pop_front();
    const Qp* peer = destination(qp);
    const ibv_wc_status status = check(qp, peer, w);
    if (status) {
      qp.state = IBV_QPS_ERR;
    } else {
      if (peer->nic->has("behind a reordering GPU")) check_flush(qp, w);
      carry_out(*peer->nic, w);
      qp.nic->sent++;
    }
    qp.executed++;
    if (status || w.signalled) complete(qp, w, status);
  }
}

inline void run_nics() {
  while (!host->unplugged) {
    sem_wait(&host->work);
    usleep(20);  // lets the store that faulted run before its page is closed again
    while (sem_trywait(&host->work) == 0) continue;
    std::lock_guard lock(world->mutex);
    for (Qp* qp : host->pairs) rearm(qp->doorbell);
    for (Qp* qp : host->pairs) {
      try {
        serve(*qp);
      } catch (Refusal) {
        qp->state = IBV_QPS_ERR;  // the broken rule is in the log
      }
    }
  }
}
