// The inner loop of a replay: plain allocations and frees. replay/player.py plays the rest.
#pragma once

#include <span>

#include "gpu_core/allocator.h"

namespace torchkeel::gpu {

struct Step {
  enum Kind : std::uint64_t { kAllocate, kFree, kRare } kind;
  Name address;  // on the real card
  Bytes size;
  Stream stream;
  std::uint64_t site;
};

struct Playback {
  std::size_t position = 0;  // of the step being played
  std::uint64_t served = 0;
  std::uint64_t matched = 0;  // the allocations that got the address that they had on the card

  // A trace doesn't tell the ages of the segments that are older than it. Ties between the first
  // `inherited` segments go as they did on the card, and are noted by the segments' addresses.
  std::uint64_t inherited = 0;
  std::set<std::pair<Address, Address>> losers_and_winners;

  // Plays up to the next rare step, and returns whether there is one to go on with.
  bool play(Allocator&, std::span<const Step>, PoolNumber, bool until_mismatch);

 private:
  BlockRef follow_recording(Cache&, BlockRef best, Address recorded);
};

}  // namespace torchkeel::gpu
