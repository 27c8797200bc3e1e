// The sweep, which looks for stores into the gaps around windows and into freed windows.
#include <multipeer/detail/checks.cuh>
#include <multipeer/detail/primitives.cuh>
#include <multipeer/group.cuh>

namespace multipeer::checking {

using namespace detail;

enum class Moment : uint32_t { before_work, after_work, at_free, at_close };

// Around a launch, a sweep reads only so much of each freed window.
constexpr uint64_t kQuickBytes = 16 << 10;
// Several sweeps may find one store. Those that know less of its cause report later, by this step.
constexpr uint64_t kGiveWayNs = 250'000'000;
constexpr uint64_t kNowhere = ~uint64_t{0};

// Returns the address of the first changed byte in the calling thread's share of a range.
MULTIPEER_FN uint64_t first_change(const Warp& warp, uint64_t from, uint64_t to) {
  MULTIPEER_NO_UNROLL
  for (uint64_t at = from / 16 * 16 + 16 * warp.rank(); at < to; at += 16 * warp.size()) {
    const Vector words = load_halves(reinterpret_cast<const Vector*>(at));
    if (words.low == kGapWord && words.high == kGapWord) continue;
    for (uint64_t i = 0; i < 16; ++i) {
      const uint8_t byte = (i < 8 ? words.low : words.high) >> i % 8 * 8;
      if (at + i >= from && at + i < to && byte != kGapFill) return at + i;
    }
  }
  return kNowhere;
}

MULTIPEER_FN uint64_t first_change(const Warp& warp, const WatchedPart& part, bool quick) {
  const uint64_t end = part.start + part.bytes;
  uint64_t at = first_change(warp, end, end + kGapBytes);
  if (at == kNowhere) at = first_change(warp, part.start - kGapBytes, part.start);
  if (at != kNowhere || !part.freed()) return at;
  return first_change(warp, part.start, quick ? least(end, part.start + kQuickBytes) : end);
}

MULTIPEER_FN void report(const Watch& watch, Site site, Moment moment, const WatchedPart& part,
                         uint64_t at) {
  report_finding(watch, Code::bad_window, [&](Text& text) {
    const Kernel kernel{watch.rank, site};
    if (moment == Moment::after_work) {
      text << kernel << " wrote";
    } else {
      text << "something wrote";
    }
    text << " at offset " << int64_t(at - part.start) << " of rank " << part.rank
         << "'s part of a window of " << part.bytes << " bytes"
         << (part.freed() ? " that has been freed" : ", which is outside it");
    if (moment == Moment::after_work) {
      text << "; if other kernels ran meanwhile, on other ranks too, it may have been one of them";
      return;
    }
    if (moment == Moment::before_work) {
      text << ", before " << kernel << " began";
    } else {
      text << (moment == Moment::at_free ? ", before a Free" : ", before Close");
    }
    text << "; suspect the kernels of other ranks, and those that multipeer did not launch";
  });
}

// It runs as one block. The handle is signed with the name of the work that it comes before or
// after. Only after work does it look at the peers' parts, which that work may have reached.
extern "C" __global__ void mp_check_sweep(HandleData h, Moment moment) {
  const Watch watch = watch_of(h, -1);
  const Warp warp = this_warp();
  Checks* checks = checks_of(h.state);
  if (!warp.all(load_relaxed(&h.state->failed) == 0)) return;

  // The host unmaps a part only once it has cleared its stamp, and has then seen this count at 0.
  if (warp.is_leader()) fetch_add(&checks->sweeps, 1);
  warp.sync();
  fence();
  WatchedPart part{};
  uint64_t at = kNowhere;
  const uint32_t used = load_acquire(&checks->parts_used);
  MULTIPEER_NO_UNROLL
  for (uint32_t i = warp.id(); i < used && at == kNowhere; i += warp.count()) {
    if (checks->parts[i].read(part) && (part.rank == h.rank || moment == Moment::after_work))
      at = first_change(warp, part, moment <= Moment::after_work);
  }
  warp.sync();
  if (warp.is_leader()) fetch_add(&checks->sweeps, ~uint64_t{0});

  // The threads have read neighbouring bytes, so the lowest that has found a change reports it.
  if (warp.all(at == kNowhere)) return;
  uint32_t lowest = 0;
  while (warp.all(at == kNowhere || warp.rank() != lowest)) ++lowest;
  if (warp.rank() != lowest) return;

  const uint64_t steps = moment == Moment::at_close     ? 0
                         : moment != Moment::after_work ? 2
                                                        : part.rank != h.rank;
  linger(h.state, steps * kGiveWayNs);
  report(watch, {h.kernel, nullptr}, moment, part, at);
}

}  // namespace multipeer::checking
