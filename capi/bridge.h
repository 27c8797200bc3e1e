// What the library's Go code needs of C.
#pragma once

#include <stdlib.h>

#include "include/multipeer.h"

#ifdef __cplusplus
extern "C" {
#endif

// cgo cannot spell const. With these, the compiler checks each export against multipeer.h.
typedef const void const_void;
typedef const char const_char;
typedef const int const_int;
typedef const size_t const_size_t;
typedef const void* const const_argument;
typedef const mp_unique_id const_unique_id;
typedef const mp_token const_token;
typedef const mp_config const_config;
typedef const mp_source const_source;
typedef const mp_launch_config const_launch_config;
typedef const mp_communicator_options const_communicator_options;
typedef const mp_counts const_counts;
typedef const mp_expert_options const_expert_options;
typedef const mp_expert_tokens const_expert_tokens;
typedef const mp_expert_sums const_expert_sums;
typedef const mp_piece const_piece;
typedef const mp_message const_message;
typedef const mp_range const_range;
typedef const mp_incoming const_incoming;
typedef const int64_t const_int64_t;
typedef const float const_float;

// Returns `environ`, which Go's linker cannot refer to on arm64.
char** bridge_environment(void);

// Set in the child of a fork, where none of the Go runtime's threads exist.
extern int bridge_forked;

// Sets the calling thread's last error. The message comes from malloc, and this takes it over.
void bridge_set_error(mp_result result, char* message, int rank);

int bridge_all_gather(mp_all_gather_fn all_gather, void* user, const void* mine, void* all,
                      size_t bytes);

#ifdef __cplusplus
}
#endif
