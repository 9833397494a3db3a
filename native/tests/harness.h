// The heap's tests run under sanitizers, without Python: see tests/native/test_heap.py.
#pragma once

#include <cstring>
#include <random>

#include "heap/heap.h"
#include "heap/linux_system.h"

#define CHECK(condition) ::torchkeel::require(static_cast<bool>(condition), #condition)
#define TEST(name)                                                     \
  static void name();                                                  \
  static const bool name##_added = ::torchkeel::add_test(#name, name); \
  static void name()

namespace torchkeel {

bool add_test(const char* name, void (*body)());

// The real kernel, with calls that fail on demand and a clock that stands still.
class TestSystem : public LinuxSystem {
 public:
  Address reserve(std::size_t size) override {
    return size > address_space_limit || fails() ? 0 : LinuxSystem::reserve(size);
  }
  bool address_space_is_limited() override { return address_space_limit != kMaxRequest; }
  bool commit(Range pages) override { return !fails() && LinuxSystem::commit(pages); }
  bool move_page(Address from, Address to) override {
    return can_move && !fails() && LinuxSystem::move_page(from, to);
  }
  bool discard(Range pages) override { return !fails() && LinuxSystem::discard(pages); }
  Clock::time_point now() override { return Clock::time_point(elapsed.load()); }

  void advance(Clock::duration time) { elapsed = elapsed.load() + time; }

  double failure_rate = 0;
  bool can_move = true;
  std::size_t address_space_limit = kMaxRequest;

 private:
  bool fails() { return std::bernoulli_distribution(failure_rate)(random_); }

  std::mt19937 random_{1};  // the heap calls us under its lock
  std::atomic<Clock::duration> elapsed{};
};

struct Fixture {
  explicit Fixture(bool (*may_fail)() = [] { return true; }) : heap(system, 4, may_fail) {}

  void* touched(std::size_t size) { return std::memset(heap.allocate(size), 1, size); }
  std::size_t reserved() const { return heap.current(kReservedBytes); }
  std::size_t allocated() const { return heap.current(kAllocatedBytes); }
  Statistics statistics() { return heap.with_ledger(std::mem_fn(&Ledger::read)); }

  Refusal refusal_of(std::size_t size) {
    try {
      heap.free(heap.allocate(size));
      return Refusal::none;
    } catch (const Shortage& shortage) {
      return shortage.refusal;
    }
  }

  TestSystem system;
  Heap heap;
};

}  // namespace torchkeel
