// Looking inside the heap: its history, its blocks and its invariants.
#include "heap/heap.h"

namespace torchkeel {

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

}  // namespace torchkeel
