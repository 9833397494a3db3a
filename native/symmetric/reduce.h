#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace torchkeel::symmetric {

// Combines `size` bytes of each source, element by element and in their order, into `out`.
using Reducer = void (*)(void* out, std::span<const void* const> sources, std::size_t size);

// The names are PyTorch's, such as "bfloat16" and "sum". Null if there is no such reduction.
Reducer find_reducer(std::string_view dtype, std::string_view operation);

}  // namespace torchkeel::symmetric
