#pragma once

#include <atomic>
#include <cstdint>

namespace torchkeel {

// A lock for sections that mostly last nanoseconds. Taking and releasing it costs one atomic
// instruction and no call, and a waiter spins before it sleeps.
//
// The release has no fence, so it can miss a waiter that is just falling asleep. Sleeps are
// therefore short, and such a miss costs a millisecond.
class Mutex {
 public:
  void lock() {
    if (held_.exchange(1, std::memory_order_acquire)) [[unlikely]] {
      wait_and_lock();
    }
  }

  void unlock() {
    held_.store(0, std::memory_order_release);
    if (has_sleepers_.load(std::memory_order_relaxed)) [[unlikely]] {
      wake_sleepers();
    }
  }

 private:
  [[gnu::noinline]] void wait_and_lock();
  [[gnu::noinline]] void wake_sleepers();

  std::atomic<std::uint32_t> held_ = 0;
  std::atomic<bool> has_sleepers_ = false;  // not a count, which a fork would leave wrong for good
};

}  // namespace torchkeel
