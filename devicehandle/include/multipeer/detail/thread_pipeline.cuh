// Carries out a route with the group's threads, at one barrier a step.
#pragma once

#include <multipeer/detail/route.cuh>

namespace multipeer::detail {

// In groups of at least this size the first warp copies nothing, so that the leader's fences and
// polls overlap with the other threads' copying.
constexpr unsigned kThreadsToSpareAWarp = 256;

// Returns to all threads whether it succeeded, after a barrier that follows all their accesses.
//
// While a step is being copied, the leader reports the previous step and polls once for the next.
// It waits only when every finished step has been reported, so this overlap cannot cause a
// deadlock.
template <class Group, class Route, class F>
MULTIPEER_FN bool run_with_threads(const Group& group, Route& route, size_t bytes, const F& f) {
  // Longer steps would only delay the receiver.
  constexpr uint32_t kLeastLimit = 32 * 1024;
  const bool overlaps = bytes > kStepBytes * group.size();
  const unsigned spared = overlaps && group.size() >= kThreadsToSpareAWarp ? 32 : 0;
  const Threads threads{group.rank() - spared, group.size() - spared};
  const uint32_t limit =
      kStepBytes * threads.size < kLeastLimit ? kLeastLimit : kStepBytes * threads.size;

  for (bool ready = false;;) {
    const Marks done = route.marks();
    if (!ready && group.is_leader()) {
      route.out.report_progress(done.out, true);
      route.in.report_progress(done.in, true);
    }
    if (route.finished()) return true;

    const Step step = route.peek(limit);
    if (!ready && !group.all(!group.is_leader() ||
                             (route.in.await(step.marks.in) && route.out.await(step.marks.out)))) {
      return false;
    }
    route.take(step);

    ready = !route.finished();
    if (group.is_leader()) {
      route.out.report_progress(done.out, false);
      route.in.report_progress(done.in, false);
      if (ready) {
        const Marks next = route.peek(limit).marks;
        ready = route.in.ready(next.in) && route.out.ready(next.out);
      }
    }
    if (group.rank() >= spared) {
      if (F::kIsIdentity || Route::kFunctorSeesSends || step.receives) {
        copy(threads, step.piece, f);
      } else {
        copy(threads, step.piece, Identity{});
      }
    }
    ready = group.all(ready);
  }
}

}  // namespace multipeer::detail
