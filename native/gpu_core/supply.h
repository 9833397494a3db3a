// Takes memory from the driver, and gives it back.
#pragma once

#include <optional>

#include "gpu_core/history.h"

namespace torchkeel::gpu {

// Everything that decides where blocks go. gpu_allocator/allocator.py fills it in for a back end.
struct Policy {
  Bytes min_block, small_limit, small_segment, own_segment_from, large_segment;
  Bytes max_split_size, max_non_split_rounding;
  std::array<std::uint64_t, 16> divisions;  // for each power of two from 1 MiB
  double garbage_collection_threshold;
  std::optional<Bytes> reject_above;  // reserved bytes, past which nothing is even flushed
  bool expandable;
  bool flushes_while_capturing;
};

struct Driver {
  Bytes total = 0;
  Bytes capacity = 0;  // what the allocator can have, which may even be more than `total`
  std::function<Address(Bytes size, bool expandable)> place;
  std::function<void(Address)> release;
};

struct Counters {
  Gauge allocation, allocated_bytes, active, active_bytes, requested_bytes;
  Gauge segment, reserved_bytes, inactive_split, inactive_split_bytes;
  Stat oversize_allocations, oversize_segments;
  struct Tallies {
    std::uint64_t alloc_retries, ooms, oom_rejections, sync_all_streams, device_alloc, device_free;
  } tallies = {};
};

// The segments of one device. Each method that returns a block leaves it in its cache.
class Supply {
 public:
  explicit Supply(bool oldest_segment_wins) : oldest_segment_wins_(oldest_segment_wins) {}
  Supply(const Supply&) = delete;

  Policy policy = {};
  Driver driver;
  Counters counters;
  History history;
  std::map<std::uint64_t, Segment> segments;  // by number

  Bytes reserved() const { return counters.reserved_bytes.all().current; }
  Bytes available() const { return driver.capacity - std::min(driver.capacity, reserved()); }

  std::optional<BlockRef> new_segment(Cache&, Bytes size, Site);
  BlockRef add_segment(Cache&, Address, Bytes size, Site);
  // Maps pages until a free block has `size` bytes.
  std::optional<BlockRef> expand(Cache&, Bytes size, Site);
  BlockRef add_expandable(Cache&, Address, Bytes at_least);
  // Backs part of an unmapped block with memory.
  BlockRef map(BlockRef hole, Address, Bytes size, Site);

  // Gives back every wholly free segment, and every wholly free page.
  void release_unused(Pool&, Site);
  // Gives back just enough oversize blocks to make room for `size` bytes, if there are.
  bool release_oversize(Cache&, Bytes size, Site);
  // Gives back free segments of at least the mean age, until `target` bytes are gone.
  void collect_garbage(Pool&, Bytes target, Site);
  void drop_if_unmapped(Segment&);

  // A free or unmapped block must leave its cache while its size or its address changes.
  void add_to_cache(BlockRef);
  void remove_from_cache(BlockRef);
  // Caches a block in this state, joined with its like neighbours. Returns how many there were.
  int merge_into_cache(BlockRef, State);

 private:
  Fit fit_of(const Block&) const;
  Bytes page_size(const Cache&) const;
  Bytes span(const Cache&, Bytes at_least) const;
  BlockRef create(Cache&, Address, Bytes size, Bytes page);
  std::vector<BlockRef> whole_pages_in(Pool&);
  void release(BlockRef, Site);
  void unmap(BlockRef, Site);
  void drop(Segment&);
  void account(Action, Address, Bytes size, Cache&, Site);

  bool oldest_segment_wins_;  // among free blocks of one size; or else the lowest address does
  std::uint64_t created_ = 0;
};

}  // namespace torchkeel::gpu
