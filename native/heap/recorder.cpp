#include "heap/recorder.h"

#include <chrono>

namespace torchkeel {
namespace {

thread_local StreamId current_stream = 0;

std::int64_t now_us() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

}  // namespace

void set_current_stream(StreamId stream) { current_stream = stream; }

Recorder::Recorder(const std::vector<Allocation>& live, std::size_t reserved)
    : reserved_(reserved), max_reserved_(reserved) {
  const std::int64_t time = now_us();
  for (const Allocation& allocation : live) {
    live_[allocation.address] = {.allocation = allocation, .time_us = time};
    allocated_ += block_size(allocation.requested);
  }
  peak_ = {serial_, time, allocated_, reserved_};
}

void Recorder::guarded(auto change) noexcept {
  const std::lock_guard lock(mutex_);
  try {
    change(now_us());
  } catch (const std::bad_alloc&) {
    ++dropped_events_;
  }
}

void Recorder::set_capacity(std::size_t events) {
  const std::lock_guard lock(mutex_);
  capacity_ = events;
  trim();
}

void Recorder::clear_events() {
  const std::lock_guard lock(mutex_);
  dropped_events_ += events_.size();
  events_.clear();
}

void Recorder::allocated(Allocation allocation, StackId stack) noexcept {
  guarded([&](std::int64_t time) {
    live_[allocation.address] = {allocation, ++serial_, stack, 0, time, 0, current_stream};
    allocated_ += block_size(allocation.requested);
    if (allocated_ > peak_.allocated) {
      peak_ = {serial_, time, allocated_, reserved_};
      freed_since_peak_.clear();
    }
    push({Action::allocate, stack, allocation.address, allocation.requested, time, 0,
          current_stream});
  });
}

void Recorder::freed(Address address, StackId stack) noexcept {
  guarded([&](std::int64_t time) {
    const auto entry = live_.extract(address);
    if (entry.empty()) return;
    Lifetime& lifetime = entry.mapped();
    allocated_ -= block_size(lifetime.allocation.requested);
    lifetime.free_stack = stack;
    lifetime.freed_us = time;
    if (lifetime.serial <= peak_.serial) freed_since_peak_.push_back(lifetime);
    push({Action::free, stack, address, lifetime.allocation.requested, time, 0, lifetime.stream});
  });
}

void Recorder::gained(Range range) noexcept {
  guarded([&](std::int64_t time) {
    reserved_ += range.size();
    max_reserved_ = std::max(max_reserved_, reserved_);
    push({Action::gain, 0, range.begin, range.size(), time});
  });
}

void Recorder::lost(Range range) noexcept {
  guarded([&](std::int64_t time) {
    reserved_ -= range.size();
    push({Action::loss, 0, range.begin, range.size(), time});
  });
}

void Recorder::ran_out(std::size_t requested, std::size_t limit, std::size_t available,
                       StackId stack) noexcept {
  guarded([&](std::int64_t time) {
    push({Action::out_of_memory, stack, limit, requested, time, available, current_stream});
  });
}

History Recorder::history(bool with_events) {
  const std::lock_guard lock(mutex_);
  History result{.events = {with_events ? events_.begin() : events_.end(), events_.end()},
                 .dropped_events = dropped_events_,
                 .live = {},
                 .peak = peak_,
                 .held_at_peak = freed_since_peak_,
                 .max_reserved = max_reserved_};
  for (const auto& [address, lifetime] : live_) {
    result.live.push_back(lifetime);
    if (lifetime.serial <= peak_.serial) result.held_at_peak.push_back(lifetime);
  }
  return result;
}

void Recorder::push(const Event& event) {
  events_.push_back(event);
  trim();
}

void Recorder::trim() {
  for (; events_.size() > capacity_; ++dropped_events_) events_.pop_front();
}

}  // namespace torchkeel
