// Carries out a route with the bulk copy engine. The group's leader moves the data through a ring
// of stages in the caller's scratch shared memory.
#pragma once

#include <multipeer/detail/reporter.cuh>

namespace multipeer::detail {

#if MULTIPEER_BULK_COPY

class BulkPipeline {
 public:
  // Whether the engine can copy between buffers with these addresses, and is worth starting.
  template <class Group, class... Pointers>
  MULTIPEER_FN static bool suits(const Group& group, size_t bytes, Pointers... buffers) {
    return bytes > group.size() * size_t{kStepBytes} && bytes >= 4096 &&
           group.scratch_bytes() >= 8 * 1024 && bulk_stages_in(group.scratch()) &&
           ((buffers == nullptr || (address(buffers) % 16 == 0 && bulk_reaches(buffers))) && ...);
  }

  // The whole group calls this, after a barrier that orders its earlier accesses before the
  // engine's. Only the leader's result is meaningful.
  template <class Group, class Route>
  MULTIPEER_FN static bool run(const Group& group, Route& route) {
    BulkPipeline pipeline(group.scratch(), group.scratch_bytes());
    const bool has_reporting_thread = Route::kHasEnds && group.size() > Reporter::kReportingThread;
    Reporter reporter(has_reporting_thread ? &pipeline.control_->progress : nullptr, route.marks());
    if constexpr (Route::kHasEnds) {
      if (group.is_leader()) reporter.open();
      group.sync();
      if (group.rank() == Reporter::kReportingThread) reporter.report_until_closed(route);
    }
    return !group.is_leader() || pipeline.run_as_leader(route, reporter);
  }

 private:
  static constexpr uint32_t kStages = 6;
  static constexpr uint32_t kStoring = 2;  // stages being stored; the rest are being loaded
  static constexpr uint32_t kWriting = 3;  // steps whose stores may not have reached the peer

  struct Job {
    const char* src;
    char *dst, *also;
    uint32_t bytes;
    Marks marks;
  };

  // The start of the scratch memory. The stages follow it.
  struct alignas(kAlign) Control {
    uint64_t mbarriers[kStages];
    uint64_t progress;
    Job jobs[kStages];
    uint32_t out_marks[kWriting + 1];
  };

  MULTIPEER_FN BulkPipeline(char* scratch, uint32_t bytes)
      : control_(reinterpret_cast<Control*>(scratch + -address(scratch) % kAlign)),
        stage_bytes_(least<uint32_t>(
            32 * 1024, (bytes - kAlign - sizeof(Control)) / (kStages * kAlign) * kAlign)) {}

  MULTIPEER_FN char* stage(uint32_t step) const {
    return reinterpret_cast<char*>(control_ + 1) + step % kStages * stage_bytes_;
  }
  MULTIPEER_FN Job& job(uint32_t step) const { return control_->jobs[step % kStages]; }
  MULTIPEER_FN void await_load(uint32_t step) const {
    bulk_await_load(&control_->mbarriers[step % kStages], step / kStages);
  }

  template <class Route>
  MULTIPEER_FN bool run_as_leader(Route& route, Reporter& reporter) {
    for (uint64_t& mbarrier : control_->mbarriers) mbarrier_init(&mbarrier);
    bulk_fence();
    const bool ok = run_steps(route, reporter);
    reporter.close();
    // The loads of a failed transfer must land before the scratch memory goes back to the caller.
    while (stored_ != loaded_) await_load(stored_++);
    for (uint64_t& mbarrier : control_->mbarriers) mbarrier_invalidate(&mbarrier);
    return ok;
  }

  // A step needs its source data before its load, but room at the destination only before its
  // store. It frees its source as soon as the load has landed. So the pipeline ties up little of
  // either ring. Like run_with_threads, it waits for a peer only when every earlier step is done
  // and reported.
  template <class Route>
  MULTIPEER_FN bool run_steps(Route& route, Reporter& reporter) {
    Marks done = route.marks();
    uint32_t out_mark = route.out.mark();  // after the steps being stored
    uint32_t written = 0;                  // steps known to be written
    Marks fenced{route.in.known(), route.out.known()};
    for (;;) {
      while (!route.finished() && loaded_ - stored_ < kStages - kStoring) {
        const Step step = route.peek(stage_bytes_);
        if (!route.in.ready(step.marks.in)) break;
        fence_if_advanced(route.in, fenced.in);
        start_load(step);
        route.take(step);
      }

      const bool idle = loaded_ == stored_;
      if (idle || !route.out.ready(job(stored_).marks.out)) {
        bulk_await_stores<0>();
        written = stored_;
        done.out = out_mark;
        reporter.report(route, done, true);
        if (idle && route.finished()) return true;
        if (idle ? !route.in.await(route.peek(stage_bytes_).marks.in)
                 : !route.out.await(job(stored_).marks.out)) {
          return false;
        }
        continue;
      }

      fence_if_advanced(route.out, fenced.out);
      const Marks marks = start_store();
      out_mark = marks.out;
      done.in = marks.in;
      if constexpr (Route::kHasEnds) {
        control_->out_marks[(stored_ - 1) % (kWriting + 1)] = out_mark;
        bulk_await_stores<kWriting>();
        if (stored_ - written > kWriting)
          done.out = control_->out_marks[written++ % (kWriting + 1)];
      }
      reporter.report(route, done, false);
    }
  }

  // Once this thread has acquired a new position of the peer's end, the engine needs a proxy fence
  // to see the same memory. Such a fence takes most of a step's time, so it is skipped while that
  // position is unchanged.
  template <class End>
  MULTIPEER_FN static void fence_if_advanced(const End& end, uint32_t& fenced) {
    if (end.known() == fenced) return;
    bulk_fence_global();
    fenced = end.known();
  }

  MULTIPEER_FN void start_load(const Step& step) {
    const Piece& p = step.piece;
    const uint32_t bytes = static_cast<uint32_t>(p.bytes);
    job(loaded_) = {p.src, p.dst, p.also, bytes, step.marks};
    bulk_load(stage(loaded_), p.src, bytes / 16 * 16, &control_->mbarriers[loaded_ % kStages]);
    ++loaded_;
  }

  MULTIPEER_FN Marks start_store() {
    const Job j = job(stored_);
    const uint32_t whole = j.bytes / 16 * 16;
    await_load(stored_);
    bulk_store(j.dst, stage(stored_), whole);
    if (j.also) bulk_store(j.also, stage(stored_), whole);
    for (uint32_t i = whole; i < j.bytes; ++i) {
      j.dst[i] = j.src[i];
      if (j.also) j.also[i] = j.src[i];
    }
    bulk_await_stages<kStoring>();
    ++stored_;
    return j.marks;
  }

  Control* control_;
  uint32_t stage_bytes_;
  uint32_t loaded_ = 0, stored_ = 0;
};

#endif

// Runs a route on the engine if the group and the buffers allow it, and returns whether it did. If
// so, the group has passed a barrier since, and `ok` holds the outcome.
template <class Group, class Route, class... Pointers>
MULTIPEER_FN bool try_bulk([[maybe_unused]] const Group& group, [[maybe_unused]] Route& route,
                           [[maybe_unused]] bool& ok, [[maybe_unused]] size_t bytes,
                           [[maybe_unused]] Pointers... buffers) {
#if MULTIPEER_BULK_COPY
  if constexpr (Group::kHasScratch) {
    if (BulkPipeline::suits(group, bytes, buffers...)) {
      ok = group.all(BulkPipeline::run(group, route));
      return true;
    }
  }
#endif
  return false;
}

}  // namespace multipeer::detail
