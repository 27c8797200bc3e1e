// Collectives on a stream. Include <multipeer.h>, of which this is a part.
#ifndef MULTIPEER_COLLECTIVE_H_
#define MULTIPEER_COLLECTIVE_H_

#include "multipeer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  size_t struct_size;
  int64_t blocks;  // the most blocks that a call uses
  // Members meet those that give the same name, so that two libraries need no common order.
  const char* name;
  int64_t channels, signals, barriers, staging_bytes;  // of mp_communicator_team
  int64_t fail_alone;   // if not 0, a mistake or a timeout fails only the communicator
  int64_t switch_sums;  // if not 0, an NVSwitch may sum floats, whose bits can then differ by run
  // If not 0, a receive may overlap another message of its group. The shared bytes are unspecified.
  int64_t overlapping_messages;
} mp_communicator_options;

// Both are collective over the team's members alone. Options may be NULL.
mp_result mp_communicator_new(mp_context context, mp_team team,
                              const mp_communicator_options* options,
                              mp_communicator* communicator);
mp_result mp_communicator_close(mp_context context, mp_communicator communicator);

// The members, with channels, signals and barriers that nothing else uses. The team lasts until the
// communicator is closed, and mp_team_free does nothing to it.
mp_team mp_communicator_team(mp_communicator communicator);

// Fails the communicator on all its members, and ends its kernels. All else goes on. Its later
// calls give MP_COMMUNICATOR_FAULT, and so does the next sync of each stream that has used it.
mp_result mp_communicator_abort(mp_communicator communicator, const char* reason);
// MP_OK while the communicator and its transport work.
mp_result mp_communicator_err(mp_communicator communicator);

// How many independent sequences of collectives a kernel can run.
int mp_communicator_lanes(mp_communicator communicator);
// A grid for a kernel of your own, in which block i takes lane i and its share of the bytes.
int mp_communicator_blocks(mp_communicator communicator, size_t bytes);

// Fills a multipeer::collective::Communicator, from <multipeer/collective.cuh>.
#define MP_COMMUNICATOR_BYTES 192
mp_result mp_communicator_handle_on(mp_communicator communicator, mp_stream stream, void* handle,
                                    size_t bytes);
// The same with MP_ANY_STREAM.
mp_result mp_communicator_handle(mp_communicator communicator, void* handle, size_t bytes);

typedef enum {
  MP_FLOAT32,
  MP_FLOAT16,
  MP_BFLOAT16,
  MP_INT32,
  MP_INT64,
  MP_FLOAT64,
  MP_INT8,
  MP_UINT8,
  MP_UINT32,
  MP_UINT64,
  MP_FLOAT8_E4M3FN,
  MP_FLOAT8_E5M2
} mp_type;

// The three bitwise operations take only integers. A scaled sum is a number up to MP_LAST_OP.
typedef enum {
  MP_SUM,
  MP_MIN,
  MP_MAX,
  MP_PROD,
  MP_AVG,
  MP_BAND,
  MP_BOR,
  MP_BXOR,
  MP_LAST_OP = 0x7fffffff
} mp_op;

// Makes a sum for which this member first multiplies its input by `value`. If `at` is not NULL, one
// element there on the device takes the place of `value`, and is read when a call runs. Neither
// function is collective, and freeing affects no call that has been queued.
mp_result mp_communicator_new_scaled_sum(mp_communicator communicator, double value, const void* at,
                                         mp_op* op);
mp_result mp_communicator_free_op(mp_communicator communicator, mp_op op);

// The place of any address on the device, for the calls below.
mp_place mp_at(const void* address);

// All members make the same calls in the same order, or the transport fails. Their places may
// differ, and one that only the root uses is ignored on the others. `bytes` and `count` give one
// member's piece. For a call in place, dst equals src, or the smaller buffer is the rank's own
// piece of the larger.
mp_result mp_communicator_barrier(mp_communicator communicator, mp_stream stream);
mp_result mp_communicator_broadcast(mp_communicator communicator, mp_stream stream, mp_place dst,
                                    mp_place src, size_t bytes, int root);
mp_result mp_communicator_gather(mp_communicator communicator, mp_stream stream, mp_place dst,
                                 mp_place src, size_t bytes, int root);
mp_result mp_communicator_scatter(mp_communicator communicator, mp_stream stream, mp_place dst,
                                  mp_place src, size_t bytes, int root);
mp_result mp_communicator_all_gather(mp_communicator communicator, mp_stream stream, mp_place dst,
                                     mp_place src, size_t bytes);
mp_result mp_communicator_all_to_all(mp_communicator communicator, mp_stream stream, mp_place dst,
                                     mp_place src, size_t bytes);
mp_result mp_communicator_all_reduce(mp_communicator communicator, mp_stream stream, mp_place dst,
                                     mp_place src, size_t count, mp_type type, mp_op op);
mp_result mp_communicator_reduce(mp_communicator communicator, mp_stream stream, mp_place dst,
                                 mp_place src, size_t count, mp_type type, mp_op op, int root);
mp_result mp_communicator_reduce_scatter(mp_communicator communicator, mp_stream stream,
                                         mp_place dst, mp_place src, size_t count, mp_type type,
                                         mp_op op);

// The pointers are to device memory, which the kernel reads and writes when it runs.
typedef struct {
  size_t struct_size;
  const uint64_t* send;  // the elements for each member
  uint64_t* received;    // gets the elements from each
  size_t element_bytes;
  size_t capacity;  // of the output, in elements
  // If this is NULL, a lack of room fails the transport. Otherwise it gets an mp_status, which the
  // caller must read: if some member lacks room, that is MP_STATUS_NO_ROOM on all, and no data
  // moves.
  uint32_t* status;
  // If this is 0, the input can reach to its window's end, and one from mp_at is empty.
  size_t input_bytes;
} mp_counts;

// An all-to-all whose sizes are on the device. The pieces lie end to end, in the order of ranks.
// The input ends at the output's start, if not before.
mp_result mp_communicator_all_to_all_v(mp_communicator communicator, mp_stream stream, mp_place dst,
                                       mp_place src, const mp_counts* counts);

typedef struct {
  size_t offset, bytes;
} mp_piece;

// An all-to-all whose sizes the host knows. Both arrays have an entry for each member. Piece j of
// member i's `sent` becomes piece i of member j's `received`, and must have its size.
mp_result mp_communicator_all_to_all_sized(mp_communicator communicator, mp_stream stream,
                                           mp_place dst, mp_place src, const mp_piece* received,
                                           const mp_piece* sent);

typedef struct {
  int peer;
  void* buffer;  // anywhere on the device
  size_t bytes;
} mp_message;

// Sends and receives that progress together, so that no order among them can deadlock. Only the
// members that they name take part. A pair's messages are matched in order, and a send and its
// receive must have the same size.
mp_result mp_communicator_send_recv(mp_communicator communicator, mp_stream stream,
                                    const mp_message* sends, size_t send_count,
                                    const mp_message* receives, size_t receive_count);

// ---- The tokens of a mixture-of-experts layer: see docs/experts.md.

typedef struct {
  size_t struct_size;
  size_t experts;    // of all members
  size_t top_k;      // choices of a token
  size_t hidden;     // a multiple of 8
  size_t tokens;     // the most that a rank gives to one dispatch
  size_t capacity;   // the most assignments to one rank's experts; from here on, 0 is the default
  size_t grouped;    // 1 gives each assignment its own row of `received`
  size_t alignment;  // of each expert's rows, if grouped
  size_t batches;    // that can be in flight
  size_t blocks;     // the most that a call uses
} mp_expert_options;

// Both are collective over the communicator's members.
mp_result mp_experts_new(mp_context context, mp_communicator communicator,
                         const mp_expert_options* options, mp_experts* experts);
mp_result mp_experts_close(mp_context context, mp_experts experts);

// A batch that cannot be routed fails the transport, and so do a second dispatch and a second
// combine in a row. `allowed` is the sum of the flags for the cases that should not fail it.
#define MP_FAILED_ROUTING 1  // the caller reads the status in mp_experts_routing
#define MP_UNPAIRED_CALLS 2
mp_result mp_experts_allow(mp_experts experts, int allowed);

mp_result mp_experts_local(mp_experts experts, int* first, int* count);

// Gives the layer with the buffers of another batch. Batch 0 is the layer itself. Close only that.
mp_result mp_experts_batch(mp_experts experts, size_t index, mp_experts* batch);

// After a dispatch, local expert i has the assignments from offsets[i] to offsets[i + 1] - 1.
// Assignment a takes row rows[a] of `received`, and gives row a of `outputs` to the combine.
mp_window mp_experts_received(mp_experts experts);
mp_window mp_experts_offsets(mp_experts experts);  // uint32_t
mp_window mp_experts_rows(mp_experts experts);     // uint32_t
mp_window mp_experts_outputs(mp_experts experts);
mp_window mp_experts_routing(mp_experts experts);  // one mp_routing
mp_window mp_experts_scales(mp_experts experts);   // a float for each 128 values of FP8
mp_window mp_experts_counts(mp_experts experts);   // uint32_t for each expert, without padding
mp_window mp_experts_weights(mp_experts experts);  // a float for each assignment
mp_window mp_experts_origins(mp_experts experts);  // an mp_origin for each assignment

typedef struct {
  int32_t rank, token, choice, expert;  // the expert is among this rank's; all are -1 in padding
} mp_origin;

typedef struct {
  // An mp_status, the same on all members. Unless it is MP_STATUS_OK no token has moved: see
  // `needed` for MP_STATUS_NO_ROOM, and MP_STATUS_BAD_ARGUMENT means an id that is no expert's.
  uint32_t status;
  uint32_t sent, received, assignments;
  uint32_t needed;  // the least capacity that holds this batch
} mp_routing;

// ids and weights are in device memory, top_k for each of `count` rows. An id of -1 is masked.
mp_result mp_experts_dispatch(mp_experts experts, mp_stream stream, mp_place tokens, size_t count,
                              const int64_t* ids, const float* weights);
// Writes a row at dst for each token of the last dispatch.
mp_result mp_experts_combine(mp_experts experts, mp_stream stream, void* dst);

#define MP_TOKENS_BF16 0
#define MP_TOKENS_FP8 1  // E4M3, given with scales
#define MP_TOKENS_CAST_TO_FP8 2

// These are collective.Tokens and collective.Sums in Go. All pointers are to device memory.
typedef struct {
  size_t struct_size;
  const void* rows;
  size_t count;
  const float* scales;
  const int64_t* ids;
  const float* weights;
  void* handle;  // NULL, or mp_experts_handle_bytes in which the routing is kept
  int format;
  int routed;     // follows the routing that is kept, in place of ids and weights
  int send_only;  // leaves the rest to mp_experts_receive
  int reserved;
} mp_expert_tokens;

typedef struct {
  size_t struct_size;
  void* rows;
  size_t count;
  const void* handle;  // that of the dispatch
  float* weights;      // NULL, or it gets what mp_experts_weights holds for each choice
  int unweighted;
  int send_only;
} mp_expert_sums;

mp_result mp_experts_handle_bytes(mp_experts experts, size_t* bytes);
mp_result mp_experts_dispatch_with(mp_experts experts, mp_stream stream,
                                   const mp_expert_tokens* tokens);
mp_result mp_experts_combine_with(mp_experts experts, mp_stream stream, const mp_expert_sums* sums);
mp_result mp_experts_receive(mp_experts experts, mp_stream stream);

#ifdef __cplusplus
}
#endif

#endif  // MULTIPEER_COLLECTIVE_H_
