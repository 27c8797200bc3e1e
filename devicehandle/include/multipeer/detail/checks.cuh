// The memory of the checking mode, and how its findings reach the host. The host's side is the Go
// package transport/internal/checking.
#pragma once

#include <multipeer/detail/watch.cuh>
#include <multipeer/group.cuh>

namespace multipeer::detail {

// The kGapBytes on either side of a window's part hold kGapFill, and so does a freed part.
constexpr uint64_t kGapBytes = 4 << 10;
constexpr uint8_t kGapFill = 0xfb;
constexpr uint64_t kGapWord = 0x0101010101010101 * uint64_t{kGapFill};

// One rank's part of a window, as this rank has mapped it.
struct WatchedPart {
  static constexpr uint32_t kFreed = 2;

  uint64_t start, bytes;
  int32_t rank;
  uint32_t stamp;  // 0 in an unused entry; the host writes it last, and never the same again

  MULTIPEER_FN bool freed() const { return stamp & kFreed; }

  // Copies the entry, and returns false if it is unused or the host is changing it.
  MULTIPEER_FN bool read(WatchedPart& copy) const {
    copy.stamp = load_acquire(&stamp);
    if (copy.stamp == 0) return false;
    copy.start = load_acquire(&start);
    copy.bytes = load_acquire(&bytes);
    copy.rank = load_acquire(reinterpret_cast<const uint32_t*>(&rank));
    return load_relaxed(&stamp) == copy.stamp;
  }
};

// Says which group is using a thing that only one may use. See exclusive.cuh.
struct Claim {
  uint64_t thing;  // the address of its state, or 0
  uint64_t named;  // the words below are those of the group that has it now
  uint64_t kernel, function, call;
  uint64_t place;  // the block and the thread of its leader, in 32 bits each
};

constexpr uint32_t kWatchedParts = 1 << 15, kClaimBits = 14;

struct Checks {
  const char* names;  // of the kernels
  uint64_t sweeps;    // how many are reading the parts
  uint32_t parts_used;
  uint32_t met_freed;  // 1 + the last block in which a call has met a freed window
  WatchedPart parts[kWatchedParts];
  Claim claims[1 << kClaimBits];
};

// Returns null unless the transport is in the checking mode.
MULTIPEER_FN Checks* checks_of(const RankState* state) {
  return state ? transport_state(state)->checks : nullptr;
}

// Whether a window has been freed, for a call that is refused if so. It is false outside the mode.
MULTIPEER_FN bool is_freed(const WindowData& w) {
  if (!kChecking || !w.lifetime_word || load_cached(w.lifetime_word) == w.lifetime_serial)
    return false;
  Checks* checks = checks_of(w.owner);
  if (checks) store_relaxed(&checks->met_freed, block_in_grid() + 1);
  return checks;
}

// Waits for a time, or until the rank has failed.
MULTIPEER_FN void linger(const RankState* rank, uint64_t ns) {
  const uint64_t start = now_ns();
  MULTIPEER_NO_UNROLL
  for (uint32_t polls = 0; now_ns() - start < ns && load_relaxed(&rank->failed) == 0; ++polls) {
    sleep_briefly();
    pause(polls);
  }
}

// In HostPage::details, a refusal has this many words for its values, and then its text.
constexpr uint32_t kRefusalValues = 8;

// The index of a refusal whose text is a whole finding of the checking mode.
constexpr uint32_t kFinding = 1;

// A kernel, as the subject of a sentence.
struct Kernel {
  const RankState* rank;
  Site site;
};

// Writes the text of a refusal, and drops what does not fit.
class Text {
 public:
  MULTIPEER_FN explicit Text(uint64_t* details)
      : at_(reinterpret_cast<char*>(details + kRefusalValues)),
        end_(reinterpret_cast<char*>(details + kDetails)) {}

  MULTIPEER_FN void append(const char* words) {
    MULTIPEER_NO_UNROLL
    while (*words && at_ < end_) *at_++ = *words++;
  }

  // These are not inlined, since a finding has many pieces.
  MULTIPEER_FN Text& operator<<(const char* words) {
    at_ = write(*this, words);
    return *this;
  }
  MULTIPEER_FN Text& operator<<(int64_t number) {
    at_ = write(at_, end_, number);
    return *this;
  }
  MULTIPEER_FN Text& operator<<(Kernel k) {
    if (k.site.kernel) return *this << checks_of(k.rank)->names + k.site.kernel;
    return k.site.function ? *this << "function " << k.site.function : *this << "a kernel";
  }

 private:
  static MULTIPEER_COLD char* write(Text text, const char* words) {
    text.append(words);
    return text.at_;
  }
  static MULTIPEER_COLD char* write(char* at, const char* end, int64_t number) {
    const uint64_t size = number < 0 ? 0 - static_cast<uint64_t>(number) : number;
    if (number < 0 && at < end) *at++ = '-';
    uint64_t unit = 1;
    while (size / unit >= 10) unit *= 10;
    for (; unit > 0 && at < end; unit /= 10) *at++ = static_cast<char>('0' + size / unit % 10);
    return at;
  }

  char* at_;
  const char* end_;
};

// Fails the transport, as a refusal does that is not lenient. `say(text)` writes the finding.
template <class Say>
MULTIPEER_FN void report_finding(const Watch& watch, Code why, const Say& say) {
  const Awaited what{Wait::refused, kFinding, kVersion, static_cast<uint64_t>(why)};
  fail(watch.rank, Code::aborted, watch.peer, what, [&](uint64_t* details) {
    Text text(details);
    say(text);
  });
  (void)watch.failure();
}

// Begins the text of a refusal with where the call was made.
MULTIPEER_FN void say_where(Text& text, const Watch& watch, Code why) {
  if (why == Code::bad_version || !checks_of(watch.rank)) return;
  text << "in block " << block_in_grid() << " of " << Kernel{watch.rank, watch.site()} << ", ";
  if (why == Code::bad_window &&
      load_relaxed(&checks_of(watch.rank)->met_freed) == block_in_grid() + 1)
    text << "with a window that has been freed, ";
}

MULTIPEER_COLD void report_freed_data(WindowData w, Caller caller) {
  const Watch watch{transport_state(w.owner), 0, -1};
  report_finding(watch, Code::bad_window, [&](Text& text) {
    text << "block " << block_in_grid() << " of " << Kernel{watch.rank, caller.in(0)}
         << " called data() of a window of " << w.bytes << " bytes that has been freed";
  });
}

}  // namespace multipeer::detail
