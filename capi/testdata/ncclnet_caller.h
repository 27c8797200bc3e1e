// Calls a network plugin as NCCL does. It takes calls by their place in NCCL's tables and
// properties by their offset, and so shares no declaration with the plugin that it checks.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                    \
  ((condition) ? (void)0                                                                    \
               : (fprintf(stderr, "%s:%d: v%d: not true: %s\nlast warning: %s\n", __FILE__, \
                          __LINE__, version, #condition, warning),                          \
                  exit(1)))

enum { kSuccess = 0, kInvalidArgument = 4, kInvalidUsage = 5, kRemoteError = 6 };
enum { kHostPointer = 1, kCudaPointer = 2, kMaxRequests = 32 };

// The words of a table. Version 8 ends before kMakeVDevice.
enum {
  kName,
  kInit,
  kDevices,
  kGetProperties,
  kListen,
  kConnect,
  kAccept,
  kRegMr,
  kRegMrDmaBuf,
  kDeregMr,
  kIsend,
  kIrecv,
  kIflush,
  kTest,
  kCloseSend,
  kCloseRecv,
  kCloseListen,
  kGetDeviceMr,
  kIrecvConsumed,
  kMakeVDevice,
  kFinalize,
  kSetNetAttr
};
#define CALL(word, ...) ((int (*)(__VA_ARGS__))table[word])

typedef struct {
  char bytes[128];
} Handle;

static int version;
static void *library, **table, *context;
// The plugin logs on the thread that calls it.
static _Thread_local char warning[512], info[512];

static inline void logger(int level, unsigned long flags, const char* file, int line,
                          const char* format, ...) {
  CHECK((level == 2 || level == 3) && (flags & 16) && file && line > 0);
  va_list args;
  va_start(args, format);
  vsnprintf(level == 2 ? warning : info, sizeof warning, format, args);
  va_end(args);
}

static inline void load(void) {
  char symbol[32];
  snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
  library = dlopen("libnccl-net-multipeer.so", RTLD_NOW | RTLD_LOCAL);
  if (!library) snprintf(warning, sizeof warning, "%s", dlerror());
  CHECK(library && (table = dlsym(library, symbol)));
}

static inline int init(void** made) {
  int traffic_class = -1;
  if (version == 8) return CALL(kInit, void*)(logger);
  return CALL(kInit, void**, uint64_t, void*, void*, void*)(made, 7, &traffic_class, logger, NULL);
}

static inline void finalize(void* made) {
  if (version > 8) CHECK(CALL(kFinalize, void*)(made) == kSuccess);
}

static inline void* start_listening(Handle* handle) {
  void* listening = NULL;
  int result = version == 8
                   ? CALL(kListen, int, void*, void**)(0, handle, &listening)
                   : CALL(kListen, void*, int, void*, void**)(context, 0, handle, &listening);
  CHECK(result == kSuccess && listening);
  return listening;
}

static inline int try_connect(Handle* handle, void** comm) {
  void* offload = NULL;
  if (version == 8) return CALL(kConnect, int, void*, void**, void**)(0, handle, comm, &offload);
  int attributes[11] = {0};
  CHECK(CALL(kSetNetAttr, void*, void*)(context, attributes) == kSuccess);
  return CALL(kConnect, void*, int, void*, void**, void**)(context, 0, handle, comm, &offload);
}

static inline int try_accept(void* listening, void** comm) {
  void* offload = NULL;
  return CALL(kAccept, void*, void**, void**)(listening, comm, &offload);
}

static inline void* connect_to(Handle handle) {
  void* comm = NULL;
  for (; !comm; sched_yield()) CHECK(try_connect(&handle, &comm) == kSuccess);
  return comm;
}

static inline void* accept_on(void* listening) {
  void* comm = NULL;
  for (; !comm; sched_yield()) CHECK(try_accept(listening, &comm) == kSuccess);
  CHECK(CALL(kCloseListen, void*)(listening) == kSuccess);
  return comm;
}

// One end of a connection, with its registered buffer.
typedef struct {
  int sends;
  void *comm, *region;
  char* buffer;
} End;

static inline End make_end(void* comm, int sends, size_t bytes) {
  End end = {sends, comm, NULL, malloc(bytes)};
  CHECK(end.buffer);
  CHECK(CALL(kRegMr, void*, void*, size_t, int, void**)(comm, end.buffer, bytes, kHostPointer,
                                                        &end.region) == kSuccess);
  return end;
}

// NCCL frees a buffer before it closes the connection.
static inline void close_end(End end) {
  CHECK(CALL(kDeregMr, void*, void*)(end.comm, end.region) == kSuccess);
  free(end.buffer);
  CHECK(CALL(end.sends ? kCloseSend : kCloseRecv, void*)(end.comm) == kSuccess);
}

static inline int post(End end, size_t offset, size_t size, void** request) {
  void *data = end.buffer + offset, *profile = NULL;
  int small = (int)size, tag = 3;
  *request = (void*)(uintptr_t)!end.sends;  // "the completion is optional", as with LL
  if (version == 8 && end.sends) {
    return CALL(kIsend, void*, void*, int, int, void*, void**)(end.comm, data, small, tag,
                                                               end.region, request);
  }
  if (version == 8) {
    return CALL(kIrecv, void*, int, void**, int*, int*, void**, void**)(end.comm, 1, &data, &small,
                                                                        &tag, &end.region, request);
  }
  if (end.sends) {
    return CALL(kIsend, void*, void*, size_t, int, void*, void*, void**)(
        end.comm, data, size, tag, end.region, profile, request);
  }
  return CALL(kIrecv, void*, int, void**, size_t*, int*, void**, void**, void**)(
      end.comm, 1, &data, &size, &tag, &end.region, &profile, request);
}

static inline int test(void* request, int* done, int* size) {
  return CALL(kTest, void*, int*, int*)(request, done, size);
}

// Tests a request until it is done or fails.
static inline int await(void* request, int* size) {
  int result, done = 0;
  while ((result = test(request, &done, size)) == kSuccess && !done) sched_yield();
  return result;
}

static inline int transfer(End end, size_t size, int* moved) {
  void* request;
  int result = post(end, 0, size, &request);
  return result == kSuccess ? await(request, moved) : result;
}
