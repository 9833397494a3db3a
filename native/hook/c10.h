// What we use of PyTorch's libc10, declared by hand so that one build serves every version.
// These layouts follow the Itanium C++ ABI and libstdc++, as PyTorch's Linux builds do.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <typeinfo>

namespace torchkeel::c10 {

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  std::int8_t device_type = 0;  // CPU
  std::int8_t device_index = -1;
};

struct Allocator;

struct AllocatorMethods {
  void* destructors[2];
  DataPtr (*allocate)(Allocator*, std::size_t);
  void* is_simple_data_ptr;
  Deleter (*raw_deleter)(const Allocator*);
  void* copy_data;
};

struct AllocatorVtable {
  std::ptrdiff_t offset_to_top;
  const std::type_info* type;
  AllocatorMethods methods;
};

struct Allocator {
  const AllocatorMethods* methods;
};

// This libc10 isn't what we expect. The message says how.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Library {
 public:
  // `extension` is the path of torch._C, whose dependencies include libc10. Throws Mismatch.
  explicit Library(const std::string& extension);

  Allocator& default_allocator() const { return *default_allocator_; }
  const AllocatorVtable& stock_vtable() const { return *stock_vtable_; }

  void free_stock_block(void* data) const { free_cpu_(data); }

  // The profiler's memory view sees only what is reported here.
  bool is_profiling_memory() const { return is_profiling_memory_(); }
  void report_allocation(void* data, std::size_t size) const { report_new_(reporter_, data, size); }
  void report_free(void* data) const { report_delete_(reporter_, data); }
  void report_out_of_memory(std::size_t size) const { report_oom_(reporter_, size); }

  // Python sees these as RuntimeError and torch.OutOfMemoryError.
  [[noreturn]] void throw_error(std::string message) const;
  [[noreturn]] void throw_out_of_memory(std::string message) const;

  // An exception that leaves an OpenMP region ends the process, even with a team of one.
  bool in_openmp_region() const { return openmp_level_ && openmp_level_() > 0; }
  void release_mkl_buffers() const;

 private:
  struct SourceLocation {
    const char* function;
    const char* file;
    std::uint32_t line;
  };

  template <typename Pointer>
  Pointer optional(const char* symbol) const;
  template <typename Pointer>
  Pointer required(const char* symbol) const;
  void verify_allocator() const;
  [[noreturn]] void throw_as(const std::type_info& type, std::string message) const;

  void* handle_;
  Allocator* default_allocator_;
  const AllocatorVtable* stock_vtable_;
  Deleter free_cpu_;
  bool (*is_profiling_memory_)();
  void* reporter_;
  void (*report_new_)(void*, void*, std::size_t);
  void (*report_delete_)(void*, void*);
  void (*report_oom_)(void*, std::size_t);
  void (*construct_error_)(void*, SourceLocation, std::string);
  const std::type_info* error_type_;
  const std::type_info* out_of_memory_type_;
  int (*openmp_level_)();
};

}  // namespace torchkeel::c10
