#include "heap/heap.h"

#include <bit>

namespace torchkeel {
namespace {

StackId capture(const std::atomic<StackId (*)()>& source) {
  const auto function = source.load(std::memory_order_relaxed);
  return function ? function() : 0;
}

// Bookkeeping takes memory from malloc, which can run out as well.
Grant unless_malloc_fails(auto attempt) {
  try {
    return attempt();
  } catch (const std::bad_alloc&) {
    return Refusal::system;
  }
}

void release_what_we_can(auto release) noexcept {
  try {
    release();
  } catch (const std::bad_alloc&) {
  }
}

Segment segment_of(Allocation adopted) {
  return {Range::at(adopted.address, block_size(adopted.requested)), pool_for(adopted.requested)};
}

}  // namespace

Heap::Heap(System& system, std::size_t shards, bool (*may_fail)())
    : system_(system), may_fail_(may_fail), ledger_(shards + 1), pages_(system, *this) {
  require(std::has_single_bit(shards), "the number of shards is a power of two");
  for (std::size_t index = 0; index < shards; ++index) {
    shards_.push_back(std::make_unique<Shard>(index, directory_));
  }
}

void Heap::Everything::lock() {
  for (const auto& shard : heap.shards_) shard->mutex.lock();
  heap.arena_mutex_.lock();
}

void Heap::Everything::unlock() {
  heap.arena_mutex_.unlock();
  for (const auto& shard : heap.shards_) shard->mutex.unlock();
}

Shard& Heap::own_shard() {
  static std::atomic<std::uint32_t> threads = 0;
  thread_local std::uint32_t number = 0;
  if (number == 0) number = ++threads;
  return *shards_[number & (shards_.size() - 1)];
}

// ---- Allocating

// A small tensor's path is inlined from end to end, and the slow paths are kept out of it.
[[gnu::flatten]] void* Heap::allocate(std::size_t requested) {
  const StackId stack = capture(allocation_stack_);
  const bool owes_error = overshot_request_.load(std::memory_order_relaxed) != 0 && may_fail_();
  if (!owes_error && requested < kMaxRequest) {
    const Grant grant = unless_malloc_fails([&] { return try_allocate(requested, stack); });
    if (grant) return reinterpret_cast<void*>(grant.address);
  }
  return allocate_or_fail(requested, stack);
}

Grant Heap::try_allocate(std::size_t requested, StackId stack) {
  if (requested <= kMaxSlotSize) {
    Shard& shard = own_shard();
    const std::lock_guard shard_lock(shard.mutex);
    if (const Address address = shard.take(requested)) {
      count_allocation(shard.index, {address, requested}, stack);
      return address;
    }
    const std::lock_guard arena_lock(arena_mutex_);
    if (!plugin_) return restock_and_take(shard, requested, stack, Effort::normal);
  }
  const std::lock_guard lock(arena_mutex_);
  return take_block(requested, stack, Effort::normal);
}

// Pauses the heap, so that no other thread can take the room that we make.
[[gnu::noinline]] void* Heap::allocate_or_fail(std::size_t requested, StackId stack) {
  const bool may_fail = may_fail_();
  const std::lock_guard pause(everything_);
  if (may_fail && overshot_request_ != 0) {
    fail(Refusal::overshot, overshot_request_.exchange(0), stack);
  }
  if (requested >= kMaxRequest) fail(Refusal::system, requested, stack);

  ++ledger_.incidents.retries;
  release_cache();
  Grant grant = allocate_paused(requested, stack, Effort::frugal);
  if (!may_fail && (grant.refusal == Refusal::limit || grant.refusal == Refusal::host)) {
    grant = allocate_paused(requested, stack, Effort::overshoot);
    overshot_request_ = requested;
  }
  if (grant.refusal == Refusal::system) {
    release_what_we_can([&] { arena().release_address_space(); });
    grant = allocate_paused(requested, stack, Effort::frugal);
  }
  if (grant) return reinterpret_cast<void*>(grant.address);
  release_what_we_can([&] { arena().release_address_space(); });  // what the attempt reserved
  if (may_fail) fail(grant.refusal, requested, stack);
  overshot_request_ = requested;
  return nullptr;
}

Grant Heap::allocate_paused(std::size_t requested, StackId stack, Effort effort) {
  return unless_malloc_fails([&] {
    return requested <= kMaxSlotSize && !plugin_
               ? restock_and_take(own_shard(), requested, stack, effort)
               : take_block(requested, stack, effort);
  });
}

[[gnu::noinline]] Grant Heap::restock_and_take(Shard& shard, std::size_t requested, StackId stack,
                                               Effort effort) {
  const Refusal refusal = shard.restock(pages_, requested, effort);
  if (refusal != Refusal::none) return refusal;
  const Address address = shard.take(requested);
  count_allocation(shard.index, {address, requested}, stack);
  idle_.observe(pages_.idle_bytes());
  holes_.observe(hole_bytes());
  return address;
}

[[gnu::noinline]] Grant Heap::take_block(std::size_t requested, StackId stack, Effort effort) {
  const Grant grant = arena().allocate(requested, effort);
  if (!grant) return grant;
  count_allocation(arena_lane(), {grant.address, requested}, stack);
  idle_.observe(arena().idle_bytes());
  holes_.observe(hole_bytes());
  return grant;
}

void Heap::count_allocation(std::size_t lane, Allocation allocation, StackId stack) {
  ledger_.count_allocation(lane, allocation.requested);
  if (recorder_) recorder_->allocated(allocation, stack);
}

void Heap::fail(Refusal refusal, std::size_t requested, StackId stack) {
  const Shortage shortage{refusal,
                          requested,
                          current(kAllocatedBytes),
                          current(kReservedBytes),
                          budget_.limit,
                          budget_.host().memory.available(),
                          budget_.host_margin()};
  if (refusal != Refusal::misaligned) {
    ++ledger_.incidents.ooms;
    if (recorder_) {
      recorder_->ran_out(requested, shortage.limit.bytes.value_or(0),
                         shortage.host_available.value_or(0), stack);
    }
  }
  throw shortage;
}

// ---- Freeing

[[gnu::flatten]] bool Heap::free(void* pointer) noexcept {
  const auto address = reinterpret_cast<Address>(pointer);
  const StackId stack = capture(free_stack_);
  Slab* slab = directory_.find(address);
  return slab ? free_slot(*slab, address, stack) : free_block(address, stack);
}

bool Heap::free_slot(Slab& slab, Address address, StackId stack) {
  Shard& shard = *shards_[slab.shard];
  const std::lock_guard shard_lock(shard.mutex);
  const std::size_t requested = shard.give_back(slab, address);
  if (requested == 0) return false;
  count_free({address, requested}, stack);
  if (shard.has_surplus()) {
    const std::lock_guard arena_lock(arena_mutex_);
    shard.return_surplus(pages_);
  }
  return true;
}

[[gnu::noinline]] bool Heap::free_block(Address address, StackId stack) {
  const std::lock_guard lock(arena_mutex_);
  BlockMap::Block* block = arena().find(address);
  if (!block) return false;
  count_free({address, block->requested}, stack);
  arena().free(*block);
  if (budget_.exceeded_by(current(kReservedBytes))) {
    arena().settle();
    release_what_we_can([&] { arena().release_idle(arena().idle_bytes()); });
  }
  return true;
}

void Heap::count_free(Allocation allocation, StackId stack) {
  ledger_.count_free(allocation.requested);
  if (recorder_) recorder_->freed(allocation.address, stack);
}

// ---- Memory from elsewhere

void Heap::adopt(Allocation allocation) {
  const StackId stack = capture(allocation_stack_);
  const Segment segment = segment_of(allocation);
  const std::lock_guard pause(everything_);
  if (admit(segment.range.size(), Effort::normal) != Refusal::none) {
    ++ledger_.incidents.retries;
    release_cache();
    const Refusal refusal = admit(segment.range.size(), Effort::frugal);
    if (refusal != Refusal::none) fail(refusal, allocation.requested, stack);
  }
  if (!adopted_.emplace(allocation.address, allocation.requested).second) return;
  count_gain(segment);
  count_allocation(arena_lane(), allocation, stack);
}

void Heap::disown(Address address) {
  const StackId stack = capture(free_stack_);
  const std::lock_guard lock(arena_mutex_);
  if (const auto entry = adopted_.extract(address)) {
    count_free({address, entry.mapped()}, stack);
    lost(segment_of({address, entry.mapped()}));
  }
}

// ---- The cache

void Heap::empty_cache() {
  const std::lock_guard pause(everything_);
  release_cache();
}

void Heap::settle() {
  for (const auto& shard : shards_) shard->return_empty_slabs(pages_);
  arena().settle();
}

void Heap::release_cache() {
  settle();
  release_what_we_can([&] {
    arena().release_idle(arena().idle_bytes());
    release_holes();
    if (system_.address_space_is_limited()) arena().release_address_space();
  });
}

void Heap::release_holes() {
  for (const auto& shard : shards_) shard->release_holes(pages_);
  arena().release_holes();
}

// Roughly: it includes the slack in slots, and other threads may be changing what is allocated.
std::size_t Heap::hole_bytes() {
  const std::size_t reserved = current(kReservedBytes);
  return reserved - std::min(reserved, current(kAllocatedBytes) + arena().idle_bytes());
}

std::optional<std::size_t> Heap::host_available_if_caching() {
  std::unique_lock lock(arena_mutex_);
  if (arena().idle_bytes() == 0) return std::nullopt;
  const HostMemory host = budget_.host().memory;
  lock.unlock();  // a cgroup's files can take milliseconds to read
  return host.available();
}

void Heap::tidy() {
  const auto available = host_available_if_caching();
  const std::lock_guard pause(everything_);
  // Memory outside the heap can grow while we don't.
  if (available && budget_.host_is_short(*available, 0)) {
    release_cache();
    budget_.warn_once();
  }
  if (!idle_delay_) return;
  settle();
  const Clock::time_point now = system_.now();
  const std::size_t lasting_holes = holes_.collect(hole_bytes(), now, *idle_delay_);
  arena().release_idle(idle_.collect(arena().idle_bytes(), now, *idle_delay_));
  // A punched hole splits a huge page, which a busy heap's few holes aren't worth.
  if (lasting_holes > current(kReservedBytes) / 8) release_holes();
}

void Heap::set_idle_delay(std::optional<Clock::duration> delay) {
  const std::lock_guard lock(arena_mutex_);
  idle_delay_ = delay;
  idle_ = holes_ = {};
}

// ---- Settings

void Heap::set_limit(Limit limit) {
  const std::lock_guard pause(everything_);
  budget_.limit = std::move(limit);
  overshot_request_ = 0;
  if (budget_.exceeded_by(current(kReservedBytes))) release_cache();
}

void Heap::set_host_policy(HostPolicy policy) {
  const std::lock_guard lock(arena_mutex_);
  budget_.set_host(std::move(policy));
}

bool Heap::set_plugin(std::optional<Plugin> plugin) {
  const std::lock_guard pause(everything_);
  if (ledger_.has_counted_an_allocation()) return false;
  Accounts& accounts = *this;
  plugin_ = plugin ? std::make_unique<PluginArena>(std::move(*plugin), accounts) : nullptr;
  return true;
}

// ---- What the arena tells us

Refusal Heap::admit(std::size_t growth, Effort effort) {
  // A plug-in's memory need not be the host's, so it gets no warnings.
  const bool heeds_host = !plugin_ || budget_.host().enforced;
  return budget_.admit(current(kReservedBytes), growth, effort, heeds_host);
}

void Heap::count_gain(Segment segment) {
  ledger_.count_gain(arena_lane(), segment);
  if (recorder_) recorder_->gained(segment.range);
}

void Heap::gained(Segment segment) {
  count_gain(segment);
  // The kernel charges a page when it is touched. Until then, the next check would count it free.
  if (budget_.host().enforced && !plugin_) system_.populate(segment.range);
}

void Heap::lost(Segment segment) {
  ledger_.count_loss(segment);
  if (recorder_) recorder_->lost(segment.range);
}

void Heap::moved(Segment from, Segment to) {
  ledger_.count_move(arena_lane(), from, to);
  if (!recorder_) return;
  recorder_->lost(from.range);
  recorder_->gained(to.range);
}

// ---- Looking inside

void Heap::record(std::optional<RecordingOptions> options) {
  const std::lock_guard pause(everything_);
  allocation_stack_ = options ? options->allocation_stack : nullptr;
  free_stack_ = options ? options->free_stack : nullptr;
  if (!options) return recorder_.reset();
  if (!recorder_) recorder_ = std::make_unique<Recorder>(allocations(), current(kReservedBytes));
  if (options->clear_events) recorder_->clear_events();
  recorder_->set_capacity(options->max_events);
}

HeapState Heap::state(bool with_events) {
  const std::lock_guard pause(everything_);
  return {all_segments(), allocations(), !plugin_,
          recorder_ ? std::optional(recorder_->history(with_events)) : std::nullopt};
}

std::vector<Segment> Heap::segments() {
  const std::lock_guard lock(arena_mutex_);
  return all_segments();
}

std::vector<Segment> Heap::all_segments() {
  std::vector<Segment> found = arena().segments();
  for (const auto& [address, requested] : adopted_)
    found.push_back(segment_of({address, requested}));
  return found;
}

std::vector<Allocation> Heap::allocations() {
  std::vector<Allocation> found = arena().allocations();
  for (const auto& shard : shards_) std::ranges::copy(shard->allocations(), back_inserter(found));
  for (const auto& [address, requested] : adopted_) found.push_back({address, requested});
  return found;
}

void Heap::check() {
  const std::lock_guard pause(everything_);
  arena().check();
  RangeSet held, live;
  for (const Segment& segment : all_segments()) held.add(segment.range);
  std::size_t count = 0, requested = 0;
  for (const Allocation& allocation : allocations()) {
    const Range block = Range::at(allocation.address, block_size(allocation.requested));
    require(held.size_in(block) == block.size(), "live blocks lie in memory that we hold");
    require(live.size_in(block) == 0, "live blocks don't overlap");
    live.add(block);
    ++count;
    requested += allocation.requested;
  }
  require(held.size() == current(kReservedBytes), "reserved bytes are what we hold");
  require(live.size() == current(kAllocatedBytes), "allocated bytes are the live blocks'");
  require(requested == current(kRequestedBytes), "requested bytes are the live blocks'");
  require(count == current(kAllocations), "live blocks are counted");
}

// ---- Forking: no lock may be held by a thread that the child won't have

void Heap::before_fork() {
  everything_.lock();
  release_what_we_can([&] { arena().before_fork(); });
}

void Heap::after_fork_in_parent() {
  arena().after_fork_in_parent();
  everything_.unlock();
}

void Heap::after_fork_in_child() {
  arena().after_fork_in_child();
  everything_.unlock();
}

}  // namespace torchkeel
