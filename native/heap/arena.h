// Where the heap's blocks come from: the kernel's pages, or a user's plug-in.
#pragma once

#include <vector>

#include "heap/types.h"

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
  // The size that was requested for the block at `address`, or 0 if it isn't ours.
  virtual std::size_t find(Address address) = 0;
  // Frees a block that find() knows. Needs no memory, and so can't fail.
  virtual void free(Allocation allocation) = 0;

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
