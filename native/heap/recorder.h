// The heap's history: a ring of the latest events, and the blocks that were live at the peak.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "heap/types.h"

namespace torchkeel {

// Names a call stack in a table that the heap knows nothing of. 0 is none.
using StackId = std::uint32_t;

// Names the stream that a thread works for. 0 is the default stream.
using StreamId = std::uint64_t;

// Every recorder attributes this thread's allocations to `stream` from now on.
void set_current_stream(StreamId stream);

enum class Action : std::uint8_t { allocate, free, gain, loss, out_of_memory };

struct Event {
  Action action;
  StackId stack;
  Address address;  // for out_of_memory: the limit, or 0
  std::size_t size;
  std::int64_t time_us;
  std::size_t available = 0;  // for out_of_memory
  StreamId stream = 0;        // for a free: the stream that allocated the block
};

struct Lifetime {
  Allocation allocation;
  std::uint64_t serial = 0;
  StackId stack = 0, free_stack = 0;
  std::int64_t time_us = 0, freed_us = 0;  // 0 while it is live
  StreamId stream = 0;
};

struct Peak {
  std::uint64_t serial = 0;  // of the allocation that set it
  std::int64_t time_us = 0;
  std::size_t allocated = 0, reserved = 0;
};

struct History {
  std::vector<Event> events;
  std::uint64_t dropped_events = 0;
  std::vector<Lifetime> live;
  Peak peak;
  std::vector<Lifetime> held_at_peak;
  std::size_t max_reserved = 0;
};

// Thread-safe. Its lock is the innermost, and is only taken under one of the heap's.
// When there is no memory for the history, the history suffers and the program doesn't.
class Recorder {
 public:
  Recorder(const std::vector<Allocation>& live, std::size_t reserved);

  void set_capacity(std::size_t events);
  void clear_events();

  [[gnu::noinline]] void allocated(Allocation allocation, StackId stack) noexcept;
  [[gnu::noinline]] void freed(Address address, StackId stack) noexcept;
  void gained(Range range) noexcept;
  void lost(Range range) noexcept;
  void ran_out(std::size_t requested, std::size_t limit, std::size_t available,
               StackId stack) noexcept;

  History history(bool with_events);

 private:
  void push(const Event& event);
  void trim();
  void guarded(auto change) noexcept;

  std::mutex mutex_;
  std::deque<Event> events_;
  std::size_t capacity_ = 0;
  std::uint64_t dropped_events_ = 0;

  std::unordered_map<Address, Lifetime> live_;
  std::uint64_t serial_ = 0;
  std::size_t allocated_ = 0, reserved_, max_reserved_;

  // The peak's holders are these, and the live blocks that are no younger than the peak. So a new
  // peak costs nothing, however many blocks are live.
  std::vector<Lifetime> freed_since_peak_;
  Peak peak_;
};

}  // namespace torchkeel
