// Blocks from a user's allocator, one for one or cached.
#pragma once

#include <functional>

#include "heap/arena.h"
#include "heap/block_map.h"

namespace torchkeel {

struct Plugin {
  std::function<void*(std::size_t size)> allocate;
  std::function<void(void* pointer, std::size_t size)> free;
  bool cached = false;
};

// We know nothing of a plug-in's memory, so a segment goes back whole or not at all.
class PluginArena final : public Arena {
 public:
  PluginArena(Plugin plugin, Accounts& accounts);

  Grant allocate(std::size_t requested, Effort effort) override;
  BlockMap::Block* find(Address address) override;
  void free(BlockMap::Block& block) override;

  std::size_t idle_bytes() const override { return idle_bytes_; }
  void release_idle(std::size_t bytes) override;
  void after_fork_in_child() override;

  std::vector<Segment> segments() const override;
  std::vector<Allocation> allocations() const override;
  void check() const override;

 private:
  struct Holding {
    Segment segment;
    std::size_t live_blocks = 0;
    bool inherited = false;
  };

  Grant add_segment(std::size_t size, Pool pool, Effort effort);
  void release(Segment segment);
  BlockMap& map_for(Pool pool) { return maps_[static_cast<int>(pool)]; }

  const Plugin plugin_;
  Accounts& accounts_;
  BlockMap maps_[2];
  std::map<Address, Holding> holdings_;
  std::size_t idle_bytes_ = 0;
};

}  // namespace torchkeel
