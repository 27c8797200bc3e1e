// Streams, and the calls and kernels on them. Include <multipeer.h>, of which this is a part.
#ifndef MULTIPEER_STREAM_H_
#define MULTIPEER_STREAM_H_

#include "multipeer.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Streams

mp_result mp_stream_new(mp_transport transport, mp_stream* stream);
// Takes a cudaStream_t or CUstream other than the per-thread one, and 0 for the default stream.
// Closing the transport or freeing a window waits for it, so wrap each on which your kernels use a
// handle. Close the wrapper before you destroy the stream.
mp_result mp_stream_wrap(mp_transport transport, uintptr_t cuda_stream, mp_stream* stream);
// The same for a stream that you may destroy between calls, and also for the per-thread one, which
// only its own thread may then use. An event follows each call. Waits cover only the calls made
// through this wrapper, and none that you capture.
mp_result mp_stream_borrow(mp_transport transport, uintptr_t cuda_stream, mp_stream* stream);
// Waits until the stream is idle, and returns its failure or else mp_transport_err. MP_DEADLINE and
// MP_CANCELED mean that nothing has failed and the work goes on. After a failure it waits up to
// five seconds past the context's end, until the failed calls no longer use their buffers.
mp_result mp_stream_sync(mp_context context, mp_stream stream);
// Tells when buffers may be freed, and never waits. `mark` gets a number for the work queued so
// far, and `reached` the highest number whose work has ended, even if it failed.
mp_result mp_stream_mark(mp_stream stream, uint64_t* mark, uint64_t* reached);
mp_result mp_stream_close(mp_stream stream);

// ---- Stream calls. Each is queued, can be captured, and may have a kernel at its other end.

// Collective: loads their kernels.
mp_result mp_transport_enable_calls(mp_context context, mp_transport transport);
// The same among a team's members alone.
mp_result mp_team_enable_calls(mp_context context, mp_team team);

mp_result mp_team_put(mp_team team, mp_stream stream, int peer, int channel, mp_place dst,
                      mp_place src, size_t bytes);
mp_result mp_team_get(mp_team team, mp_stream stream, int peer, int channel, mp_place dst,
                      mp_place src, size_t bytes);
mp_result mp_team_flush(mp_team team, mp_stream stream);
mp_result mp_team_barrier(mp_team team, mp_stream stream, int id);

typedef enum { MP_GE, MP_LE, MP_GT, MP_LT, MP_EQ, MP_NE } mp_compare;

// Sets one of the peer's signals to `value`, or adds that to it, after the channel's earlier calls.
mp_result mp_team_signal(mp_team team, mp_stream stream, int peer, int channel, int slot,
                         uint64_t value, int add);
mp_result mp_team_wait(mp_team team, mp_stream stream, int peer, int slot, mp_compare compare,
                       uint64_t value);
// Waits until the peer has added `count` more than has been consumed.
mp_result mp_team_consume(mp_team team, mp_stream stream, int peer, int slot, uint64_t count);

// A message takes any device memory. It is split over `channels` channels from `channel` on.
mp_result mp_team_send(mp_team team, mp_stream stream, int peer, int channel, int channels,
                       const void* src, size_t bytes);
mp_result mp_team_recv(mp_team team, mp_stream stream, int peer, int channel, int channels,
                       void* dst, size_t bytes);
// Both at once. A ring of these never deadlocks.
mp_result mp_team_send_recv(mp_team team, mp_stream stream, int to, int from, int channel,
                            int channels, const void* src, size_t src_bytes, void* dst,
                            size_t dst_bytes);

// ---- Batches: many puts or gets between two windows. One is done when all its data has arrived.

#define MP_MAX_RANGES 100000

// Ranges move in any order. If one is bad, none moves, and the error names its index.
typedef struct {
  uint64_t dst_offset, src_offset, bytes;
} mp_range;

// The list is in device memory. It is read when the batch runs, and a bad range then fails the
// transport. Otherwise it is on the host, is copied at once, and cannot be captured.
#define MP_RANGES_ON_DEVICE 1
// A refusal while the batch runs is only its completion's error. Check that before you tell the
// peer.
#define MP_LENIENT 2

// `completion` may be NULL, unless the batch is lenient.
mp_result mp_team_put_batch(mp_team team, mp_stream stream, int peer, int channel, mp_window dst,
                            mp_window src, const mp_range* ranges, size_t count, int flags,
                            mp_completion* completion);
mp_result mp_team_get_batch(mp_team team, mp_stream stream, int peer, int channel, mp_window dst,
                            mp_window src, const mp_range* ranges, size_t count, int flags,
                            mp_completion* completion);

// Once the batch is done, both return its error or the transport's. After MP_DEADLINE or
// MP_CANCELED nothing has failed, and the batch goes on.
mp_result mp_completion_poll(mp_completion completion, int* done);
mp_result mp_completion_wait(mp_context context, mp_completion completion);
void mp_completion_free(mp_completion completion);  // the batch need not be done

// ---- Waits that can be given up

typedef enum { MP_INCOMING_WAIT, MP_INCOMING_CONSUME, MP_INCOMING_RECV } mp_incoming_kind;

// The arguments of mp_team_wait, mp_team_consume or mp_team_recv. `value` is a consume's count.
typedef struct {
  mp_incoming_kind kind;
  int peer;
  int slot;
  mp_compare compare;
  uint64_t value;
  int channel, channels;
  void* dst;
  size_t bytes;
} mp_incoming;

// Waits until the signal of one call has come or its message has begun, makes that call alone, and
// gives its index. The call is queued on the stream, or with a stream of 0 it is done on return.
// After MP_DEADLINE or MP_CANCELED nothing has been consumed, and the transport still works.
mp_result mp_team_select(mp_context context, mp_team team, mp_stream stream,
                         const mp_incoming* calls, int count, int* chosen);

// ---- Kernels from source, for a GPU (NVRTC) or the host device (g++)

typedef struct {
  size_t struct_size;
  const char* text;            // CUDA C++17; <multipeer/device.cuh> is built in
  const char* name;            // of the file, in the compiler's messages
  const char* headers;         // a folder of further files to include
  const char* const* defines;  // each as "NAME=value", and then NULL
} mp_source;

typedef struct {
  size_t struct_size;
  int grid[3], block[3];  // a y or z of 0 means 1
  int shared_memory;      // dynamic, in bytes
  int resident;           // refuses a grid whose blocks cannot all run at once
} mp_launch_config;

mp_result mp_device_compile(mp_context context, mp_transport transport, const mp_source* source,
                            mp_module* module);
mp_result mp_module_kernel(mp_module module, const char* name, mp_kernel* kernel);
mp_result mp_module_close(mp_module module);

typedef enum {
  MP_PARAM_UNKNOWN = 0,
  MP_PARAM_INTEGER = 1,  // an enum; or an integer or pointer whose declaration was not found
  MP_PARAM_POINTER = 2,
  MP_PARAM_FLOAT = 3,
  MP_PARAM_OTHER = 4,  // a struct, such as a Handle or a __half
  MP_PARAM_SIGNED = 5,
  MP_PARAM_UNSIGNED = 6,
  MP_PARAM_BOOL = 7
} mp_param_kind;

// For bindings, which must convert their numbers. The count is -1 if the parameters are not known.
int mp_kernel_param_count(mp_kernel kernel);
mp_result mp_kernel_param(mp_kernel kernel, int index, mp_param_kind* kind, size_t* bytes);

// Argument i is the sizes[i] bytes at args[i].
mp_result mp_stream_launch(mp_stream stream, mp_kernel kernel, const mp_launch_config* config,
                           const void* const* args, const size_t* sizes, int count);

#ifdef __cplusplus
}
#endif

#endif  // MULTIPEER_STREAM_H_
