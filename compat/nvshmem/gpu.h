// The PE's GPU, through CUDA's driver alone.
#pragma once

#include <dlfcn.h>
#include <multipeer_nvshmem/library.h>

#include <atomic>

#include "failure.h"

namespace multipeer::nvshmem {

// Ends the program if the driver has no such function.
void* driver_function(const char* name);
void check_driver(const char* name, int result);

// TRY_DRIVER returns the result of a function of the driver, and DRIVER ends the program if that
// is an error. Each argument must have its parameter's size.
#define TRY_DRIVER(name, ...)                                                \
  [](auto... values) {                                                       \
    static void* const found = ::multipeer::nvshmem::driver_function(#name); \
    return reinterpret_cast<int (*)(decltype(values)...)>(found)(values...); \
  }(__VA_ARGS__)
#define DRIVER(name, ...) ::multipeer::nvshmem::check_driver(#name, TRY_DRIVER(name, __VA_ARGS__))

// Returns the GPU that the calling thread has chosen, or -1.
int chosen_gpu();

// Whether the current context knows the memory, so that a kernel can use it.
bool gpu_reaches(const void* memory);

class Gpu {
 public:
  // Makes the GPU's context the thread's for a scope.
  struct Current {
    explicit Current(const Gpu& gpu);
    ~Current();
  };

  // Loads the library's kernel.
  explicit Gpu(int ordinal);
  ~Gpu();
  Gpu(const Gpu&) = delete;

  CUmod_st* module() const { return module_; }
  CUstream_st* stream(library::Place place) const { return place.own ? stream_ : place.stream; }

  // These need the context to be current.
  uint64_t launch(library::Place place, KernelCall call, bool has_result);
  void await(library::Place place) const;

 private:
  static constexpr unsigned kResults = 512;

  const int ordinal_;
  void *context_ = nullptr, *kernel_ = nullptr;
  CUmod_st* module_ = nullptr;
  CUstream_st* stream_ = nullptr;
  uint64_t* results_ = nullptr;  // pinned; calls take the words in turn
  std::atomic<unsigned> turn_{0};
};

}  // namespace multipeer::nvshmem
