#include "hook/hook.h"
#include "python/bindings.h"

namespace nb = nanobind;

namespace torchkeel {
namespace {

constexpr const char* kMetricNames[] = {"allocation", "allocated_bytes", "requested_bytes",
                                        "reserved_bytes"};
constexpr const char* kPoolNames[] = {"all", "small_pool", "large_pool"};

template <typename Value>
nb::dict by_metric_and_pool(const Table<Value>& table, auto convert) {
  nb::dict metrics;
  for (int metric = 0; metric < kMetrics; ++metric) {
    nb::dict pools;
    for (int row = 0; row < kPoolRows; ++row) pools[kPoolNames[row]] = convert(table[row][metric]);
    metrics[kMetricNames[metric]] = pools;
  }
  return metrics;
}

nb::dict statistics() {
  const auto [stats, incidents] = hook::heap().with_ledger(std::mem_fn(&Ledger::read));
  nb::dict result = by_metric_and_pool(stats, [](const Stat& stat) {
    nb::dict fields;
    fields["current"] = stat.current;
    fields["peak"] = stat.peak;
    fields["allocated"] = stat.allocated;
    fields["freed"] = stat.freed;
    return fields;
  });
  result["num_alloc_retries"] = incidents.retries;
  result["num_ooms"] = incidents.ooms;
  result["num_device_alloc"] = incidents.system_allocs;
  result["num_device_free"] = incidents.system_frees;
  result["num_page_moves"] = incidents.page_moves;
  return result;
}

nb::tuple scope_peaks(Ledger::ScopeId scope) {
  const auto peaks = hook::heap().with_ledger([=](Ledger& l) { return l.scope_peaks(scope); });
  return nb::make_tuple(peaks[kAllPools][kAllocatedBytes], peaks[kAllPools][kReservedBytes]);
}

}  // namespace

void bind_statistics(nb::module_& module) {
  using hook::heap;
  module.def("statistics", statistics);
  module.def("reset_peaks", [] { heap().with_ledger(std::mem_fn(&Ledger::reset_peaks)); });
  module.def("reset_accumulated",
             [] { heap().with_ledger(std::mem_fn(&Ledger::reset_accumulated)); });
  module.def("open_scope", [] { return heap().with_ledger(std::mem_fn(&Ledger::open_scope)); });
  module.def("scope_peaks", scope_peaks);
  module.def("close_scope", [](Ledger::ScopeId scope) {
    heap().with_ledger([=](Ledger& ledger) { ledger.close_scope(scope); });
  });
  module.def("resident_bytes", hook::resident_bytes, WithoutGil());
}

}  // namespace torchkeel
