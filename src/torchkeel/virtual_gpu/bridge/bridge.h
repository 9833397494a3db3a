// The bridge fills libtorch's slots for CUDA or XPU, so that PyTorch takes those branches with no
// driver. Blocks come from the compiled core. All else is settled in Python, which the bridge
// reaches through the dispatcher, so that it needs no Python headers and exceptions travel intact.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <mutex>

#include "core.h"

// These are in CPython's public API. Declaring them here spares users the need for its headers.
extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);

#define TORCHKEEL_EXPORT extern "C" __attribute__((visibility("default")))

namespace torchkeel {

// These are set by `plug_in`.
inline Core* core = nullptr;
inline c10::DeviceType card_type;
inline c10::DispatchKey card_key;

inline bool is_on_card(const at::Tensor& tensor) { return tensor.device().type() == card_type; }

class Gil {
 public:
  Gil() = default;
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  int state_ = PyGILState_Ensure();
};

c10::DeviceIndex current_device();
c10::StreamId current_stream(c10::DeviceIndex device);

// Has Python take the records and waits that are queued, so that they precede what comes next.
void deliver_orderings();

// The structured operator whose `out` overload this thread is in, or an empty name.
const char* structured_operator();

c10::DataPtr allocate_on(c10::DeviceIndex device, size_t size);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

// A tensor with the layout and dtype of `tensor`, in a storage of its own over `data`.
at::Tensor tensor_like(const at::Tensor& tensor, c10::DataPtr data);

inline c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Calls the card's kernel of `op`, which is written in Python, unseen by modes and profilers.
inline c10::IValue ask_python(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  op.callBoxedForDispatchKey(card_key, arguments);
  return arguments.empty() ? c10::IValue() : std::move(arguments.front());
}

// Guards the bridge's tables. Its holder never takes another lock, so deleters and fork may wait.
inline std::mutex& table_mutex() {
  static std::mutex* mutex = [] {
    auto unlock = [] { table_mutex().unlock(); };
    pthread_atfork([] { table_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *mutex;
}

}  // namespace torchkeel
