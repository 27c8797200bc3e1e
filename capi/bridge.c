#include "bridge.h"

#include <pthread.h>

extern char** environ;

char** bridge_environment(void) { return environ; }

// Go needs static thread-local storage, and the loader has little of that for a library that is
// opened with dlopen. So the message is on the heap.
static pthread_key_t error_message;
static __thread int error_rank = -1;
static __thread mp_result error_result;

__attribute__((constructor)) static void set_up(void) { pthread_key_create(&error_message, free); }

void bridge_set_error(mp_result result, char* message, int rank) {
  free(pthread_getspecific(error_message));
  pthread_setspecific(error_message, message);
  error_rank = rank;
  error_result = result;
}

const char* mp_error_message(void) {
  const char* message = pthread_getspecific(error_message);
  return message ? message : "";
}

int mp_error_rank(void) { return error_rank; }

mp_result mp_error_result(void) { return error_result; }

int mp_version(void) { return MP_VERSION; }

mp_place mp_at(const void* address) { return (mp_place){.offset = (size_t)address}; }

int bridge_all_gather(mp_all_gather_fn all_gather, void* user, const void* mine, void* all,
                      size_t bytes) {
  return all_gather(user, mine, all, bytes);
}
