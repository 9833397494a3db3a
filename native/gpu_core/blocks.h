// Segments, the blocks that they are cut into, and the pools that index the free ones.
//
// A replay feeds these from a file, so sizes and addresses may be absurd, and segments may overlap.
// Arithmetic therefore wraps, and no address is trusted to identify a block.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <vector>

namespace torchkeel::gpu {

using Address = std::uint64_t;
using Bytes = std::uint64_t;
using Stream = std::uint64_t;
using Site = std::uint32_t;    // a stack, as Python has numbered it; 0 for none
using Module = std::uint32_t;  // likewise, the nn.Module that an allocation is for
using PoolNumber = std::uint32_t;

constexpr PoolNumber kDefaultPool = 0;

// A quantity that rises and falls.
struct Stat {
  std::uint64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void increase(std::uint64_t amount) {
    current += amount;
    allocated += amount;
    if (current > peak) peak = current;
  }
  void decrease(std::uint64_t amount) {
    current -= amount;
    freed += amount;
  }
};

// A statistic for all pools, for the small ones and for the large ones.
struct Gauge {
  std::array<Stat, 3> scopes;

  const Stat& all() const { return scopes[0]; }
  void increase(bool small, std::uint64_t amount) {
    scopes[0].increase(amount);
    scopes[small ? 1 : 2].increase(amount);
  }
  void decrease(bool small, std::uint64_t amount) {
    scopes[0].decrease(amount);
    scopes[small ? 1 : 2].decrease(amount);
  }
};

enum class State : std::uint8_t { kAllocated, kPending, kFree, kUnmapped };

struct Segment;
struct Cache;
struct PoolPair;

struct Block {
  Segment* segment;
  Address address;
  Bytes size;
  State state;
  Bytes requested = 0;
  Site site = 0;
  std::uint64_t event = 0;      // the length of the trace after its allocation
  bool is_claimed = false;      // by a module, as its parameter or buffer
  std::uint64_t cached_at = 0;  // the pool's count of lookups when it became free
  std::vector<Stream> other_streams = {};
};
using BlockRef = std::list<Block>::iterator;

// One allocation by the driver; or, if it has a page size, addresses that are mapped as needed.
struct Segment {
  Cache* cache;
  std::uint64_t number;  // in the order of creation
  Address address;
  Bytes size, page;
  Site site = 0;
  std::list<Block> blocks = {};

  bool is_split() const { return blocks.size() > 1; }
};

// The order in which blocks are tried.
struct Fit {
  Bytes size;
  std::uint64_t rank;
  Address address;
  std::uint64_t segment;
  auto operator<=>(const Fit&) const = default;
};

// The small or the large blocks of one owner.
struct Pool {
  PoolPair* owner;
  bool small;
  std::uint64_t lookups = 0;
  std::map<Stream, Cache> caches;

  Cache& cache(Stream stream);
};

// The blocks of one pool and stream that are not in use.
struct Cache {
  Pool* pool;
  Stream stream;
  std::map<Fit, BlockRef> free = {};
  std::map<Fit, BlockRef> unmapped = {};  // by address alone

  auto at_least(Bytes size) { return free.lower_bound({size, 0, 0, 0}); }
};

inline Cache& Pool::cache(Stream stream) {
  return caches.try_emplace(stream, Cache{this, stream}).first->second;
}

// The default pools, or those of one graph or `MemPool`.
struct PoolPair {
  explicit PoolPair(PoolNumber number) : number(number) {}
  PoolPair(const PoolPair&) = delete;

  PoolNumber number;
  Pool small{this, true, 0, {}}, large{this, false, 0, {}};
  std::uint64_t users = 0;
  bool use_on_oom = false, no_split = false, custom_allocator = false;
  Gauge reserved_bytes;
  bool has_reserved = false;

  Pool& pool(bool is_small) { return is_small ? small : large; }
};

inline bool is_last(BlockRef block) { return std::next(block) == block->segment->blocks.end(); }

inline bool follows(BlockRef block, State state) {
  return block != block->segment->blocks.begin() && std::prev(block)->state == state;
}

inline bool precedes(BlockRef block, State state) {
  return !is_last(block) && std::next(block)->state == state;
}

// Returns the first `size` bytes as a new block in the same state. `block` keeps the rest.
inline BlockRef cut(BlockRef block, Bytes size) {
  const Block front{block->segment, block->address, size, block->state};
  block->address += size;
  block->size -= size;
  return block->segment->blocks.insert(block, front);
}

inline Bytes round_up(Bytes size, Bytes multiple) {
  return (size / multiple + (size % multiple != 0)) * multiple;
}

}  // namespace torchkeel::gpu
