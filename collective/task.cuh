// The work of the stream calls that all members make. Block i takes lane i, and its share of every
// piece.
#pragma once

#include "guarded.cuh"

namespace multipeer::collective::stream {

namespace base = multipeer::detail;
using detail::AnyType;
using detail::Job;
using detail::Kind;
using detail::Signature;
using Call = detail::Call<Block>;

// The structs mirror task.go.
struct Buffer {
  Window window;  // or all zeros, and the offset is then an address
  size_t offset;

  // The first is quicker. Only the second tells whether there is a window.
  MULTIPEER_FN Place place() const { return {window, offset}; }
  MULTIPEER_FN Place exact_place() const { return window.data() ? place() : Place(place().here()); }
};

// A call whose pieces have one size.
struct Task {
  Buffer dst, src;
  size_t bytes, count;  // of a piece
  size_t share;         // the bytes of each piece that a block takes
  uint64_t factor;      // as in Reduction
  const char* scale;    // an element that replaces the factor, or null
  Kind kind;
  detail::Algorithm algorithm;
  int32_t root;
  Op op;
  detail::Element type;
};

// Runs `body(call, job)` on this block's share.
template <bool kMayHaveRoot = true, class Body>
MULTIPEER_FN void run_task(const detail::Workspace& w, const Task& t, const Body& body) {
  const Block block = this_block();
  const size_t offset = detail::smaller(block.id() * t.share, t.bytes);
  const bool strides = t.kind != Kind::all_reduce &&
                       (!kMayHaveRoot || (t.kind != Kind::reduce && t.kind != Kind::broadcast));
  const int root = kMayHaveRoot ? t.root : -1;
  const Job job{t.kind,
                t.dst.place() + offset,
                t.src.place() + offset,
                detail::smaller(t.share, t.bytes - offset),
                strides ? t.bytes : 0,
                root,
                {t.type, t.op, t.factor, 1},
                t.algorithm};
  const Signature whole = Signature::of(t.kind, t.count, detail::larger(root, 0), t.type, t.op);
  static_cast<void>(detail::run(
      block, w, block.id(), detail::share_of(whole, offset, t.bytes), whole,
      [&](Call& call) { return body(call, job); },
      [&] { return detail::output_of(job, w.team.rank(), w.team.size()); }));
}

// Multiplies a chunk of the input into the scratch area, and returns the plain sum of that.
MULTIPEER_COLD Job scaled_chunk(const Call& call, const Job& job, const char* scale, size_t at) {
  detail::Reduction scaling{job.how.type, Op::sum, job.how.factor, 1};
  if (scale) {
    scaling.factor = detail::with_type<AnyType>(job.how.type, [=](auto x) {
      using T = decltype(x);
      const auto wide = base::widen(base::load<T>(scale));
      if constexpr (base::kIsFloating<T>) return base::bit_cast<uint64_t>(double{wide});
      return static_cast<uint64_t>(wide);
    });
  }
  const int pieces = detail::has_piece_for_each(job.kind) ? call.w.team.size() : 1;
  const size_t most = call.w.scratch_bytes() / pieces / 16 * 16,
               bytes = detail::smaller(most, job.bytes - at);
  call.group.sync();
  MULTIPEER_NO_UNROLL
  for (int i = 0; i < pieces; ++i) {
    detail::combine_part<AnyType>(call.threads(), scaling,
                                  detail::Buffers::one(job.src.here() + at + i * job.stride),
                                  detail::Buffers::one(call.scratch() + i * most), bytes);
  }
  call.group.sync();
  return {job.kind,
          job.dst + at,
          call.scratch(),
          bytes,
          most,
          job.root,
          detail::Reduction::of(job.how.type, Op::sum),
          job.algorithm};
}

// Any call but an exchange of packets.
template <bool kAcross>
MULTIPEER_FN bool run_large(Call& call, const Job& job, const char* scale) {
  if (job.kind == Kind::barrier) return detail::barrier<kAcross>(call, false);
  size_t at = 0;
  do {
    Job chunk = job;
    if (!MULTIPEER_LIKELY(job.how.op != detail::kScaledSum)) {
      Call copy = call;  // a reference to the call itself would move it from registers to memory
      const Job whole = job;
      chunk = scaled_chunk(copy, whole, scale, at);
    }
    if constexpr (kAcross) {
      if (!detail::across_domains<AnyType>(call, chunk)) return false;
    } else {
      if (!detail::within_domain<AnyType>(call, chunk)) return false;
    }
    at += chunk.bytes;
  } while (at < job.bytes);
  return true;
}

}  // namespace multipeer::collective::stream
