// What a dispatch and a combine share: their checks, and how their blocks wait for other ranks.
//
// Block i has two flags at block i of every mate, to which it stores the call's epoch with release
// order. "Ready" says that the rank's earlier kernels have ended, so its window may be written or
// read. "Done" says that the block has finished doing so with the mate's. A kernel ends only when
// all its blocks have, so it has then heard from all blocks of all mates.
//
// If there is only one domain, all blocks share one "ready", because fences slow each other down.
// Any block can say it: each starts its work after the whole of the earlier kernels.
//
// A rank that fails goes on to change its window. So it first clears its flags, and a block that
// has read a mate's rows looks afterwards at a flag that is its own.
//
// Block 0 also meets all members in a call on lane 0, in which they compare their calls. No block
// succeeds without that, or its rows could replace the NaN that block 0 leaves if they differ.
#pragma once

#include "experts.cuh"

namespace multipeer::collective::experts {

enum Flag : uint32_t { kReady, kDone };

// The parts of a box. A call that routes ships its choices last, and any other only records.
enum Cargo : uint32_t { kRecords, kChoices };

// An all-gather in place on lane 0. It has only the code for several domains, unlike a Lane's.
MULTIPEER_OUTLINE bool gather_across(const detail::Workspace& w, detail::Share share, Place all,
                                     size_t bytes) {
  detail::Job job{Kind::all_gather, all, all + w.team.rank() * bytes, bytes, bytes};
  job.algorithm = detail::Algorithm::one_step;
  const auto body = [&](detail::Call<Block>& call) {
    return detail::across_domains<detail::NoType>(call, job);
  };
  return static_cast<bool>(
      detail::run(this_block(), w, 0, share, share.whole, body, [] { return detail::Output{}; }));
}

// Unless it says otherwise, all threads of the block call a method that returns bool, and get the
// same answer. It is false only if the transport has failed.
template <bool kAcross>
class Exchange {
 public:
  MULTIPEER_FN Exchange(const Communicator& c, const Layer& l, const Request& r, Kind kind)
      : comm(c), layer(l), request(r), parts{l, r.route}, kind_(kind), progress_(*own_progress()) {
    if (!routes()) route = *in_global(r.route);
    progress_.epoch += r.has(kSends);
    for_each(0, smaller<uint32_t>(c.team().size(), NearMembers::kCount), [&](uint32_t i) {
      stream::block_object<NearMembers>().members[i] = l.local<Member>(l.members)[i];
    });
  }

  // A send begins with this, so that the fence of "ready" overlaps with the kernel's first loads.
  // It takes the threads that for_mates does.
  MULTIPEER_FN static void release_early(const Communicator& c, const Request& r) {
    const Block all = this_block();
    if (r.has(kSends) && says_ready() && !releases_late(r) &&
        all.size() - 1 - all.rank() < base::Access::data(c).mates)
      base::release_fence();
  }

  const Block block;
  const Communicator& comm;
  const Layer& layer;
  const Request& request;
  const RouteParts parts;
  Route route = {};  // as it was before the call, unless the call routes

  MULTIPEER_FN uint64_t epoch() const { return progress_.epoch; }
  MULTIPEER_FN bool routes() const { return kind_ == Kind::dispatch && !request.has(kRouted); }
  MULTIPEER_FN base::Watch watch(int member) const {
    return workspace().watch(comm.team().to_world(member));
  }
  MULTIPEER_FN uint32_t half_of(uint32_t box) const { return 2 * box + epoch() % 2; }
  MULTIPEER_FN char* mate(uint32_t i) const {
    return kAcross ? layer.local<char*>(layer.mates)[i] : layer.member(i).base;
  }

  // For a wait on this rank's other blocks. It outlasts so many of theirs, which can name a peer.
  MULTIPEER_FN base::Watch own_watch(uint32_t waits = 1) const {
    base::Watch own = watch(comm.team().rank());
    const uint64_t times = waits + 1;
    own.timeout_ns =
        base::with_timeout(own.timeout_ns, times * smaller(own.timeout_ns, ~0ul / times));
    return own;
  }

  // Runs `work`, and `spoil(whole)` if the call fails after it has begun. `whole` is true in one
  // block, which answers for those that start too late to know of the call.
  template <class Work, class Spoil>
  MULTIPEER_FN void run(const Work& work, const Spoil& spoil) {
    const bool seems_healthy = workspace().watch(-1).healthy();
    if (seems_healthy && is_ready_at_once()) signal(kReady);
    const bool healthy = block.all(seems_healthy);
    if (MULTIPEER_LIKELY(healthy && is_in_order() && work())) return;
    const bool begun = healthy ? began_ : !request.has(kSends) && progress_.pending == pending();
    if (begun) {
      for_mates([&](uint32_t i) {
        base::store_relaxed(flag_at(i, kReady), uint64_t{0});
        base::store_relaxed(flag_at(i, kDone), uint64_t{0});
        base::fence();
        return true;
      });
      spoil(block.all(!block.is_leader() || base::claim(&common()->filled, 1)));
    }
    static_cast<void>(comm.team().status());
  }

  // Records the call for the next one. The store is made early, so that no fence waits for it.
  MULTIPEER_FN void note(Last last) const {
    if (!block.is_leader()) return;
    *own_progress() = {epoch(), request.has(kReceives) ? 0 : pending(),
                       request.has(kKeeps) ? progress_.last : last};
  }

  // "Done" follows a barrier. In a combine it also orders the block's loads before its next look at
  // a flag.
  MULTIPEER_FN void signal(Flag flag) const {
    if (flag == kReady && !says_ready()) return;
    for_mates([&](uint32_t i) {
      if (flag == kDone && kind_ == Kind::combine) {
        base::fence();
      } else if (flag == kDone || releases_late(request)) {
        base::release_fence();
      }
      base::store_after_fence(flag_at(i, flag), epoch());
      return true;
    });
  }

  // Returns the thread's vote, for a barrier.
  MULTIPEER_FN bool await(Flag flag, Crew crew = {}) const {
    const detail::Workspace& w = workspace();
    return for_mates(
        [&](uint32_t i) {
          uint64_t seen;
          return base::await_counter(w.watch(w.world(i)), base::Wait::flag, block.id(),
                                     layer.local<uint64_t>(flags_offset(flag)) + i, epoch(), seen);
        },
        crew);
  }

  // Returns true if no mate has failed since it was ready, so that all loads from it were valid.
  MULTIPEER_FN bool confirm() const {
    block.sync();
    base::fence();
    return block.all(await(kReady));
  }

  // Compares the members' calls. Across domains it also gathers `bytes` of each member's counts.
  // All blocks of a dispatch wait for it, because they go on to write to their mates. It returns
  // the thread's vote.
  MULTIPEER_FN bool meet(size_t bytes = 0) const {
    if (block.id() != 0) {
      const bool vote = kind_ != Kind::dispatch || await_meeting(block.size() - 1);
      return kAcross ? block.all(vote) : vote;
    }
    if constexpr (kAcross) {
      if (!gather_across(workspace(), share(), {layer.window, layer.rank_counts}, bytes))
        return false;
      if (block.is_leader()) base::release_local(&common()->met, epoch());
    } else if (block.rank() / 32 + 1 == base::block_warps()) {
      if (!compare_calls()) return false;
      // It publishes no data, so it needs no order.
      if (block.rank() + 1 == block.size()) base::store_relaxed(&common()->met, epoch());
    }
    return true;
  }

  // Has one thread wait until block 0 has found the calls the same. It returns the thread's vote.
  MULTIPEER_FN bool await_meeting(uint32_t thread) const {
    // Across domains block 0 may wait for one member after another.
    const uint32_t waits = kAcross ? comm.team().size() : 1;
    uint64_t seen;
    return block.id() == 0 || block.rank() != thread ||
           base::await_counter(own_watch(waits), base::Wait::flag, block.id(), &common()->met,
                               epoch(), seen);
  }

  // Once all blocks have filled their part of the boxes from `first` to `end`, the last of them
  // puts each into its pair, with `each` bytes for a token. Unless the batch `moves`, they are
  // empty.
  MULTIPEER_FN bool ship(Cargo cargo, uint32_t first, uint32_t end, size_t each, bool moves) const {
    if (block.id() < layer.spare_blocks) return true;
    block.sync();
    bool last = false;
    if (block.is_leader()) {
      base::release_fence();
      const uint64_t packed = base::fetch_add(common()->packed + cargo, 1) + 1;
      last = packed % (block.count() - layer.spare_blocks) == 0;
    }
    if (block.all(!last)) return true;
    bool ok = true;
    for_each(first, end, [&](uint32_t box) {
      ok = ok && put(cargo, box, moves ? parts.crossing()[box] : 0, each);
    });
    return block.all(ok);
  }

  // Waits for all that the call puts into a box, and gives the number of its tokens.
  MULTIPEER_FN bool await_box(uint32_t box, uint32_t& tokens) const {
    const uint64_t* word = layer.local<uint64_t>(layer.arrivals) + half_of(box);
    uint64_t seen;
    if (!block.all(!block.is_leader() ||
                   base::await_counter(watch(layer.link(box).member), base::Wait::flag, box, word,
                                       epoch() << 32, seen)))
      return false;
    tokens = static_cast<uint32_t>(base::load_local(word));
    return true;
  }

 private:
  MULTIPEER_FN const detail::Workspace& workspace() const { return base::Access::data(comm); }
  MULTIPEER_FN Common* common() const { return layer.local<Common>(layer.common); }
  MULTIPEER_FN Progress* own_progress() const {
    return layer.local<Progress>(layer.progress) + block.id();
  }
  MULTIPEER_FN uint32_t compared() const { return request.mode % kSends; }
  MULTIPEER_FN uint32_t pending() const { return static_cast<uint32_t>(kind_) << 8 | compared(); }

  // A GPU starts the blocks in order. So the last one also shows that the others have found room,
  // which let_next_kernel_start needs.
  MULTIPEER_FN static bool says_ready() {
    return kAcross || this_block().id() + 1 == this_block().count();
  }
  // The mates only read, and keep what they have read only if this rank passes its checks and says
  // "done". So they need not wait for those.
  MULTIPEER_FN bool is_ready_at_once() const {
    return !kAcross && kind_ == Kind::combine && request.has(kSends);
  }
  // In a call that routes, the last warp has time to spare.
  MULTIPEER_FN static bool releases_late(const Request& r) { return !kAcross && r.ids; }

  MULTIPEER_FN size_t flags_offset(Flag flag) const {
    const uint32_t owner = flag == kReady && !kAcross ? 0 : block.id();
    return layer.flags + (2 * owner + flag) * workspace().mates * sizeof(uint64_t);
  }
  MULTIPEER_FN uint64_t* flag_at(uint32_t i, Flag flag) const {
    // The members may not be in shared memory yet.
    char* const base = flag == kReady ? layer.local<char*>(layer.mates)[i] : mate(i);
    return reinterpret_cast<uint64_t*>(base + flags_offset(flag)) + workspace().index;
  }

  // The last threads take the mates, because the first ones have the most other work.
  template <class F>
  MULTIPEER_FN bool for_mates(const F& f, Crew crew = {}) const {
    MULTIPEER_NO_UNROLL
    for (uint32_t i = crew.size - 1 - block.rank(); i < workspace().mates; i += crew.size) {
      if (i != workspace().index && !f(i)) return false;
    }
    return true;
  }

  MULTIPEER_FN bool refuse(const char* text, uint32_t first = 0, uint32_t second = 0) const {
    base::refuse(workspace().watch(-1), Code::bad_argument, text, first, second);
    return false;
  }

  MULTIPEER_FN bool is_in_order() {
    if (progress_.pending != (request.has(kSends) ? 0 : pending()))
      return refuse(
          "a batch of experts was sent or received out of turn; follow each send with "
          "its receive, in graphs too");
    if (request.has(kSends) && !request.has(kKeeps)) {
      const bool dispatches = kind_ == Kind::dispatch, pairs = !(request.allowed & kUnpairedCalls);
      const uint32_t last = progress_.last;
      if (dispatches ? pairs && last == kDispatched
                     : last == kNothing || (pairs && last == kCombined)) {
        return detail::blame(
            comm.team(), comm.team().rank(),
            dispatches ? detail::Mistake::second_dispatch : detail::Mistake::no_dispatch);
      }
    }
    if (!routes() && route.identity != layer.identity)
      return refuse(
          "the experts were given a handle that holds no routing; give one that a "
          "dispatch of this layer has filled on this rank");
    if (!routes() && request.has(kCounted) && request.count != route.given)
      return refuse(
          "the experts were given {} rows and the routing of {} tokens; give a row for "
          "each token",
          request.count, route.given);
    if (!request.has(kSends)) note(static_cast<Last>(progress_.last));
    return began_ = true;
  }

  MULTIPEER_FN detail::Share share() const {
    const uint64_t serial = request.has(kKeeps) ? route.serial : 0;
    detail::Share all = detail::share_of(
        detail::Signature::of(kind_, layer.number, serial << 16 | layer.batch << 8 | compared()));
    all.lanes = 1;
    return all;
  }

  // One warp exchanges the headers with which every call of a lane begins.
  MULTIPEER_FN bool compare_calls() const {
    const Warp warp = this_warp();
    const detail::Share all = share();
    const auto body = [&](const detail::Call<Warp>& call) {
      const auto header = detail::header_of(call.signature());
      bool same = true;
      MULTIPEER_NO_UNROLL
      for (int i = warp.rank(); i < call.size; i += warp.size()) {
        if (i != call.rank) header.announce(call.slots(), i);
      }
      MULTIPEER_NO_UNROLL
      for (int i = warp.rank(); i < call.size && same; i += warp.size())
        same = i == call.rank || header.check(call.slots(), i) == detail::Entry::same;
      return warp.all(same);
    };
    return static_cast<bool>(
        detail::run(warp, workspace(), 0, all, all.whole, body, [] { return detail::Output{}; }));
  }

  MULTIPEER_FN bool put(Cargo cargo, uint32_t box, size_t tokens, size_t each) const {
    const Thread thread = this_thread();
    const Link to = layer.link(box);
    const Window& w = layer.window;
    const Channel channel = comm.team().peer(to.member).channel(box % comm.team().channels());
    const auto start = [&](uint32_t of) {
      return cargo == kRecords ? layer.records_of(half_of(of)) : layer.choices_of(half_of(of));
    };
    if (tokens != 0 && !channel.put_async(thread, w, start(to.box), w, start(box), tokens * each))
      return false;
    return (cargo == kRecords && routes()) ||
           channel.set_flag(thread, w, layer.arrivals + half_of(to.box) * sizeof(uint64_t),
                            epoch() << 32 | tokens);
  }

  const Kind kind_;
  Progress progress_;
  bool began_ = false;
};

}  // namespace multipeer::collective::experts
