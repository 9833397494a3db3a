#pragma once

#include <atomic>
#include <cstdlib>
#include <new>

#include "heap/slab.h"

namespace torchkeel {

// Finds the slab that an address lies in, without a lock. One thread at a time may write.
class SlabDirectory {
 public:
  SlabDirectory() : root_(zeroed<Slab**>()) {}
  SlabDirectory(const SlabDirectory&) = delete;
  ~SlabDirectory() {
    for (std::size_t i = 0; i < kEntries; ++i) std::free(root_[i]);
    std::free(root_);
  }

  Slab* find(Address address) const {
    const std::size_t index = address / kSlabSize;
    if (index / kEntries >= kEntries) return nullptr;
    Slab** leaf = std::atomic_ref(root_[index / kEntries]).load(std::memory_order_acquire);
    return leaf ? std::atomic_ref(leaf[index % kEntries]).load(std::memory_order_acquire) : nullptr;
  }

  void set(Address base, Slab* slab) {
    const std::size_t index = base / kSlabSize;
    const std::atomic_ref leaf(root_[index / kEntries]);
    if (!leaf.load()) leaf.store(zeroed<Slab*>());
    std::atomic_ref(leaf.load()[index % kEntries]).store(slab);
  }

 private:
  // Two levels cover the 48 bits within which Linux maps unless it is asked for more.
  static constexpr std::size_t kEntries = 1 << 16;

  // calloc leaves a table's pages untouched until they are used.
  template <typename Entry>
  static Entry* zeroed() {
    void* table = std::calloc(kEntries, sizeof(Entry));
    if (!table) throw std::bad_alloc();
    return static_cast<Entry*>(table);
  }

  Slab*** const root_;
};

}  // namespace torchkeel
