// The counters. They are exact under threads.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <vector>

#include "heap/mutex.h"
#include "heap/types.h"

namespace torchkeel {

enum Metric { kAllocations, kAllocatedBytes, kRequestedBytes, kReservedBytes, kMetrics };
enum PoolRow { kAllPools, kSmallPool, kLargePool, kPoolRows };

template <typename Value>
using Table = std::array<std::array<Value, kMetrics>, kPoolRows>;

struct Stat {
  std::int64_t current, peak, allocated, freed;
};

struct Incidents {
  std::int64_t retries = 0, ooms = 0, system_allocs = 0, system_frees = 0, page_moves = 0;
};

struct Statistics {
  Table<Stat> stats;
  Incidents incidents;
};

// A count names the lane whose lock the caller holds. Everything else needs the locks of all lanes.
class Ledger {
 public:
  using ScopeId = std::uint64_t;

  explicit Ledger(std::size_t lanes) : lanes_(lanes) {}

  void count_allocation(std::size_t lane, std::size_t requested);
  void count_free(std::size_t requested);
  void count_gain(std::size_t lane, Segment segment);
  void count_loss(Segment segment);
  void count_move(std::size_t lane, Segment from, Segment to);

  // Needs no lock.
  std::size_t current(Metric metric) const {
    return static_cast<std::size_t>(current_[kAllPools][metric].load(std::memory_order_relaxed));
  }

  bool has_counted_an_allocation() const { return totals()[kAllPools][kAllocations] > 0; }
  Statistics read();
  void reset_peaks();
  void reset_accumulated();

  // A scope has peaks of its own, which neither a reset nor another scope disturbs.
  ScopeId open_scope();
  Table<std::int64_t> scope_peaks(ScopeId scope);
  void close_scope(ScopeId scope) { scopes_.erase(scope); }

  Incidents incidents;  // under the arena's lock

 private:
  struct alignas(64) Lane {
    Table<std::int64_t> added{};
  };

  void add(std::size_t lane, PoolRow row, Metric metric, std::size_t amount);
  void subtract(PoolRow row, Metric metric, std::size_t amount);
  Table<std::int64_t> totals() const;
  Table<std::int64_t> levels() const;
  void hand_out_peaks();

  // One lock is cheaper than an atomic update of each of a tensor's six levels. It shares a cache
  // line with those of small tensors, apart from the seldom written peaks.
  alignas(64) Mutex mutex_;
  Table<std::atomic<std::int64_t>> current_{};
  alignas(64) Table<std::int64_t> recent_peaks_{};  // since hand_out_peaks()
  std::vector<Lane> lanes_;

  Table<std::int64_t> peaks_{};  // since the last reset
  std::map<ScopeId, Table<std::int64_t>> scopes_;
  ScopeId next_scope_ = 0;
  Table<std::int64_t> totals_at_reset_{};
  Table<std::int64_t> levels_at_reset_{};
};

}  // namespace torchkeel
