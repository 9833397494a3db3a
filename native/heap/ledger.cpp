#include "heap/ledger.h"

#include <mutex>
#include <utility>

namespace torchkeel {
namespace {

constexpr auto relaxed = std::memory_order_relaxed;

PoolRow row_of(Pool pool) { return pool == Pool::small ? kSmallPool : kLargePool; }

void for_each_cell(auto visit) {
  for (int row = 0; row < kPoolRows; ++row) {
    for (int metric = 0; metric < kMetrics; ++metric) visit(row, metric);
  }
}

}  // namespace

inline void Ledger::add(std::size_t lane, PoolRow row, Metric metric, std::size_t amount) {
  const auto change = static_cast<std::int64_t>(amount);
  lanes_[lane].added[row][metric] += change;
  const std::int64_t level = current_[row][metric].load(relaxed) + change;
  current_[row][metric].store(level, relaxed);
  if (level > recent_peaks_[row][metric]) recent_peaks_[row][metric] = level;
}

inline void Ledger::subtract(PoolRow row, Metric metric, std::size_t amount) {
  std::atomic<std::int64_t>& level = current_[row][metric];
  level.store(level.load(relaxed) - static_cast<std::int64_t>(amount), relaxed);
}

void Ledger::count_allocation(std::size_t lane, std::size_t requested) {
  const std::lock_guard lock(mutex_);
  for (const PoolRow row : {kAllPools, row_of(pool_for(requested))}) {
    add(lane, row, kAllocations, 1);
    add(lane, row, kAllocatedBytes, block_size(requested));
    add(lane, row, kRequestedBytes, requested);
  }
}

void Ledger::count_free(std::size_t requested) {
  const std::lock_guard lock(mutex_);
  for (const PoolRow row : {kAllPools, row_of(pool_for(requested))}) {
    subtract(row, kAllocations, 1);
    subtract(row, kAllocatedBytes, block_size(requested));
    subtract(row, kRequestedBytes, requested);
  }
}

// Reserved bytes change under the arena's lock alone.
void Ledger::count_gain(std::size_t lane, Segment segment) {
  ++incidents.system_allocs;
  add(lane, kAllPools, kReservedBytes, segment.range.size());
  add(lane, row_of(segment.pool), kReservedBytes, segment.range.size());
}

void Ledger::count_loss(Segment segment) {
  ++incidents.system_frees;
  subtract(kAllPools, kReservedBytes, segment.range.size());
  subtract(row_of(segment.pool), kReservedBytes, segment.range.size());
}

void Ledger::count_move(std::size_t lane, Segment from, Segment to) {
  ++incidents.page_moves;
  if (from.pool == to.pool) return;
  subtract(row_of(from.pool), kReservedBytes, from.range.size());
  add(lane, row_of(to.pool), kReservedBytes, to.range.size());
}

Statistics Ledger::read() {
  hand_out_peaks();
  Statistics result{{}, incidents};
  const auto total = totals(), level = levels();
  for_each_cell([&](int row, int metric) {
    const std::int64_t added = total[row][metric] - totals_at_reset_[row][metric];
    const std::int64_t rise = level[row][metric] - levels_at_reset_[row][metric];
    result.stats[row][metric] = {level[row][metric], peaks_[row][metric], added, added - rise};
  });
  return result;
}

void Ledger::reset_peaks() {
  hand_out_peaks();
  peaks_ = levels();
}

void Ledger::reset_accumulated() {
  totals_at_reset_ = totals();
  levels_at_reset_ = levels();
  incidents = {};
}

Ledger::ScopeId Ledger::open_scope() {
  hand_out_peaks();
  scopes_[next_scope_] = levels();
  return next_scope_++;
}

Table<std::int64_t> Ledger::scope_peaks(ScopeId scope) {
  hand_out_peaks();
  return scopes_.at(scope);
}

Table<std::int64_t> Ledger::totals() const {
  Table<std::int64_t> sums{};
  for (const Lane& lane : lanes_) {
    for_each_cell([&](int row, int metric) { sums[row][metric] += lane.added[row][metric]; });
  }
  return sums;
}

Table<std::int64_t> Ledger::levels() const {
  Table<std::int64_t> copy{};
  for_each_cell([&](int row, int metric) { copy[row][metric] = current_[row][metric]; });
  return copy;
}

// An allocation updates one peak, however many scopes are open. This passes it on to all of them.
void Ledger::hand_out_peaks() {
  for_each_cell([&](int row, int metric) {
    const std::int64_t peak = std::exchange(recent_peaks_[row][metric], current_[row][metric]);
    peaks_[row][metric] = std::max(peaks_[row][metric], peak);
    for (auto& [id, peaks] : scopes_) peaks[row][metric] = std::max(peaks[row][metric], peak);
  });
}

}  // namespace torchkeel
