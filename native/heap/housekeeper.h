#pragma once

#include <atomic>

#include "heap/heap.h"

namespace torchkeel {

// The thread that tidies a heap. Both must live until the process ends.
class Housekeeper {
 public:
  explicit Housekeeper(Heap& heap) : heap_(heap) {}

  // Cheap once it runs. A process that never has much to give back never gets the thread.
  void start_if_needed() {
    if (!running_.load(std::memory_order_relaxed) && heap_.current(kReservedBytes) > kHugePage) {
      start();
    }
  }
  void after_fork_in_child() { running_ = false; }

 private:
  void start();

  Heap& heap_;
  std::atomic<bool> running_ = false;
};

}  // namespace torchkeel
