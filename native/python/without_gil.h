#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace torchkeel {

// Unlike nanobind's guard, this survives a daemon thread that returns while Python shuts down.
// Python then unwinds the thread, which would abort in a destructor; we park it, as 3.14 does.
class ReleasedGil {
 public:
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

// For calls that may wait for a lock, another process or the kernel.
using WithoutGil = nanobind::call_guard<ReleasedGil>;

}  // namespace torchkeel
