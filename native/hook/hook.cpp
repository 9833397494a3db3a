#include "hook/hook.h"

#include <malloc.h>
#include <pthread.h>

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
std::atomic<void (*)(const Shortage&)> shortage_observer = nullptr;

thread_local bool on_trial = false;
thread_local std::int64_t blocks_on_trial = 0;

std::size_t shard_count() { return std::clamp(2 * std::thread::hardware_concurrency(), 4u, 32u); }

struct Runtime {
  LinuxSystem system;
  Heap heap{system, shard_count(), [] { return !library->in_openmp_region(); }};
  Housekeeper housekeeper{heap};
};

Runtime& runtime = *new Runtime;

// oneDNN looks the deleter up when it frees, so blocks from before the hook arrive here too.
void release(void* data) {
  if (!data) return;
  library->report_free(data);
  if (runtime.heap.free(data)) return;
  if (on_trial) --blocks_on_trial;
  library->free_stock_block(data);
}

[[noreturn]] void raise(const Shortage& shortage) {
  if (shortage.refusal == Refusal::misaligned) library->throw_error(describe(shortage));
  library->report_out_of_memory(shortage.requested);
  if (const auto observer = shortage_observer.load()) observer(shortage);
  library->throw_out_of_memory(describe(shortage));
}

void* allocate_from_heap(std::size_t size) {
  Shortage failure;
  try {
    void* data = runtime.heap.allocate(size);
    runtime.housekeeper.start_if_needed();
    if (data) library->report_allocation(data, size);
    return data;
  } catch (Shortage& shortage) {
    failure = std::move(shortage);
  }
  raise(failure);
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
