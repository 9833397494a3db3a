#include "gpu_core/playback.h"

namespace torchkeel::gpu {

bool Playback::play(Allocator& allocator, std::span<const Step> steps, PoolNumber pool,
                    bool until_mismatch) {
  struct Unhook {
    Allocator& allocator;
    ~Unhook() { allocator.break_tie = nullptr; }
  } unhook{allocator};
  if (inherited) {
    allocator.break_tie = [&](Cache& cache, BlockRef best) {
      return follow_recording(cache, best, steps[position].address);
    };
  }
  for (; position < steps.size(); ++position) {
    const Step& step = steps[position];
    const auto site = static_cast<Site>(step.site);
    allocator.history.now = position;
    if (step.kind == Step::kRare) return true;
    if (step.kind == Step::kFree) {
      allocator.free(step.address, site);
      continue;
    }
    const Block& block = allocator.allocate({step.size, step.stream, site, pool, step.address});
    ++served;
    matched += block.address == step.address;
    if (until_mismatch && block.address != step.address) break;
  }
  return false;
}

BlockRef Playback::follow_recording(Cache& cache, BlockRef best, Address recorded) {
  constexpr std::size_t kMaxTies = 256;
  std::vector<BlockRef> ties;
  BlockRef winner = best;
  for (auto each = cache.at_least(best->size); each != cache.free.end(); ++each) {
    const BlockRef tie = each->second;
    if (tie->size != best->size || tie->segment->number >= inherited) break;
    if (tie->address == recorded) winner = tie;
    ties.push_back(tie);
    if (ties.size() == kMaxTies) break;
  }
  for (const BlockRef tie : ties) {
    if (tie->segment == winner->segment) continue;
    losers_and_winners.emplace(tie->segment->address, winner->segment->address);
  }
  return winner;
}

}  // namespace torchkeel::gpu
