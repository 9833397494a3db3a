// The virtual GPU's state: its allocators, what is known of each block, its clock and its totals.
// The bridge reaches it through `Core`, and Python through bind_runtime.cpp. The GIL is its lock,
// so nothing here may call Python: that could let another thread in.
#pragma once

#include <mutex>
#include <string>

#include "gpu_core/allocator.h"
#include "gpu_core/origins.h"
#include "gpu_core/timeline.h"

namespace torchkeel::gpu {

// What stood in the way of the calling thread's latest allocation.
struct Obstacle {
  std::string kind;  // "no_allocator", "new_stack", "new_module", "no_addresses", or a Refusal's
  std::uint64_t subject = 0;  // the stack, or the module's id
};

// What Python has noted of an address. It is forgotten when the block there is freed.
struct Note {
  ValueState state = 0;
  Bytes resident = 0;                // real RAM, which goes back to the system with the block
  std::uint64_t guessed_extent = 0;  // a dimension that is only an upper bound
  bool is_being_reduced = false;
};

class Runtime final : public Core {
 public:
  Runtime();

  std::vector<Allocator*> allocators;  // by device
  Origins origins;
  Activity activity = {};

  Timeline* timeline = nullptr;
  std::vector<std::uint32_t> timed;  // the numbers of the entries that it has run
  std::size_t max_timed = 0;

  int memo_pauses = 0;
  std::uint64_t memo_changes = 0;

  // Totals over the notes.
  Bytes resident_bytes = 0;
  std::size_t guessed_blocks = 0;

  std::uint64_t segments_released = 0;

  // Backs the allocator's segments with host addresses, so a block's address is its `data_ptr`.
  void add_device(Allocator&);
  // Accounts for the frees and uses that are queued.
  void settle();
  // As `allocate`, for a block whose owner is known.
  Address allocate_for(Module, Bytes size, int device, Stream);
  const Obstacle& obstacle() const;
  void free(Address);
  // The allocator that has a live block at this address, or null.
  Allocator* allocator_of(Address) const;
  bool is_mapped(Address) const;
  // Gives an allocation in the trace to a module. A tied weight keeps its first owner.
  void claim(Address, Module);
  Note note_of(Address) const;
  void set_note(Address, const Note&);
  // The host's time since the epoch. With a timeline, as if the card had been real from its first
  // use.
  std::uint64_t microseconds();

  void* allocate(size_t size, int device, int64_t stream, const Autograd&) override;
  ValueState state_of(const void* address) override;
  void set_state(const void* address, ValueState) override;
  void count(const Activity&) override;
  void time(uint32_t entry) override;
  size_t open_journal() override;
  const Effect* close_journal(size_t start, size_t* count) override;
  uint64_t memo_version() override { return memo_pauses ? 0 : memo_changes + 1; }
  void queue_free(void* address) override;
  void queue_stream_use(void* address, int64_t stream) override;
  void mark_unrepeatable() override;

 private:
  // A free, or a use by another stream. They are queued because a tensor can die on any thread and
  // under any lock, where waiting for the GIL could deadlock.
  struct Notice {
    Address address;
    std::optional<Stream> stream;
  };

  Address place(int device, Request, const Autograd*);

  std::unordered_map<Address, Note> notes_;
  std::map<Address, Bytes> mappings_;
  std::vector<Notice> notices_, taken_notices_;
  std::optional<std::uint64_t> first_microsecond_;
};

// The one of this process. It is never destroyed, since tensors die until the very end.
Runtime& runtime();

}  // namespace torchkeel::gpu
