// Exports kernels to the Go library, which mirrors these structs in internal/backend/hostdev.
//
//   MULTIPEER_HOST_MODULE(my_kernels, MULTIPEER_HOST_KERNEL(shift), MULTIPEER_HOST_KERNEL(sum))
//
// defines `extern "C" const void* my_kernels()`. Compile writes that line itself.
#pragma once

#include <string.h>

#include <type_traits>
#include <utility>

#include "multipeer/host/launch.h"

namespace multipeer::host {

inline constexpr uint32_t kModuleVersion = 3;

enum class ParamKind : uint32_t {
  unknown,
  integer,
  pointer,
  floating,
  other,
  signed_integer,
  unsigned_integer,
  boolean
};

struct LaunchRequest {
  uint32_t grid[3];
  uint32_t block[3];
  uint64_t shared_bytes;
  const unsigned char* args;  // end to end, with no padding
  const char* kernel;         // its name, for reports
};

struct KernelEntry {
  const char* name;
  const char* (*run)(const LaunchRequest*);  // blocks; returns null, or what went wrong
  const uint32_t* param_sizes;
  const ParamKind* param_kinds;
  uint32_t param_count;
};

struct ModuleTable {
  uint32_t version;
  uint32_t kernel_count;
  const KernelEntry* kernels;
};

namespace detail {

template <class T>
constexpr ParamKind kind_of() {
  if (std::is_same_v<T, bool>) return ParamKind::boolean;
  if (std::is_unsigned_v<T>) return ParamKind::unsigned_integer;
  if (std::is_integral_v<T>) return ParamKind::signed_integer;
  if (std::is_enum_v<T>) return ParamKind::integer;
  if (std::is_pointer_v<T>) return ParamKind::pointer;
  return std::is_floating_point_v<T> ? ParamKind::floating : ParamKind::other;
}

// One argument, aligned. Like CUDA, this copies bytes and calls no constructor.
template <size_t Index, class T>
struct Argument {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel's parameter must be plain data");
  explicit Argument(const unsigned char*& from) {
    memcpy(bytes, from, sizeof(T));
    from += sizeof(T);
  }
  const T& value() const { return *reinterpret_cast<const T*>(bytes); }
  alignas(T) unsigned char bytes[sizeof(T)];
};

template <auto Kernel, class Indices, class... Params>
struct Call;

template <auto Kernel, size_t... I, class... Params>
struct Call<Kernel, std::index_sequence<I...>, Params...> : Argument<I, Params>... {
  static constexpr uint32_t kSizes[] = {sizeof(Params)..., 0};
  static constexpr ParamKind kKinds[] = {kind_of<Params>()..., ParamKind::unknown};

  explicit Call([[maybe_unused]] const unsigned char* args) : Argument<I, Params>(args)... {}
  void operator()() const { Kernel(Argument<I, Params>::value()...); }

  static const char* run(const LaunchRequest* r) {
    Call call(r->args);
    return detail::run({r->kernel,
                        body_of(call),
                        {r->grid[0], r->grid[1], r->grid[2]},
                        {r->block[0], r->block[1], r->block[2]},
                        r->shared_bytes});
  }
};

template <auto Kernel, class... Params>
constexpr KernelEntry describe(const char* name, void (*)(Params...)) {
  using KernelCall = Call<Kernel, std::index_sequence_for<Params...>, Params...>;
  return {name, KernelCall::run, KernelCall::kSizes, KernelCall::kKinds, sizeof...(Params)};
}

}  // namespace detail
}  // namespace multipeer::host

#define MULTIPEER_HOST_KERNEL(kernel) ::multipeer::host::detail::describe<kernel>(#kernel, kernel)

#define MULTIPEER_HOST_MODULE(symbol, ...)                                               \
  extern "C" __attribute__((visibility("default"))) const void* symbol() {               \
    static constexpr ::multipeer::host::KernelEntry kernels[] = {__VA_ARGS__};           \
    static constexpr ::multipeer::host::ModuleTable table = {                            \
        ::multipeer::host::kModuleVersion, sizeof kernels / sizeof kernels[0], kernels}; \
    return &table;                                                                       \
  }
