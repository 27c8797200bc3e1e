// Modules and launches. The stub cannot run PTX: an image that starts with kLibraryLine names a
// library that was built for the host device, and that library's kernels run in its place. The
// one built-in kernel that Exchange launches has a copy here.
#pragma once

#include <multipeer/host/module.h>

#include "stream.h"

constexpr std::string_view kLibraryLine = "// library ";

struct Function {
  const multipeer::host::KernelEntry* entry = nullptr;  // null if it cannot run
  Handle module = 0;
  int max_shared_bytes = 48 << 10;
};

struct Module {
  const multipeer::host::ModuleTable* table = nullptr;
  std::map<std::string, Function> functions;
};

inline const char* ring_doorbell(const multipeer::host::LaunchRequest* request) {
  uint64_t args[2];
  memcpy(args, request->args, sizeof args);
  __atomic_store_n(reinterpret_cast<uint64_t*>(args[0]), args[1], __ATOMIC_SEQ_CST);
  return nullptr;
}

constexpr uint32_t kTwoWords[] = {8, 8};
constexpr multipeer::host::KernelEntry kRingDoorbell = {"mp_ring_doorbell", ring_doorbell,
                                                        kTwoWords, nullptr, 2};

inline auto& modules = *new Objects<Module>("module");
inline auto& functions = *new std::set<Function*>;

inline Function& live(Function* f) {
  rule(functions.count(f), "no such function", kInvalidHandle);
  modules.own(f->module);
  return *f;
}

API cuModuleLoadDataEx(Handle* handle, const char* image, unsigned, int*, void**) {
  return call(__func__, kInContext, [&] {
    drain();
    auto module = std::make_shared<Module>();
    if (std::string_view text = image; text.rfind(kLibraryLine, 0) == 0) {
      std::string path(text.substr(kLibraryLine.size(), text.find('\n') - kLibraryLine.size()));
      void* library = dlopen(path.c_str(), RTLD_NOW);
      rule(library, "cannot open " + path);
      auto table =
          reinterpret_cast<decltype(module->table) (*)()>(dlsym(library, "multipeer_host_module"));
      module->table = table();
    }
    *handle = modules.add(module);
  });
}

API cuModuleUnload(Handle module) {
  return call(__func__, kReleases, [&] {
    drain();
    for (auto& [name, f] : modules.own(module)->functions) functions.erase(&f);
    modules.remove(module);
  });
}

API cuModuleGetFunction(Function** out, Handle handle, const char* name) {
  return call(__func__, kInContext, [&] {
    auto module = modules.own(handle);
    Function f{nullptr, handle};
    for (uint32_t i = 0; module->table && i < module->table->kernel_count; i++) {
      if (!strcmp(module->table->kernels[i].name, name)) f.entry = &module->table->kernels[i];
    }
    if (!module->table && !strcmp(name, kRingDoorbell.name)) f.entry = &kRingDoorbell;
    need(f.entry || !module->table, kNotFound);
    functions.insert(*out = &module->functions.emplace(name, f).first->second);
  });
}

API cuFuncGetAttribute(int* value, int attribute, Function* f) {
  return call(__func__, kInContext, [&] {
    live(f);
    rule(attribute == 0 || attribute == 1 || attribute == 3 || attribute == 5,
         "the stub does not know this attribute");
    *value = attribute == 0 ? 1024 : 0;  // threads; static shared and local memory; the PTX version
  });
}

API cuFuncSetAttribute(Function* f, int attribute, int value) {
  return call(__func__, kInContext, [&] {
    rule(attribute == 8 && value <= kMaxSharedBytes, "not a limit of dynamic shared memory");
    live(f).max_shared_bytes = value;
  });
}

API cuFuncGetParamInfo(Function* f, size_t index, size_t*, size_t* size) {
  return call(__func__, kInContext, [&] {
    need(live(f).entry && index < f->entry->param_count, kInvalidValue);
    *size = f->entry->param_sizes[index];
  });
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* f, int threads,
                                                size_t shared) {
  return call(__func__, kInContext, [&] {
    bool fits = shared <= static_cast<size_t>(live(f).max_shared_bytes);
    *blocks =
        fits ? std::min<int>({32, 2048 / threads, int((kMaxSharedBytes + 1024) / (shared + 1024))})
             : 0;
  });
}

API cuLaunchKernel(Function* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Handle stream, char** params, void** extra) {
  return call(__func__, kInContext, [&] {
    auto* entry = live(f).entry;
    rule(entry, "the stub runs only kernels that came from Compile", kNotSupported);
    rule(gx && gy && gz && bx * by * bz - 1 < 1024 && !extra, "bad shape");
    rule(shared <= static_cast<size_t>(f->max_shared_bytes),
         "shared memory over the function's limit");
    std::vector<unsigned char> args;
    for (uint32_t i = 0; i < entry->param_count; i++) {
      args.insert(args.end(), params[i], params[i] + entry->param_sizes[i]);
    }
    enqueue(stream, [=] {
      multipeer::host::LaunchRequest request = {
          {gx, gy, gz}, {bx, by, bz}, shared, args.data(), entry->name};
      process.mutex.unlock();
      const char* failure = entry->run(&request);
      process.mutex.lock();
      return failure ? kLaunchFailed : 0;
    });
  });
}
