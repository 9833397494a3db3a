// Puts our kernels in the place of PyTorch's, by changing the pointers that it calls them through.
// That is below the dispatcher, so autograd, autocast, dispatch modes, the profiler and
// torch.compile see the operators that they always did, and small ones cost no more.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "fast/torch.h"

namespace torchkeel::fast {

// A pointer that PyTorch calls a kernel through.
struct Slot {
  void** address;
  void* original;
};

// The entry of libtorch_cpu's global offset table for a function. Throws Mismatch.
Slot linked_function(const std::string& symbol);

// The CPU kernel of one of ATen's DispatchStubs, whose function type is `mangled_type`. The
// operator has checked its arguments by the time that it calls one. `scope` is its namespace within
// at::native, if it has one. Throws Mismatch.
Slot dispatch_stub(const std::string& name, const std::string& mangled_type,
                   const std::string& scope = "");

// A kernel that is watching only counts what it could have served.
enum class State { kOff, kWatching, kOn };

// Each is a global beside its kernel, and lists itself in `all()`.
class Replacement {
 public:
  template <typename Function>
  Replacement(const char* name, Function& kernel, Slot (*locate)())
      : name_(name), kernel_(reinterpret_cast<void*>(&kernel)), locate_(locate) {
    all().push_back(this);
  }

  static std::vector<Replacement*>& all();

  const char* name() const { return name_; }
  void set_state(State state);  // throws Mismatch

  // A kernel asks this once it knows that it can serve a call, whose size is `work`.
  bool accepts(Index work) {
    if (work_.load(std::memory_order_relaxed) < kMostWork) {
      work_.fetch_add(work, std::memory_order_relaxed);
    }
    return state_.load(std::memory_order_relaxed) == State::kOn;
  }

  // The work that it was offered since this was last asked.
  Index take_work() { return work_.exchange(0); }

  // PyTorch's own kernel, for all that `kernel` leaves to it.
  template <typename Function>
  Function* original(Function& /*kernel*/) const {
    return reinterpret_cast<Function*>(slot_.original);
  }

 private:
  static constexpr Index kMostWork = Index{1} << 32;  // so that threads soon stop sharing a counter

  const char* name_;
  void* kernel_;
  Slot (*locate_)();
  Slot slot_{};
  std::atomic<State> state_ = State::kOff;
  std::atomic<Index> work_ = 0;
};

}  // namespace torchkeel::fast
