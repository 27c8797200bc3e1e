// Passes data to a mapped PE by one of NVSHMEM's ways, for ThreadSanitizer: `nvshmem_order WAY`.
//
// The sanitizer does not follow fences, and on the host every store of a value is a release. So the
// test that builds this makes each fence release the variable below, and after a fence or a quiet
// the reader acquires nothing else.
static char fences;

#include <nvshmem.h>

#include <string>
#include <thread>

#include "heap.h"
#include "world.h"

namespace mp = multipeer;

// Only kernels make calls here, so the program does without the library.
namespace multipeer::nvshmem::library {
void add_writer(StateWriter) {}
void remove_writer(StateWriter) {}
void connect() { abort(); }
bool copy_mapped(Place, const void*, int, const void*, size_t, bool, bool) { abort(); }
}  // namespace multipeer::nvshmem::library

constexpr int kThreads = 2, kCount = 8;

struct Area {
  int data[kCount];
  uint64_t flag;
};

void write(const std::string& way, Area* area) {
  alignas(16) static const int ones[kCount] = {1, 1, 1, 1, 1, 1, 1, 1};
  if (way == "set" || way == "add") {
    return nvshmemx_int_put_signal_block(area->data, ones, kCount, &area->flag, 1,
                                         way == "set" ? NVSHMEM_SIGNAL_SET : NVSHMEM_SIGNAL_ADD, 1);
  }
  if (threadIdx.x != 0) return;
  nvshmem_int_put_nbi(area->data, ones, kCount, 1);
  if (way == "fence") nvshmem_fence();
  if (way == "quiet") nvshmem_quiet();
  nvshmem_uint64_p(&area->flag, 1, 1);
}

int read(const std::string& way, Area* area) {
  if (way == "set" || way == "add") {
    nvshmem_signal_wait_until(&area->flag, NVSHMEM_CMP_EQ, 1);
  } else {
    while (mp::detail::load_relaxed(&area->flag) == 0) std::this_thread::yield();
    __tsan_acquire(&fences);
  }
  int sum = 0;
  for (const int word : area->data) sum += word;
  return sum;
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string way = argv[1];
  Heap heap;
  World<Heap> world(heap, 2, 2, {1, 1, 1, 64 << 10});
  const std::vector<mp::Window> windows = world.window(sizeof(Area));

  // The state is PE 0's. The reader's wait uses only its deadline.
  static mp::nvshmem::Layout<mp::Handle, mp::Window>::Tables tables;
  multipeer_nvshmem_state = {
      world.handle(0), windows[0], &tables, 0, {windows[0].data(), windows[1].data()}};

  int sum = 0;
  std::thread reader(
      [&] { mp::host::launch(1, 1, 0, [&] { sum = read(way, windows[1].data<Area>()); }); });
  mp::host::launch(1, kThreads, 0, [&] { write(way, windows[0].data<Area>()); });
  reader.join();
  if (sum != kCount) return 1;
  puts("passed");
}
