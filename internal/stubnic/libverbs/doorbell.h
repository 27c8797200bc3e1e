// Doorbells, and the check that a record is written before its doorbell.
//
// A thread that polled would seldom look between two stores. So a page of registers is read-only
// while the NIC waits, and the store that rings faults first: the handler then sees the record
// exactly as it is when the doorbell is written.
#pragma once

#include <signal.h>

#include "state.h"

inline size_t slot_bytes() { return world->page / kSlotsPerPage; }

inline uint64_t* register_of(size_t doorbell) {
  return reinterpret_cast<uint64_t*>(world->registers + doorbell * slot_bytes());
}

inline mlx5_wqe_ctrl_seg as_control(uint64_t rung) {
  mlx5_wqe_ctrl_seg control = {};
  memcpy(&control, &rung, sizeof rung);
  return control;
}

// The count of requests that a doorbell tells of. It holds the start of the last request, or the
// count itself with no opcode.
inline uint16_t announced(uint64_t rung) {
  const uint32_t head = be32toh(as_control(rung).opmod_idx_opcode);
  return (head >> 8) + ((head & 0xff) != 0);
}

inline uint32_t posted(const __be32* record) {
  return be32toh(__atomic_load_n(record + MLX5_SND_DBR, __ATOMIC_ACQUIRE));
}

inline struct sigaction earlier_handler;

inline void on_fault(int signal, siginfo_t* info, void* context) {
  const size_t index = (static_cast<char*>(info->si_addr) - world->registers) / slot_bytes();
  if (index >= std::size(world->doorbells) || !world->doorbells[index].record) {
    return earlier_handler.sa_sigaction(signal, info, context);  // Go's
  }
  const int error = errno;
  Doorbell& doorbell = world->doorbells[index];
  if (posted(doorbell.record) == announced(*register_of(index))) doorbell.early = true;
  const size_t page = index / kSlotsPerPage;
  mprotect(world->registers + page * world->page, world->page, PROT_READ | PROT_WRITE);
  world->writable[page] = true;
  sem_post(doorbell.work);
  errno = error;
}

inline void trap_doorbells() {
  world->registers = map_pages(kDoorbellPages * world->page, PROT_READ);
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(SIGSEGV, &action, &earlier_handler);
}

// Makes the next store to a doorbell's page fault again.
inline void rearm(size_t doorbell) {
  const size_t page = doorbell / kSlotsPerPage;
  if (!world->writable[page].exchange(false)) return;
  mprotect(world->registers + page * world->page, world->page, PROT_READ);
}

inline __be32* new_record(Context& c) {
  const size_t slot = c.records++ % kSlotsPerPage;
  if (slot == 0) c.record_pages.push_back(map_pages(world->page));
  return reinterpret_cast<__be32*>(c.record_pages.back() + slot * slot_bytes());
}

inline size_t new_doorbell(Context& c, const __be32* record) {
  if (c.doorbells % kSlotsPerPage == 0) {
    size_t page = 0;
    while (world->pages_in_use.count(page)) page++;
    need(page < kDoorbellPages, ENOMEM);
    world->pages_in_use.insert(page);
    c.doorbell_pages.push_back(page);
  }
  const size_t index = c.doorbell_pages.back() * kSlotsPerPage + c.doorbells++ % kSlotsPerPage;
  rearm(index);
  world->doorbells[index].work = &host->work;
  world->doorbells[index].record = record;
  return index;
}

inline void free_pages(Context& c) {
  for (char* page : c.record_pages) munmap(page, world->page);
  for (size_t page : c.doorbell_pages) {
    rearm(page * kSlotsPerPage);
    madvise(world->registers + page * world->page, world->page, MADV_DONTNEED);
    world->pages_in_use.erase(page);
  }
}
