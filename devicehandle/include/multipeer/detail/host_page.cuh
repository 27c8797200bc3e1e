// The pinned memory through which running kernels and the host reach each other.
#pragma once

#include <multipeer/detail/platform.cuh>

namespace multipeer::detail {

// What a kernel was waiting for, or why else it failed. The Go package internal/layout has the
// texts.
enum class Wait : uint32_t {
  packet_room,
  packet,
  staging_room,
  staging_data,
  signal,
  signal_lock,
  barrier,
  queue_turn,
  completion,
  flag,
  none,
  calls_differ,
  refused,
  word,
};

// Describes a long wait to the host. Two waits may write one report at the same time, which the
// host detects by the checksum of the key.
struct alignas(32) WaitReport {
  Vector first;   // the key (24 bits of peer, 8 of Wait, 32 of index), and the value wanted
  Vector second;  // the value seen, and the checksum and the age in 32 bits each
};

constexpr uint32_t kWaitReports = 1024, kChecksumFactor = 0x9e3779b1;
constexpr uint32_t kDetails = 64;
constexpr uint32_t kAgeShift = 20;  // an age counts units of 2^20 ns

// The bits of HostPage::abort. Both are in one word, so a kernel that has seen a space's abort also
// sees that the failure must stay in that space.
constexpr uint32_t kAbort = 1;       // all waits must fail
constexpr uint32_t kFailsAlone = 2;  // a failure in this space is not the transport's

// One page for each rank. It holds the host's abort word, the two words by which failed calls are
// held (see await_release), the record of the rank's first failure, and the reports of its long
// waits. A space has a page too, which ends before those reports.
struct HostPage {
  uint32_t abort;
  uint32_t held;      // set by a kernel: a call with a holding handle has failed
  uint32_t released;  // set by the host: such calls may return
  uint32_t cut;       // set by a kernel: a call has ended because its space has failed alone
  alignas(64) uint32_t code;
  Wait wait;
  int32_t peer;
  uint32_t index;
  uint64_t want;
  uint64_t seen;
  alignas(64) uint64_t details[kDetails];  // what they mean depends on `wait`
  alignas(64) WaitReport wait_reports[kWaitReports];
};

}  // namespace multipeer::detail
