// When each task runs. The host makes its calls in turn, and each stream works through its own.
// Times are seconds since the first call, and timing/timeline.py says what each entry costs.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

namespace torchkeel::gpu {

struct Entry {
  enum Kind { kTask, kRecord, kStreamWait, kWaitForDevice, kWaitForStream, kWaitForMarker } kind;
  int device;
  std::int64_t stream, marker;
  double calling, running;  // for a wait of the host, `calling` is the time that it takes to wake
  bool uses_cores, holds_host;
};

struct Span {
  double called, launched, start, end;
};

class Timeline {
 public:
  // `queue_length` is the number of launches that the driver lets the host be ahead by.
  explicit Timeline(std::size_t queue_length) : queue_(queue_length) {}

  double host = 0;
  std::vector<Entry> entries;  // by number
  std::unordered_map<std::int64_t, double> markers;

  Span run(std::uint32_t number);
  // When all that has been asked for so far is done.
  double end() const;

 private:
  Span launch(const Entry&, double& stream);
  double end_of_device(int device) const;

  std::map<std::pair<int, std::int64_t>, double> streams_;
  std::map<int, double> cores_;
  std::vector<double> queue_;  // a ring of the ends of the latest launches
  std::size_t oldest_ = 0;
};

}  // namespace torchkeel::gpu
