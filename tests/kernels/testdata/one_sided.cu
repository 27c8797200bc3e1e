// Scenarios for put, get, signals, flush and the barrier.

#include "scenario.cuh"

// A put to the next rank, made visible in each way that the guide promises.
SCENARIO(put_then_notify) {
  enum { kPutSignal, kSignal, kMessage, kFlush, kBarrier, kPointer, kWays };
  const mp::uint32_t arrived = t.g.id(), cleared = kGroups + t.g.id();
  const mp::Peer prev = t.h.peer(t.prev()), next = t.h.peer(t.next());
  const mp::Channel channel = t.channel(t.next());

  for (unsigned round = 0; round < t.a.rounds; ++round) {
    const mp::uint64_t mine = t.key(t.h.rank(), round), theirs = t.key(t.prev(), round);
    // Often whole words, for which put has a path of its own.
    auto length = [&](mp::uint64_t key) {
      return t.length(key) & (key % 3 ? ~size_t{7} : ~size_t{0});
    };
    const size_t n = length(mine), from = t.out_at() + t.skew(mix(mine, 4));
    const size_t to = t.in_at() + t.skew(mix(mine, 5));
    char* landing = t.w.data() + t.in_at() + t.skew(mix(theirs, 5));

    t.guard(landing, length(theirs));
    MUST(t.signal(t.prev(), mp::Signal::add(cleared)));
    MUST(next.consume(t.g, cleared));

    const unsigned way = (t.a.seed + round) % kWays;
    t.fill(t.w.data() + from, n, mine);
    if (way == kPutSignal) {
      MUST(channel.put_signal(t.g, t.w, to, t.w, from, n, mp::Signal::add(arrived)));
    } else if (way == kFlush || way == kBarrier) {
      MUST(channel.put_async(t.g, t.w, to, t.w, from, n));
      MUST(way == kBarrier ? t.barrier() : round % 4 < 2 ? next.flush(t.g) : t.h.flush(t.g));
    } else if (way == kPointer && next.pointer(t.w, to, n)) {
      t.fill(next.pointer(t.w, to, n), n, mine);
      t.g.sync();
    } else {
      MUST(t.put(t.next(), to, from, n));
    }
    t.fill(t.w.data() + from, n, ~mine);

    if (way == kMessage) {
      MUST(t.send(t.next(), t.out(), round % 3 * 8));
      MUST(t.recv(t.prev(), t.in(), round % 3 * 8));
    } else if (way == kFlush && round % 2 == 0) {
      MUST(next.channel(kGroups + t.g.id()).send(t.g, t.out(), round % 3 * 8));
      MUST(prev.channel(kGroups + t.g.id()).recv(t.g, t.in(), round % 3 * 8));
    } else if (way != kBarrier) {
      // After a flush, a channel that has not carried the put will do.
      const mp::Channel notifier = way == kFlush ? next.channel(kGroups + t.g.id()) : channel;
      if (way != kPutSignal) MUST(notifier.signal(t.g, mp::Signal::add(arrived)));
      MUST(prev.consume(t.g, arrived));
    }
    EXPECT(t.holds(landing, length(theirs), theirs));
    t.g.sync();
  }
}

// After a flush of a peer on any path, the next packet to a mapped peer asks for an acquire. That
// peer is the rank itself, so that the tag can be read here.
SCENARIO(flush_then_packet) {
  if (t.g.id() != 0) return;
  const int me = t.h.rank();
  const mp::detail::ChannelData own = mp::detail::Access::data(t.channel(me));
  for (unsigned flushes = 0; flushes < 2; ++flushes) {
    if (flushes) MUST(t.h.peer(t.next()).flush(t.g));
    const mp::uint32_t line = own.state()->send.packets.line % mp::detail::kLines;
    MUST(t.send(me, t.out(), 8));
    const mp::uint32_t tag = mp::detail::tag_of(own.local_mailbox()->lines[line].low);
    EXPECT(!flushes || (tag & mp::detail::kFenced));
    MUST(t.recv(me, t.in(), 8));
  }
}

// Every rank gets from every rank.
SCENARIO(get_all) {
  for (unsigned round = 0; round < t.a.rounds; ++round) {
    auto source = [&](int rank) { return t.out_at() + t.skew(t.key(rank, round)); };
    const mp::uint64_t mine = t.key(t.h.rank(), round);
    t.fill(t.w.data() + source(t.h.rank()), t.length(mine), mine);
    MUST(t.barrier());
    for (int peer = 0; peer < t.h.size(); ++peer) {
      const mp::uint64_t key = t.key(peer, round);
      const size_t n = t.length(key), to = t.in_at() + t.skew(mix(mine, peer));
      t.guard(t.w.data() + to, n);
      if (round % 2) {
        MUST(t.channel(peer).get(t.g, t.w, to, t.w, source(peer), n));
      } else {
        MUST(t.channel(peer).get_async(t.g, t.w, to, t.w, source(peer), n));
        MUST(t.h.flush(t.g));
      }
      EXPECT(t.holds(t.w.data() + to, n, key));
      t.g.sync();
    }
    MUST(t.barrier());
  }
}

// The six comparisons, just below, at and above a value that is negative if taken as signed.
SCENARIO(comparisons) {
  constexpr mp::uint64_t kValue = 0x8000000000000000;
  const mp::uint32_t slot = t.h.signals() - 1 - t.g.id();
  const mp::Peer prev = t.h.peer(t.prev());
  MUST(t.signal(t.next(), mp::Signal::set(slot, kValue - 2)));
  MUST(t.signal(t.next(), mp::Signal::add(slot, 2)));
  MUST(prev.wait(t.g, slot, mp::Compare::eq, kValue));

  mp::uint64_t seen = 0;
  MUST(prev.read(slot, seen));
  EXPECT(seen == kValue);

  // For each of ge, le, gt, lt, eq and ne, whether it holds against kValue - 1, + 0 and + 1.
  const char* truth = "110011100001010101";
  for (unsigned i = 0; truth[i]; ++i) {
    const auto compare = static_cast<mp::Compare>(i / 3);
    const mp::uint64_t value = kValue - 1 + i % 3;
    const mp::Status tested = prev.test(t.g, slot, compare, value);
    if (truth[i] == '0') {
      GIVES(tested, pending);
    } else {
      MUST(tested);
      MUST(prev.wait(t.g, slot, compare, value));
    }
  }
  MUST(t.barrier());
  MUST(t.signal(t.next(), mp::Signal::set(slot, 0)));
  MUST(t.barrier());
}

// Tests for a consume and a message find what has come, and take nothing.
SCENARIO(polls) {
  const mp::uint32_t slot = 2 * kGroups + 2 + t.g.id();
  const mp::Peer prev = t.h.peer(t.prev());
  const mp::Channel from = t.channel(t.prev());
  MUST(t.signal(t.next(), mp::Signal::add(slot)));
  MUST(t.barrier());
  GIVES(from.test_recv(t.g), pending);
  GIVES(prev.test_consume(t.g, slot, 2), pending);
  MUST(prev.test_consume(t.g, slot));
  MUST(prev.consume(t.g, slot));
  GIVES(prev.test_consume(t.g, slot), pending);
  MUST(t.barrier());

  MUST(t.send(t.next(), t.out(), 8));
  mp::Status begun = mp::Code::pending;
  while (begun.code() == mp::Code::pending) begun = from.test_recv(t.g);
  MUST(begun);
  MUST(t.recv(t.prev(), t.in(), 8));
  GIVES(from.test_recv(t.g), pending);
  MUST(t.barrier());
}

// Every thread adds to one signal of the next rank, with atomics and as on a link without them.
SCENARIO(many_adders) {
  mp::detail::ChannelData data = mp::detail::Access::data(t.h.peer(t.next()).channel(0));
  for (mp::uint32_t slot = 2 * kGroups; slot < 2 * kGroups + 2; ++slot) {
    const auto channel = mp::detail::Access::make<mp::Channel>(data);
    for (unsigned i = t.g.rank(); i < t.a.rounds; i += t.g.size()) {
      EXPECT(static_cast<bool>(channel.signal(mp::this_thread(), mp::Signal::add(slot, 3))));
    }
    if (t.g.id() == 0) {
      const mp::Peer prev = t.h.peer(t.prev());
      MUST(prev.consume(t.g, slot, 3 * kGroups * t.a.rounds));
      GIVES(prev.within(1).test(t.g, slot, mp::Compare::eq, 0), pending);
    }
    data.entry.native_atomics = false;
  }
}

// Every thread puts a few bytes of its own. Warps diverge, and their threads use two channels.
SCENARIO(many_putters) {
  constexpr size_t kPuts = 200;
  for (unsigned round = 0; round < t.a.rounds; ++round) {
    const size_t each = round % 2 ? 8 : 5 + round, n = each * kPuts;
    t.guard(t.w.data() + t.in_at() + 16, n);
    t.fill(t.w.data() + t.out_at(), n, t.key(t.h.rank(), round));
    MUST(t.barrier());
    for (size_t i = t.g.rank(); i < kPuts; i += t.g.size()) {
      const mp::Channel channel = t.h.peer(t.next()).channel(round == 2 && i % 7 == 0);
      const size_t to = t.in_at() + 16 + each * i, from = t.out_at() + each * i;
      const mp::Status put = round == 3 && i % 3 == 0
                                 ? channel.put(mp::this_thread(), t.w, to, t.w, from, each)
                                 : channel.put_async(mp::this_thread(), t.w, to, t.w, from, each);
      EXPECT(static_cast<bool>(put));
    }
    MUST(t.barrier());
    EXPECT(t.holds(t.w.data() + t.in_at() + 16, n, t.key(t.prev(), round)));
    t.g.sync();
  }
  MUST(t.barrier());
}

// No rank leaves a barrier before all have come to it.
SCENARIO(barriers) {
  const size_t at = t.in_at();
  for (unsigned round = 1; round <= t.a.rounds; ++round) {
    t.delay(t.key(t.h.rank(), round));
    // Two sets of words, used in turn: a rank may be one barrier ahead.
    const size_t set = at + round % 2 * 8 * t.h.size();
    if (t.g.rank() == t.g.size() - 1) t.w.data<mp::uint64_t>()[t.out_at() / 8] = t.a.seed + round;
    for (int peer = 0; peer < t.h.size(); ++peer) {
      MUST(t.put(peer, set + 8 * t.h.rank(), t.out_at(), 8));
    }
    MUST(t.barrier());
    t.for_each(t.h.size(), [&](size_t peer) {
      EXPECT(t.w.data<mp::uint64_t>()[set / 8 + peer] == t.a.seed + round);
    });
  }
  MUST(t.barrier());
}
