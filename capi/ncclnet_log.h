// The plugin's lines in NCCL's log. They are written only on NCCL's own threads.
#pragma once

#include <atomic>

#include "ncclnet_abi.h"

namespace ncclnet {

inline std::atomic<nccl::Logger> logger;

inline void log(nccl::Level level, const char* text, const char* file = __builtin_FILE(),
                int line = __builtin_LINE()) {
  if (nccl::Logger write = logger.load()) {
    write(level, nccl::kInitSubsystem | nccl::kNetSubsystem, file, line, "NET/multipeer: %s", text);
  }
}

// Logs why a call fails, and returns its result.
inline nccl::Result refuse(nccl::Result result, const char* why,
                           const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  log(nccl::Level::warn, why, file, line);
  return result;
}

}  // namespace ncclnet
