// Bookkeeping of address ranges: splitting, coalescing and best fit. It never touches the memory.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "heap/types.h"

namespace torchkeel {

enum class State {
  free,    // memory that is ready for reuse
  vacant,  // address space with no memory behind it
  used,
  fence,  // address space that stays vacant
};

class BlockMap {
 public:
  struct BySize {
    bool operator()(Range a, Range b) const {
      return std::pair(a.size(), a.begin) < std::pair(b.size(), b.begin);
    }
  };
  using Index = std::set<Range, BySize>;

  struct Block {
    Range range;
    State state;
    Address segment;            // blocks of different segments never merge
    std::size_t requested = 0;  // of a live block; else 0
    Index::node_type node;      // its own index entry, so that a free never needs memory
  };

  void add(Range range, State state, Address segment = 0);
  void remove(Range range);

  // Makes one block of `range`, splitting at its ends. A free or vacant one joins its like
  // neighbours. Allocates only to split, and changes no state if that fails.
  Block& assign(Range range, State state);

  // The smallest free or vacant block that holds `size`; of equals, the lowest.
  std::optional<Range> best_fit(State state, std::size_t size) const;
  const Index& by_size(State state) const { return indexes_[static_cast<int>(state)]; }
  const Block* containing(Address address) const;
  Block* live_at(Address address);
  const std::map<Address, Block>& blocks() const { return blocks_; }

  // The whole huge pages inside free blocks.
  std::size_t idle_page_bytes() const { return idle_page_bytes_; }

  void check() const;

 private:
  using Iterator = std::map<Address, Block>::iterator;

  Iterator insert(Range range, State state, Address segment);
  Iterator split_at(Iterator block, Address address);
  void absorb_next(Iterator block);
  void index(Block& block);
  void unindex(Block& block);

  std::map<Address, Block> blocks_;
  Index indexes_[2];
  std::size_t idle_page_bytes_ = 0;
};

}  // namespace torchkeel
