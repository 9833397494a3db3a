// The allocator, its playback and the timeline, as gpu_core/_native.pyi declares them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "gpu_core/playback.h"
#include "gpu_core/timeline.h"

namespace nb = nanobind;

// Making a Python object can run the collector, and so any code at all. What is returned is
// therefore copied out of the allocator first, and converted afterwards.
namespace torchkeel::gpu {
namespace {

using StatRow = std::array<std::uint64_t, 4>;
using GaugeRow = std::array<StatRow, 3>;
using BlockRow = std::tuple<Address, Bytes, Bytes, int, Site>;
using SegmentRow =
    std::tuple<std::uint64_t, PoolNumber, Stream, bool, bool, Site, std::vector<BlockRow>>;

StatRow row_of(const Stat& stat) { return {stat.current, stat.peak, stat.allocated, stat.freed}; }

GaugeRow row_of(const Gauge& gauge) {
  return {row_of(gauge.scopes[0]), row_of(gauge.scopes[1]), row_of(gauge.scopes[2])};
}

auto statistics(const Allocator& allocator) {
  const Counters& c = allocator.counters;
  const Counters::Tallies& t = c.tallies;
  std::vector<GaugeRow> gauges;
  for (const Gauge* gauge :
       {&c.active, &c.active_bytes, &c.allocated_bytes, &c.allocation, &c.inactive_split,
        &c.inactive_split_bytes, &c.requested_bytes, &c.reserved_bytes, &c.segment}) {
    gauges.push_back(row_of(*gauge));
  }
  std::vector<std::pair<PoolNumber, GaugeRow>> by_pool;
  for (const PoolPair& pair : allocator.pools) {
    if (pair.number == kDefaultPool || !pair.has_reserved) continue;
    by_pool.emplace_back(pair.number, row_of(pair.reserved_bytes));
  }
  const std::array oversize{row_of(c.oversize_allocations), row_of(c.oversize_segments)};
  const std::array tallies{t.alloc_retries,    t.ooms,         t.oom_rejections,
                           t.sync_all_streams, t.device_alloc, t.device_free};
  return std::tuple(gauges, oversize, tallies, by_pool);
}

std::vector<SegmentRow> segments(const Allocator& allocator) {
  std::vector<SegmentRow> rows;
  for (const auto& [number, segment] : allocator.segments) {
    std::vector<BlockRow> blocks;
    for (const Block& block : segment.blocks) {
      blocks.emplace_back(block.address, block.size, block.requested, static_cast<int>(block.state),
                          block.site);
    }
    const Cache& cache = *segment.cache;
    rows.emplace_back(number, cache.pool->owner->number, cache.stream, cache.pool->small,
                      segment.page != 0, segment.site, std::move(blocks));
  }
  return rows;
}

nb::bytes records(const Allocator& allocator, std::uint64_t first, std::uint64_t most) {
  const auto& all = allocator.history.records;
  const std::uint64_t length = allocator.history.length;
  const auto count = std::min<std::uint64_t>({length - std::min(first, length), most, all.size()});
  // The collector doesn't track bytes, so this one can be filled in place.
  auto copy = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, count * sizeof(Record)));
  if (!copy.is_valid()) throw nb::python_error();
  std::copy(all.end() - count, all.end(), reinterpret_cast<Record*>(PyBytes_AsString(copy.ptr())));
  return copy;
}

void record(Allocator& allocator, std::optional<std::uint64_t> max_entries) {
  History& history = allocator.history;
  history.is_on = max_entries.has_value();
  history.max_entries = max_entries.value_or(0);
  history.records = {};
  history.length = 0;
}

void note_snapshot(Allocator& self) {
  const Bytes active = self.counters.active_bytes.all().current;
  self.history.add(Action::kSnapshot, 0, active, self.pools[kDefaultPool].large.cache(0), 0);
}

void bind_requests(nb::class_<Allocator>& allocator) {
  allocator
      .def(
          "allocate",
          [](Allocator& self, Bytes size, Stream stream, Site site, std::optional<PoolNumber> pool,
             std::optional<Name> name) {
            const Block& block = self.allocate({size, stream, site, pool, name});
            return std::pair(block.address, block.size);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("allocate_at",
           [](Allocator& self, std::uint64_t segment, Address address, Bytes size, Bytes requested,
              Site site) { return self.allocate_at(segment, address, size, {requested, 0, site}); })
      .def("free", &Allocator::free)
      .def("record_stream", &Allocator::record_stream)
      .def("synchronize", &Allocator::synchronize, nb::arg().none())
      .def("poll", &Allocator::poll)
      .def("empty_cache", &Allocator::empty_cache);
}

void bind_pools(nb::class_<Allocator>& allocator) {
  allocator
      .def("add_pool",
           [](Allocator& self) {
             return self.pools.emplace_back(static_cast<PoolNumber>(self.pools.size())).number;
           })
      .def(
          "pool", [](Allocator& self, PoolNumber number) { return &self.pools.at(number); },
          nb::rv_policy::reference_internal)
      .def(
          "begin_scope",
          [](Allocator& self, PoolNumber pool, std::optional<std::set<Stream>> streams,
             bool this_thread_only, bool is_capture, bool goes_first) {
            Scope scope{pool, std::move(streams), std::nullopt, is_capture};
            if (this_thread_only) scope.thread = std::this_thread::get_id();
            self.scopes.insert(goes_first ? self.scopes.begin() : self.scopes.end(), scope);
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("add_to_capture",
           [](Allocator& self, Stream captured, Stream joining) {
             for (Scope& scope : self.scopes) {
               if (!scope.is_capture || !scope.streams) continue;
               if (scope.streams->contains(captured)) scope.streams->insert(joining);
             }
           })
      .def("end_scope", [](Allocator& self, PoolNumber pool) {
        const auto found = std::find_if(self.scopes.begin(), self.scopes.end(),
                                        [&](const Scope& scope) { return scope.pool == pool; });
        if (found == self.scopes.end()) return false;
        self.scopes.erase(found);
        return true;
      });
}

// With these, a replay follows what the real driver and allocator did.
void bind_segments(nb::class_<Allocator>& allocator) {
  allocator
      .def("add_segment",
           [](Allocator& self, PoolNumber pool, Stream stream, bool small, Address address,
              Bytes size, Site site) {
             Cache& cache = self.pools.at(pool).pool(small).cache(stream);
             return self.add_segment(cache, address, size, site)->segment->number;
           })
      .def("add_expandable",
           [](Allocator& self, PoolNumber pool, Stream stream, bool small, Address address,
              Bytes at_least) {
             Cache& cache = self.pools.at(pool).pool(small).cache(stream);
             return self.add_expandable(cache, address, at_least)->segment->number;
           })
      .def("map_above",
           [](Allocator& self, std::uint64_t segment, Address address, Bytes size, Site site) {
             const BlockRef top = std::prev(self.segments.at(segment).blocks.end());
             const Bytes gap = address - top->address;
             if (top->state == State::kUnmapped && size && gap < top->size &&
                 size <= top->size - gap) {
               self.map(top, address, size, site);
             }
           })
      .def("drop_unmapped",
           [](Allocator& self, PoolNumber pool, Stream stream) {
             for (const bool small : {true, false}) {
               const auto holes = self.pools.at(pool).pool(small).cache(stream).unmapped;
               for (const auto& [fit, hole] : holes) self.drop_if_unmapped(*hole->segment);
             }
           })
      .def("collect_garbage", [](Allocator& self, Bytes target, Site site) {
        self.collect_garbage(self.pools[kDefaultPool].large, target, site);
      });
}

void bind_timeline(nb::module_& module) {
  nb::class_<Timeline>(module, "Timeline")
      .def(nb::init<std::size_t>())
      .def_rw("host", &Timeline::host)
      .def_prop_ro("end", &Timeline::end)
      .def("marker", [](Timeline& self, std::int64_t marker) { return self.markers[marker]; })
      .def("add",
           [](Timeline& self, int kind, int device, std::int64_t stream, std::int64_t marker,
              double calling, double running, bool uses_cores, bool holds_host) {
             self.entries.push_back({static_cast<Entry::Kind>(kind), device, stream, marker,
                                     calling, running, uses_cores, holds_host});
             return self.entries.size() - 1;
           })
      .def("run", [](Timeline& self, const std::vector<std::uint32_t>& numbers, bool with_spans) {
        std::vector<std::tuple<double, double, double, double>> spans;
        for (const std::uint32_t number : numbers) {
          const Span span = self.run(number);
          if (with_spans) spans.emplace_back(span.called, span.launched, span.start, span.end);
        }
        return spans;
      });
}

}  // namespace

void bind_allocator(nb::module_& module) {
  nb::exception<Refusal>(module, "Refusal");
  nb::class_<Policy>(module, "Policy")
      .def_rw("min_block", &Policy::min_block)
      .def_rw("small_limit", &Policy::small_limit)
      .def_rw("small_segment", &Policy::small_segment)
      .def_rw("own_segment_from", &Policy::own_segment_from)
      .def_rw("large_segment", &Policy::large_segment)
      .def_rw("max_split_size", &Policy::max_split_size)
      .def_rw("max_non_split_rounding", &Policy::max_non_split_rounding)
      .def_rw("divisions", &Policy::divisions)
      .def_rw("garbage_collection_threshold", &Policy::garbage_collection_threshold)
      .def_rw("reject_above", &Policy::reject_above, nb::arg().none())
      .def_rw("expandable", &Policy::expandable)
      .def_rw("flushes_while_capturing", &Policy::flushes_while_capturing);
  nb::class_<Driver>(module, "Driver")
      .def_rw("total", &Driver::total)
      .def_rw("capacity", &Driver::capacity)
      .def_rw("place", &Driver::place)
      .def_rw("release", &Driver::release);
  nb::class_<PoolPair>(module, "Pool")
      .def_rw("users", &PoolPair::users)
      .def_rw("use_on_oom", &PoolPair::use_on_oom)
      .def_rw("no_split", &PoolPair::no_split)
      .def_rw("custom_allocator", &PoolPair::custom_allocator);

  nb::class_<Allocator> allocator(module, "Allocator");
  allocator.def(nb::init<bool>())
      .def_prop_ro("policy", [](Allocator& self) { return &self.policy; })
      .def_prop_ro("driver", [](Allocator& self) { return &self.driver; })
      .def_rw("limit", &Allocator::limit, nb::arg().none())
      .def_rw("streams_lag", &Allocator::streams_lag)
      .def_prop_ro("available", [](Allocator& self) { return self.available(); })
      .def_prop_ro("allocated",
                   [](Allocator& self) { return row_of(self.counters.allocated_bytes.all()); })
      .def_prop_ro("reserved",
                   [](Allocator& self) { return row_of(self.counters.reserved_bytes.all()); })
      .def_prop_ro("live_blocks", [](Allocator& self) { return self.live.size(); })
      .def("statistics", statistics)
      .def("reset_peaks", &Allocator::reset_peaks)
      .def("reset_accumulated", &Allocator::reset_accumulated)
      .def("cached_in_private_pools", &Allocator::cached_in_private_pools)
      .def("layout_hash", &Allocator::layout_hash)
      .def("segments", segments)
      .def("record", record, nb::arg().none())
      .def("set_clock", [](Allocator& self,
                           std::function<std::uint64_t()> clock) { self.history.clock = clock; })
      .def_prop_ro("trace_length", [](Allocator& self) { return self.history.length; })
      .def("records", records)
      .def("note_snapshot", note_snapshot);
  bind_requests(allocator);
  bind_pools(allocator);
  bind_segments(allocator);

  nb::class_<Playback>(module, "Playback")
      .def(nb::init<>())
      .def_rw("position", &Playback::position)
      .def_rw("served", &Playback::served)
      .def_rw("matched", &Playback::matched)
      .def_rw("inherited", &Playback::inherited)
      .def_ro("losers_and_winners", &Playback::losers_and_winners)
      .def("play", [](Playback& self, Allocator& allocator, const nb::bytes& steps, PoolNumber pool,
                      bool until_mismatch) {
        const std::span all(static_cast<const Step*>(steps.data()), steps.size() / sizeof(Step));
        return self.play(allocator, all, pool, until_mismatch);
      });
  bind_timeline(module);
}

}  // namespace torchkeel::gpu
