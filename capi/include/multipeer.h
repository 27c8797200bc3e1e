// The C interface of multipeer, for C99 and C++. Kernels include <multipeer/device.cuh>.
//
// mp_OBJECT_CALL is that object's call in Go: mp_transport_exchange is a transport's Exchange.
// docs/reference/names.md lists the exceptions.
// Any thread may call any of them. The library does not survive fork and cannot be unloaded.
#ifndef MULTIPEER_H_
#define MULTIPEER_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MP_VERSION_MAJOR 0
#define MP_VERSION_MINOR 2
#define MP_VERSION_PATCH 0
#define MP_VERSION (MP_VERSION_MAJOR * 10000 + MP_VERSION_MINOR * 100 + MP_VERSION_PATCH)

// The MP_VERSION of the library. It serves programs built for that version or any earlier one.
int mp_version(void);

// ---- Errors

// Later versions may add values: treat one that you do not know as MP_ERROR.
typedef enum {
  MP_OK = 0,
  MP_ERROR = 1,               // any other; mp_transport_err tells whether the transport still works
  MP_BAD_ARGUMENT = 2,        // an argument or setting was refused, and nothing was done
  MP_CLOSED = 3,              // the object has been closed or freed
  MP_FAULT = 4,               // the job has failed for good: mp_error_rank names the rank at fault
  MP_DEADLINE = 5,            // the call's context, or a step of set-up, passed its deadline
  MP_CANCELED = 6,            // the call's context was canceled
  MP_NOT_SUPPORTED = 7,       // a driver, tool or capability is missing
  MP_NO_LAUNCHER = 8,         // the process is no rank of a job
  MP_NOT_EXCHANGED = 9,       // call mp_transport_exchange first
  MP_NOT_RESIDENT = 10,       // the grid's blocks cannot all run at once
  MP_FORKED = 11,             // the process is a child of the one that loaded the library
  MP_INTERNAL_ERROR = 12,     // a bug in the library
  MP_COMMUNICATOR_FAULT = 13  // one communicator has failed, and the transport still works
} mp_result;

// The calling thread's last error: who, what and what to do. It lasts until the thread's next.
const char* mp_error_message(void);
// The rank at fault in the last error, or -1.
int mp_error_rank(void);
// The last error's result. Use it after a function that returns a value and not an mp_result.
mp_result mp_error_result(void);

// The outcome of a device call, which kernels store as a uint32_t: multipeer::Code. All but OK and
// PENDING fail the transport for good, unless the caller has said that it handles a refusal.
typedef enum {
  MP_STATUS_OK = 0,
  MP_STATUS_PENDING = 1,      // a test found its condition false
  MP_STATUS_TIMEOUT = 2,      // a wait passed its deadline
  MP_STATUS_ABORTED = 3,      // the transport failed or was closed
  MP_STATUS_MISMATCH = 4,     // a message's length or the members' collective calls differ
  MP_STATUS_NETWORK = 5,      // a request to a network peer failed
  MP_STATUS_UNCONNECTED = 6,  // no path to the peer is connected
  MP_STATUS_BAD_RANK = 7,
  MP_STATUS_BAD_CHANNEL = 8,
  MP_STATUS_BAD_SIGNAL = 9,
  MP_STATUS_BAD_BARRIER = 10,
  MP_STATUS_BAD_WINDOW = 11,    // a range outside its window, or another transport's window
  MP_STATUS_BAD_ARGUMENT = 12,  // a null or misaligned buffer, or an id that is no expert's
  MP_STATUS_BAD_VERSION = 13,   // the kernel was built with headers of another layout
  MP_STATUS_NO_ROOM = 14,       // what the peers would send does not fit
  MP_STATUS_WITHDRAWN = 15      // the window's token has been withdrawn
} mp_status;

// ---- Objects
//
// An object is a number that is never reused, and 0 means none. Using a closed or freed object
// gives MP_CLOSED, or -1 or NULL from a function that returns a value. Closing or freeing it again
// does nothing, and the same holds for 0. Closing a transport ends all objects made from it.

// clang-format off
typedef struct { uint64_t id; } mp_context;
typedef struct { uint64_t id; } mp_root;
typedef struct { uint64_t id; } mp_bootstrap;
typedef struct { uint64_t id; } mp_transport;
typedef struct { uint64_t id; } mp_team;
typedef struct { uint64_t id; } mp_window;
typedef struct { uint64_t id; } mp_stream;
typedef struct { uint64_t id; } mp_completion;
typedef struct { uint64_t id; } mp_module;
typedef struct { uint64_t id; } mp_kernel;
typedef struct { uint64_t id; } mp_communicator;
typedef struct { uint64_t id; } mp_experts;
// clang-format on

// A struct that starts with struct_size can grow. Zero it, set struct_size to its sizeof, and then
// the fields that you want: zero means the default. A field that the library is too old to know is
// an error unless it is zero.

// ---- Contexts: every call that waits takes one

#define MP_NO_TIMEOUT (-1)

// A context that never ends. The transport's own timeouts still apply.
static const mp_context MP_BACKGROUND = {0};

// The context ends after timeout_ns, unless that is MP_NO_TIMEOUT, or when it is canceled or freed.
// A collective call that it cuts short fails the transport on all ranks.
mp_result mp_context_new(int64_t timeout_ns, mp_context* context);
void mp_context_cancel(mp_context context);  // not from a signal handler
void mp_context_free(mp_context context);

// ---- Bootstraps: how ranks meet

// Under mpirun, mpiexec, srun, torchrun or multipeer run, before or after MPI_Init.
mp_result mp_bootstrap_from_env(mp_context context, mp_bootstrap* bootstrap);

// Fills `all` with every rank's `bytes`, in the order of ranks, and returns 0, as MPI_Allgather.
typedef int (*mp_all_gather_fn)(void* user, const void* mine, void* all, size_t bytes);

// Calls all_gather once, on the calling thread, before it returns. The context cannot interrupt it.
mp_result mp_bootstrap_from_all_gather(mp_context context, int rank, int size,
                                       mp_all_gather_fn all_gather, void* user,
                                       mp_bootstrap* bootstrap);

// Rank 0's addresses and the job's secret: keep it out of logs and command lines.
typedef struct {
  unsigned char bytes[128];
} mp_unique_id;

// Rank 0 listens, hands the id to the others by any means, and meets them while they join.
mp_result mp_bootstrap_listen(mp_root* root, mp_unique_id* id);
mp_result mp_root_meet(mp_context context, mp_root root, int size, mp_bootstrap* bootstrap);
mp_result mp_root_close(mp_root root);  // needed only if it will not meet
mp_result mp_bootstrap_join(mp_context context, const mp_unique_id* id, int rank, int size,
                            mp_bootstrap* bootstrap);

int mp_bootstrap_rank(mp_bootstrap bootstrap);
int mp_bootstrap_size(mp_bootstrap bootstrap);
// Collective: fills `all` with every rank's `bytes`, in the order of ranks.
mp_result mp_bootstrap_all_gather(mp_context context, mp_bootstrap bootstrap, const void* mine,
                                  void* all, size_t bytes);
mp_result mp_bootstrap_close(mp_bootstrap bootstrap);

// ---- Transports

// What happens when a call fails on a wrapped stream. The program may wait for such a stream
// through CUDA alone, and would then not see the error.
typedef enum {
  // The call ends as usual, and the next call or sync gives the error.
  MP_RETURN_ERROR = 0,
  // The call blocks its stream until some function has returned the failure. If none does
  // within a second, the library prints the error and ends the process with status 1.
  MP_END_PROCESS = 1
} mp_on_failure;

// Settings that have no field here are read from their MULTIPEER_* variables.
typedef struct {
  size_t struct_size;
  const char* device_kind;  // "cuda", "host" or "auto"
  const char* gpu;          // an ordinal or a UUID; by default the local rank chooses
  const char* transport;    // use only this one: "nvl", "ibgda", "verbs" or "tcp"
  int64_t timeout_ns;       // of set-up, and the silence after which a rank is lost
  int64_t wait_timeout_ns;  // of a wait on a live peer, or MP_NO_TIMEOUT
  size_t staging_bytes;     // this and the next four must be equal on all ranks
  int channels, signals, barriers;
  int queue_mapped;  // gives mapped peers a second path, through a queue
  const int* peers;  // the network peers to connect at once; all if it is NULL
  int peer_count;
  int spare_peers;     // above 0, connects all other ranks that set it too
  int64_t on_failure;  // an mp_on_failure
} mp_config;

// Collective. The config may be NULL, and the bootstrap may be closed afterwards.
mp_result mp_transport_new(mp_context context, mp_bootstrap bootstrap, const mp_config* config,
                           mp_transport* transport);
// Collective: connects the peers.
mp_result mp_transport_exchange(mp_context context, mp_transport transport);
// Ends the waits of this rank's kernels, waits for its streams, and frees everything. It is not
// collective and takes ten seconds at most, or up to the timeout while a peer is cut off or
// stopped; under MP_END_PROCESS wrapped streams first get two more to finish. After an error it may
// be called again. It returns a failure that no function has yet returned, if it may have affected
// a call of this rank; the transport is closed all the same.
mp_result mp_transport_close(mp_transport transport);
// Makes that, now or later, keep to its ten seconds whatever the network does. So does an abort.
mp_result mp_transport_hurry(mp_transport transport);

// MP_OK while the transport works. A kernel's failed wait shows here once that kernel has ended.
mp_result mp_transport_err(mp_transport transport);
// Waits until the transport fails or is closed, and returns why. It releases no held stream.
mp_result mp_transport_await_failure(mp_context context, mp_transport transport);
// Ends the process at once, with no exit handlers. Under MP_END_PROCESS and MPS it first stops the
// program's threads and ends the waits of its kernels. It returns only if the transport is closed.
mp_result mp_transport_exit(mp_transport transport, int status);
// Fails the transport on all ranks, with this one at fault.
mp_result mp_transport_abort(mp_transport transport, const char* reason);
// What the rank's kernels wait for, and its counters, as JSON that you free(). It never waits.
mp_result mp_transport_inspect(mp_transport transport, char** json);
// Makes a connected transport of the ranks that call it, if at least `at_least` do. `survivors` is
// NULL or has room for the old size, and gets each new rank's old number. Close both transports.
mp_result mp_transport_shrink(mp_context context, mp_transport transport, int at_least,
                              mp_transport* shrunk, int* survivors);

// What a process needs to join the job, as a C string. It holds a secret.
typedef struct {
  char text[128];
} mp_ticket;
#define MP_ANY_RANK (-1)

// Any rank can give one, alone. It lasts while this rank has the transport or a successor open.
mp_result mp_transport_ticket(mp_transport transport, mp_ticket* ticket);
// Collective: how many processes wait in mp_transport_join.
mp_result mp_transport_joiners(mp_context context, mp_transport transport, int* count);
// Collective over the team's members: makes a connected transport of them, in their order, and of
// `count` joiners behind them. The old transport still works, after an error too. Close both.
mp_result mp_team_grow(mp_context context, mp_team team, int count, mp_transport* grown);
// Waits until the job grows, and gives a connected transport. `rank` may be MP_ANY_RANK.
mp_result mp_transport_join(mp_context context, const char* ticket, int rank,
                            const mp_config* config, mp_transport* transport);

int mp_transport_rank(mp_transport transport);
int mp_transport_size(mp_transport transport);
int mp_transport_nvl_rank(mp_transport transport);
int mp_transport_nvl_size(mp_transport transport);
int mp_transport_channels(mp_transport transport);
int mp_transport_signals(mp_transport transport);
int mp_transport_barriers(mp_transport transport);
int64_t mp_transport_buffered_bytes(mp_transport transport);
int mp_transport_gpu(mp_transport transport);  // for cudaSetDevice; -1 on the host device

// A peer's transport, what carries its bytes, and why. The strings last as long as the process.
const char* mp_transport_type(mp_transport transport, int peer);
const char* mp_transport_link(mp_transport transport, int peer);
const char* mp_transport_reason(mp_transport transport, int peer);

// Succeeds if kernels can use the peer, and else says why not: see mp_config.peers and spare_peers.
mp_result mp_transport_connect(mp_context context, mp_transport transport, int peer);
int mp_transport_connected(mp_transport transport, int peer);

// Collective, between hosts: it waits for no kernel.
mp_result mp_transport_barrier(mp_context context, mp_transport transport);
// The same, and it fills `all` with every rank's `bytes`, in the order of ranks.
mp_result mp_transport_all_gather(mp_context context, mp_transport transport, const void* mine,
                                  void* all, size_t bytes);

// Copies between the host and the device that are complete on return and wait for no kernel.
mp_result mp_device_read(mp_transport transport, void* dst, const void* src, size_t bytes);
mp_result mp_device_write(mp_transport transport, void* dst, const void* src, size_t bytes);

// ---- Teams: some of a job's ranks, numbered from 0. A rank that is no member gets none.

mp_team mp_transport_world(mp_transport transport);
mp_result mp_team_subset(mp_team team, const int* ranks, int size, mp_team* sub);
mp_result mp_team_strided(mp_team team, int start, int stride, int size, mp_team* sub);
mp_result mp_team_domain(mp_team team, mp_team* sub);  // the members in this rank's NVL domain
// Collective over the team's members. A negative colour joins none.
mp_result mp_team_partition(mp_context context, mp_team team, int colour, int key, mp_team* sub);
// The same, but collective over the whole job.
mp_result mp_team_split(mp_context context, mp_team team, int colour, int key, mp_team* sub);
void mp_team_free(mp_team team);

int mp_team_rank(mp_team team);
int mp_team_size(mp_team team);
int mp_team_to_world(mp_team team, int rank);
int mp_team_from_world(mp_team team, int rank);
// These are the transport's, or the communicator's for a team from mp_communicator_team.
int mp_team_channels(mp_team team);
int mp_team_signals(mp_team team);
int mp_team_barriers(mp_team team);
int64_t mp_team_buffered_bytes(mp_team team);

// Stands for any CUDA stream of the program's own.
static const mp_stream MP_ANY_STREAM = {0};

// Fills a multipeer::Handle, which a kernel takes by value. `bytes` is its sizeof. The stream is
// the kernel's, and matters only under MP_END_PROCESS: one from mp_stream_new is never held.
#define MP_HANDLE_BYTES 96
mp_result mp_team_device_handle_on(mp_team team, mp_stream stream, void* handle, size_t bytes);
mp_result mp_transport_device_handle_on(mp_transport transport, mp_stream stream, void* handle,
                                        size_t bytes);

// The same with MP_ANY_STREAM.
mp_result mp_team_device_handle(mp_team team, void* handle, size_t bytes);
mp_result mp_transport_device_handle(mp_transport transport, void* handle, size_t bytes);

// ---- Windows: memory that peers reach by offset. Each rank that makes one holds a part

// All three are collective. The first two give zeroed memory of one size on all ranks. The last
// takes the caller's, whose size may differ between ranks.
mp_result mp_transport_new_window(mp_context context, mp_transport transport, size_t bytes,
                                  mp_window* window);
mp_result mp_transport_new_multicast_window(mp_context context, mp_transport transport,
                                            size_t bytes, mp_window* window);
mp_result mp_transport_register(mp_context context, mp_transport transport, void* buffer,
                                size_t bytes, mp_window* window);
// The same among a team's members alone, who also free the window alone.
mp_result mp_team_new_window(mp_context context, mp_team team, size_t bytes, mp_window* window);
mp_result mp_team_register(mp_context context, mp_team team, void* buffer, size_t bytes,
                           mp_window* window);
// Local. The offset is a multiple of 16, and the slice lasts as long as the window.
mp_result mp_window_slice(mp_window window, size_t offset, size_t bytes, mp_window* slice);
// Collective among the ranks that have made the window, and waits for their streams. For a slice it
// is local.
mp_result mp_window_free(mp_context context, mp_window window);

void* mp_window_ptr(mp_window window);
void* mp_window_peer_ptr(mp_window window, int rank);  // NULL unless that rank is mapped
int64_t mp_window_size(mp_window window);
int64_t mp_window_size_at(mp_window window, int rank);  // 0 if that rank of the job has no part
int mp_window_owner(mp_window window);  // the one rank with a part, if it was made alone; else -1
const char* mp_window_fallback(mp_window window);  // why it has no multicast object, or ""

// Where a buffer starts in each rank's part of a window.
typedef struct {
  mp_window window;
  size_t offset;
} mp_place;

// Fills a multipeer::Window.
#define MP_WINDOW_BYTES 64
mp_result mp_window_handle(mp_window window, void* handle, size_t bytes);

// ---- Tokens: one rank's buffer, for the peers that it chooses. No call here is collective

#define MP_TOKEN_BYTES 32
typedef struct {
  unsigned char bytes[MP_TOKEN_BYTES];  // send them by any means
} mp_token;

// The window can be this rank's end of any call. Freeing it withdraws its tokens.
mp_result mp_transport_register_local(mp_transport transport, void* buffer, size_t bytes,
                                      mp_window* window);
// Makes a new token for such a window, or for a slice of one.
mp_result mp_window_share(mp_window window, mp_token* token);
// The window is the far end of puts and gets with its owner. A token that is withdrawn or was never
// given out is an MP_BAD_ARGUMENT, here and in those calls.
mp_result mp_transport_open(mp_context context, mp_transport transport, const mp_token* token,
                            mp_window* window);
// For the owner. After MP_OK, no rank touches the buffer by this token.
mp_result mp_transport_withdraw(mp_context context, mp_transport transport, const mp_token* token);

// ---- An allocator whose memory every mapped peer can map, across an NVLink fabric too
//
// These have the signatures of PyTorch's CUDAPluggableAllocator. They need no transport, and ignore
// the stream. `gpu` is an ordinal, or -1 for the host device.

// Returns zeroed memory, which on a GPU takes a multiple of 2 MiB; NULL for an error or no bytes.
void* mp_alloc(size_t bytes, int gpu, void* stream);
// Like cudaFree, it first waits for all work of the process on the GPU.
void mp_free(void* memory, size_t bytes, int gpu, void* stream);

#ifdef __cplusplus
}
#endif

#include "multipeer_collective.h"
#include "multipeer_stream.h"

#endif  // MULTIPEER_H_
