#include "hook/messages.h"

#include <cstdio>

namespace torchkeel {
namespace {

std::string bytes(std::size_t count) {
  if (count < KiB) return std::to_string(count) + " bytes";
  const char* prefix = "KMGTPE";
  auto value = static_cast<double>(count) / KiB;
  for (; value >= KiB; value /= KiB) ++prefix;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", value, *prefix);
  return text;
}

std::string cause(const Shortage& shortage) {
  const std::string available = bytes(shortage.host_available.value_or(0));
  switch (shortage.refusal) {
    case Refusal::host:
      return " The host or container has " + available + " left, and the limit \"auto\" keeps " +
             bytes(shortage.host_margin) + " of that for memory other than tensors.";
    case Refusal::system:
      return " The operating system refused: the request exceeds the machine's memory, or a limit "
             "such as `ulimit -v` or `ulimit -d`.";
    case Refusal::plugin:
      return " The pluggable allocator returned null.";
    case Refusal::overshot:
      return " That request was made inside an OpenMP region, where raising would end the process, "
             "so it was granted anyway and is reported now.";
    default:
      return "";
  }
}

}  // namespace

std::string describe(const Shortage& shortage) {
  if (shortage.refusal == Refusal::misaligned) {
    return "The pluggable allocator returned an address that is not a multiple of " +
           std::to_string(kAlignment) +
           ", which PyTorch's CPU kernels need. Allocate with aligned_alloc or mmap.";
  }
  const Limit& limit = shortage.limit;
  const bool limited = shortage.refusal == Refusal::limit || shortage.refusal == Refusal::overshot;
  // Batch-size finders match "out of memory." and the last sentence, which is PyTorch's own.
  return "CPU out of memory. Tried to allocate " + bytes(shortage.requested) + "." +
         cause(shortage) + " " + bytes(shortage.allocated) + " is allocated to tensors, " +
         bytes(shortage.reserved - shortage.allocated) + " is cached, and " +
         (limit.bytes ? bytes(*limit.bytes) + " is allowed (" + limit.origin + ")."
                      : "no fixed limit is set.") +
         " Try a smaller batch, or freeing tensors that are no longer needed" +
         (limited ? ", or a higher limit" : "") +
         "; `torchkeel run --html FILE` shows which lines hold the memory. "
         "(DefaultCPUAllocator: can't allocate memory: you tried to allocate " +
         std::to_string(shortage.requested) + " bytes.)";
}

void warn_host_is_short(std::size_t available) {
  std::fprintf(stderr,
               "torchkeel: memory is running out (the host or container has %s left), so the "
               "tensor cache was dropped. The kernel may kill this process; with `--max-memory "
               "auto` it raises torch.OutOfMemoryError instead.\n",
               bytes(available).c_str());
}

}  // namespace torchkeel
