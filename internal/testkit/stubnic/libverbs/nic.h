// The thread that plays a host's NICs. It keeps only the order that a fabric with adaptive routing
// does: a read or an atomic follows the queue pair's earlier requests, and a fenced request follows
// its earlier reads and atomics.
#pragma once

#include <algorithm>
#include <utility>

#include "events.h"
#include "held.h"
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
                      (!address.is_global || gid == to.gid) && from.nic->is_linked() &&
                      to.nic->is_linked();
  const bool accepted = (to.state == IBV_QPS_RTR || to.state == IBV_QPS_RTS) &&
                        to.attr.dest_qp_num == from.qp_num && to.attr.rq_psn == from.attr.sq_psn &&
                        to.attr.pkey_index == from.attr.pkey_index &&
                        to.enhancements == from.enhancements;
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
  if (w.does_nothing) return IBV_WC_SUCCESS;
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

// A write is complete once its source is read. A NIC's read of memory cannot pass its own writes to
// that memory, so this also shows the results that it has fetched.
inline void write(Qp& qp, const Nic& target, const Work& w) {
  std::string bytes = w.data;
  if (bytes.empty()) {
    land([&](const Held& h) { return h.sender == 0 && world->regions.at(h.key)->pd == qp.pd; });
    bytes.assign(reinterpret_cast<const char*>(w.local.addr), w.local.length);
  }
  if (target.has("corrupting")) bytes.back() ^= 0x10;
  hold(qp, {&target,
            w.key,
            qp.qp_num,
            w.serial,
            reinterpret_cast<char*>(w.remote),
            std::move(bytes),
            {}});
}

// Returns the word's old value. As on hardware, it undoes what a kernel stores to any of the eight
// bytes between its read and its write.
inline std::string apply_atomic(Qp& qp, const Nic& target, const Work& w) {
  const auto order = [&](uint64_t v) {
    return target.has("big-endian atomics") ? __builtin_bswap64(v) : v;
  };
  const auto text = [](uint64_t v) { return std::string(reinterpret_cast<char*>(&v), sizeof v); };
  char* word = reinterpret_cast<char*>(w.remote);
  const bool reorders = target.has("behind a reordering GPU");
  if (reorders) {
    land([&](const Held& h) {
      return h.writer == &target && h.to < word + 8 && word < h.to + h.bytes.size();
    });
  }
  const uint64_t old = order(__atomic_load_n(reinterpret_cast<uint64_t*>(word), __ATOMIC_ACQUIRE));
  const bool adds = w.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  if (target.has("slow atomics")) usleep(300);
  if (adds || old == w.compare) {
    const std::string changed = text(order(adds ? old + w.operand : w.operand));
    reorders ? hold(qp, {&target, w.key, qp.qp_num, w.serial, word, changed, {}})
             : show(word, changed);
  }
  return text(old);
}

// Carries out a read or an atomic. A GPU that reorders shows earlier writes only for a read.
// A read by the memory's own host follows all that this NIC has written, for any queue pair.
inline void fetch(Qp& qp, const Nic& target, const Work& w) {
  if (qp.attr.dest_qp_num == qp.qp_num && !is_atomic(w))
    land([&](const Held& h) { return h.writer == &target; });
  if (!is_atomic(w) || !target.has("behind a reordering GPU"))
    land([&](const Held& h) { return h.sender == qp.qp_num && h.serial < w.serial; });
  std::string result = is_atomic(w)
                           ? apply_atomic(qp, target, w)
                           : std::string(reinterpret_cast<const char*>(w.remote), w.local.length);
  char* local = reinterpret_cast<char*>(w.local.addr);
  if (!qp.nic->has("late results") && !qp.nic->has("behind a reordering GPU"))
    return show(local, result);
  hold(qp, {qp.nic, w.local.lkey, 0, w.serial, local, std::move(result), {}});
}

inline void complete(Qp& qp, const Work& w, ibv_wc_status status) {
  Cq& cq = *static_cast<Cq*>(qp.send_cq);
  if (qp.direct) return write_completion(cq, w.id, status);
  rule(cq.waiting.size() < cq.depth, "the completion queue has overrun");
  Completion& c = cq.waiting.emplace_back();
  c.wr_id = w.id, c.status = status, c.qp_num = qp.qp_num, c.covers = w.serial + 1;
}

// Reads and atomics wait in `under_way` for as long as they may, so that later writes pass them.
inline void serve(Qp& qp) {
  if (qp.direct) answer_doorbell(qp);
  if (qp.queue.empty() || qp.nic->has("stalled") || qp.nic->has("crashed")) return;
  const Qp* peer = destination(qp);
  std::vector<Work> under_way;
  const auto finish = [&] {
    for (const Work& w : std::exchange(under_way, {})) {
      if (w.opcode != IBV_WR_RDMA_WRITE) fetch(qp, *peer->nic, w);
      if (w.signalled) complete(qp, w, IBV_WC_SUCCESS);
    }
  };
  for (; !qp.queue.empty(); qp.queue.pop_front()) {
    Work& w = qp.queue.front();
    w.serial = qp.started++;
    const ibv_wc_status status = check(qp, peer, w);
    if (status || w.fenced || w.does_nothing) finish();
    if (status || w.does_nothing) {
      if (status) qp.state = IBV_QPS_ERR;
      complete(qp, w, status);
      continue;
    }
    if (is_atomic(w) && peer->nic->has("behind a reordering GPU") && !under_way.empty() &&
        under_way.back().opcode == IBV_WR_RDMA_READ) {
      record("broke an atomic does not wait for the read that flushes its GPU");
    }
    if (w.opcode == IBV_WR_RDMA_WRITE) write(qp, *peer->nic, w);
    const bool relaxed = world->regions.at(w.key)->is_relaxed();
    if (relaxed && is_atomic(w)) record("broke an atomic's outcome can pass earlier writes");
    qp.nic->sent++;
    qp.nic->relaxed += relaxed && w.data.empty() && world->regions.at(w.local.lkey)->is_relaxed();
    under_way.push_back(std::move(w));
  }
  finish();
}

// Returns whether bytes are held that will come due.
inline bool serve_all() {
  std::lock_guard lock(world->mutex);
  for (Qp* qp : host->pairs) {
    try {
      serve(*qp);
    } catch (Refusal) {
      qp->state = IBV_QPS_ERR;  // the broken rule is in the log
      qp->queue.clear();
    }
  }
  land([now = Clock::now()](const Held& h) { return h.due <= now; });
  return std::any_of(world->held.begin(), world->held.end(),
                     [](const Held& h) { return !h.writer->has("hoarding"); });
}

inline void run_nics() {
  for (bool holding = false; !host->unplugged; holding = serve_all()) {
    if (!holding) sem_wait(&host->work);
    usleep(20);  // lets requests and doorbells gather
    while (sem_trywait(&host->work) == 0) continue;
  }
}
