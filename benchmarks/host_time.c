// Prints how many microseconds of the host's time an all-reduce of 1 KiB takes to queue. calls.py
// builds it, and starts it on each rank.
#include <multipeer.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kCount = 256, kCalls = 200, kSamples = 31 };

static void check(mp_result result) {
  if (result == MP_OK) return;
  fprintf(stderr, "%s\n", mp_error_message());
  exit(1);
}

static double now_us(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int by_value(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(void) {
  mp_bootstrap bootstrap;
  mp_transport t;
  mp_communicator c;
  mp_window window;
  mp_stream stream;
  check(mp_bootstrap_from_env(MP_BACKGROUND, &bootstrap));
  check(mp_transport_new(MP_BACKGROUND, bootstrap, NULL, &t));
  check(mp_bootstrap_close(bootstrap));
  check(mp_transport_exchange(MP_BACKGROUND, t));
  check(mp_communicator_new(MP_BACKGROUND, mp_transport_world(t), NULL, &c));
  check(mp_transport_new_window(MP_BACKGROUND, t, 2 * kCount * sizeof(float), &window));
  check(mp_stream_new(t, &stream));

  float *in = mp_window_ptr(window), *out = in + kCount, one = 1, sum;
  double samples[kSamples];
  check(mp_device_write(t, in, &one, sizeof(one)));
  for (int i = 0; i < kSamples; ++i) {
    const double start = now_us();
    for (int call = 0; call < kCalls; ++call) {
      check(
          mp_communicator_all_reduce(c, stream, mp_at(out), mp_at(in), kCount, MP_FLOAT32, MP_SUM));
    }
    samples[i] = (now_us() - start) / kCalls;
    check(mp_stream_sync(MP_BACKGROUND, stream));
  }
  check(mp_device_read(t, &sum, out, sizeof(sum)));
  qsort(samples, kSamples, sizeof(double), by_value);
  const int wrong = sum != mp_transport_size(t);
  if (mp_transport_rank(t) == 0) printf("%.2f\n", samples[kSamples / 2]);
  check(mp_transport_close(t));
  return wrong;
}
