#include "gpu_core/runtime.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>

namespace torchkeel::gpu {
namespace {

// Guards the notices. Its holder takes no other lock, so deleters and fork may wait for it.
std::mutex& notice_mutex = *new std::mutex;

thread_local Obstacle latest_obstacle;
thread_local int open_journals = 0;
thread_local std::vector<Effect> journal;

void write_down(Effect::Kind kind, void* address = nullptr, std::uint64_t amount = 0,
                int device = 0, const Activity& activity = {}) {
  if (open_journals) journal.push_back({kind, device, address, amount, activity});
}

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

// Segments are real mappings that cost no RAM until written: native code that follows a tensor's
// pointer reads zeros, where it would otherwise crash.
Address map_pages(Bytes size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw Refusal("no_addresses");
#ifdef MADV_NOHUGEPAGE
  madvise(pages, size, MADV_NOHUGEPAGE);
#endif
  return address_of(pages);
}

void discard_pages(Address start, Bytes size) {
  static const Bytes page = sysconf(_SC_PAGESIZE);
  const Address first = round_up(start, page), last = (start + size) / page * page;
  if (first < last) madvise(pointer_to(first), last - first, MADV_DONTNEED);
}

std::uint64_t wall_microseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

}  // namespace

Runtime& runtime() {
  static auto* only = new Runtime;
  return *only;
}

Runtime::Runtime() {
  const auto unlock = [] { notice_mutex.unlock(); };
  pthread_atfork([] { notice_mutex.lock(); }, unlock, unlock);
}

void Runtime::add_device(Allocator& allocator) {
  allocators.push_back(&allocator);
  allocator.driver.place = [this](Bytes size, bool) {
    const Address address = map_pages(size);
    mappings_[address] = size;
    return address;
  };
  allocator.driver.release = [this](Address address) {
    munmap(pointer_to(address), mappings_.extract(address).mapped());
    ++segments_released;
  };
  allocator.history.clock = [this] { return microseconds(); };
}

void* Runtime::allocate(size_t size, int device, int64_t stream, const Autograd& autograd) {
  void* block = pointer_to(place(device, {size, static_cast<Stream>(stream)}, &autograd));
  if (block) write_down(Effect::kAllocate, block, size, device);
  return block;
}

Address Runtime::allocate_for(Module module, Bytes size, int device, Stream stream) {
  mark_unrepeatable();
  return place(device, {.size = size, .stream = stream, .module = module}, nullptr);
}

Address Runtime::place(int device, Request request, const Autograd* autograd) {
  const auto fail = [](const char* kind, std::uint64_t subject = 0) {
    latest_obstacle = {kind, subject};
    return Address{0};
  };
  if (static_cast<std::size_t>(device) >= allocators.size()) return fail("no_allocator");
  Allocator& allocator = *allocators[device];
  if (allocator.history.is_on) {
    const StackId stack = origins.read_stack();
    const auto known = origins.stacks.find(stack);
    if (known == origins.stacks.end()) return fail("new_stack", stack);
    const StackFacts& facts = known->second;
    request.site = facts.site;
    if (autograd) {
      const PyObject* called = origins.called_module(facts);
      if (called && !origins.modules.contains(called))
        return fail("new_module", address_of(called));
      request.module = origins.owner(facts, *autograd);
    }
  }
  settle();
  try {
    return allocator.allocate(request).address;
  } catch (const Refusal& refusal) {
    return fail(refusal.what());
  }
}

const Obstacle& Runtime::obstacle() const { return latest_obstacle; }

void Runtime::queue_free(void* address) {
  write_down(Effect::kFree, address);
  const std::lock_guard lock(notice_mutex);
  notices_.push_back({address_of(address), std::nullopt});
}

void Runtime::queue_stream_use(void* address, int64_t stream) {
  mark_unrepeatable();
  const std::lock_guard lock(notice_mutex);
  notices_.push_back({address_of(address), stream});
}

void Runtime::settle() {
  {
    const std::lock_guard lock(notice_mutex);
    taken_notices_.swap(notices_);
  }
  for (const auto& [address, stream] : taken_notices_) {
    if (!stream) {
      free(address);
    } else if (Allocator* allocator = allocator_of(address)) {
      allocator->record_stream(address, *stream);
    }
  }
  taken_notices_.clear();
}

void Runtime::free(Address address) {
  const Note note = note_of(address);
  set_note(address, {});
  if (note.resident) discard_pages(address, note.resident);
  for (Allocator* allocator : allocators) {
    if (allocator->free(address)) break;
  }
}

Allocator* Runtime::allocator_of(Address address) const {
  for (Allocator* allocator : allocators) {
    if (allocator->find(address)) return allocator;
  }
  return nullptr;
}

bool Runtime::is_mapped(Address address) const {
  auto above = mappings_.upper_bound(address);
  if (above == mappings_.begin()) return false;
  const auto& [start, size] = *--above;
  return address - start < size;
}

void Runtime::claim(Address address, Module module) {
  Allocator* allocator = allocator_of(address);
  if (!allocator) return;
  Block& block = *allocator->find(address);
  History& history = allocator->history;
  if (!block.is_claimed && history.dropped() < block.event && block.event <= history.length) {
    history.records[block.event - history.dropped() - 1].module = module;
  }
  block.is_claimed = true;
}

Note Runtime::note_of(Address address) const {
  const auto found = notes_.find(address);
  return found == notes_.end() ? Note{} : found->second;
}

void Runtime::set_note(Address address, const Note& note) {
  const Note old = note_of(address);
  resident_bytes += note.resident - old.resident;
  guessed_blocks += (note.guessed_extent != 0) - (old.guessed_extent != 0);
  if (note.state || note.resident || note.guessed_extent || note.is_being_reduced) {
    notes_[address] = note;
  } else {
    notes_.erase(address);
  }
}

ValueState Runtime::state_of(const void* address) {
  const Note note = note_of(address_of(address));
  return note.guessed_extent || note.is_being_reduced ? kWatched : note.state;
}

void Runtime::set_state(const void* address, ValueState state) {
  Note note = note_of(address_of(address));
  note.state = state;
  set_note(address_of(address), note);
}

void Runtime::count(const Activity& more) {
  write_down(Effect::kCount, nullptr, 0, 0, more);
  activity.kernels += more.kernels;
  activity.backward_kernels += more.backward_kernels;
  activity.bytes_to_host += more.bytes_to_host;
  activity.fingerprint += more.fingerprint;
}

void Runtime::time(uint32_t entry) {
  write_down(Effect::kTime, nullptr, entry);
  timeline->run(entry);
  if (timed.size() < max_timed) timed.push_back(entry);
}

std::uint64_t Runtime::microseconds() {
  if (!timeline) return wall_microseconds();
  if (!first_microsecond_) first_microsecond_ = wall_microseconds();
  return *first_microsecond_ + static_cast<std::uint64_t>(1e6 * timeline->host);
}

size_t Runtime::open_journal() {
  if (open_journals++ == 0) journal.clear();
  return journal.size();
}

const Effect* Runtime::close_journal(size_t start, size_t* count) {
  --open_journals;
  *count = journal.size() - start;
  return journal.data() + start;
}

void Runtime::mark_unrepeatable() { write_down(Effect::kUnrepeatable); }

}  // namespace torchkeel::gpu
