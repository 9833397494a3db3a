// The flat trace of one allocator. snapshots/packed.py reads its records as they lie here.
#pragma once

#include <deque>
#include <functional>

#include "gpu_core/blocks.h"

namespace torchkeel::gpu {

enum class Action : std::uint32_t {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kSegmentMap,
  kSegmentUnmap,
  kOutOfMemory,  // its address is the bytes that the device had left
  kSnapshot,
};

struct Record {
  Address address;
  Bytes size;
  Stream stream;
  std::uint64_t time;
  Action action;
  Site site;
  PoolNumber pool;
  Module module;
};
static_assert(sizeof(Record) == 48);

struct History {
  bool is_on = false;
  std::uint64_t max_entries = 0;
  std::function<std::uint64_t()> clock;  // without one, the time is `now`
  std::uint64_t now = 0;
  std::deque<Record> records;  // the latest
  std::uint64_t length = 0;    // with those that were dropped

  void add(Action action, Address address, Bytes size, const Cache& cache, Site site,
           Module module = 0) {
    if (!is_on) return;
    const std::uint64_t time = clock ? clock() : now;
    records.push_back(
        {address, size, cache.stream, time, action, site, cache.pool->owner->number, module});
    ++length;
    if (records.size() > max_entries) records.pop_front();
  }

  std::uint64_t dropped() const { return length - records.size(); }
};

}  // namespace torchkeel::gpu
