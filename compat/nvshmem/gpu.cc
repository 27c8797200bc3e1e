#include "gpu.h"

// capi/install.sh unpacks these files into the folder in which it compiles.
#define EMBED(name, file)                                                                         \
  asm(".pushsection .rodata\n.balign 16\n" #name ": .incbin \"" file "\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name[];

EMBED(call_sm_80, "call.sm_80")
EMBED(call_sm_90, "call.sm_90")
EMBED(call_sm_100, "call.sm_100")
EMBED(call_ptx, "call.sm_80.ptx")

namespace multipeer::nvshmem {

void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver)
    fail("there is no CUDA driver; to run on the CPU, build with -DMULTIPEER_HOST_DEVICE");
  void* function = dlsym(driver, name);
  if (!function) fail(std::string("the CUDA driver has no ") + name + "; install a later one");
  return function;
}

void check_driver(const char* name, int result) {
  if (result == 0) return;
  const char* text = "an unknown error";
  TRY_DRIVER(cuGetErrorString, result, &text);
  fail(std::string(name) + ": " + (text ? text : std::to_string(result)));
}

int chosen_gpu() {
  int ordinal = -1;
  return TRY_DRIVER(cuCtxGetDevice, &ordinal) == 0 ? ordinal : -1;
}

bool gpu_reaches(const void* memory) {
  constexpr int kDevicePointer = 3;
  void* there;
  return TRY_DRIVER(cuPointerGetAttribute, &there, kDevicePointer, memory) == 0;
}

Gpu::Current::Current(const Gpu& gpu) { DRIVER(cuCtxPushCurrent_v2, gpu.context_); }

Gpu::Current::~Current() {
  void* context;
  TRY_DRIVER(cuCtxPopCurrent_v2, &context);
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  constexpr int kMajorVersion = 75;
  constexpr unsigned kNonBlocking = 1, kMapped = 2;
  int major = 0;
  DRIVER(cuDevicePrimaryCtxRetain, &context_, ordinal);
  DRIVER(cuDeviceGetAttribute, &major, kMajorVersion, ordinal);
  const Current current(*this);
  const char* cubin = major == 8 ? call_sm_80 : major == 9 ? call_sm_90 : call_sm_100;
  if (TRY_DRIVER(cuModuleLoadData, &module_, cubin) != 0)
    DRIVER(cuModuleLoadData, &module_, +call_ptx);
  DRIVER(cuModuleGetFunction, &kernel_, module_, +"multipeer_nvshmem_call");
  DRIVER(cuStreamCreate, &stream_, kNonBlocking);
  DRIVER(cuMemHostAlloc, &results_, kResults * sizeof(uint64_t), kMapped);
}

Gpu::~Gpu() {
  {
    const Current current(*this);
    DRIVER(cuMemFreeHost, results_);
    DRIVER(cuStreamDestroy_v2, stream_);
    DRIVER(cuModuleUnload, module_);
  }
  DRIVER(cuDevicePrimaryCtxRelease_v2, ordinal_);
}

uint64_t Gpu::launch(library::Place place, KernelCall call, bool has_result) {
  if (has_result) call.result = &results_[turn_++ % kResults];
  void* args[] = {&call};
  DRIVER(cuLaunchKernel, kernel_, 1u, 1u, 1u, kKernelThreads, 1u, 1u, 0u, stream(place), +args,
         static_cast<void**>(nullptr));
  if (!has_result) return 0;
  await(place);
  return *call.result;
}

void Gpu::await(library::Place place) const { DRIVER(cuStreamSynchronize, stream(place)); }

}  // namespace multipeer::nvshmem
