// The symmetric heap, which is a list of windows, and the program's own buffers.

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "job.h"

namespace multipeer::nvshmem {
namespace {

constexpr size_t kLeastAlignment = 512, kSegmentUnit = 2 << 20, kMostBytes = size_t{1} << 50;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

size_t usual_segment_bytes(const Job& j) { return j.on_host_device ? 64 << 20 : 1 << 30; }

size_t first_segment_bytes(const Job& j) {
  const char* text = getenv("NVSHMEM_SYMMETRIC_SIZE");
  if (!text) return usual_segment_bytes(j);
  char* rest;
  double bytes = strtod(text, &rest);
  if (const size_t unit = std::string("KMGT").find(toupper(*rest)); unit != std::string::npos) {
    bytes *= size_t{1024} << 10 * unit;
    rest += 1 + (toupper(rest[1]) == 'B');
  }
  if (*rest || !(bytes >= 1 && bytes <= kMostBytes))
    fail(std::string("NVSHMEM_SYMMETRIC_SIZE=") + text + ": give a size such as 4096, 512M or 2G");
  return bytes;
}

// A running kernel may read the table, so an entry never moves, and comes before the count.
void write_entry(const Job& j, size_t index) {
  Opaque<MP_WINDOW_BYTES> entry{};
  if (j.segments[index].bytes != 0)
    check(mp_window_handle(j.segments[index].window, &entry, sizeof(entry)));
  const uint64_t count = j.segments.size();
  check(mp_device_write(j.transport, &j.state.tables->segments[index], &entry, sizeof(entry)));
  check(mp_device_write(j.transport, &j.state.tables->segment_count, &count, sizeof(count)));
}

// Makes a segment of new memory, or of the buffer. If a PE cannot, all print why and get null.
Segment* add_segment(Job& j, void* buffer, size_t bytes) {
  const auto is_unused = [](const Segment& segment) { return segment.bytes == 0; };
  const size_t index =
      std::find_if(j.segments.begin(), j.segments.end(), is_unused) - j.segments.begin();
  mp_window window;
  if (index == kMaxSegments ||
      (buffer ? mp_transport_register(MP_BACKGROUND, j.transport, buffer, bytes, &window)
              : mp_transport_new_window(MP_BACKGROUND, j.transport, bytes, &window)) != MP_OK) {
    fprintf(stderr, "multipeer: PE %d: cannot add %zu bytes to the symmetric heap: %s\n", j.rank,
            bytes, index == kMaxSegments ? "it has too many segments" : mp_error_message());
    check(mp_transport_err(j.transport));
    return nullptr;
  }
  j.segments.resize(std::max(j.segments.size(), index + 1));
  j.segments[index] = {window, static_cast<char*>(mp_window_ptr(window)), bytes, !!buffer, {}};
  write_entry(j, index);
  return &j.segments[index];
}

// Takes the first gap that is large enough. A window has the same place in a page on all PEs.
char* take(Segment& segment, size_t bytes, size_t alignment) {
  if (segment.registered) return nullptr;
  const size_t start = reinterpret_cast<size_t>(segment.start);
  size_t offset = round_up(start, alignment) - start;
  for (const auto& [next, end] : segment.taken) {
    if (offset + bytes <= next) break;
    offset = round_up(start + end, alignment) - start;
  }
  if (offset + bytes > segment.bytes) return nullptr;
  segment.taken[offset] = offset + bytes;
  return segment.start + offset;
}

void zero(const Job& j, char* memory, size_t bytes) {
  if (!j.gpu) return static_cast<void>(memset(memory, 0, bytes));
  const Gpu::Current current(*j.gpu);
  DRIVER(cuMemsetD8Async, memory, 0, bytes, j.gpu->stream({nullptr, true}));
  j.gpu->await({nullptr, true});
}

}  // namespace

const Segment* find_segment(const Job& j, const void* at, size_t bytes) {
  for (const Segment& segment : j.segments) {
    if (segment.holds(at, bytes)) return &segment;
  }
  return nullptr;
}

void open_heap(Job& j) {
  if (!add_segment(j, nullptr, round_up(first_segment_bytes(j), kSegmentUnit)))
    fail(
        "it has no symmetric heap; set NVSHMEM_SYMMETRIC_SIZE to the same, smaller size on all "
        "PEs");
  check(mp_window_handle(j.segments[0].window, &j.state.heap, sizeof(j.state.heap)));
  const int size = mp_transport_size(j.transport);
  j.state.first_listed = std::max(std::min(j.rank - kListedPes / 2, size - kListedPes), 0);
  for (int i = 0; i < std::min(size, kListedPes); ++i) {
    j.state.parts[i] =
        static_cast<char*>(mp_window_peer_ptr(j.segments[0].window, j.state.first_listed + i));
  }
}

void* library::allocate(size_t bytes, size_t alignment, bool zeroes) {
  Job& j = job();
  if (bytes == 0) return nullptr;
  const size_t page = j.on_host_device ? 4096 : kSegmentUnit;
  if (alignment == 0 || page % alignment != 0)
    fail("nvshmem_align: the alignment must be a power of two up to " + std::to_string(page));
  if (alignment > 1) agree(j, "nvshmem_align", alignment);
  alignment = std::max(alignment, kLeastAlignment);
  char* memory = nullptr;
  if (bytes <= kMostBytes) {
    for (Segment& segment : j.segments) memory = memory ? memory : take(segment, bytes, alignment);
  }
  if (memory && zeroes) zero(j, memory, bytes);
  agree(j, "nvshmem_malloc", bytes);
  if (memory || bytes > kMostBytes) return memory;

  // A new segment is zeroed.
  const size_t needed = round_up(bytes + alignment, kSegmentUnit);
  Segment* segment = add_segment(j, nullptr, std::max(needed, usual_segment_bytes(j)));
  return segment ? take(*segment, bytes, alignment) : nullptr;
}

void library::release(void* memory) {
  Job& j = job();
  for (Segment& segment : j.segments) {
    if (segment.holds(memory, 1) && segment.taken.erase(segment.offset(memory)))
      return agree(j, "nvshmem_free at offset ", segment.offset(memory));
  }
  fail("nvshmem_free of an address that is not from nvshmem_malloc, or that has been freed");
}

void* library::peer_address(const void* at, int pe) {
  const Job& j = job();
  const Segment* segment = find_segment(j, at, 1);
  if (!segment || pe < 0 || pe >= team_size(NVSHMEM_TEAM_WORLD)) return nullptr;
  char* start = static_cast<char*>(mp_window_peer_ptr(segment->window, pe));
  return start ? start + segment->offset(at) : nullptr;
}

}  // namespace multipeer::nvshmem

using namespace multipeer::nvshmem;

void* nvshmemx_buffer_register_symmetric(void* buffer, size_t bytes, int /*flags*/) {
  Job& j = job();
  agree(j, "nvshmemx_buffer_register_symmetric", buffer ? bytes : 0);
  return buffer && bytes != 0 && add_segment(j, buffer, bytes) ? buffer : nullptr;
}

int nvshmemx_buffer_unregister_symmetric(void* buffer, size_t /*bytes*/) {
  Job& j = job();
  const Segment* segment = find_segment(j, buffer, 1);
  if (!segment || !segment->registered) return NVSHMEMX_ERROR_INVALID_VALUE;
  const size_t index = segment - j.segments.data();
  check(mp_window_free(MP_BACKGROUND, segment->window));
  j.segments[index] = {};
  write_entry(j, index);
  return NVSHMEMX_SUCCESS;
}

// Any memory that the GPU can reach may be the local end of a transfer, so this only pins.
int nvshmemx_buffer_register(void* buffer, size_t bytes) {
  constexpr unsigned kMapped = 2;
  Job& j = job();
  if (!buffer || j.buffers.count(buffer)) return NVSHMEMX_ERROR_INVALID_VALUE;
  bool pins = false;
  if (j.gpu) {
    const Gpu::Current current(*j.gpu);
    pins = !gpu_reaches(buffer);
    if (pins && TRY_DRIVER(cuMemHostRegister_v2, buffer, bytes, kMapped) != 0)
      return NVSHMEMX_ERROR_INTERNAL;
  }
  j.buffers[buffer] = pins;
  return NVSHMEMX_SUCCESS;
}

int nvshmemx_buffer_unregister(void* buffer) {
  Job& j = job();
  const auto entry = j.buffers.extract(buffer);
  if (!entry) return NVSHMEMX_ERROR_INVALID_VALUE;
  if (!entry.mapped()) return NVSHMEMX_SUCCESS;
  const Gpu::Current current(*j.gpu);
  return TRY_DRIVER(cuMemHostUnregister, buffer) == 0 ? NVSHMEMX_SUCCESS : NVSHMEMX_ERROR_INTERNAL;
}

void nvshmemx_buffer_unregister_all() {
  for (Job& j = job(); !j.buffers.empty();) nvshmemx_buffer_unregister(j.buffers.begin()->first);
}
