// What the kernels use of PyTorch, without its headers, so that one build serves every version.
// Tensors are read through its stable C interface. C++ functions are found by their mangled names,
// which spell out their parameters: one whose signature has changed is not found.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace torchkeel::fast {

using Index = std::int64_t;

// This PyTorch isn't what we expect. The message says how.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Comes before all else. `extension` is the path of torch._C. Throws Mismatch.
void attach(const std::string& extension);

// The address of a symbol in PyTorch's libraries. Throws Mismatch.
void* find_symbol(const std::string& name);

// The layout of c10::IntArrayRef.
struct Sizes {
  const Index* data;
  std::size_t count;

  Index operator[](std::size_t i) const { return data[i]; }
};

// The layout of c10::Scalar.
class Scalar {
 public:
  // Nothing if it is not a plain number within the range of floats.
  std::optional<float> as_float() const;

 private:
  enum class Tag { kDouble, kInteger } tag_;
  union alignas(16) {
    double real;
    std::int64_t integer;
  } value_;
};

enum class Dtype : std::int8_t { kInt64 = 4, kFloat16 = 5, kFloat32 = 6, kBFloat16 = 15 };

// The layout of at::Tensor, which is one counted pointer.
class Tensor {
 public:
  Tensor();  // undefined
  Tensor(Tensor&& other) : Tensor() { std::swap(impl_, other.impl_); }
  Tensor& operator=(Tensor&& other) {
    std::swap(impl_, other.impl_);
    return *this;
  }
  ~Tensor();

  // Contiguous float32, from PyTorch's CPU allocator, whose errors it throws.
  static Tensor empty(Sizes sizes);
  static Tensor empty(std::initializer_list<Index> sizes) {
    return empty(Sizes{sizes.begin(), sizes.size()});
  }

  bool is_defined() const;

  // Whether this is a strided CPU tensor with elements.
  bool holds(Dtype dtype) const;

  // Whether it also has exactly the strides of a new contiguous one. Others may count as contiguous
  // too, but can make PyTorch choose a channels-last result.
  bool is_plain(Dtype dtype = Dtype::kFloat32) const;

  bool has_sizes(std::initializer_list<Index> expected) const;

  Dtype dtype() const;
  Sizes sizes() const;
  const Index* strides() const;
  Index numel() const;

  template <typename Element = float>
  const Element* data() const {
    return static_cast<const Element*>(address());
  }
  template <typename Element = float>
  Element* mutable_data() const {
    return static_cast<Element*>(mutable_address());
  }

 private:
  const void* address() const;
  void* mutable_address() const;

  void* impl_;
};

// An optional argument, or null. PyTorch may also pass an undefined tensor for one that is absent.
inline const Tensor* given(const std::optional<Tensor>& tensor) {
  return tensor && tensor->is_defined() ? &*tensor : nullptr;
}

enum class Float32Work { kConvolution = 1, kProduct = 3 };  // from ATen/Context.h

// Whether the program has asked oneDNN to do it in bfloat16 or TF32.
bool wants_reduced_precision(Float32Work work);

// How many of PyTorch's threads are worth waking for `work`, of which `grain` pays for one.
// Inside a parallel region there is only the calling thread.
Index threads_for(Index work, Index grain);

void run_tasks(Index count, void (*run)(const void* context, Index task), const void* context);

// Runs `task(0)` to `task(count - 1)` on PyTorch's threads, and throws what any of them threw.
template <typename Task>
void parallel(Index count, const Task& task) {
  if (count == 1) return task(0);
  run_tasks(
      count, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
}

struct Range {
  Index begin;
  Index end;

  Index size() const { return end - begin; }
};

// One of `parts` nearly equal parts of `total`, which begin at multiples of `unit`.
inline Range share(Index total, Index parts, Index part, Index unit = 1) {
  if (parts == 1) return {0, total};
  const Index units = (total + unit - 1) / unit;
  const auto edge = [&](Index i) { return std::min(total, units * i / parts * unit); };
  return {edge(part), edge(part + 1)};
}

// Shares `count` items, each of so many `elements`, among the threads that they are worth.
template <typename Task>
void parallel_ranges(Index count, Index elements, const Task& task) {
  constexpr Index kGrain = 32768;  // as in PyTorch's own elementwise kernels
  const Index parts = std::min(count, threads_for(count * elements, kGrain));
  parallel(parts, [&](Index part) { task(share(count, parts, part)); });
}

}  // namespace torchkeel::fast
