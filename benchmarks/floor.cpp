// The floor of the benchmark: an allocator with nothing left to do. Preloaded, it replaces
// c10::alloc_cpu. After one step every buffer is in place, on huge pages, and is handed out again
// from a list for its exact size. It counts nothing and gives nothing back, so it is of no other
// use.
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace {

struct alignas(64) Header {
  Header** list;
  Header* next;
};

struct List {
  std::size_t size;
  Header* head;
};

constexpr std::size_t kLists = 1 << 14, kAddressSpace = std::size_t{1} << 36;
List lists[kLists];
char* unused = nullptr;
std::atomic_flag busy;

struct Lock {
  Lock() {
    while (busy.test_and_set(std::memory_order_acquire)) {
    }
  }
  ~Lock() { busy.clear(std::memory_order_release); }
};

Header** list_for(std::size_t size) {
  std::size_t index = size * 0x9E3779B97F4A7C15 >> 50;
  while (lists[index].size != 0 && lists[index].size != size) index = (index + 1) % kLists;
  lists[index].size = size;
  return &lists[index].head;
}

[[gnu::constructor]] void start() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* space = mmap(nullptr, kAddressSpace, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (space == MAP_FAILED) std::abort();
  madvise(space, kAddressSpace, MADV_HUGEPAGE);
  unused = static_cast<char*>(space);
  // The kernels' own work buffers stay in place too.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
}

}  // namespace

namespace c10 {

void* alloc_cpu(std::size_t size) {
  if (size == 0) return nullptr;
  const Lock lock;
  Header** list = list_for(size);
  Header* header = *list;
  if (header) {
    *list = header->next;
  } else {
    header = reinterpret_cast<Header*>(unused);
    header->list = list;
    unused += sizeof(Header) + (size + 63) / 64 * 64;
  }
  return header + 1;
}

void free_cpu(void* data) {
  if (!data) return;
  const Lock lock;
  Header* header = static_cast<Header*>(data) - 1;
  header->next = *header->list;
  *header->list = header;
}

}  // namespace c10
