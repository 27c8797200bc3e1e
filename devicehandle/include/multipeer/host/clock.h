// The host device's clock.
#pragma once

#include <stdint.h>
#include <time.h>

namespace multipeer::host {

// A monotonic clock.
inline uint64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<uint64_t>(now.tv_sec) * 1000000000 + static_cast<uint64_t>(now.tv_nsec);
}

}  // namespace multipeer::host
