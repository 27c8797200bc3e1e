// Memory for a World, on the CPU.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <multipeer/device.cuh>
#include <vector>

class Heap {
 public:
  char* zeroed(size_t bytes) {
    bytes = multipeer::detail::round_up<size_t>(bytes, 128);
    blocks_.emplace_back(static_cast<char*>(aligned_alloc(128, bytes)), free);
    return static_cast<char*>(memset(blocks_.back().get(), 0, bytes));
  }

  void write(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

 private:
  std::vector<std::unique_ptr<char, void (*)(void*)>> blocks_;
};
