// Threads allocate, hand blocks to each other and free them, while the cache is emptied, the
// kernel fails and the invariants are checked. Each back end takes the same test.
#include <cstdlib>
#include <future>

#include "tests/harness.h"

using namespace torchkeel;
using namespace std::chrono_literals;

namespace {

constexpr int kThreads = 4, kWaves = 2, kSteps = 1500;

// A block that is marked on every page, so that a page that moved or was discarded shows.
struct Marked {
  char* data = nullptr;
  std::size_t size = 0;
  char mark = 0;

  void for_each_mark(auto visit) const {
    for (std::size_t offset = 0; offset < size; offset += 4 * KiB) visit(data[offset]);
    visit(data[size - 1]);
  }
};

class Stress {
 public:
  explicit Stress(Fixture& fixture) : f_(fixture), shelf_(300) {}

  void run(unsigned seed) {
    f_.heap.set_idle_delay(10s);
    for (int wave = 0; wave < kWaves; ++wave) {
      std::vector<std::future<void>> threads;
      for (int i = 0; i < kThreads; ++i) {
        threads.push_back(std::async(std::launch::async, &Stress::work, this, seed++));
      }
      for (auto& thread : threads) thread.get();
    }
    for (const Marked& block : shelf_) release(block);
    f_.system.failure_rate = 0;
    f_.heap.empty_cache();
    f_.heap.check();
    const Stat count = f_.statistics().stats[kAllPools][kAllocations];
    CHECK(count.allocated == granted_ && count.freed == granted_ && granted_ > kSteps);
    CHECK(f_.allocated() == 0 && f_.reserved() == 0);
  }

 private:
  void work(unsigned seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < kSteps; ++step) {
      Marked block = acquire(random);
      {
        const std::lock_guard lock(shelf_mutex_);
        std::swap(block, shelf_[random() % shelf_.size()]);
      }
      release(block);
      disturb(static_cast<unsigned>(random() % 400));
    }
  }

  Marked acquire(std::mt19937& random) {
    const std::size_t size = 1 + random() % (std::size_t{16} << random() % 20);  // up to 8 MiB
    try {
      const Marked block{static_cast<char*>(f_.heap.allocate(size)), size,
                         static_cast<char>(1 + random() % 127)};
      CHECK(reinterpret_cast<Address>(block.data) % kAlignment == 0);
      block.for_each_mark([&](char& byte) { byte = block.mark; });
      ++granted_;
      return block;
    } catch (const Shortage&) {
      return {};
    }
  }

  void release(const Marked& block) {
    if (!block.data) return;
    block.for_each_mark([&](char& byte) { CHECK(byte == block.mark); });
    CHECK(f_.heap.free(block.data));
  }

  void disturb(unsigned choice) {
    if (choice == 0) f_.heap.empty_cache();
    if (choice == 1) f_.heap.record(RecordingOptions{.max_events = 100});
    if (choice == 2) f_.heap.record(std::nullopt);
    if (choice == 3) check_history(f_.heap.state(true));
    if (choice >= 4 && choice < 8) f_.heap.check();
    if (choice >= 8 && choice < 16) {
      f_.system.advance(3s);
      f_.heap.tidy();
    }
  }

  static void check_history(const HeapState& state) {
    if (!state.history) return;
    std::size_t held = 0;
    for (const Lifetime& block : state.history->held_at_peak) {
      held += block_size(block.allocation.requested);
    }
    CHECK(held == state.history->peak.allocated);
    CHECK(state.history->live.size() == state.allocations.size());
    CHECK(state.history->events.size() <= 100);
  }

  Fixture& f_;
  std::mutex shelf_mutex_;
  std::vector<Marked> shelf_;
  std::atomic<std::int64_t> granted_ = 0;
};

Plugin malloc_plugin(bool cached) {
  return {[](std::size_t size) { return std::aligned_alloc(kAlignment, size); },
          [](void* pointer, std::size_t) { std::free(pointer); }, cached};
}

void stress_under_limit(Fixture& f, unsigned seed) {
  f.heap.set_limit({80 * MiB, "test"});
  Stress(f).run(seed);
  CHECK(f.statistics().stats[kAllPools][kReservedBytes].peak <= std::int64_t{80 * MiB});
  CHECK(f.statistics().incidents.ooms > 0);
}

}  // namespace

TEST(stress_on_pages) {
  Fixture f;
  Stress(f).run(100);
  CHECK(f.statistics().incidents.ooms == 0);
}

TEST(stress_on_a_failing_kernel_with_little_address_space) {
  Fixture f;
  f.system.failure_rate = 0.1;
  f.system.address_space_limit = 40 * MiB;
  Stress(f).run(200);
}

TEST(stress_under_a_limit) {
  Fixture f;
  stress_under_limit(f, 300);
}

TEST(stress_on_a_plugin_under_a_limit) {
  for (const bool cached : {false, true}) {
    Fixture f;
    f.heap.set_plugin(malloc_plugin(cached));
    stress_under_limit(f, 400);
  }
}
