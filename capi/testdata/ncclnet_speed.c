// Times the NCCL plugin without NCCL or a GPU: two processes call it as NCCL's proxy threads do in
// a send/recv. Usage: ncclnet_speed CHANNELS
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "ncclnet_caller.h"

enum { kMaxChannels = 8, kSteps = 8, kChunk = 128 << 10, kLarge = 256 << 20 };
enum { kRoundTrips = 200, kSamples = 9 };

static int rank, channels;
static End out[kMaxChannels], in[kMaxChannels];

static void connect_both_ways(int peer, int channel) {
  Handle mine, theirs;
  void* listening = start_listening(&mine);
  CHECK(write(peer, &mine, sizeof mine) == sizeof mine);
  CHECK(read(peer, &theirs, sizeof theirs) == sizeof theirs);
  out[channel] = make_end(connect_to(theirs), 1, kSteps * kChunk);
  in[channel] = make_end(accept_on(listening), 0, kSteps * kChunk);
  memset(out[channel].buffer, 1, kSteps * kChunk);
}

static void move_8_bytes(int source) {
  CHECK(transfer(rank == source ? out[0] : in[0], 8, NULL) == kSuccess);
}

static void ping_pong(void) {
  for (int turn = 0; turn < 2 * kRoundTrips; turn++) move_8_bytes(turn % 2);
}

// Each channel keeps kSteps chunks under way, and tests only the oldest.
static void stream(void) {
  const int chunks = kLarge / kChunk / channels;
  int posted[kMaxChannels] = {0}, finished[kMaxChannels] = {0}, left = chunks * channels;
  void* requests[kMaxChannels][kSteps];
  while (left > 0) {
    int idle = 1;
    for (int c = 0; c < channels; c++) {
      int done = 0;
      if (posted[c] < chunks && posted[c] < finished[c] + kSteps) {
        const int at = posted[c]++ % kSteps;
        CHECK(post(rank == 0 ? out[c] : in[c], at * kChunk, kChunk, &requests[c][at]) == kSuccess);
        idle = 0;
      } else if (finished[c] < chunks) {
        CHECK(test(requests[c][finished[c] % kSteps], &done, NULL) == kSuccess);
      }
      finished[c] += done, left -= done, idle &= !done;
    }
    if (idle) sched_yield();
  }
  move_8_bytes(1);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static double median_seconds(void (*work)(void)) {
  double samples[kSamples];
  for (int i = 0; i < kSamples; i++) {
    const double start = now();
    work();
    samples[i] = now() - start;
  }
  qsort(samples, kSamples, sizeof *samples, ascending);
  return samples[kSamples / 2];
}

int main(int argc, char** argv) {
  int pair[2], status;
  version = 11;
  CHECK(argc == 2 && (channels = atoi(argv[1])) >= 1 && channels <= kMaxChannels);
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
  const pid_t child = fork();  // before the library is loaded, as that does not survive it
  CHECK(child >= 0);
  rank = child == 0;
  close(pair[1 - rank]);
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
  load();
  CHECK(init(&context) == kSuccess);
  for (int c = 0; c < channels; c++) connect_both_ways(pair[rank], c);

  const double us = median_seconds(ping_pong) * 1e6 / (2 * kRoundTrips);
  const double gbps = kLarge / median_seconds(stream) / 1e9;
  for (int c = 0; c < channels; c++) close_end(out[c]), close_end(in[c]);
  finalize(context);
  if (rank == 1) return 0;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  printf("%.1f us at 8 B, %.2f GB/s at 256 MiB; %d channels; %s\n", us, gbps, channels, info);
}
