// Everything that the heap asks of the operating system, so that tests can fail or fake it.
#pragma once

#include <chrono>

#include "heap/types.h"

namespace torchkeel {

using Clock = std::chrono::steady_clock;

class System {
 public:
  virtual ~System() = default;

  // Address space that is aligned to a huge page, reads as zeros and holds no memory. 0 on failure.
  virtual Address reserve(std::size_t size) = 0;
  virtual void unreserve(Range range) = 0;
  virtual bool address_space_is_limited() = 0;

  // Turns reserved huge pages into memory, and back.
  virtual bool commit(Range pages) = 0;
  virtual void decommit(Range pages) = 0;

  // Moves the memory behind one committed huge page to another. Both stay committed either way.
  virtual bool move_page(Address from, Address to) = 0;

  // Gives back the memory behind base pages, which stay writable.
  virtual bool discard(Range pages) = 0;
  virtual void populate(Range pages) = 0;
  virtual void allow_huge_pages(Range pages, bool allow) = 0;
  virtual bool wipe_on_fork(Range pages, bool wipe) = 0;

  virtual std::size_t base_page_size() = 0;
  virtual Clock::time_point now() = 0;
};

}  // namespace torchkeel
