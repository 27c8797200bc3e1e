// The harness's verified traffic: messages of many sizes on several channels, as NCCL's proxies
// send them.
#pragma once

#include "ncclnet_caller.h"

enum { kChannels = 4, kSteps = 8, kSlot = 1 << 20, kMessages = 60 };

typedef struct {
  End out, in;
} Pair;

static Pair connect_pair(size_t bytes) {
  Handle handle;
  void *listening = start_listening(&handle), *comm = &handle;
  CHECK(try_accept(listening, &comm) == kSuccess && comm == NULL);
  End out = make_end(connect_to(handle), 1, bytes);  // done before the other end accepts
  return (Pair){out, make_end(accept_on(listening), 0, bytes)};
}

static void close_pair(Pair pair) {
  close_end(pair.out);
  close_end(pair.in);
}

// Sizes on both sides of each of the plugin's limits, in an order that mixes its two ways.
static int size_of(int channel, int message) {
  static const int sizes[] = {0,         8,     kSlot,     1,  64 << 10,        (64 << 10) + 1,
                              128 << 10, 12345, 256 << 10, 16, (256 << 10) + 1, 0,
                              65000};
  return sizes[(message * (channel + 1) + channel) % (sizeof sizes / sizeof *sizes)];
}

static char noise[kSlot + kChannels * kMessages];
static const char* body_of(int channel, int message) {
  return noise + channel * kMessages + message;
}

// One channel of a proxy thread, which keeps kSteps requests open and tests only the oldest.
typedef struct {
  End end;
  int number, posted, done;
  void* requests[kSteps];
} Channel;

static void step(Channel* c) {
  if (c->posted < kMessages && c->posted < c->done + kSteps) {
    const int at = c->posted % kSteps, size = size_of(c->number, c->posted);
    char* slot = c->end.buffer + at * kSlot;
    if (c->end.sends) memcpy(slot, body_of(c->number, c->posted), size);
    if (!c->end.sends && size < kSlot) slot[size] = 42;
    CHECK(post(c->end, at * kSlot, c->end.sends ? size : kSlot, &c->requests[at]) == kSuccess);
    CHECK((uintptr_t)c->requests[at] > 1);
    c->posted++;
    return;
  }
  const int at = c->done % kSteps;
  int done, size;
  CHECK(test(c->requests[at], &done, &size) == kSuccess);
  if (!done) return;
  const char* slot = c->end.buffer + at * kSlot;
  CHECK(size == size_of(c->number, c->done) && !memcmp(slot, body_of(c->number, c->done), size));
  CHECK(c->end.sends || size == kSlot || slot[size] == 42);
  c->done++;
}

static void* proxy(void* argument) {
  Channel* channels = argument;
  for (int busy = 1; busy; sched_yield()) {
    busy = 0;
    for (Channel* c = channels; c < channels + kChannels; c++) {
      if (c->done < kMessages) step(c), busy = 1;
    }
  }
  return NULL;
}

// Two proxy threads, each sending on half of the channels and receiving on the others.
static void messages_arrive_whole_and_in_order(void) {
  Channel sides[2][kChannels];
  pthread_t threads[2];
  for (size_t i = 0; i < sizeof noise; i++) noise[i] = (char)(rand() >> 7);
  for (int i = 0; i < kChannels; i++) {
    Pair pair = connect_pair(kSteps * kSlot);
    sides[i % 2][i] = (Channel){.end = pair.out, .number = i};
    sides[1 - i % 2][i] = (Channel){.end = pair.in, .number = i};
  }
  for (int i = 0; i < 2; i++) CHECK(pthread_create(&threads[i], NULL, proxy, sides[i]) == 0);
  for (int i = 0; i < 2; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  for (int i = 0; i < 2 * kChannels; i++) close_end(sides[i % 2][i / 2].end);
}
