#include "gpu_core/timeline.h"

#include <algorithm>

namespace torchkeel::gpu {

Span Timeline::run(std::uint32_t number) {
  const Entry& entry = entries.at(number);
  double& stream = streams_[{entry.device, entry.stream}];
  switch (entry.kind) {
    case Entry::kTask:
      return launch(entry, stream);
    case Entry::kRecord:
      markers[entry.marker] = std::max(host, stream);
      break;
    case Entry::kStreamWait:
      stream = std::max(stream, markers[entry.marker]);
      break;
    case Entry::kWaitForDevice:
      host = std::max(host, end_of_device(entry.device)) + entry.calling;
      break;
    case Entry::kWaitForStream:
      host = std::max(host, stream) + entry.calling;
      break;
    case Entry::kWaitForMarker:
      host = std::max(host, markers[entry.marker]) + entry.calling;
      break;
  }
  return {};
}

double Timeline::end() const {
  double last = host;
  for (const auto& [place, end] : streams_) last = std::max(last, end);
  return last;
}

Span Timeline::launch(const Entry& task, double& stream) {
  const double called = host;
  const bool is_queued = task.calling > 0;
  const double launched = is_queued ? std::max(called + task.calling, queue_.at(oldest_)) : called;
  const double start = std::max(launched, stream);
  double end = start + task.running;
  if (task.uses_cores) {  // streams may overlap, but together they can't do more than the card can
    double& cores = cores_[task.device];
    cores = std::max(cores, launched) + task.running;
    end = std::max(end, cores);
  }
  stream = end;
  host = task.holds_host ? end : launched;
  if (is_queued) {
    queue_[oldest_] = end;
    oldest_ = (oldest_ + 1) % queue_.size();
  }
  return {called, launched, start, end};
}

double Timeline::end_of_device(int device) const {
  double last = 0;
  for (const auto& [place, end] : streams_) {
    if (place.first == device) last = std::max(last, end);
  }
  return last;
}

}  // namespace torchkeel::gpu
