// Host tensors in a plan.
#pragma once

#include "bridge.h"

namespace torchkeel {

constexpr size_t kLargeBytes = 1 << 20;  // SMALL_BYTES in values.py

bool is_invented(const at::Tensor& tensor);
void mark_invented(const at::Tensor& tensor);

// From now on, large tensors take RAM only as far as they are written.
void stop_reserving_host_memory();

// False for a mapped file, shared memory or another library's array.
bool is_in_private_ram(const at::Tensor& tensor);

// Counts the tensor towards the host memory that the real job needs, for as long as it lives.
void count_as_unwritten(const at::Tensor& tensor);

}  // namespace torchkeel
