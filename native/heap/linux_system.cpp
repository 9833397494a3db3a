#include "heap/linux_system.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

namespace torchkeel {
namespace {

// Spelt out, because the headers that we build with may be older than the kernel that we run on.
constexpr int kWipeOnFork = 18;     // Linux 4.14
constexpr int kKeepOnFork = 19;     // Linux 4.14
constexpr int kCold = 20;           // Linux 5.4
constexpr int kPopulateWrite = 23;  // Linux 5.14
constexpr int kDontUnmap = 4;       // Linux 5.7

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

bool advise(Range range, int advice) {
  return madvise(pointer(range.begin), range.size(), advice) == 0;
}

bool map_afresh(Range range, int protection) {
  return mmap(pointer(range.begin), range.size(), protection,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

}  // namespace

// Read-only memory counts against neither RLIMIT_DATA nor the kernel's overcommit check. Both see
// it in commit(), as they would see a malloc of that size: hence no MAP_NORESERVE.
Address LinuxSystem::reserve(std::size_t size) {
  void* start = mmap(nullptr, size + kHugePage, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return 0;
  const Range mapped = Range::at(reinterpret_cast<Address>(start), size + kHugePage);
  const Range aligned = Range::at(round_up(mapped.begin, kHugePage), size);
  unreserve({mapped.begin, aligned.begin});
  unreserve({aligned.end, mapped.end});
  return aligned.begin;
}

void LinuxSystem::unreserve(Range range) {
  if (!range.empty()) munmap(pointer(range.begin), range.size());
}

bool LinuxSystem::address_space_is_limited() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

bool LinuxSystem::commit(Range pages) {
  if (mprotect(pointer(pages.begin), pages.size(), PROT_READ | PROT_WRITE) != 0) return false;
  allow_huge_pages(pages, true);
  return true;
}

// A fresh mapping also merges the kernel's records of the range, which moves and advice split.
void LinuxSystem::decommit(Range pages) {
  if (!map_afresh(pages, PROT_READ)) advise(pages, MADV_DONTNEED);
}

// One page at a time, since before Linux 6.17 a move can't span two of the kernel's mappings. The
// source stays mapped, or another thread's mmap could land in the middle of the heap.
bool LinuxSystem::move_page(Address from, Address to) {
  if (!can_move_pages_) return false;
  const int flags = MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap;
  if (syscall(SYS_mremap, from, kHugePage, kHugePage, flags, to) != -1) return true;
  can_move_pages_ = false;
  // The kernel unmaps the destination before its last checks.
  const Range target = Range::at(to, kHugePage);
  if (!commit(target) && map_afresh(target, PROT_READ | PROT_WRITE)) allow_huge_pages(target, true);
  return false;
}

bool LinuxSystem::discard(Range pages) {
  // Splits a huge page now. Otherwise it stays charged, whole, until memory runs short.
  advise(pages, kCold);
  return advise(pages, MADV_DONTNEED);
}

void LinuxSystem::populate(Range pages) {
  if (advise(pages, kPopulateWrite) || errno != EINVAL) return;
  for (Address page = pages.begin; page < pages.end; page += base_page_size()) {
    *static_cast<volatile char*>(pointer(page)) = 0;
  }
}

void LinuxSystem::allow_huge_pages(Range pages, bool allow) {
  advise(pages, allow ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

bool LinuxSystem::wipe_on_fork(Range pages, bool wipe) {
  return advise(pages, wipe ? kWipeOnFork : kKeepOnFork) || errno == EINVAL;
}

std::size_t LinuxSystem::base_page_size() { return static_cast<std::size_t>(getpagesize()); }

Clock::time_point LinuxSystem::now() { return Clock::now(); }

std::size_t LinuxSystem::resident_bytes(Range range) {
  const std::size_t page = base_page_size();
  const Range pages = range.inner(page);
  if (pages.empty()) return 0;
  std::vector<unsigned char> flags(pages.size() / page);
  if (mincore(pointer(pages.begin), pages.size(), flags.data()) != 0) return 0;
  return page * static_cast<std::size_t>(std::ranges::count_if(flags, [](int f) { return f & 1; }));
}

}  // namespace torchkeel
