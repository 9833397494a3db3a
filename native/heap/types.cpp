#include "heap/types.h"

#include <stdexcept>
#include <string>

namespace torchkeel {

void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(std::string("expected that ") + invariant);
}

}  // namespace torchkeel
