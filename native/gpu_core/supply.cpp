#include "gpu_core/supply.h"

#include <algorithm>

namespace torchkeel::gpu {
namespace {

bool is_releasable(BlockRef block) { return !block->segment->is_split() && !block->segment->page; }

// The start of the first run of free and unmapped blocks that has `size` bytes.
std::optional<BlockRef> lowest_room(Cache& cache, Bytes size) {
  for (const auto& [fit, hole] : cache.unmapped) {
    const BlockRef start = follows(hole, State::kFree) ? std::prev(hole) : hole;
    Bytes room = 0;
    for (BlockRef block = start; block != hole->segment->blocks.end(); ++block) {
      if (block->state != State::kFree && block->state != State::kUnmapped) break;
      if ((room += block->size) >= size) return start;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<BlockRef> Supply::new_segment(Cache& cache, Bytes size, Site site) {
  if (size > available()) return std::nullopt;
  return add_segment(cache, driver.place(size, false), size, site);
}

BlockRef Supply::add_segment(Cache& cache, Address address, Bytes size, Site site) {
  const BlockRef block = create(cache, address, size, 0);
  block->segment->site = site;
  counters.segment.increase(cache.pool->small, 1);
  if (size >= policy.max_split_size) counters.oversize_segments.increase(1);
  account(Action::kSegmentAlloc, address, size, cache, site);
  return block;
}

std::optional<BlockRef> Supply::expand(Cache& cache, Bytes size, Site site) {
  const std::optional<BlockRef> room = lowest_room(cache, size);
  BlockRef block =
      room ? *room : add_expandable(cache, driver.place(span(cache, size), true), size);
  while (block->state == State::kUnmapped || block->size < size) {
    const bool is_hole = block->state == State::kUnmapped;
    if (!is_hole && !precedes(block, State::kUnmapped)) return std::nullopt;
    const BlockRef hole = is_hole ? block : std::next(block);
    const Bytes missing = size - (is_hole ? 0 : block->size);
    const Bytes pages = std::min(round_up(missing, hole->segment->page), hole->size);
    if (pages > available()) return std::nullopt;
    block = map(hole, hole->address, pages, site);
  }
  return block;
}

BlockRef Supply::add_expandable(Cache& cache, Address address, Bytes at_least) {
  return create(cache, address, span(cache, at_least), page_size(cache));
}

BlockRef Supply::map(BlockRef hole, Address address, Bytes size, Site site) {
  Segment& segment = *hole->segment;
  remove_from_cache(hole);
  if (address != hole->address) add_to_cache(cut(hole, address - hole->address));
  const BlockRef block = size < hole->size ? cut(hole, size) : hole;
  if (block != hole) add_to_cache(hole);
  merge_into_cache(block, State::kFree);
  if (!segment.site) segment.site = site;
  account(Action::kSegmentMap, address, size, *segment.cache, site);
  return block;
}

void Supply::release_unused(Pool& pool, Site site) {
  std::vector<BlockRef> expandable;
  for (const BlockRef block : whole_pages_in(pool)) {
    if (block->segment->page) {
      expandable.push_back(block);
    } else if (is_releasable(block)) {
      release(block, site);
    }
  }
  for (const BlockRef block : expandable) unmap(block, site);
}

bool Supply::release_oversize(Cache& cache, Bytes size, Site site) {
  Bytes wanted = std::max(size, policy.max_split_size);
  std::vector<BlockRef> smaller;
  for (auto each = cache.at_least(policy.max_split_size); each != cache.free.end(); ++each) {
    if (!is_releasable(each->second)) continue;
    if (each->second->size >= wanted) {
      release(each->second, site);
      return true;
    }
    smaller.push_back(each->second);
  }
  for (; wanted && !smaller.empty(); smaller.pop_back()) {
    wanted -= std::min(wanted, smaller.back()->size);
    release(smaller.back(), site);
  }
  return wanted == 0;
}

void Supply::collect_garbage(Pool& pool, Bytes target, Site site) {
  std::vector<BlockRef> blocks = whole_pages_in(pool);
  std::erase_if(blocks, [](BlockRef block) { return block->segment->is_split(); });
  while (target) {
    std::uint64_t total = 0;
    for (const BlockRef block : blocks) total += block->cached_at;
    std::vector<BlockRef> kept;
    for (const BlockRef block : blocks) {
      if (block->cached_at * blocks.size() > total || block->segment->page) {
        kept.push_back(block);
      } else {
        target -= std::min(target, block->size);
        release(block, site);
      }
    }
    if (kept.size() == blocks.size()) return;
    blocks = std::move(kept);
  }
}

void Supply::drop_if_unmapped(Segment& segment) {
  if (segment.blocks.front().state == State::kUnmapped && !segment.is_split()) drop(segment);
}

void Supply::add_to_cache(BlockRef block) {
  Cache& cache = *block->segment->cache;
  block->cached_at = cache.pool->lookups;
  (block->state == State::kFree ? cache.free : cache.unmapped).emplace(fit_of(*block), block);
}

void Supply::remove_from_cache(BlockRef block) {
  Cache& cache = *block->segment->cache;
  (block->state == State::kFree ? cache.free : cache.unmapped).erase(fit_of(*block));
}

int Supply::merge_into_cache(BlockRef block, State state) {
  const auto absorb = [&](BlockRef neighbour) {
    remove_from_cache(neighbour);
    block->size += neighbour->size;
    block->segment->blocks.erase(neighbour);
  };
  const bool below = follows(block, state), above = precedes(block, state);
  if (below) {
    block->address = std::prev(block)->address;
    absorb(std::prev(block));
  }
  if (above) absorb(std::next(block));
  block->state = state;
  add_to_cache(block);
  return below + above;
}

Fit Supply::fit_of(const Block& block) const {
  const std::uint64_t number = block.segment->number;
  if (block.state == State::kUnmapped) return {0, 0, block.address, number};
  return {block.size, oldest_segment_wins_ ? number : 0, block.address, number};
}

Bytes Supply::page_size(const Cache& cache) const {
  return cache.pool->small ? policy.small_segment : policy.large_segment;
}

// PyTorch reserves 9/8 of the device. Ours may have been given more capacity than that.
Bytes Supply::span(const Cache& cache, Bytes at_least) const {
  return round_up(std::max(driver.total + driver.total / 8, at_least), page_size(cache));
}

BlockRef Supply::create(Cache& cache, Address address, Bytes size, Bytes page) {
  const std::uint64_t number = created_++;
  Segment& segment = segments[number] = {&cache, number, address, size, page};
  segment.blocks.push_back({&segment, address, size, page ? State::kUnmapped : State::kFree});
  add_to_cache(segment.blocks.begin());
  return segment.blocks.begin();
}

// The free blocks that are no smaller than a page, so that a flush never walks the many small ones.
std::vector<BlockRef> Supply::whole_pages_in(Pool& pool) {
  std::vector<BlockRef> blocks;
  for (auto& [stream, cache] : pool.caches) {
    for (auto each = cache.at_least(policy.small_segment); each != cache.free.end(); ++each) {
      blocks.push_back(each->second);
    }
  }
  return blocks;
}

void Supply::release(BlockRef block, Site site) {
  Segment& segment = *block->segment;
  counters.segment.decrease(segment.cache->pool->small, 1);
  if (block->size >= policy.max_split_size) counters.oversize_segments.decrease(1);
  account(Action::kSegmentFree, block->address, block->size, *segment.cache,
          site ? site : segment.site);
  drop(segment);
}

void Supply::unmap(BlockRef block, Site site) {
  Segment& segment = *block->segment;
  const Bytes offset = block->address - segment.address;
  const Bytes head = round_up(offset, segment.page) - offset;
  const Bytes size = (block->size - std::min(head, block->size)) / segment.page * segment.page;
  if (size == 0) return;
  remove_from_cache(block);
  if (head) add_to_cache(cut(block, head));
  const BlockRef pages = size < block->size ? cut(block, size) : block;
  if (pages != block) add_to_cache(block);
  account(Action::kSegmentUnmap, pages->address, size, *segment.cache, site ? site : segment.site);
  merge_into_cache(pages, State::kUnmapped);
  drop_if_unmapped(segment);
}

void Supply::drop(Segment& segment) {
  const Address address = segment.address;
  const std::uint64_t number = segment.number;
  remove_from_cache(segment.blocks.begin());
  segments.erase(number);
  driver.release(address);
}

void Supply::account(Action action, Address address, Bytes size, Cache& cache, Site site) {
  const bool gains = action == Action::kSegmentAlloc || action == Action::kSegmentMap;
  PoolPair& owner = *cache.pool->owner;
  for (Gauge* gauge : {&counters.reserved_bytes, &owner.reserved_bytes}) {
    gains ? gauge->increase(cache.pool->small, size) : gauge->decrease(cache.pool->small, size);
  }
  owner.has_reserved = true;
  ++(gains ? counters.tallies.device_alloc : counters.tallies.device_free);
  history.add(action, address, size, cache, site);
}

}  // namespace torchkeel::gpu
