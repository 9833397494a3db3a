#pragma once

#include <array>

#include "heap/block_map.h"

namespace torchkeel {

// The small blocks that were freed last, not yet merged with their neighbours. Most tensors have
// the size of one that has just gone, and so get its block: without a search, and still in the
// CPU's cache.
//
// To the map a parked block is in use, with nothing requested.
class ParkedBlocks {
 public:
  explicit ParkedBlocks(BlockMap& map) : map_(map) {}

  BlockMap::Block* take(std::size_t size) {
    for (std::size_t index = count_; index-- > 0;) {
      if (blocks_[index]->range.size() == size) return &remove(index);
    }
    return nullptr;
  }

  void park(BlockMap::Block& block) {
    while (count_ == blocks_.size() || bytes_ + block.range.size() > kMaxBytes) free_oldest();
    block.requested = 0;
    blocks_[count_++] = &block;
    bytes_ += block.range.size();
  }

  bool empty() const { return count_ == 0; }
  void free_all() {
    while (!empty()) free_oldest();
  }

 private:
  static constexpr std::size_t kMaxBytes = 2 * MiB;  // two of the largest

  BlockMap::Block& remove(std::size_t index) {
    BlockMap::Block& block = *blocks_[index];
    for (--count_; index < count_; ++index) blocks_[index] = blocks_[index + 1];
    bytes_ -= block.range.size();
    return block;
  }
  void free_oldest() { map_.assign(remove(0).range, State::free); }

  BlockMap& map_;
  std::array<BlockMap::Block*, 16> blocks_{};  // oldest first
  std::size_t count_ = 0, bytes_ = 0;
};

}  // namespace torchkeel
