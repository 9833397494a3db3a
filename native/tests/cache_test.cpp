#include "tests/harness.h"

using namespace torchkeel;
using namespace std::chrono_literals;

namespace {

// One block in `period` survives.
std::vector<void*> leave_survivors(Fixture& f, std::size_t size, int count, int period) {
  std::vector<void*> blocks, survivors;
  for (int i = 0; i < count; ++i) blocks.push_back(f.touched(size));
  for (int i = 0; i < count; ++i) {
    if (i % period == 0) {
      survivors.push_back(blocks[i]);
    } else {
      f.heap.free(blocks[i]);
    }
  }
  return survivors;
}

void wait(Fixture& f, std::chrono::seconds time, auto meanwhile) {
  for (auto waited = 0ms; waited < time; waited += 250ms) {
    meanwhile();
    f.system.advance(250ms);
    f.heap.tidy();
  }
}

}  // namespace

TEST(a_large_block_adds_its_size_in_huge_pages_and_no_more) {
  Fixture f;
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const std::size_t size = round % 3 ? MiB + 1 + random() % (9 * MiB) : 4 * MiB;
    const std::size_t before = f.reserved();
    void* block = f.heap.allocate(size);
    CHECK(f.reserved() <= before + round_up(size, kHugePage));
    if (random() % 3 == 0) f.heap.free(block);
    if (random() % 4 == 0) f.heap.empty_cache();
  }
}

TEST(blocks_are_packed_across_page_boundaries) {
  for (const std::size_t size : {40ul, 3072ul, 100'000ul, 2 * MiB + 256 * KiB}) {
    Fixture f;
    while (f.allocated() < 8 * MiB + 20 * size) f.heap.allocate(size);
    CHECK(f.reserved() <= f.allocated() + f.allocated() / 50 + kHugePage);
  }
}

TEST(free_neighbours_merge_and_split_again) {
  Fixture f;
  void* blocks[] = {f.heap.allocate(3 * MiB), f.heap.allocate(3 * MiB), f.heap.allocate(3 * MiB)};
  for (const int i : {0, 2, 1}) f.heap.free(blocks[i]);
  CHECK(f.heap.allocate(7 * MiB) == blocks[0]);
  CHECK(f.heap.allocate(2 * MiB) == static_cast<char*>(blocks[0]) + 7 * MiB);
  CHECK(f.reserved() == 10 * MiB && f.statistics().incidents.page_moves == 0);
}

TEST(a_small_tensor_gets_the_block_of_its_size_that_was_freed_last) {
  Fixture f;
  void* blocks[] = {f.heap.allocate(20'000), f.heap.allocate(20'000), f.heap.allocate(30'000)};
  for (void* block : blocks) f.heap.free(block);
  CHECK(f.allocated() == 0 && f.heap.state(false).allocations.empty());
  CHECK(f.heap.allocate(19'999) == blocks[1]);
  f.heap.check();
}

TEST(parked_blocks_never_make_the_heap_grow) {
  for (const std::size_t size : {MiB, 2 * MiB}) {
    Fixture f;
    for (void* block : leave_survivors(f, 512 * KiB, 4, 1)) f.heap.free(block);
    f.heap.allocate(size);
    CHECK(f.statistics().stats[kAllPools][kReservedBytes].peak == 2 * MiB);
  }
}

TEST(a_few_tiny_tensors_take_no_huge_page) {
  Fixture f;
  for (const std::size_t size : {4, 400, 4000}) f.touched(size);
  CHECK(f.reserved() == 3 * kSlabSize);
}

TEST(scattered_idle_pages_serve_a_block_that_fits_in_no_gap) {
  for (const bool can_move : {true, false}) {
    Fixture f;
    f.system.can_move = can_move;
    leave_survivors(f, 4 * MiB, 9, 2);
    f.touched(16 * MiB);
    CHECK(f.statistics().stats[kAllPools][kReservedBytes].peak == 36 * MiB);
    CHECK(can_move || f.statistics().incidents.page_moves == 0);
    f.heap.check();
  }
}

TEST(emptying_the_cache_releases_the_holes_between_survivors) {
  for (const std::size_t size : {4 * KiB, 64 * KiB, 3 * MiB}) {
    Fixture f;
    const auto survivors = leave_survivors(f, size, static_cast<int>(48 * MiB / size), 8);
    f.heap.empty_cache();
    std::size_t resident = 0;
    for (const void* block : survivors) {
      resident += f.system.resident_bytes(Range::at(reinterpret_cast<Address>(block), 8 * size));
      CHECK(static_cast<const char*>(block)[size - 1] == 1);
    }
    CHECK(f.reserved() == 6 * MiB && resident <= 6 * MiB);
    f.heap.check();
    for (void* block : survivors) f.heap.free(block);
    f.heap.empty_cache();
    CHECK(f.reserved() == 0);
  }
}

TEST(reading_just_past_the_last_block_is_harmless) {
  Fixture f;
  f.system.address_space_limit = 4 * MiB + kHugePage;
  const auto* block = static_cast<const volatile char*>(f.heap.allocate(4 * MiB));
  f.heap.empty_cache();
  CHECK(block[4 * MiB + 64] == 0);
}

TEST(foreign_pointers_are_declined) {
  Fixture f;
  auto foreign = std::make_unique<int>();
  auto* slot = static_cast<char*>(f.heap.allocate(256));
  auto* block = static_cast<char*>(f.heap.allocate(MiB));
  CHECK(!f.heap.free(foreign.get()) && !f.heap.free(slot + 64) && !f.heap.free(block + 64));
  CHECK(f.heap.free(block) && !f.heap.free(block));
  CHECK(f.allocated() == 256);
}

TEST(idle_cache_goes_back_after_the_delay_and_not_before) {
  Fixture f;
  f.heap.set_idle_delay(10s);
  wait(f, 21s, [] {});
  f.heap.free(f.heap.allocate(64 * MiB));
  wait(f, 9s, [] {});
  CHECK(f.reserved() == 64 * MiB);
  wait(f, 4s, [] {});
  CHECK(f.reserved() == 0);
}

TEST(a_trickle_keeps_only_the_cache_that_it_uses) {
  Fixture f;
  f.heap.set_idle_delay(10s);
  f.heap.free(f.heap.allocate(64 * MiB));
  wait(f, 60s, [&] { f.heap.free(f.heap.allocate(8 * MiB)); });
  CHECK(f.reserved() == 8 * MiB);
  CHECK(f.statistics().incidents.system_allocs == 1);
}

TEST(lasting_holes_go_back_too) {
  Fixture f;
  f.heap.set_idle_delay(10s);
  leave_survivors(f, 64 * KiB, 512, 8);
  wait(f, 13s, [] {});
  CHECK(f.reserved() == 4 * MiB);
}

TEST(without_a_delay_the_cache_stays) {
  Fixture f;
  f.heap.free(f.heap.allocate(8 * MiB));
  wait(f, 100s, [] {});
  CHECK(f.reserved() == 8 * MiB);
}
