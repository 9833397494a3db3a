#include "heap/mutex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

#include "heap/relax.h"

namespace torchkeel {
namespace {

// The pauses double up to this many: some microseconds in all, or about the cost of a sleep.
constexpr int kMostPauses = 256;
constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 1'000'000};

}  // namespace

void Mutex::wait_and_lock() {
  while (true) {
    for (int pauses = 1; pauses <= kMostPauses; pauses *= 2) {
      for (int i = 0; i < pauses; ++i) relax();
      if (!held_.load(std::memory_order_relaxed) && !held_.exchange(1, std::memory_order_acquire)) {
        return;
      }
    }
    has_sleepers_ = true;
    syscall(SYS_futex, &held_, FUTEX_WAIT_PRIVATE, 1, &kLongestSleep);
  }
}

void Mutex::wake_sleepers() {
  has_sleepers_ = false;
  syscall(SYS_futex, &held_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

}  // namespace torchkeel
