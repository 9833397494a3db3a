#include "heap/block_map.h"

namespace torchkeel {
namespace {

bool is_available(State state) { return state == State::free || state == State::vacant; }

bool belong_together(const BlockMap::Block& low, const BlockMap::Block& high) {
  return is_available(low.state) && low.state == high.state && low.segment == high.segment &&
         low.range.end == high.range.begin;
}

std::size_t idle_pages_of(const BlockMap::Block& block) {
  return block.state == State::free ? block.range.inner(kHugePage).size() : 0;
}

}  // namespace

void BlockMap::add(Range range, State state, Address segment) {
  index(insert(range, state, segment)->second);
}

void BlockMap::remove(Range range) {
  assign(range, State::used);
  blocks_.erase(range.begin);
}

BlockMap::Block& BlockMap::assign(Range range, State state) {
  Iterator block = split_at(std::prev(blocks_.upper_bound(range.begin)), range.begin);
  Iterator last = block;
  while (last->second.range.end < range.end) ++last;
  split_at(last, range.end);

  unindex(block->second);
  while (block->second.range.end < range.end) absorb_next(block);
  block->second.state = state;
  block->second.requested = 0;

  if (is_available(state)) {
    const Iterator next = std::next(block);
    if (next != blocks_.end() && belong_together(block->second, next->second)) absorb_next(block);
    if (block != blocks_.begin() && belong_together(std::prev(block)->second, block->second)) {
      unindex((--block)->second);
      absorb_next(block);
    }
  }
  index(block->second);
  return block->second;
}

std::optional<Range> BlockMap::best_fit(State state, std::size_t size) const {
  const auto found = by_size(state).lower_bound(Range::at(0, size));
  return found == by_size(state).end() ? std::nullopt : std::optional(*found);
}

const BlockMap::Block* BlockMap::containing(Address address) const {
  const auto above = blocks_.upper_bound(address);
  if (above == blocks_.begin()) return nullptr;
  const Block& block = std::prev(above)->second;
  return block.range.contains(address) ? &block : nullptr;
}

BlockMap::Block* BlockMap::live_at(Address address) {
  const auto found = blocks_.find(address);
  return found != blocks_.end() && found->second.requested != 0 ? &found->second : nullptr;
}

void BlockMap::check() const {
  const Block* previous = nullptr;
  std::size_t available = 0, idle = 0;
  for (const auto& [address, block] : blocks_) {
    require(address == block.range.begin && !block.range.empty(), "a block lies at its key");
    require(address % kAlignment == 0, "blocks are aligned");
    if (previous) {
      require(previous->range.end <= address, "blocks don't overlap");
      require(!belong_together(*previous, block), "like neighbours are merged");
    }
    if (is_available(block.state)) {
      require(by_size(block.state).contains(block.range), "available blocks are indexed");
      ++available;
    }
    idle += idle_pages_of(block);
    previous = &block;
  }
  require(available == indexes_[0].size() + indexes_[1].size(), "the index has no strays");
  require(idle == idle_page_bytes_, "idle pages are counted");
}

BlockMap::Iterator BlockMap::insert(Range range, State state, Address segment) {
  Index donor{range};
  Block block{range, state, segment, 0, donor.extract(donor.begin())};
  return blocks_.emplace(range.begin, std::move(block)).first;
}

// Returns the block that starts at `address`, or else `block`.
BlockMap::Iterator BlockMap::split_at(Iterator block, Address address) {
  Block& low = block->second;
  if (address <= low.range.begin || address >= low.range.end) return block;
  const Iterator high = insert({address, low.range.end}, low.state, low.segment);
  unindex(low);
  low.range.end = address;
  index(low);
  index(high->second);
  return high;
}

void BlockMap::absorb_next(Iterator block) {
  const Iterator next = std::next(block);
  unindex(next->second);
  block->second.range.end = next->second.range.end;
  blocks_.erase(next);
}

void BlockMap::index(Block& block) {
  if (!is_available(block.state)) return;
  block.node.value() = block.range;
  indexes_[static_cast<int>(block.state)].insert(std::move(block.node));
  idle_page_bytes_ += idle_pages_of(block);
}

void BlockMap::unindex(Block& block) {
  if (!block.node.empty()) return;
  block.node = indexes_[static_cast<int>(block.state)].extract(block.range);
  idle_page_bytes_ -= idle_pages_of(block);
}

}  // namespace torchkeel
