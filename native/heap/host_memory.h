// Reads how much more memory the host and the enclosing cgroups can back.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "heap/types.h"

namespace torchkeel {

struct CgroupLimit {
  std::string directory;
  int version;
  std::size_t bytes;
};

struct HostMemory {
  std::string meminfo_path;
  std::size_t total = 0;  // the least of the host's memory and the limits
  std::vector<CgroupLimit> cgroups;

  // File cache counts as available, since the kernel reclaims it before it kills. Swap doesn't.
  // Nothing, if no file could be read.
  std::optional<std::size_t> available() const;
};

}  // namespace torchkeel
