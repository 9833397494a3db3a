#pragma once

#include <atomic>
#include <vector>

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {

// Hands out items whose results don't depend on who computes them. Each task takes its own share in
// order, and then helps the others, since items differ in their work and cores in their speed.
class WorkQueue {
 public:
  WorkQueue(Index items, Index threads) : shares_(std::min(items, threads)) {
    for (Index task = 0; task < tasks(); ++task) {
      const Range own = share(items, tasks(), task);
      shares_[task].next = own.begin;
      shares_[task].end = own.end;
    }
  }

  Index tasks() const { return shares_.size(); }

  // Calls `visit(item)` until none is left.
  void drain(Index task, auto visit) {
    for (Index i = 0; i < tasks(); ++i) {
      Share& from = shares_[(task + i) % tasks()];
      for (Index item; from.next < from.end && (item = from.next++) < from.end;) visit(item);
    }
  }

  // The same on PyTorch's threads.
  void run(auto visit) {
    parallel(tasks(), [&](Index task) { drain(task, visit); });
  }

 private:
  struct alignas(kLineBytes) Share {
    std::atomic<Index> next;
    Index end;
  };

  std::vector<Share> shares_;
};

}  // namespace torchkeel::fast
