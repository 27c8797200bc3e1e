// The collectives as one built-in function of Python. Through ctypes, passing their arguments would
// take longer than launching their kernels.
#include <stdint.h>

#include "include/multipeer.h"

// Python's stable ABI, as in dlpack.c.
typedef struct {
  const char* name;
  void* (*function)(void* self, void* const* args, intptr_t count);
  int flags;
  const char* doc;
} Method;
enum { kFastCall = 0x80, kMostArguments = 9 };

__attribute__((weak)) void* PyCMethod_New(Method* method, void* self, void* module, void* type);
__attribute__((weak)) unsigned long long PyLong_AsUnsignedLongLong(void* number);
__attribute__((weak)) void* PyLong_FromLong(long value);
__attribute__((weak)) void* PyErr_Occurred(void);
__attribute__((weak)) void* PyEval_SaveThread(void);
__attribute__((weak)) void PyEval_RestoreThread(void* thread);

// The numbers are those of Collective in _abi.py.
static mp_result dispatch(const uint64_t* a) {
  const mp_communicator c = {a[1]};
  const mp_stream s = {a[2]};
  const mp_place dst = {.offset = a[3]}, src = {.offset = a[4]};
  switch (a[0]) {
    case 0:
      return mp_communicator_all_reduce(c, s, dst, src, a[5], a[6], a[7]);
    case 1:
      return mp_communicator_reduce_scatter(c, s, dst, src, a[5], a[6], a[7]);
    case 2:
      return mp_communicator_reduce(c, s, dst, src, a[5], a[6], a[7], a[8]);
    case 3:
      return mp_communicator_all_gather(c, s, dst, src, a[5]);
    case 4:
      return mp_communicator_all_to_all(c, s, dst, src, a[5]);
    case 5:
      return mp_communicator_broadcast(c, s, dst, src, a[5], a[6]);
    case 6:
      return mp_communicator_gather(c, s, dst, src, a[5], a[6]);
    default:
      return mp_communicator_scatter(c, s, dst, src, a[5], a[6]);
  }
}

static void* collective(void* self, void* const* args, intptr_t count) {
  (void)self;
  uint64_t numbers[kMostArguments] = {0};
  for (int i = 0; i < count && i < kMostArguments; ++i)
    numbers[i] = PyLong_AsUnsignedLongLong(args[i]);
  if (PyErr_Occurred()) return NULL;
  void* thread = PyEval_SaveThread();
  const mp_result result = dispatch(numbers);
  PyEval_RestoreThread(thread);
  return PyLong_FromLong(result);
}

// Returns a function that takes a collective's number, the ids of a communicator and a stream, two
// addresses and the call's other arguments, and gives its mp_result. It needs the interpreter's
// lock.
void* mp_python_collective(void) {
  static Method method = {"collective", collective, kFastCall, NULL};
  return PyCMethod_New(&method, NULL, NULL, NULL);
}
