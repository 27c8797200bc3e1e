// The exchanges between domains. Rail j joins the members with index j of all domains. In a domain
// of m members that has no such index, member j % m serves the rail too, after its lower ones.
//
// A pass moves blocks along a rail, in rounds at the distances 1, 4, 16 and so on. In each round a
// member sends to the three that are 1, 2 and 3 times that far ahead, and receives from those
// behind. So it has O(log d) peers, for any number d of domains.
//
// Every pass has the same messages, some of them empty, and each message names the sender's call.
// So whatever calls the members make, each completes its first pass, and then knows if any differs.
#pragma once

#include <multipeer/collective/call.cuh>
#include <multipeer/collective/combine.cuh>
#include <multipeer/collective/messages.cuh>

namespace multipeer::collective::detail {

constexpr int kRadix = 4;

// The start of a message. Its data follows.
struct Envelope {
  Signature signature;
  uint64_t alike;   // see Call::alike
  uint64_t length;  // only the receiver uses this
};

// The lane's work area holds a block for each domain, in kRadix x message_bytes. Then come kRadix
// boxes for what arrives and three for what leaves, each with room for a message.
template <class Group>
class Rail {
 public:
  MULTIPEER_FN Rail(Call<Group>& call, int rail)
      : call_(call),
        table_(call.w.table()),
        rail_(rail),
        own_(table_.own),
        count_(call.w.domains) {}

  // Gives each domain the blocks of all, or only the domain `to`. Block i is domain i's. But with
  // `from` there is just one, which that domain has.
  MULTIPEER_OUTLINE bool gather(uint32_t pitch, int from = -1, int to = -1) {
    return gather_blocks(pitch, from, to) && conclude();
  }

  // Leaves in block i of domain i the reduction of all domains' blocks i. But with `from` it only
  // scatters the blocks of that domain.
  //
  // After each round a member keeps a quarter of its blocks, renumbered from 0: those whose owners
  // lie a multiple of the next distance ahead.
  template <class T>
  MULTIPEER_OUTLINE bool reduce(Levels& levels, uint32_t pitch, int from = -1) {
    char* const blocks = call_.work();
    MULTIPEER_NO_UNROLL
    for (int distance = 1; distance < count_; distance *= kRadix) {
      const int held = (count_ + distance - 1) / distance;
      const auto count_of = [&](int sender, int j) {
        return from < 0 || behind(sender, from) < distance ? (held - j + kRadix - 1) / kRadix : 0;
      };
      if (count_of(own_, 0) != 0) {
        copy_each(call_.threads(), held, pitch, [&](int i) -> Copy {
          return {(i % kRadix == 0 ? arrived(0) : leaving(i % kRadix)) + i / kRadix * pitch,
                  {blocks + (distance == 1 ? ahead(own_, i) : i) * pitch, pitch}};
        });
      }
      if (!exchange(distance, [&](int sender, int j) { return count_of(sender, j) * pitch; }))
        return false;

      const bool is_last = held <= kRadix;
      char* kept = blocks + (is_last ? own_ * pitch : 0);
      const size_t whole = held / kRadix * pitch, box = arrived(1) - arrived(0);
      if (from >= 0) {
        const int j = behind(own_, from) / distance;
        if (j < kRadix)
          copy_bytes(call_.threads(), kept, {arrived(j), size_t{pitch} * count_of(from, j)});
      } else if constexpr (!kSame<T, NoType>) {
        const Reduction how = levels.next(smaller(held, +kRadix), is_last);
        combine<T>(call_.group, how, Buffers::apart(arrived(0), box, kRadix), Buffers::one(kept),
                   whole);
        if (held % kRadix != 0) {
          combine<T>(call_.group, how, Buffers::apart(arrived(0) + whole, box, held % kRadix),
                     Buffers::one(kept + whole), pitch);
        }
      }
      call_.group.sync();
    }
    return conclude();
  }

  // An all-to-all of at most kRadix domains, whose pieces are no longer than a message.
  MULTIPEER_OUTLINE bool swap(Pieces in, Pieces out) {
    copy_each(call_.threads(), count_, out.bytes, [&](int j) -> Copy {
      return {j == 0 ? in(own_).at : leaving(j), out(ahead(own_, j))};
    });
    if (!exchange(1, [&](int, int) { return out.bytes; }) || !conclude()) return false;
    copy_each(call_.threads(), count_ - 1, in.bytes, [&](int i) -> Copy {
      return {in(behind(own_, i + 1)).at, {arrived(i + 1), in.bytes}};
    });
    return call_.group.all(true);
  }

 private:
  // The bytes of data in a round's messages, by j - 1.
  struct Lengths {
    uint32_t out[kRadix - 1], in[kRadix - 1];
  };

  MULTIPEER_FN int ahead(int domain, int steps) const { return (domain + steps) % count_; }
  MULTIPEER_FN int behind(int domain, int steps) const { return ahead(domain, count_ - steps); }

  // Where the data of a box starts.
  MULTIPEER_FN char* arrived(int j) const {
    return call_.work() + size_t{table_.message_bytes} * (kRadix + j) + kLine * (j + 1);
  }
  MULTIPEER_FN char* leaving(int j) const { return arrived(kRadix - 1 + j); }
  MULTIPEER_FN static Envelope* envelope(char* data) {
    return reinterpret_cast<Envelope*>(data) - 1;
  }

  // Before a round, a member has the blocks of the `distance` domains up to its own.
  MULTIPEER_OUTLINE bool gather_blocks(uint32_t pitch, int from, int to) {
    MULTIPEER_NO_UNROLL
    for (int distance = 1; distance < count_; distance *= kRadix) {
      const auto count_of = [&](int sender, int j) -> int {
        const int most = smaller(distance, count_ - j * distance);
        if (from >= 0) return behind(sender, from) < most;
        if (to < 0) return most;
        const int left = behind(to, sender);
        return left % (kRadix * distance) == j * distance ? smaller(distance, count_ - left) : 0;
      };
      const auto copy_blocks = [&](bool leave) {
        const int each = from >= 0 ? 1 : distance;
        copy_each(call_.threads(), pitch == 0 ? 0 : peers(distance) * each, pitch,
                  [&](int i) -> Copy {
                    const int j = 1 + i / each, k = i % each,
                              sender = leave ? own_ : behind(own_, j * distance);
                    if (k >= count_of(sender, j)) return {};
                    char* block = call_.work() + (from >= 0 ? 0 : behind(sender, k)) * pitch;
                    return leave ? Copy{leaving(j) + k * pitch, {block, pitch}}
                                 : Copy{block, {arrived(j) + k * pitch, pitch}};
                  });
      };
      copy_blocks(true);
      if (!exchange(distance, [&](int sender, int j) { return count_of(sender, j) * pitch; }))
        return false;
      copy_blocks(false);
      call_.group.sync();
    }
    return true;
  }

  MULTIPEER_FN int peers(int distance) const {
    return smaller((count_ - 1) / distance, kRadix - 1);
  }

  template <class F>
  MULTIPEER_FN bool exchange(int distance, const F& length_of) {
    Lengths lengths{};
    MULTIPEER_UNROLL
    for (int j = 1; j < kRadix; ++j) {
      if (j > peers(distance)) continue;
      lengths.out[j - 1] = length_of(own_, j);
      lengths.in[j - 1] = length_of(behind(own_, j * distance), j);
    }
    return exchange_messages(distance, lengths);
  }

  // Sends a round's messages, and then receives. A send waits only for messages of earlier rounds
  // to be read, which needs nothing more of this member.
  MULTIPEER_OUTLINE bool exchange_messages(int distance, Lengths lengths) {
    const int count = peers(distance);
    uint32_t longest = 0;
    MULTIPEER_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      longest = larger(longest, larger(lengths.out[i], lengths.in[i]));
      if (call_.group.is_leader()) *envelope(leaving(i + 1)) = {call_.signature(), call_.alike, 0};
    }
    call_.group.sync();
    const bool ok =
        for_messages(call_.group, 2 * count, longest, [&](const Crew<Group>& crew, int i) {
          const bool sends = i < count;
          const int j = 1 + i % count,
                    domain = sends ? ahead(own_, j * distance) : behind(own_, j * distance);
          const base::ChannelData channel =
              channel_of(table_.channels, call_.w,
                         table_.member(domain, rail_ % table_.size(domain)), call_.lane());
          Envelope* start = envelope(sends ? leaving(j) : arrived(j));
          Bytes message{reinterpret_cast<char*>(start),
                        sizeof(Envelope) + (sends ? lengths.out : lengths.in)[j - 1]};
          if (sends) return send_message(crew, channel, message);
          return (call_.verified || learn_length(crew, channel, start, message.size)) &&
                 recv_message(crew, channel, message);
        });
    MULTIPEER_NO_UNROLL
    for (int j = 1; ok && !call_.verified && j <= count; ++j) {
      const Envelope theirs = *envelope(arrived(j));
      call_.alike &= theirs.alike && theirs.signature == call_.signature();
    }
    return ok;
  }

  // The sender may be making another call, so this looks at the message's length first.
  MULTIPEER_FN bool learn_length(const Crew<Group>& crew, const base::ChannelData& from,
                                 Envelope* box, size_t& length) const {
    base::Seen<uint64_t> seen{length, true};
    if (crew.is_leader()) seen = base::await_length(from), box->length = seen.value;
    if (MULTIPEER_LIKELY(crew.all(seen.ok && seen.value == length))) return true;
    if (!crew.all(seen.ok)) return false;
    length = smaller<size_t>(box->length, sizeof(Envelope) + table_.message_bytes);
    return true;
  }

  MULTIPEER_FN bool conclude() {
    call_.verified = true;
    return MULTIPEER_LIKELY(call_.alike) || blame();
  }

  // The members of rail 0 gather all signatures, and fail the transport with the member that
  // differs at fault. The others wait to hear of that.
  MULTIPEER_OUTLINE bool blame() {
    const Workspace& w = call_.w;
    const Signature mine = call_.signature();
    Signature* all = reinterpret_cast<Signature*>(call_.work());
    if (count_ <= kRadix && table_.rails == 1) {
      // One round has brought them all, and a member in a quick kernel would make no other.
      if (call_.group.is_leader()) {
        blame_odd_member(w.team, call_.lane(), [&](int member) {
          const int domain = table_.seats()[member].domain;
          return domain == own_ ? mine : envelope(arrived(behind(own_, domain)))->signature;
        });
      }
    } else if (rail_ == 0) {
      call_.group.sync();
      MULTIPEER_NO_UNROLL
      for (int mate = call_.group.rank(); mate < call_.size; mate += call_.group.size())
        all[own_ * table_.rails + mate] = mate == 0 ? mine : call_.slots().signature_from(mate);
      call_.group.sync();
      if (gather_blocks(table_.rails * sizeof(Signature), -1, -1) && call_.group.is_leader()) {
        blame_odd_member(w.team, call_.lane(), [&](int member) {
          const Seat seat = table_.seats()[member];
          return all[seat.domain * table_.rails + seat.index];
        });
      }
    } else if (call_.group.is_leader()) {
      for (base::Spin spin;
           spin.again(w.watch(w.world(0)), {base::Wait::flag, call_.lane(), 0, 0});) {
      }
    }
    return call_.group.all(false);
  }

  Call<Group>& call_;
  const Domains& table_;
  const int rail_, own_, count_;
};

}  // namespace multipeer::collective::detail
