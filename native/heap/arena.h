// Where the heap's blocks come from: the kernel's pages, or a user's plug-in.
#pragma once

#include <vector>

#include "heap/block_map.h"

namespace torchkeel {

// An arena asks here before it grows, and reports every change in what it holds.
class Accounts {
 public:
  virtual Refusal admit(std::size_t growth, Effort effort) = 0;
  virtual void gained(Segment segment) = 0;
  virtual void lost(Segment segment) = 0;
  virtual void moved(Segment from, Segment to) = 0;

 protected:
  ~Accounts() = default;
};

// The heap calls an arena under one lock.
class Arena {
 public:
  virtual ~Arena() = default;

  virtual Grant allocate(std::size_t requested, Effort effort) = 0;
  // The live block at `address`, if it is ours.
  virtual BlockMap::Block* find(Address address) = 0;
  // Needs no memory, and so can't fail.
  virtual void free(BlockMap::Block& block) = 0;
  // Completes the frees that were put off, whose memory is not yet part of the cache.
  virtual void settle() {}

  // The cache has two parts: idle pages or segments, and the holes between live blocks.
  virtual std::size_t idle_bytes() const = 0;
  virtual void release_idle(std::size_t bytes) = 0;
  virtual void release_holes() {}
  virtual void release_address_space() {}

  virtual void before_fork() {}
  virtual void after_fork_in_parent() {}
  virtual void after_fork_in_child() = 0;

  virtual std::vector<Segment> segments() const = 0;
  virtual std::vector<Allocation> allocations() const = 0;
  virtual void check() const = 0;
};

}  // namespace torchkeel
