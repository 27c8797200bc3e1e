// Scenarios for the calls of a Target, for fences, and for waits on words.

#include "scenario.cuh"

using mp::AtomicOp;
using mp::Compare;
using mp::Flag;
using u32 = mp::uint32_t;
using u64 = mp::uint64_t;

__device__ inline mp::Target at(const Test& t, int rank) { return {t.h, rank, t.w}; }

// Zeroes the start of the group's area for arrivals, and waits until all ranks have.
__device__ __noinline__ mp::Status clear(const Test& t, size_t bytes) {
  if (const mp::Status status = t.barrier(); !status) return status;
  t.for_each(bytes, [&](size_t i) { t.w.data()[t.in_at() + i] = 0; });
  return t.barrier();
}

__device__ __noinline__ mp::Status await(const Test& t, size_t offset, u64 value) {
  return mp::wait_until(t.h, t.w.data<u64>() + offset / 8, Compare::ge, value);
}

__device__ __noinline__ mp::Status signal(const Test& t, int rank, Flag flag) {
  return at(t, rank).signal(t.g, flag);
}

// A put from private memory or from the window is there when a flag shows, however the flag is
// ordered behind it. The source is overwritten as soon as that is allowed.
SCENARIO(put_then_flag) {
  const size_t flag = t.in_at(), cleared = flag + 8;
  const mp::Target next = at(t, t.next());
  MUST(clear(t, 16));
  for (unsigned round = 0; round < t.a.rounds; ++round) {
    const u64 mine = t.key(t.h.rank(), round), theirs = t.key(t.prev(), round);
    const auto length = [&](u64 key) { return t.length(key) * 7 / 8; };
    const auto to = [&](u64 key) { return flag + 16 + t.skew(key); };
    t.guard(t.w.data() + to(theirs), length(theirs));
    MUST(signal(t, t.prev(), Flag::add(cleared)));
    MUST(await(t, cleared, round + 1));

    char* src = (mine % 3 ? t.out() : t.w.data() + t.out_at()) + t.skew(mix(mine, 4));
    const Flag next_value = round % 2 ? Flag::add(flag) : Flag::set(flag, round + 1);
    const unsigned way = round / 2 % 3;
    t.fill(src, length(mine), mine);
    MUST(way == 0 ? next.put_signal(t.g, to(mine), src, length(mine), next_value)
                  : next.put(t.g, to(mine), src, length(mine)));
    t.fill(src, length(mine), ~mine);
    if (way == 1) MUST(signal(t, t.next(), next_value));
    if (way == 2) MUST(t.h.fence(t.g));
    if (way == 2 && t.g.rank() + 1 == t.g.size()) {
      EXPECT(bool(round % 2 ? next.atomic(AtomicOp::add, flag, u64{1})
                            : next.put_value(flag, u64{round + 1})));
    }
    MUST(await(t, flag, round + 1));
    EXPECT(t.holds(t.w.data() + to(theirs), length(theirs), theirs));
    t.g.sync();
  }
  MUST(t.barrier());
}

// Calls of every kind on one word take effect in their order, with a fence between each two.
SCENARIO(fences) {
  const size_t word = t.in_at();
  const mp::Target next = at(t, t.next());
  for (unsigned round = 0; round < t.a.rounds; ++round) {
    MUST(clear(t, 64));
    u64 want = 0;
    for (unsigned i = 0; i < 6; ++i) {
      const u64 value = mix(t.key(0, round), i), way = value % 4;
      u64* src = reinterpret_cast<u64*>(value / 4 % 2 ? t.out() : t.w.data() + t.out_at()) + 8 * i;
      if (t.g.is_leader()) *src = value;
      if (way == 0) MUST(next.put_async(t.g, word, src, value / 8 % 2 ? 8 : 64));
      if (way == 1 && t.g.is_leader()) EXPECT(bool(next.put_value(word, value)));
      if (way >= 2 && t.g.rank() + 1 == t.g.size())
        EXPECT(bool(next.atomic(way == 2 ? AtomicOp::add : AtomicOp::bxor, word, value)));
      want = way == 2 ? want + value : way == 3 ? want ^ value : value;
      MUST(t.h.fence(t.g));
    }
    MUST(t.barrier());
    EXPECT(t.w.data<u64>()[word / 8] == want);
  }
  MUST(t.barrier());
}

SCENARIO(gets) {
  const mp::Target next = at(t, t.next());
  for (unsigned round = 0; round < t.a.rounds; ++round) {
    const u64 mine = t.key(t.h.rank(), round), theirs = t.key(t.next(), round);
    char* dst = (theirs % 3 ? t.in() : t.w.data() + t.in_at()) + t.skew(mix(theirs, 4));
    const size_t from = t.out_at() + t.skew(theirs), bytes = t.length(theirs);
    t.fill(t.w.data() + t.out_at() + t.skew(mine), t.length(mine), mine);
    MUST(t.barrier());
    t.guard(dst, bytes);
    MUST(round % 2 ? next.get(t.g, dst, from, bytes) : next.get_async(t.g, dst, from, bytes));
    if (round % 2 == 0) MUST(t.h.flush(t.g));
    EXPECT(t.holds(dst, bytes, theirs));
    MUST(t.barrier());
  }
}

// Every thread at once puts from its stack and gets to it, and does the same with single values.
SCENARIO(every_thread) {
  constexpr unsigned kWords = 6;
  const mp::Target next = at(t, t.next());
  const mp::Thread thread = mp::this_thread();
  const size_t mine = t.in_at() + t.g.rank() * 64, values = mine + 8 * kWords;
  const u64 key = t.key(t.h.rank(), t.g.rank());
  u64 sent[kWords], back[kWords] = {}, wide = 0;
  for (unsigned i = 0; i < kWords; ++i) sent[i] = key + i;
  float real = 0;
  short half = 0;
  char small[2] = {};
  MUST(clear(t, 64 * 512));
  EXPECT(next.put(thread, mine, sent, sizeof(sent)) && next.put_value(values, key) &&
         next.put_value(values + 8, 0.5f) && next.put_value<short>(values + 12, -2) &&
         next.put_value(values + 14, 'x') && t.h.flush(thread));
  EXPECT(next.get(thread, back, mine, sizeof(back)) && next.get_value(values, wide) &&
         next.get_value(values + 8, real) && next.get_value(values + 12, half) &&
         next.get_value(values + 14, small[0]) && next.get_value(values + 15, small[1]));
  for (unsigned i = 0; i < kWords; ++i) EXPECT(back[i] == key + i);
  EXPECT(wide == key && real == 0.5f && half == -2 && small[0] == 'x' && small[1] == 0);
  MUST(t.barrier());
  EXPECT(t.w.data<u64>()[t.in_at() / 8] == t.key(t.prev(), 0));
}

// Puts every second element to every third place, backwards, and gets them back side by side.
template <class T>
__device__ __noinline__ void strides_of(const Test& t) {
  constexpr size_t kCount = 37, kSize = sizeof(T), kBytes = 3 * kCount * kSize;
  const size_t last = t.in_at() + kBytes - 3 * kSize;
  const u64 mine = t.key(t.h.rank(), kSize), theirs = t.key(t.prev(), kSize);
  MUST(clear(t, kBytes));
  t.fill(t.out(), 2 * kCount * kSize, mine);
  MUST(at(t, t.next()).put_strided(t.g, last, -3, reinterpret_cast<T*>(t.out()), 2, kCount));
  MUST(t.barrier());
  t.for_each(kBytes, [&](size_t i) {
    const size_t place = i / kSize, from = 2 * (kCount - 1 - place / 3) * kSize + i % kSize;
    EXPECT(t.w.data()[t.in_at() + i] == (place % 3 ? 0 : t.pattern(theirs, from)));
  });
  MUST(at(t, t.next()).get_strided(t.g, reinterpret_cast<T*>(t.in()), 1, last, -3, kCount));
  t.for_each(kCount * kSize, [&](size_t i) {
    EXPECT(t.in()[i] == t.pattern(mine, 2 * (i / kSize) * kSize + i % kSize));
  });
}

struct Wide {
  u64 halves[2];
};

SCENARIO(strides) {
  strides_of<short>(t);
  strides_of<Wide>(t);
  MUST(t.barrier());
}

// One thread's atomics on a word give what the same operations give here.
template <class T>
__device__ __noinline__ void atomics_on(const Test& t, size_t word) {
  const mp::Target next = at(t, t.next());
  T want = 0, old = 0;
  for (unsigned i = 0; i < 14; ++i) {
    const T value = static_cast<T>(mix(t.a.seed, word, i));
    const AtomicOp op = static_cast<AtomicOp>(i % 5);
    if (i >= 10) {
      const T expected = i % 2 ? want : ~want;
      EXPECT(next.compare_swap(word, expected, value, old) && old == want);
      if (i % 2) want = value;
      continue;
    }
    EXPECT(i < 5 ? next.fetch_atomic(op, word, value, old) && old == want
                 : next.atomic(op, word, value) && t.h.fence(mp::this_thread()));
    const T results[] = {T(want + value), T(want & value), T(want | value), T(want ^ value), value};
    want = results[i % 5];
    EXPECT(next.fetch_atomic(AtomicOp::bor, word, T{0}, old) && old == want);
  }
  EXPECT(next.atomic(AtomicOp::swap, word, T{7}) && t.h.fence(mp::this_thread()));
}

// The upper word of a pair comes first, so that a carry from the lower would show.
SCENARIO(each_atomic) {
  MUST(clear(t, 16));
  if (t.g.is_leader()) {
    atomics_on<u64>(t, t.in_at());
    atomics_on<u32>(t, t.in_at() + 12);
    atomics_on<u32>(t, t.in_at() + 8);
  }
  MUST(t.barrier());
  const u32* words = t.w.data<u32>() + t.in_at() / 4;
  EXPECT(words[0] == 7 && words[1] == 0 && words[2] == 7 && words[3] == 7);
}

// All ranks add to two neighbouring words of rank 0, and then to one signal there.
SCENARIO(many_ranks_add) {
  const size_t flag = t.in_at(), pair = flag + 8;
  const mp::Target root = at(t, 0);
  MUST(clear(t, 16));
  for (unsigned i = t.g.rank(); i < t.a.rounds; i += t.g.size())
    EXPECT(bool(root.atomic(AtomicOp::add, pair + i % 2 * 4, i % 2 ? 3 : -1)));
  MUST(signal(t, 0, Flag::add(flag, t.h.rank() + 1)));
  if (t.h.rank() == 0) {
    const int ranks = t.h.size(), each = ranks * t.a.rounds / 2;
    MUST(await(t, flag, ranks * (ranks + 1) / 2));
    EXPECT(t.w.data<int>()[pair / 4] == -each && t.w.data<int>()[pair / 4 + 1] == 3 * each);
  }
  MUST(t.barrier());
}

// The words are -1, 0, 5 and 0, and then the previous rank writes -3 to the second.
template <class T>
__device__ __noinline__ void lists_of(const Test& t) {
  MUST(clear(t, 32));
  T* words = t.w.data<T>() + t.in_at() / sizeof(T);
  const T values[] = {-1, -3, 5, 1};
  const int not_first[] = {1, 0, 0, 0}, not_last[] = {0, 0, 0, 1}, none[] = {1, 1, 1, 1};
  const mp::Words<T> negative{words, 4, Compare::lt, 0, nullptr, not_first};
  const mp::Words<T> equal{words, 4, Compare::eq, 0, values, not_last};
  const mp::Words<T> empty{words, 4, Compare::eq, 9, nullptr, none};
  size_t index, indices[4], found;
  if (t.g.is_leader()) {
    words[0] = -1, words[2] = 5;
    EXPECT(mp::test_any(t.h, negative, index).code() == mp::Code::pending && index == mp::kNoWord);
    EXPECT(mp::test_some(t.h, negative, indices, found).code() == mp::Code::pending && !found);
    EXPECT(mp::test_all(t.h, equal).code() == mp::Code::pending);
    EXPECT(mp::test_some(t.h, equal, indices, found) && found == 2 && indices[1] == 2);
    EXPECT(mp::test_word(t.h, words, Compare::le, T{0}) && mp::wait_all(t.h, empty));
    EXPECT(mp::wait_any(t.h, empty, index) && index == mp::kNoWord);
  }
  MUST(t.barrier());
  if (!t.g.is_leader()) return;
  t.delay(t.h.rank());
  EXPECT(bool(at(t, t.next()).put_value(t.in_at() + sizeof(T), T{-3})));
  T seen = 0;
  const unsigned way = (t.g.id() + sizeof(T) / 8 * 2) % 4;
  if (way == 0) EXPECT(mp::wait_any(t.h, negative, index) && index == 1);
  if (way == 1) EXPECT(mp::wait_some(t.h, negative, indices, found) && found == 1 && *indices == 1);
  if (way == 2) EXPECT(bool(mp::wait_all(t.h, equal)));
  if (way == 3) EXPECT(mp::wait_until(t.h, words + 1, Compare::lt, T{0}, seen) && seen == -3);
  EXPECT(mp::read_word(words + 1) == -3);
}

SCENARIO(lists) {
  lists_of<mp::int8_t>(t);
  lists_of<mp::int64_t>(t);
  MUST(t.barrier());
}

// The window is opened from a token of rank 1. It has been withdrawn unless there are rounds.
LENIENT_SCENARIO(through_a_token) {
  const mp::Target owner = at(t, 1);
  const size_t flag = t.in_at(), bytes = 1000;
  u64 value = 0;
  if (t.a.rounds == 0) {
    GIVES(owner.put(t.g, flag, t.out(), bytes), withdrawn);
    GIVES(owner.get_value(flag, value), withdrawn);
    GIVES(signal(t, 1, Flag::add(flag)), withdrawn);
    return;
  }
  GIVES(at(t, 0).get_value(flag, value), bad_window);
  t.fill(t.out(), bytes, t.a.seed);
  MUST(owner.put_signal(t.g, flag + 8, t.out(), bytes, Flag::add(flag, 5)));
  t.guard(t.in() + 16, bytes);
  MUST(owner.get(t.g, t.in() + 16, flag + 8, bytes));
  EXPECT(t.holds(t.in() + 16, bytes, t.a.seed) && owner.get_value(flag, value) && value == 5);
}

// No rank writes these words. After the timeout, no call reaches a peer.
SCENARIO(words_time_out) {
  size_t index;
  const mp::Words<int> words{t.w.data<int>(), 3, Compare::eq, 4, nullptr, t.w.data<int>() + 4};
  t.w.data<int>()[4] = 1;
  GIVES(mp::wait_any(t.h.within(20'000'000), words, index), timeout);
  GIVES(at(t, t.next()).put_value(0, 1), timeout);
  GIVES(at(t, t.next()).atomic(AtomicOp::add, 0, 1), timeout);
  GIVES(signal(t, t.next(), Flag::add(0)), timeout);
  GIVES(t.h.fence(t.g), timeout);
}
