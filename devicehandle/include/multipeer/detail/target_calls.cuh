// A Target's calls in all cases but the one that is inlined: a network peer, a window that is not
// plain or is registered, an executor other than the GPUs, a bad argument, a failed rank, or a put
// to a peer that has closed.
//
// They take their arguments by reference, which keeps those in memory and out of the registers that
// the queue's functions need. All use channel 0.
#pragma once

#include <multipeer/detail/unregistered.cuh>
#include <multipeer/handle.cuh>

namespace multipeer::detail {

struct TargetData {
  Handle handle;
  WindowData window;
  int32_t rank;

  MULTIPEER_FN Link link() const { return Access::data(handle.peer(rank, nullptr)); }
};

// A put or get of `bytes`, whose local end is any memory.
struct Copy {
  Move::Way way;
  bool blocks;
  char* local;
  size_t offset, bytes;

  // If the copy leaves a request that still uses the local end, the leader learns its end here.
  Queue* queue = nullptr;
  uint64_t mark = 0;

  // Whether the local end will do, given the far end's address.
  MULTIPEER_FN bool suits(const char* far) const {
    const uint64_t gap = address(local) - address(far);
    return ((local != nullptr) | (bytes == 0)) & ((gap == 0) | ((gap >= bytes) & (-gap >= bytes)));
  }
};

// A put or get of single values. Strides count elements.
struct Elements {
  Move::Way way;
  uint32_t size;  // of each: 1, 2, 4, 8 or 16 bytes
  char* local;
  int64_t local_stride;
  size_t offset;
  int64_t stride;
  size_t count;

  MULTIPEER_FN bool is_aligned() const { return (offset & (least(size, 8u) - 1)) == 0; }

  // Whether all lie within a part of so many bytes. Nothing here can overflow.
  MULTIPEER_FN bool fit(size_t bytes) const {
    if (count == 0) return offset <= bytes;
    if (!fits(bytes, offset, size)) return false;
    const uint64_t step = stride < 0 ? -static_cast<uint64_t>(stride) : stride;
    const uint64_t steps = count - 1, room = (stride < 0 ? offset : bytes - offset - size) / size;
    if ((step | steps) >> 32 == 0) return step * steps <= room;
    return step == 0 ? steps >> 62 == 0 : steps <= room / step;  // no count is negative
  }
};

// Runs `body(link, part)` on a visit to the target's part, unless `check(link, part, bytes)`
// refuses, which gets the window's size there. It has a barrier before and after the body, which
// returns false if the rank has failed. It returns a refusal's code without refusing.
template <class Group, class Check, class Body>
MULTIPEER_FN Code on_part(const Group& group, const TargetData& t, const Check& check,
                          const Body& body) {
  Link link = t.link();
  Visit visit(t.window);
  if (const Code why = visit.begin(group, link); why != Code::ok) return why;
  const Part& part = visit.far.parts[link.watch.peer];
  Code code = (link.entry.queued ? part.region.remote != 0 : part.mapped != nullptr)
                  ? check(link, part, visit.far.bytes)
                  : Code::bad_window;
  if (code == Code::ok) {
    if (!link.entry.queued && group.is_leader()) check_registered_buffer(link, t.window);
    if (!group.all(link.watch.healthy()) || !group.all(body(link, part))) code = Code::aborted;
  }
  const Status ended = visit.end(group, link, code);
  return code == Code::aborted ? link.watch.failure() : ended.code();
}

// Leaves a put to a mapped peer that has closed for the next flush to report.
MULTIPEER_FN void note_if_lost(const Link& link, Move::Way way) {
  if (way == Move::kPut && !link.entry.queued && has_departed(link.entry.inbox))
    note_lost_put(ChannelData(link, 0));
}

// Carries out a copy through a queue. A local end in the window itself is registered already.
template <class Group>
MULTIPEER_FN bool copy_by_queue(const Group& group, const QueuePath& path, const WindowData& w,
                                const Part& part, Copy& c) {
  const bool puts = c.way == Move::kPut;
  if (puts && !group.all(!group.is_leader() || honour_fences(path))) return false;
  Transfer t{puts ? Opcode::write : Opcode::read,
             c.blocks,
             c.local,
             &part.region,
             &part.region,
             w.offset + c.offset,
             c.bytes};
  const bool inlined = puts && c.bytes <= kMaxInlineBytes;
  if (!inlined && !fits(w.bytes, address(c.local) - address(w.local), c.bytes))
    return transfer_by_slots(group, path, t);
  if (!group.is_leader()) return true;
  if (!post(path, t, {})) return false;
  if (!inlined && !c.blocks) c.queue = &path.queue(), c.mark = load_local(&path.marks().unflushed);
  return true;
}

template <class Group>
MULTIPEER_OUTLINE Code carry_out(Group group, const TargetData& t, Copy& c) {
  const auto check = [&](const Link& link, const Part& part, size_t bytes) {
    if (!fits(bytes, c.offset, c.bytes)) return Code::bad_window;
    const char* far = link.entry.queued ? c.local : part.mapped + t.window.offset + c.offset;
    return c.suits(far) ? Code::ok : Code::bad_argument;
  };
  const Code code = on_part(group, t, check, [&](const Link& link, const Part& part) {
    if (c.bytes == 0) return true;
    if (link.entry.queued) return copy_by_queue(group, link.queue_path(), t.window, part, c);
    char* far = part.mapped + t.window.offset + c.offset;
    const bool puts = c.way == Move::kPut;
    if (group.is_leader()) note_if_lost(link, c.way);
    copy_general(group, puts ? c.local : far, puts ? far : c.local, c.bytes);
    return true;
  });
  if (MULTIPEER_LIKELY(!is_refusal(code))) return code;
  const Link link = t.link();
  return refuse(link.watch, code,
                c.way == Move::kPut
                    ? "put of {} bytes from {x} to offset {} of a window of {} bytes at {peer}"
                    : "get of {} bytes to {x} from offset {} of a window of {} bytes at {peer}",
                c.bytes, address(c.local), c.offset, bytes_to_report(link, t.window));
}

// One access to an aligned value of a mapped part.
MULTIPEER_FN void store_value(char* p, uint64_t value, uint32_t bytes) {
  if (bytes == 1) store_after_fence(reinterpret_cast<uint8_t*>(p), static_cast<uint8_t>(value));
  if (bytes == 2) store_after_fence(reinterpret_cast<uint16_t*>(p), static_cast<uint16_t>(value));
  if (bytes == 4) store_after_fence(reinterpret_cast<uint32_t*>(p), static_cast<uint32_t>(value));
  if (bytes == 8) store_after_fence(reinterpret_cast<uint64_t*>(p), value);
}

MULTIPEER_FN uint64_t load_value(const char* p, uint32_t bytes) {
  return bytes == 1   ? load_before_fence(reinterpret_cast<const uint8_t*>(p))
         : bytes == 2 ? load_before_fence(reinterpret_cast<const uint16_t*>(p))
         : bytes == 4 ? load_before_fence(reinterpret_cast<const uint32_t*>(p))
                      : load_before_fence(reinterpret_cast<const uint64_t*>(p));
}

// Moves one value of up to 8 bytes between `local` and an offset in a part.
MULTIPEER_FN bool move_value(const Link& link, const Part& part, Move::Way way, char* local,
                             size_t offset, uint32_t bytes) {
  if (way == Move::kPut) {
    const uint64_t value = load_word(local, bytes);
    if (link.entry.queued)
      return write_value(link.queue_path(), &part.region, offset, value, bytes);
    store_value(part.mapped + offset, value, bytes);
    return true;
  }
  const Seen<uint64_t> seen = link.entry.queued
                                  ? read_value(link.queue_path(), &part.region, offset, bytes)
                                  : Seen<uint64_t>{load_value(part.mapped + offset, bytes), true};
  if (seen.ok) store_word(local, seen.value, bytes);
  return seen.ok;
}

// Each thread makes the requests for its own elements.
template <class Group>
MULTIPEER_OUTLINE Code carry_out(Group group, const TargetData& t, const Elements& e) {
  const auto check = [&](const Link&, const Part&, size_t bytes) {
    if (!e.is_aligned() || !e.fit(bytes)) return Code::bad_window;
    return e.local || e.count == 0 ? Code::ok : Code::bad_argument;
  };
  const Code code = on_part(group, t, check, [&](const Link& link, const Part& part) {
    if (link.entry.queued && e.way == Move::kPut && !Ordering::orders_values(link.queue_path()) &&
        !group.all(!group.is_leader() || honour_fences(link.queue_path())))
      return false;
    if (group.is_leader() && e.count != 0) note_if_lost(link, e.way);
    const uint32_t halves = e.size == 16;
    MULTIPEER_NO_UNROLL
    for (size_t n = group.rank(); n < e.count << halves; n += group.size()) {
      const size_t at = (n >> halves) * e.size, within = (n & halves) * 8;
      if (!move_value(link, part, e.way,
                      e.local + static_cast<int64_t>(at * e.local_stride + within),
                      t.window.offset + e.offset + at * e.stride + within, e.size >> halves))
        return false;
    }
    return true;
  });
  if (MULTIPEER_LIKELY(!is_refusal(code))) return code;
  const Link link = t.link();
  return refuse(link.watch, code,
                e.way == Move::kPut
                    ? "put of {} values of {} bytes, at a stride of {}, to offset {} "
                      "of a window of {} bytes at {peer}"
                    : "get of {} values of {} bytes, at a stride of {}, from offset "
                      "{} of a window of {} bytes at {peer}",
                e.count, e.size, e.stride, e.offset, bytes_to_report(link, t.window));
}

// An atomic, or the add of a signal, which follows all earlier calls whether or not a fence says
// so.
struct AtomicCall {
  enum Use { kFetches, kUpdates, kSignals } use;
  size_t offset;
  Atomic atomic;
  uint64_t old = 0;
};

// An atomic follows the earlier requests of its own queue by itself. So if the link's queue also
// leads to the executor, it needs no more, and one that fetches nothing need not be waited for.
//
// Any other atomic is done on return, which keeps it ahead of later calls and flushes. The calls
// that it must follow are flushed first if they took a queue. If they were stores, a fence of the
// GPU has released them before the instruction or the doorbell.
MULTIPEER_OUTLINE Code carry_out(const TargetData& t, AtomicCall& call) {
  const Link link = t.link();
  const Atomic& a = call.atomic;
  const WindowData& w = t.window;
  bool ok = true;
  if (link.status == Code::ok && link.entry.queued && link.watch.healthy()) {
    const QueuePath path = link.queue_path();
    const Link executor = executor_of(link);
    const bool valid =
        holds_plainly(w, link.watch.rank, call.offset, a.bytes) && call.offset % a.bytes == 0;
    const Region* region = valid ? &w.parts[link.watch.peer].atomic_region : nullptr;
    if (!valid || !executor.entry.queued || region->remote == 0 ||
        &executor.queue_path().queue() != &path.queue()) {
      const auto flush = [&] { return start_flush(path) && finish_flush(path); };
      ok = call.use == AtomicCall::kSignals ? flush() : honour_fences(path, kFlushedOffset, flush);
    } else if (call.use != AtomicCall::kFetches && a.is_one_request(path)) {
      const Address word{region->remote + w.offset + call.offset, region->keys[0].remote};
      if (link.watch.healthy() && post_atomic(path, word, a)) return Code::ok;
      ok = false;
    }
  } else if (call.use == AtomicCall::kSignals) {
    fence();
  }
  const Code code = ok ? apply_atomic(link, w, call.offset, a, call.old) : link.watch.failure();
  if (MULTIPEER_LIKELY(!is_refusal(code))) return code;
  return refuse_atomic(link, code, "atomic at offset {} of a window of {} bytes at {peer}", w,
                       call.offset);
}

// Sets a flag behind all earlier calls, from one thread.
MULTIPEER_OUTLINE Code set_in_order(const TargetData& t, size_t offset, uint64_t value) {
  const auto check = [&](const Link&, const Part&, size_t bytes) {
    return offset % 8 == 0 && fits(bytes, offset, 8) ? Code::ok : Code::bad_window;
  };
  const Code code = on_part(Thread(), t, check, [&](const Link& link, const Part& part) {
    const size_t at = t.window.offset + offset;
    if (link.entry.queued) return post(link.queue_path(), {}, {&part.region, at, value, false});
    store_release(reinterpret_cast<uint64_t*>(part.mapped + at), value);
    return true;
  });
  if (MULTIPEER_LIKELY(!is_refusal(code))) return code;
  const Link link = t.link();
  return refuse(link.watch, code, "signal at offset {} of a window of {} bytes at {peer}", offset,
                bytes_to_report(link, t.window));
}

// Returns the leader's code to all threads of a group.
template <class Group>
MULTIPEER_FN Code code_of_leader(const Group& group, Code mine) {
  if (MULTIPEER_LIKELY(group.all(mine == Code::ok))) return Code::ok;
  static_assert(static_cast<uint32_t>(Code::withdrawn) < 32, "five votes carry a code");
  return static_cast<Code>(from_leader(group, static_cast<uint32_t>(mine), 32));
}

// Makes a put, unless it has no bytes, and then changes a flag. Only then does it wait until the
// source is free, which would else delay the flag by a trip to the consumer.
template <class Group>
MULTIPEER_OUTLINE Code put_and_signal(Group group, const TargetData& t, Copy& c, size_t offset,
                                      bool adds, uint64_t value) {
  const size_t there = t.handle.peer(t.rank).size(Access::make<Window>(t.window));
  if (c.bytes != 0 && offset % 8 == 0 && fits(there, offset, 8)) {  // or the flag is refused below
    if (const Code code = carry_out(group, t, c); code != Code::ok) return code;
  } else {
    group.sync();
  }
  Code code = Code::ok;
  if (group.is_leader()) {
    AtomicCall add{AtomicCall::kSignals, offset, {Atomic::kAdd, value, 0}};
    code = adds ? carry_out(t, add) : set_in_order(t, offset, value);
    const Watch watch = t.link().watch;
    if (c.queue && !await_completion(watch, c.queue, c.mark)) code = watch.failure();
  }
  return code_of_leader(group, code);
}

}  // namespace multipeer::detail
