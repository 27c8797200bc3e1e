// What the tests of the C interface share. tests/install.sh builds and runs them.
#pragma once

#include <multipeer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(fact)                                                                \
  do {                                                                              \
    if (!(fact)) {                                                                  \
      fprintf(stderr, "%s:%d: not %s\nlast error: %s\n", __FILE__, __LINE__, #fact, \
              mp_error_message());                                                  \
      exit(1);                                                                      \
    }                                                                               \
  } while (0)

#define OK(call) EXPECT((call) == MP_OK)
#define FAILS(call, result, words) EXPECT((call) == (result) && strstr(mp_error_message(), words))

// Closes the bootstrap.
static inline mp_transport connect_ranks(mp_bootstrap bootstrap) {
  mp_transport t;
  OK(mp_transport_new(MP_BACKGROUND, bootstrap, NULL, &t));
  OK(mp_bootstrap_close(bootstrap));
  OK(mp_transport_exchange(MP_BACKGROUND, t));
  return t;
}
