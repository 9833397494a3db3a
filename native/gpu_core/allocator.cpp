#include "gpu_core/allocator.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace torchkeel::gpu {
namespace {

constexpr Bytes kMaxRequest = Bytes{1} << 60;
constexpr int kFirstDividedPower = 20;

// Its size, with the unmapped addresses that it could grow into.
Bytes reach(BlockRef block) {
  return block->size + (precedes(block, State::kUnmapped) ? std::next(block)->size : 0);
}

}  // namespace

Allocator::Allocator(bool oldest_segment_wins) : Supply(oldest_segment_wins) {
  pools.emplace_back(kDefaultPool);
}

const Block& Allocator::allocate(const Request& request) {
  PoolPair& pair = route(request);
  if (request.size >= kMaxRequest) throw Refusal("too_large");
  if (!finished_.empty() && !is_capturing()) poll(request.site);
  const Bytes size = block_size(request.size);
  Cache& cache = pair.pool(size <= policy.small_limit).cache(request.stream);
  const bool expandable = policy.expandable && !pair.custom_allocator;
  const std::optional<BlockRef> cached = find_cached(cache, size, expandable);
  BlockRef block = cached ? *cached : find_uncached(cache, size, expandable, request.site);

  const Pool& pool = *block->segment->cache->pool;  // another's, if it was borrowed
  const Bytes rest = block->size - size;
  const bool splits = pool.small || (expandable && pool.owner == &pair)
                          ? rest >= policy.min_block
                          : rest > policy.small_limit && size < policy.max_split_size;
  block = occupy(block, splits && !pool.owner->no_split ? size : block->size, request);
  live[request.name.value_or(block->address)] = block;
  return *block;
}

bool Allocator::allocate_at(std::uint64_t segment, Address address, Bytes size,
                            const Request& request) {
  std::list<Block>& blocks = segments.at(segment).blocks;
  // From the top, since callers work their way up.
  const auto found = std::find_if(blocks.rbegin(), blocks.rend(),
                                  [&](const Block& each) { return each.address <= address; });
  if (found == blocks.rend() || found->state != State::kFree) return false;
  const BlockRef block = std::prev(found.base());
  const Bytes gap = address - block->address;
  if (size == 0 || gap >= block->size || size > block->size - gap) return false;
  // An allocation takes the low end of a free block, so the gap is allocated for a while too.
  const BlockRef spacer = gap ? occupy(block, gap, {gap}) : block;
  live[request.name.value_or(address)] = occupy(block, size, request);
  if (gap) free_block(spacer, 0);
  return true;
}

Block* Allocator::find(Name name) {
  const auto found = live.find(name);
  return found == live.end() ? nullptr : &*found->second;
}

bool Allocator::free(Name name, Site site) {
  const auto entry = live.extract(name);
  if (entry) free_block(entry.mapped(), site);
  return !entry.empty();
}

void Allocator::record_stream(Name name, Stream stream) {
  Block* block = find(name);
  if (!block || stream == block->segment->cache->stream) return;
  std::vector<Stream>& others = block->other_streams;
  if (std::find(others.begin(), others.end(), stream) == others.end()) others.push_back(stream);
}

void Allocator::synchronize(std::optional<Stream> stream) {
  while (const auto entry = stream || awaiting_.empty() ? awaiting_.extract(stream.value_or(0))
                                                        : awaiting_.extract(awaiting_.begin())) {
    for (const BlockRef block : entry.mapped()) {
      std::erase(block->other_streams, entry.key());
      if (block->other_streams.empty()) finished_.push_back(block);
    }
  }
}

void Allocator::poll(Site site) {
  for (const BlockRef block : std::exchange(finished_, {})) {
    block->other_streams.clear();
    complete_free(block, site);
  }
}

void Allocator::empty_cache(Site site, PoolNumber only) {
  if (only == kDefaultPool && !is_capturing()) {
    ++counters.tallies.sync_all_streams;
    synchronize(std::nullopt);
    poll(site);
    release_unused(pools[kDefaultPool].large, site);
    release_unused(pools[kDefaultPool].small, site);
  }
  for (PoolPair& pair : pools) {
    const bool is_meant = only == kDefaultPool ? pair.number != only : pair.number == only;
    if (!is_meant || pair.users) continue;
    release_unused(pair.small, site);
    release_unused(pair.large, site);
  }
}

void Allocator::reset_peaks() {
  for_each_stat([](Stat& stat) { stat.peak = stat.current; });
}

void Allocator::reset_accumulated() {
  for_each_stat([](Stat& stat) { stat.allocated = stat.freed = 0; });
  counters.tallies = {};
}

Bytes Allocator::cached_in_private_pools() const {
  Bytes cached = 0;
  for (const auto& [number, segment] : segments) {
    if (segment.cache->pool->owner->number == kDefaultPool) continue;
    for (const Block& block : segment.blocks)
      cached += block.state == State::kFree ? block.size : 0;
  }
  return cached;
}

// A segment counts by its age among the others, which is all that decides a tie. So a layout can
// repeat even if the program empties the cache, and the driver then picks other addresses.
std::uint64_t Allocator::layout_hash() const {
  std::uint64_t hash = 0;
  const auto mix = [&](std::uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15 + 1;
    hash ^= hash >> 32;
  };
  for (const auto& [number, segment] : segments) {
    mix(segment.size);
    mix(segment.cache->stream);
    mix(segment.cache->pool->owner->number);
    for (const Block& block : segment.blocks) {
      if (block.state != State::kFree) continue;
      mix(block.address - segment.address);
      mix(block.size);
    }
  }
  return hash;
}

bool Allocator::is_capturing() const {
  return std::any_of(scopes.begin(), scopes.end(), [](auto& scope) { return scope.is_capture; });
}

PoolPair& Allocator::route(const Request& request) {
  if (request.pool) return pools.at(*request.pool);
  for (const Scope& scope : scopes) {
    if (scope.streams && !scope.streams->contains(request.stream)) continue;
    if (!scope.thread || scope.thread == std::this_thread::get_id()) return pools.at(scope.pool);
  }
  return pools[kDefaultPool];
}

Bytes Allocator::block_size(Bytes requested) const {
  const int power = static_cast<int>(std::bit_width(requested)) - 1;
  const int last = static_cast<int>(policy.divisions.size()) - 1;
  const std::uint64_t divisions = policy.divisions[std::clamp(power - kFirstDividedPower, 0, last)];
  const bool divides = divisions > 1 && (requested - 1) / policy.min_block >= divisions;
  return round_up(requested, divides ? (Bytes{1} << power) / divisions : policy.min_block);
}

Bytes Allocator::segment_size(Bytes size) const {
  if (size <= policy.small_limit) return policy.small_segment;
  if (size < policy.own_segment_from) return policy.large_segment;
  return round_up(size, policy.small_segment);
}

std::optional<BlockRef> Allocator::find_cached(Cache& cache, Bytes size, bool expandable) {
  if (policy.garbage_collection_threshold > 0 && limit) ++cache.pool->lookups;
  auto best = cache.at_least(size);
  const auto end = cache.free.end();
  // Expandable segments may have been switched off while the program ran.
  while (!expandable && best != end && best->second->segment->page) ++best;
  if (best == end) return std::nullopt;
  // A block that could grow is kept for later, if the next best one is a tighter fit.
  while (precedes(best->second, State::kUnmapped) && std::next(best) != end &&
         reach(std::next(best)->second) < reach(best->second)) {
    ++best;
  }
  const BlockRef block = best->second;
  const bool is_close =
      size >= policy.max_split_size && block->size - size < policy.max_non_split_rounding;
  if (block->size >= policy.max_split_size && !is_close) return std::nullopt;
  return break_tie ? break_tie(cache, block) : block;
}

BlockRef Allocator::find_uncached(Cache& cache, Bytes size, bool expandable, Site site) {
  if (policy.garbage_collection_threshold > 0 && limit) {
    const auto allowed =
        static_cast<Bytes>(policy.garbage_collection_threshold * static_cast<double>(*limit));
    if (reserved() > allowed)
      collect_garbage(pools[kDefaultPool].large, reserved() - allowed, site);
  }
  const auto request = [&] { return request_segment(cache, size, expandable, site); };
  std::optional<BlockRef> block = request();
  if (!block) block = borrow(cache, size);
  if (!block && release_oversize(cache, size, site)) block = request();
  if (!block && (policy.flushes_while_capturing || !is_capturing())) {
    empty_cache(site);
    ++counters.tallies.alloc_retries;
    block = request();
  }
  if (block) return *block;
  ++counters.tallies.ooms;
  history.add(Action::kOutOfMemory, available(), size, cache, site);
  throw Refusal("full");
}

std::optional<BlockRef> Allocator::request_segment(Cache& cache, Bytes size, bool expandable,
                                                   Site site) {
  // Both checks count a whole segment, even where fewer pages would be mapped.
  const Bytes wanted = reserved() + segment_size(size);
  if (limit && wanted > *limit) return std::nullopt;
  if (policy.reject_above && wanted > *policy.reject_above) {
    ++counters.tallies.oom_rejections;
    throw Refusal("rejected");
  }
  return expandable ? expand(cache, size, site) : new_segment(cache, segment_size(size), site);
}

std::optional<BlockRef> Allocator::borrow(Cache& cache, Bytes size) {
  if (cache.pool->owner->number != kDefaultPool) return std::nullopt;
  for (PoolPair& pair : pools) {
    if (!pair.use_on_oom) continue;
    Cache& lender = pair.pool(cache.pool->small).cache(cache.stream);
    if (const auto block = find_cached(lender, size, false)) return block;
  }
  return std::nullopt;
}

// Allocates the first `size` bytes of a free block.
BlockRef Allocator::occupy(BlockRef free, Bytes size, const Request& request) {
  const Segment& segment = *free->segment;
  const bool small = segment.cache->pool->small, was_split = segment.is_split();
  const Bytes rest = free->size - size;
  remove_from_cache(free);
  const BlockRef block = rest ? cut(free, size) : free;
  if (rest) add_to_cache(free);
  block->state = State::kAllocated;
  block->requested = request.size;
  block->site = request.site;
  block->is_claimed = false;

  counters.allocation.increase(small, 1);
  counters.allocated_bytes.increase(small, size);
  counters.active.increase(small, 1);
  counters.active_bytes.increase(small, size);
  counters.requested_bytes.increase(small, request.size);
  if (!segment.page && was_split) change_inactive_split(small, rest ? 0 : -1, -size);
  if (!segment.page && !was_split && rest) change_inactive_split(small, 1, rest);
  if (size >= policy.max_split_size) counters.oversize_allocations.increase(1);
  history.add(Action::kAlloc, block->address, request.size, *segment.cache, request.site,
              request.module);
  block->event = history.length;
  return block;
}

void Allocator::free_block(BlockRef block, Site site) {
  const Cache& cache = *block->segment->cache;
  counters.allocation.decrease(cache.pool->small, 1);
  counters.allocated_bytes.decrease(cache.pool->small, block->size);
  if (block->size >= policy.max_split_size) counters.oversize_allocations.decrease(1);
  history.add(Action::kFreeRequested, block->address, block->requested, cache,
              site ? site : block->site);
  if (block->other_streams.empty()) return complete_free(block, site);
  block->state = State::kPending;
  if (!streams_lag) return finished_.push_back(block);
  for (const Stream stream : block->other_streams) awaiting_[stream].push_back(block);
}

void Allocator::complete_free(BlockRef block, Site site) {
  const Segment& segment = *block->segment;
  const bool small = segment.cache->pool->small;
  const Bytes size = block->size;
  history.add(Action::kFreeCompleted, block->address, block->requested, *segment.cache,
              site ? site : block->site);
  block->site = 0;
  const int merged = merge_into_cache(block, State::kFree);
  counters.active.decrease(small, 1);
  counters.active_bytes.decrease(small, size);
  counters.requested_bytes.decrease(small, block->requested);
  if (segment.page) return;
  if (segment.is_split()) return change_inactive_split(small, 1 - merged, size);
  change_inactive_split(small, -merged, size - block->size);
}

// One operation's net change: its steps would leave a false peak.
void Allocator::change_inactive_split(bool small, int blocks, std::int64_t bytes) {
  const auto change = [small](Gauge& gauge, std::int64_t by) {
    const auto amount = static_cast<std::uint64_t>(by);
    by > 0 ? gauge.increase(small, amount) : gauge.decrease(small, -amount);
  };
  change(counters.inactive_split, blocks);
  change(counters.inactive_split_bytes, bytes);
}

void Allocator::for_each_stat(void (*change)(Stat&)) {
  Counters& c = counters;
  std::vector<Gauge*> gauges{&c.allocation,     &c.allocated_bytes, &c.active,
                             &c.active_bytes,   &c.requested_bytes, &c.segment,
                             &c.reserved_bytes, &c.inactive_split,  &c.inactive_split_bytes};
  for (PoolPair& pair : pools) gauges.push_back(&pair.reserved_bytes);
  for (Gauge* gauge : gauges) std::for_each(gauge->scopes.begin(), gauge->scopes.end(), change);
  change(c.oversize_allocations);
  change(c.oversize_segments);
}

}  // namespace torchkeel::gpu
