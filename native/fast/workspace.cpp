#include "fast/workspace.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <optional>

namespace torchkeel::fast {
namespace {

constexpr std::size_t kBytes = kWorkspaceFloats * sizeof(float);

// One huge page, which spreads evenly over the cache's sets.
class HugePage {
 public:
  HugePage()
      : mapping_(
            mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data(), kBytes, MADV_HUGEPAGE);
  }
  ~HugePage() { munmap(mapping_, 2 * kBytes); }

  float* data() const {
    return reinterpret_cast<float*>(round_up(reinterpret_cast<Index>(mapping_), kBytes));
  }

 private:
  void* mapping_;
};

}  // namespace

float* workspace(Workspace which) {
  thread_local std::optional<HugePage> pages[2];
  std::optional<HugePage>& page = pages[static_cast<int>(which)];
  return (page ? *page : page.emplace()).data();
}

Index cached_floats() {
  static const Index cache_bytes = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 256L << 10, 2L << 20);
  return cache_bytes / 2 / sizeof(float);
}

}  // namespace torchkeel::fast
