// Kernels in which all ranks contend for words of one rank's part of a window. Each thread leaves
// `rounds` results in `out`, and any status but ok in *failure.
#include <multipeer/device.cuh>

using namespace multipeer;

// Offsets in the window. From kScratch on, each block has a word.
constexpr size_t kCounter = 0, kToken = 8, kLock = 16, kGuarded = 24, kScratch = 32;

#define KERNEL(name)                                                                  \
  extern "C" __global__ void name(Handle h, Window w, int64_t target, int64_t rounds, \
                                  [[maybe_unused]] uint64_t* out, Code* failure)

// Step gets a number that is unique in the job and not 0, and the place for its result.
template <class Step>
MULTIPEER_FN void repeat(const Handle& h, int64_t rounds, uint64_t* out, Code* failure, Step step) {
  const int64_t first = (blockIdx.x * blockDim.x + threadIdx.x) * rounds;
  const int64_t base = 1 + h.rank() * gridDim.x * blockDim.x * rounds;
  for (int64_t i = first; i < first + rounds; i++) {
    if (const Status status = step(base + i, out[i]); !status) {
      *failure = status.code();
      return;
    }
  }
}

KERNEL(add) {
  const Peer peer = h.peer(target);
  repeat(h, rounds, out, failure,
         [&](uint64_t, uint64_t& old) { return peer.fetch_add(w, kCounter, 1, old); });
}

KERNEL(add_leniently) {
  const Peer peer = h.peer(target).lenient();
  repeat(h, rounds, out, failure,
         [&](uint64_t, uint64_t& old) { return peer.fetch_add(w, kCounter, 1, old); });
}

KERNEL(pass_token) {
  const Peer peer = h.peer(target);
  repeat(h, rounds, out, failure,
         [&](uint64_t mine, uint64_t& old) { return peer.swap(w, kToken, mine, old); });
}

// Counts with a get and a put, under a lock. It runs with one thread in each block.
KERNEL(count_under_lock) {
  const Peer peer = h.peer(target);
  const Channel channel = peer.channel(0);
  const Thread thread = this_thread();
  const size_t scratch = kScratch + 8 * blockIdx.x;
  repeat(h, rounds, out, failure, [&](uint64_t mine, uint64_t& old) {
    Status status;
    for (uint64_t holder = 1; status && holder != 0;) {
      status = peer.compare_swap(w, kLock, 0, mine, holder);
    }
    if (status) status = channel.get(thread, w, scratch, w, kGuarded, 8);
    old = w.data<uint64_t>()[scratch / 8]++;
    if (status) status = channel.put(thread, w, kGuarded, w, scratch, 8);
    if (status) status = peer.flush(thread);
    uint64_t holder = 0;
    if (status) status = peer.compare_swap(w, kLock, mine, 0, holder);
    return status && holder != mine ? Status(Code::mismatch) : status;
  });
}

// These two leave no results, and give a mismatch if they find a wrong value. The first block of
// the target keeps storing to one half of a word, while all other blocks add to its other half.
KERNEL(add_beside_stores) {
  const Target owner(h, target, w);
  if (h.rank() != target || blockIdx.x != 0) {
    repeat(h, rounds, out, failure, [&](uint64_t, uint64_t&) {
      const Status status = owner.atomic(AtomicOp::add, kCounter + 4, 1);
      return status ? owner.signal(this_thread(), Flag::add(kToken)) : status;
    });
  } else if (threadIdx.x == 0) {
    const uint64_t adds = (h.size() * gridDim.x - 1) * blockDim.x * rounds;
    volatile uint32_t* halves = w.data<uint32_t>();
    for (uint32_t stores = 0;
         test_word(h, w.data<uint64_t>() + 1, Compare::eq, adds).code() == Code::pending;) {
      if (halves[0] != stores) *failure = Code::mismatch;
      halves[0] = ++stores;
    }
    if (halves[1] != adds) *failure = Code::mismatch;
  }
}

// Rank 0's second put has ordered its own queue by the time of the add.
KERNEL(add_behind_a_fence) {
  const Target owner(h, target, w);
  const uint64_t* words = w.data<uint64_t>();
  if (blockIdx.x != 0) return;
  if (h.rank() == 0) {
    (void)(owner.put_value(kToken, rounds) && h.fence(this_thread()) &&
           owner.put_value(kScratch, rounds) && owner.atomic(AtomicOp::add, kCounter, rounds));
  } else if (h.rank() == target) {
    if (!wait_until<uint64_t>(h, words, Compare::ne, 0) || !read_word(words + 1))
      *failure = Code::mismatch;
  }
}
