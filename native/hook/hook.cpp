#include "hook/hook.h"

#include <malloc.h>
#include <pthread.h>

#include <bit>
#include <cstdlib>
#include <thread>

#include "heap/housekeeper.h"
#include "heap/linux_system.h"
#include "hook/c10.h"
#include "hook/messages.h"

namespace torchkeel::hook {
namespace {

const c10::Library* library = nullptr;
c10::AllocatorVtable our_vtable;
std::atomic<bool> active = false;
// Asking whether the profiler is on takes a sixth of a small tensor's time, so a free doesn't.
std::atomic<bool> has_profiled = false;
std::atomic<void (*)(const Shortage&)> shortage_observer = nullptr;

thread_local bool on_trial = false;
thread_local std::int64_t blocks_on_trial = 0;

std::size_t shard_count() {
  return std::bit_ceil(std::clamp(2 * std::thread::hardware_concurrency(), 4u, 32u));
}

struct Runtime {
  LinuxSystem system;
  Heap heap{system, shard_count(), [] { return !library->in_openmp_region(); }};
  Housekeeper housekeeper{heap};
};

Runtime& runtime = *new Runtime;

// oneDNN looks the deleter up when it frees, so blocks from before the hook arrive here too.
void release(void* data) {
  if (!data) return;
  const bool may_be_profiled = has_profiled.load(std::memory_order_relaxed);
  if (may_be_profiled) library->report_free(data);  // first, or another thread could reuse it
  if (runtime.heap.free(data)) return;
  if (!may_be_profiled) library->report_free(data);
  if (on_trial) --blocks_on_trial;
  library->free_stock_block(data);
}

[[noreturn, gnu::noinline]] void raise(const Shortage& shortage) {
  if (shortage.refusal == Refusal::misaligned) library->throw_error(describe(shortage));
  library->report_out_of_memory(shortage.requested);
  if (const auto observer = shortage_observer.load()) observer(shortage);
  library->throw_out_of_memory(describe(shortage));
}

void* allocate_from_heap(std::size_t size) {
  try {
    void* data = runtime.heap.allocate(size);
    runtime.housekeeper.start_if_needed();
    if (data && library->is_profiling_memory()) {
      has_profiled = true;
      library->report_allocation(data, size);
    }
    return data;
  } catch (const Shortage& shortage) {
    raise(shortage);
  }
}

void* allocate_from_stock(c10::Allocator* allocator, std::size_t size) {
  if (on_trial && size >= kMaxRequest) library->throw_out_of_memory("torchkeel's self-test");
  if (on_trial) ++blocks_on_trial;
  return library->stock_vtable().methods.allocate(allocator, size).data;
}

c10::DataPtr allocate(c10::Allocator* allocator, std::size_t size) {
  void* data = size > 0 && active ? allocate_from_heap(size) : nullptr;
  // Before activation, and as the last resort inside an OpenMP region.
  if (size > 0 && !data) data = allocate_from_stock(allocator, size);
  return {.data = data, .deleter = release, .context = data};
}

// glibc keeps more free memory, up to a ceiling, once it has seen a large block freed. Tensors no
// longer show it one, and without that the kernels' own work buffers would fault in at every call.
// Unlike mallopt, this leaves a user's MALLOC_ settings in force. The block is never touched.
void raise_malloc_thresholds() {
  constexpr std::size_t kJustUnderCeiling = 31 * MiB;
  void* volatile block = std::malloc(kJustUnderCeiling);
  std::free(block);
}

void set_methods(const c10::AllocatorMethods& methods) {
  std::atomic_ref(library->default_allocator().methods).store(&methods);
}

}  // namespace

Heap& heap() { return runtime.heap; }

std::size_t resident_bytes() {
  std::size_t total = 0;
  for (const Segment& held : heap().segments()) total += runtime.system.resident_bytes(held.range);
  return total;
}

void attach(const std::string& torch_extension) {
  library = new c10::Library(torch_extension);
  our_vtable = library->stock_vtable();
  our_vtable.methods.allocate = allocate;
  our_vtable.methods.raw_deleter = [](const c10::Allocator*) -> c10::Deleter { return release; };
  on_trial = true;
  set_methods(our_vtable.methods);
}

void activate() {
  pthread_atfork([] { heap().before_fork(); }, [] { heap().after_fork_in_parent(); },
                 [] {
                   heap().after_fork_in_child();
                   runtime.housekeeper.after_fork_in_child();
                 });
  raise_malloc_thresholds();
  on_trial = false;
  active = true;
}

void detach() {
  on_trial = false;
  set_methods(library->stock_vtable().methods);
}

std::int64_t trial_blocks() { return blocks_on_trial; }

void empty_caches() {
  heap().empty_cache();
  if (library) library->release_mkl_buffers();
  malloc_trim(0);
}

void set_shortage_observer(void (*observer)(const Shortage&)) { shortage_observer = observer; }

}  // namespace torchkeel::hook
