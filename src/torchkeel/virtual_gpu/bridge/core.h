// What the bridge asks of native/gpu_core. The two are built at different times, maybe by different
// compilers, so only plain data crosses, and no exception.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchkeel {

// Where the calling thread is in autograd's graph. PyTorch numbers each thread's nodes in order.
struct Autograd {
  bool is_running_node;
  uint64_t running_node;
  int64_t latest_node;
};

// The fields of `Activity`, in state/activity.py.
struct Activity {
  uint64_t kernels, backward_kernels, bytes_to_host, fingerprint;
};

// One thing that an operator call did to the card.
struct Effect {
  enum Kind { kAllocate, kFree, kCount, kTime, kUnrepeatable } kind;
  int device;
  void* address;
  uint64_t amount;  // the bytes allocated, or the number of the clock's entry
  Activity activity;
};

// What is known of a block's values. Python gives the numbers their meaning.
using ValueState = uint32_t;
constexpr ValueState kWatched = UINT32_MAX;  // Python must see every call that touches the block

// Callers hold the GIL, which is the core's lock, except where a comment says otherwise.
struct Core {
  // Null if Python has to clear an obstacle first: see `Memory.clear_obstacle`.
  virtual void* allocate(size_t size, int device, int64_t stream, const Autograd&) = 0;
  virtual ValueState state_of(const void* address) = 0;
  virtual void set_state(const void* address, ValueState) = 0;
  virtual void count(const Activity&) = 0;
  virtual void time(uint32_t entry) = 0;

  // A journal collects the calling thread's effects. Journals nest, and `close_journal` takes what
  // `open_journal` returned. The effects stay valid until the thread's next one.
  virtual size_t open_journal() = 0;
  virtual const Effect* close_journal(size_t start, size_t* count) = 0;
  // It changes when remembered calls may have become wrong. While it is 0, none may be repeated.
  virtual uint64_t memo_version() = 0;

  // These need no GIL, and may be called under any lock.
  virtual void queue_free(void* address) = 0;
  virtual void queue_stream_use(void* address, int64_t stream) = 0;
  virtual void mark_unrepeatable() = 0;

 protected:
  ~Core() = default;
};

}  // namespace torchkeel
