// The kernels of the collectives of one domain.
#include "quick_packets.cuh"
#include "quick_within.cuh"
#include "uneven.cuh"

namespace multipeer::collective::stream {

// Asks for the memory that a call in one domain reads first, so that those loads overlap with that
// of the lane's counters. After a large call none of it is cached, and each would wait for the one
// before.
template <bool kPackets>
MULTIPEER_FN void fetch_ahead(const detail::Workspace& w, const Task& t) {
  const Block block = this_block();
  const size_t at = block.id() * t.share + 32 * block.rank();
  if (kPackets && t.root < 0 && 32 * block.rank() < t.share && at < t.bytes)
    base::prefetch(t.src.place().here() + at);
  const int mate = block.rank();
  if (mate >= w.mates) return;
  base::prefetch(w.bases() + mate);
  if (kPackets) return;
  if (const base::Part* parts = base::Access::data(t.dst.window).parts)
    base::prefetch(parts + w.world(mate));
  if (const base::Part* parts = base::Access::data(t.src.window).parts)
    base::prefetch(parts + w.world(mate));
}

MULTIPEER_STREAM_KERNEL(packets, Task) {
  const auto work = [&] {
    fetch_ahead<true>(base::Access::data(c), arg);
    run_task(base::Access::data(c), arg, [](const Call& call, const Job& job) {
      return detail::through_packets<AnyType>(call, job);
    });
  };
  guarded(c, lifetimes, turn, work, arg.dst.window, arg.src.window);
}

MULTIPEER_STREAM_KERNEL(within, Task) {
  const auto work = [&] {
    fetch_ahead<false>(base::Access::data(c), arg);
    run_task(base::Access::data(c), arg,
             [&](Call& call, const Job& job) { return run_large<false>(call, job, arg.scale); });
  };
  guarded(c, lifetimes, turn, work, arg.dst.window, arg.src.window);
}

MULTIPEER_QUICK_KERNELS(quick_packets)
MULTIPEER_QUICK_KERNELS(quick_within)

MULTIPEER_STREAM_KERNEL(uneven_within, Uneven) { run_uneven<false>(c, lifetimes, turn, arg); }

}  // namespace multipeer::collective::stream
