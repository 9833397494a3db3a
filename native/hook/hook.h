// Puts the process's one heap under PyTorch's default CPU allocator.
//
// We replace that object's vtable. c10::SetCPUAllocator would miss deepcopy, pickle and every
// storage that remembers the default allocator; redirecting c10::alloc_cpu would lose the type of
// our error, which its caller rethrows as a plain c10::Error.
#pragma once

#include <string>

#include "heap/heap.h"

namespace torchkeel::hook {

// Never destroyed: tensors are freed until the very end of the process.
Heap& heap();
std::size_t resident_bytes();

// Installing has two steps. After attach(), allocations pass through us to PyTorch's allocator, so
// that the caller can test the hook; it then either activates it, for good, or detaches it.
void attach(const std::string& torch_extension);  // throws c10::Mismatch
void activate();
void detach();

// For that test: what the attaching thread has allocated less what it has freed, in blocks.
// Its requests of kMaxRequest bytes or more raise our error.
std::int64_t trial_blocks();

// Empties the heap's cache, and those of MKL and malloc.
void empty_caches();

// Called on the failing thread, with no lock held, before the error is thrown.
void set_shortage_observer(void (*observer)(const Shortage&));

}  // namespace torchkeel::hook
