#include "heap/plugin_arena.h"

namespace torchkeel {

PluginArena::PluginArena(Plugin plugin, Accounts& accounts)
    : plugin_(std::move(plugin)), accounts_(accounts) {}

Grant PluginArena::allocate(std::size_t requested, Effort effort) {
  const std::size_t size = block_size(requested);
  const Pool pool = pool_for(size);
  const bool roomy = plugin_.cached && effort == Effort::normal;
  const auto hit = map_for(pool).best_fit(State::free, size);
  const Grant grant =
      hit ? hit->begin : add_segment(roomy ? round_up(size, kHugePage) : size, pool, effort);
  if (!grant) return grant;

  BlockMap::Block& block = map_for(pool).assign(Range::at(grant.address, size), State::used);
  block.requested = requested;
  Holding& holding = holdings_.at(block.segment);
  if (holding.live_blocks++ == 0) idle_bytes_ -= holding.segment.range.size();
  return grant;
}

BlockMap::Block* PluginArena::find(Address address) {
  for (BlockMap& map : maps_) {
    if (auto* block = map.live_at(address)) return block;
  }
  return nullptr;
}

void PluginArena::free(BlockMap::Block& block) {
  BlockMap& map = map_for(pool_for(block.requested));
  Holding& holding = holdings_.at(block.segment);
  map.assign(block.range, holding.inherited ? State::fence : State::free);
  if (--holding.live_blocks > 0) return;
  idle_bytes_ += holding.segment.range.size();
  if (!plugin_.cached || holding.inherited) release(holding.segment);
}

Grant PluginArena::add_segment(std::size_t size, Pool pool, Effort effort) {
  const Refusal refusal = accounts_.admit(size, effort);
  if (refusal != Refusal::none) return refusal;
  void* pointer = plugin_.allocate(size);
  const Segment segment{Range::at(reinterpret_cast<Address>(pointer), size), pool};
  if (!pointer) return Refusal::plugin;
  if (segment.range.begin % kAlignment != 0) {
    plugin_.free(pointer, size);
    return Refusal::misaligned;
  }
  holdings_[segment.range.begin] = {segment};
  map_for(pool).add(segment.range, State::free, segment.range.begin);
  idle_bytes_ += size;
  accounts_.gained(segment);
  return segment.range.begin;
}

void PluginArena::release(Segment segment) {
  map_for(segment.pool).remove(segment.range);
  holdings_.erase(segment.range.begin);
  idle_bytes_ -= segment.range.size();
  plugin_.free(reinterpret_cast<void*>(segment.range.begin), segment.range.size());
  accounts_.lost(segment);
}

void PluginArena::release_idle(std::size_t bytes) {
  for (auto entry = holdings_.begin(); entry != holdings_.end() && idle_bytes_ > 0;) {
    const Holding& holding = (entry++)->second;
    if (holding.live_blocks > 0 || holding.segment.range.size() > bytes) continue;
    bytes -= holding.segment.range.size();
    release(holding.segment);
  }
}

// The plug-in's memory may be shared with the parent, which will reuse the same free blocks.
void PluginArena::after_fork_in_child() {
  for (auto& [address, holding] : holdings_) holding.inherited = true;
  for (BlockMap& map : maps_) {
    while (const auto block = map.best_fit(State::free, 1)) map.assign(*block, State::fence);
  }
}

std::vector<Segment> PluginArena::segments() const {
  std::vector<Segment> found;
  for (const auto& [address, holding] : holdings_) found.push_back(holding.segment);
  return found;
}

std::vector<Allocation> PluginArena::allocations() const {
  std::vector<Allocation> found;
  for (const BlockMap& map : maps_) {
    for (const auto& [address, block] : map.blocks()) {
      if (block.state == State::used) found.push_back({address, block.requested});
    }
  }
  return found;
}

void PluginArena::check() const {
  std::size_t idle = 0, live_blocks = 0;
  for (const BlockMap& map : maps_) map.check();
  for (const auto& [address, holding] : holdings_) {
    live_blocks += holding.live_blocks;
    if (holding.live_blocks == 0) idle += holding.segment.range.size();
  }
  require(idle == idle_bytes_, "idle segments are counted");
  require(live_blocks == allocations().size(), "live blocks are counted");
}

}  // namespace torchkeel
