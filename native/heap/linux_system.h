#pragma once

#include "heap/system.h"

namespace torchkeel {

class LinuxSystem : public System {
 public:
  Address reserve(std::size_t size) override;
  void unreserve(Range range) override;
  bool address_space_is_limited() override;
  bool commit(Range pages) override;
  void decommit(Range pages) override;
  bool move_page(Address from, Address to) override;
  bool discard(Range pages) override;
  void populate(Range pages) override;
  void allow_huge_pages(Range pages, bool allow) override;
  bool wipe_on_fork(Range pages, bool wipe) override;
  std::size_t base_page_size() override;
  Clock::time_point now() override;

  // How much of `range` is in RAM.
  std::size_t resident_bytes(Range range);

 private:
  bool can_move_pages_ = true;
};

}  // namespace torchkeel
