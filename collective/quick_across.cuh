// The quick kernels for 2 to 4 members that reach each other only over a network. Each member
// exchanges messages with every other, straight from its input and into its output.
//
// A lane works in rounds, each of which moves one chunk each way. It sends a round before it
// receives the one before, so the network never waits for the GPU. A ring holds both, so that
// cannot deadlock. The first messages have an Envelope, like those of a pass along a rail.
#pragma once

#include "quick.cuh"

namespace multipeer::collective::stream {

using detail::Envelope;

// What a block keeps about another member.
struct Partner {
  alignas(base::ChannelData) char channel_bytes[sizeof(base::ChannelData)];
  Envelope envelope;
  // The step of a message that is open.
  char* step;
  uint32_t step_bytes;
  bool is_last_step;

  MULTIPEER_FN const base::ChannelData& channel() const {
    return *reinterpret_cast<const base::ChannelData*>(channel_bytes);
  }
};

struct Partners {
  Partner at[detail::kRadix - 1];
};

// The warps that serve one partner. A small block is one such group, and serves them all in turn.
struct Servers {
  uint32_t first_partner, stride, rank, size;

  MULTIPEER_FN Servers(const Block& block, uint32_t partners)
      : first_partner(0), stride(1), rank(block.rank()), size(block.size()) {
    if (size < 256) return;
    size = (size / 32 - 1) / partners * 32;  // the last warp takes the queues' completions
    first_partner = rank / size, stride = partners, rank %= size;
  }

  MULTIPEER_FN bool all(bool vote) const {
    return base::named_barrier(1 + first_partner, size, vote);
  }
};

// Sends or receives one message. Only the first thread's answer counts. The first message of a call
// is received whatever its length, since the sender may be making another call.
template <bool kSends>
MULTIPEER_FN bool move_message(const Servers& group, Partner& partner, Bytes data, bool is_first,
                               Signature mine) {
  const bool leads = group.rank == 0;
  uint32_t skip = is_first ? sizeof(Envelope) : 0;
  base::StreamEnd<kSends> end(partner.channel(), skip + data.size);
  bool ok = true;
  if (leads) {
    end.start();
    if (!kSends && is_first) ok = end.adopt_length();
  }
  for (size_t at = 0;; skip = 0) {
    if (leads) {
      const uint32_t step = end.span();
      partner.step = ok && end.await(step) ? end.open(step) : nullptr;
      partner.step_bytes = step, partner.is_last_step = end.left() == step;
      ok = partner.step != nullptr;
    }
    if (!group.all(ok)) break;
    char* const step = partner.step;
    const uint32_t bytes = partner.step_bytes;
    const bool is_last = partner.is_last_step;
    const Bytes part = data.part(at, bytes - skip);
    if (skip != 0 && group.rank + 1 == group.size) {
      if (kSends) *reinterpret_cast<Envelope*>(step) = {mine, true, 0};
      if (!kSends) partner.envelope = *reinterpret_cast<const Envelope*>(step);
    }
    detail::copy_bytes({group.rank, group.size}, kSends ? step + skip : part.at,
                       kSends ? part : Bytes{step + skip, part.size});
    group.all(true);
    if (leads) ok = end.close(bytes);
    if (is_last) break;
    at += bytes - skip;
  }
  if (leads) ok ? end.commit() : end.abandon();
  return ok;
}

template <class T>
class QuickAcross {
 public:
  static constexpr int kMost = detail::kRadix;

  MULTIPEER_FN QuickAcross(const Call& call, const Job& job, Partner* partners)
      : call_(call),
        job_(job),
        partners_(partners),
        rank_(call.w.team.rank()),
        size_(call.w.team.size()),
        group_(call.group, size_ - 1),
        twice_(kSums<T> && job.algorithm == detail::Algorithm::two_steps),
        chunk_(call.w.table().message_bytes - 2 * detail::kLine),
        inputs_(twice_
                    ? slices_of(job.src.here(), job.bytes, size_)
                    : Pieces::apart(job.src.here(), spreads<T>(job) ? job.stride : 0, job.bytes)),
        outputs_(twice_ ? inputs_.in(job.dst.here())
                        : Pieces::apart(job.dst.here(), kSums<T> ? 0 : job.stride, job.bytes)) {}

  // A barrier must follow.
  MULTIPEER_FN static void look_up_channels(const detail::Workspace& w, Partner* partners) {
    const Block block = this_block();
    MULTIPEER_NO_UNROLL
    for (int i = block.size() - 1 - block.rank(); i + 1 < w.team.size(); i += block.size()) {
      *reinterpret_cast<base::ChannelData*>(partners[i].channel_bytes) =
          detail::channel_of(w.table().channels, w, i + (i >= w.team.rank()), block.id());
    }
  }

  MULTIPEER_FN bool run() const {
    Round before{};
    MULTIPEER_NO_UNROLL
    for (uint32_t number = 0;; ++number) {
      const Round next = round(number);
      if (!next.exists && !before.exists) return true;
      bool ok = !next.exists || send(next);
      if (before.exists) {
        if (!next.exists) take_completions();
        ok = receive(before, ok);
      }
      if (!call_.group.all(ok) || (before.is_first && !calls_agree())) return false;
      if (before.exists) finish(before);
      before = next;
    }
  }

 private:
  struct Round {
    bool exists, is_first;
    bool has_terms;  // or else what arrives goes to the output
    size_t at;
  };

  // In two passes, two rounds of terms are followed by two of their sums. So no round depends on
  // the one just before it.
  MULTIPEER_FN Round round(uint32_t number) const {
    const size_t at = size_t{chunk_} * (twice_ ? number / 4 * 2 + number % 2 : number);
    return {number == 0 || at < inputs_.bytes, number == 0, kSums<T> && (!twice_ || number % 4 < 2),
            at};
  }

  MULTIPEER_FN int member(int partner) const { return partner + (partner >= rank_); }
  MULTIPEER_FN char* box(int partner) const { return call_.work() + size_t{chunk_} * partner; }

  MULTIPEER_FN bool send(const Round& r) const {
    bool ok = true;
    MULTIPEER_NO_UNROLL
    for (int i = group_.first_partner; i + 1 < size_; i += group_.stride) {
      const Bytes data =
          (kSums<T> && !r.has_terms ? outputs_(rank_) : inputs_(member(i))).part(r.at, chunk_);
      if (r.is_first || data.size != 0)
        ok &= move_message<true>(group_, partners_[i], data, r.is_first, call_.signature());
    }
    return ok;
  }

  // After a send that has failed, every wait here ends at once.
  MULTIPEER_FN bool receive(const Round& r, bool ok) const {
    MULTIPEER_NO_UNROLL
    for (int i = group_.first_partner; i + 1 < size_; i += group_.stride) {
      const Bytes data = r.has_terms ? Bytes{box(i), inputs_(rank_).part(r.at, chunk_).size}
                                     : outputs_(member(i)).part(r.at, chunk_);
      if (r.is_first || data.size != 0)
        ok &= move_message<false>(group_, partners_[i], data, r.is_first, {});
    }
    return ok;
  }

  // Otherwise the next call would have to, before it could send.
  MULTIPEER_FN void take_completions() const {
    const uint32_t i = call_.group.size() - 1 - call_.group.rank();
    if (group_.first_partner + 1 < static_cast<uint32_t>(size_) ||
        i + 1 >= static_cast<uint32_t>(size_))
      return;
    const base::QueuePath path = partners_[i].channel().queue_path();
    base::take_completions_early(path.watch.of_transport(), &path.queue());
  }

  MULTIPEER_FN bool calls_agree() const {
    const Signature mine = call_.signature();
    bool agree = true;
    MULTIPEER_NO_UNROLL
    for (int i = 0; i + 1 < size_; ++i) agree &= partners_[i].envelope.signature == mine;
    if (!MULTIPEER_LIKELY(agree) && call_.group.is_leader())
      blame(call_.w, call_.lane(), mine, partners_);
    return agree;
  }

  static MULTIPEER_COLD void blame(const detail::Workspace& w, uint32_t lane, Signature mine,
                                   const Partner* partners) {
    const int rank = w.team.rank();
    detail::blame_odd_member(w.team, lane, [&](int i) {
      return i == rank ? mine : partners[i - (i > rank)].envelope.signature;
    });
  }

  // Adds the terms in the order of ranks, or copies the rank's own piece. It ends with a barrier.
  MULTIPEER_FN void finish(const Round& r) const {
    const Bytes own = inputs_(rank_).part(r.at, chunk_);
    char* const result = outputs_(rank_).part(r.at, chunk_).at;
    if constexpr (kSums<T>) {
      if (!r.has_terms) return;
      sweep<T>(
          call_.threads(), Sum(job_.how.op, size_),
          Pointers<kMost>(size_, [&](int i) { return i == rank_ ? own.at : box(i - (i > rank_)); }),
          Pointers<1>(1, [&](int) { return result; }), own.size);
    } else {
      detail::copy_bytes(call_.threads(), result, own);
    }
    call_.group.sync();
  }

  const Call& call_;
  const Job& job_;
  Partner* const partners_;
  const int rank_, size_;
  const Servers group_;
  const bool twice_;
  const uint32_t chunk_;  // leaves room in a message for its head and an envelope
  const Pieces inputs_, outputs_;
};

template <class T>
MULTIPEER_FN void quick_across(const Communicator& c, const Lifetimes& lifetimes, const Turn& turn,
                               const Task& task) {
  Partner* const partners = block_object<Partners>().at;
  run_quick(
      c, lifetimes, turn, task,
      [&] { QuickAcross<T>::look_up_channels(base::Access::data(c), partners); },
      [&](const Call& call, const Job& job) { return QuickAcross<T>(call, job, partners).run(); });
}

}  // namespace multipeer::collective::stream
