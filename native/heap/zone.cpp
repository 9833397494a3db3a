#include "heap/zone.h"

#include <ranges>

namespace torchkeel {
namespace {

// How many of the largest free blocks to try to extend. It bounds the cost of a miss.
constexpr int kCandidates = 8;

// Under RLIMIT_AS, spare address space is taken from the rest of the program.
constexpr std::size_t kLimitedReservation = 32 * MiB;

}  // namespace

Zone::Zone(System& system, Pool pool, std::size_t first_reservation)
    : pool(pool), system_(system), first_reservation_(first_reservation) {}

Zone::~Zone() {
  for (const auto& [address, block] : map.blocks()) system_.unreserve(block.range);
}

std::optional<Range> Zone::place(std::size_t size, const RangeSet& holes) {
  std::optional<Range> best;
  std::size_t least_growth = round_up(size, kHugePage) + 1;  // or fresh address space is better
  for (const Address start : promising_starts(size)) {
    const Range range = Range::at(start, size);
    const auto missing = vacancies(range);
    if (!missing) continue;
    const std::size_t growth =
        total_size(*missing) + holes.size_in(range.outer(system_.base_page_size()));
    if (growth < least_growth) {
      best = range;
      least_growth = growth;
    }
  }
  return best ? best : reserve(size);
}

std::vector<Address> Zone::promising_starts(std::size_t size) const {
  std::vector<Address> starts;
  if (const auto vacant = map.best_fit(State::vacant, size)) {
    if (const auto* below = map.containing(vacant->begin - 1)) starts.push_back(below->range.begin);
    starts.push_back(vacant->begin);
  }
  for (const Range free :
       map.by_size(State::free) | std::views::reverse | std::views::take(kCandidates)) {
    starts.push_back(free.begin);
    if (free.end > size) starts.push_back(free.end - size);
  }
  return starts;
}

std::optional<std::vector<Range>> Zone::vacancies(Range range) const {
  std::vector<Range> pages;
  for (Address next = range.begin; next < range.end;) {
    const auto* block = map.containing(next);
    if (!block || block->state == State::used || block->state == State::fence) return std::nullopt;
    if (block->state == State::vacant) pages.push_back(block->range.within(range.outer(kHugePage)));
    next = block->range.end;
  }
  return pages;
}

std::optional<Range> Zone::reserve(std::size_t size) {
  const bool limited = system_.address_space_is_limited();
  if (limited) release_address_space();
  const std::size_t needed = round_up(size, kHugePage);
  const std::size_t generous =
      std::max(needed, limited ? kLimitedReservation : first_reservation_ + address_space_);
  for (const std::size_t length : {generous, needed}) {
    const Address begin = system_.reserve(length + kHugePage);
    if (!begin) continue;
    map.add(Range::at(begin + length, kHugePage), State::fence);
    map.add(Range::at(begin, length), State::vacant);
    address_space_ += length + kHugePage;
    return Range::at(begin, size);
  }
  return std::nullopt;
}

void Zone::release_address_space() {
  const BlockMap::Index& index = map.by_size(State::vacant);
  for (const Range vacant : std::vector(index.begin(), index.end())) {
    const auto* below = map.containing(vacant.begin - 1);
    const auto* above = map.containing(vacant.end);
    const bool needs_fence = below && below->state != State::fence;
    const Range spare{vacant.begin + (needs_fence ? kHugePage : 0),
                      above->state == State::fence ? above->range.end : vacant.end};
    if (spare.empty()) continue;
    if (needs_fence) map.assign({vacant.begin, spare.begin}, State::fence);
    map.remove(spare);
    system_.unreserve(spare);
    address_space_ -= spare.size();
  }
}

void Zone::check() const {
  map.check();
  std::size_t total = 0;
  for (const auto& [address, block] : map.blocks()) {
    total += block.range.size();
    require(block.state == State::fence || map.containing(block.range.end),
            "a fence ends each stretch");
    if (block.state == State::vacant || block.state == State::fence) {
      require(block.range == block.range.outer(kHugePage), "vacancies are whole huge pages");
    }
  }
  require(total == address_space_, "address space is counted");
}

}  // namespace torchkeel
