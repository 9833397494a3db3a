// The policy of PyTorch's caching allocator for one device. Plans and replays both run on it.
#pragma once

#include <set>
#include <stdexcept>
#include <thread>
#include <unordered_map>

#include "gpu_core/supply.h"

namespace torchkeel::gpu {

// Why a request failed: "full", "too_large" or "rejected". Python puts that into PyTorch's words.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A live block is known by its address, or in a replay by the address that it had on the real card.
using Name = std::uint64_t;

struct Request {
  Bytes size;
  Stream stream = 0;
  Site site = 0;
  std::optional<PoolNumber> pool = {};  // overrides the scopes
  std::optional<Name> name = {};
  Module module = 0;
};

// Sends some requests to a private pool.
struct Scope {
  PoolNumber pool;
  std::optional<std::set<Stream>> streams;
  std::optional<std::thread::id> thread;
  bool is_capture;
};

// It is neither thread-safe nor re-entrant.
class Allocator : public Supply {
 public:
  explicit Allocator(bool oldest_segment_wins);

  std::optional<Bytes> limit;  // on reserved bytes, from a memory fraction
  // Whether other streams' work lasts until `synchronize`, or only until the next request.
  bool streams_lag = false;
  std::deque<PoolPair> pools;  // by number
  std::vector<Scope> scopes;   // the first that accepts a request gets it
  std::unordered_map<Name, BlockRef> live;
  // If set, it may swap the best free block for another of the same size.
  std::function<BlockRef(Cache&, BlockRef)> break_tie;

  const Block& allocate(const Request&);
  // Allocates exactly these bytes of a segment, if they are free.
  bool allocate_at(std::uint64_t segment, Address, Bytes size, const Request&);
  Block* find(Name);
  // Returns whether there was such a block.
  bool free(Name, Site = 0);
  // Keeps a block from reuse, once freed, until `stream` has finished with it.
  void record_stream(Name, Stream);
  // Finishes the work of one stream, or of all. The next request or flush notices.
  void synchronize(std::optional<Stream>);
  // Completes the frees whose streams have finished.
  void poll(Site);
  // Releases what is unused: everywhere, or in one private pool that has no users.
  void empty_cache(Site, PoolNumber = kDefaultPool);

  void reset_peaks();
  void reset_accumulated();
  Bytes cached_in_private_pools() const;
  std::uint64_t layout_hash() const;

 private:
  bool is_capturing() const;
  PoolPair& route(const Request&);
  Bytes block_size(Bytes requested) const;
  Bytes segment_size(Bytes size) const;
  std::optional<BlockRef> find_cached(Cache&, Bytes size, bool expandable);
  BlockRef find_uncached(Cache&, Bytes size, bool expandable, Site);
  std::optional<BlockRef> request_segment(Cache&, Bytes size, bool expandable, Site);
  std::optional<BlockRef> borrow(Cache&, Bytes size);
  BlockRef occupy(BlockRef, Bytes size, const Request&);
  void free_block(BlockRef, Site);
  void complete_free(BlockRef, Site);
  void change_inactive_split(bool small, int blocks, std::int64_t bytes);
  void for_each_stat(void (*)(Stat&));

  std::map<Stream, std::vector<BlockRef>> awaiting_;
  std::vector<BlockRef> finished_;
};

}  // namespace torchkeel::gpu
