#include "hook/c10.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

namespace torchkeel::c10 {
namespace {

// Several times sizeof(c10::Error), which differs between versions.
constexpr std::size_t kErrorSize = 1024;

std::size_t symbol_size(const void* address) {
  Dl_info info;
  void* entry = nullptr;
  if (!dladdr1(address, &info, &entry, RTLD_DL_SYMENT) || !entry) return 0;
  return static_cast<const ElfW(Sym)*>(entry)->st_size;
}

void destroy_error(void* error) { static_cast<std::exception*>(error)->~exception(); }

}  // namespace

template <typename Pointer>
Pointer Library::optional(const char* symbol) const {
  return reinterpret_cast<Pointer>(dlsym(handle_, symbol));
}

template <typename Pointer>
Pointer Library::required(const char* symbol) const {
  if (const Pointer found = optional<Pointer>(symbol)) return found;
  throw Mismatch(std::string("its libraries lack the symbol ") + symbol);
}

Library::Library(const std::string& extension)
    : handle_(dlopen(extension.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
  if (!handle_) throw Mismatch(extension + " is not loaded");
  default_allocator_ = required<Allocator* (*)()>("_ZN3c1022GetDefaultCPUAllocatorEv")();
  stock_vtable_ = required<const AllocatorVtable*>("_ZTVN3c1019DefaultCPUAllocatorE");
  verify_allocator();

  free_cpu_ = required<Deleter>("_ZN3c108free_cpuEPv");
  is_profiling_memory_ = required<bool (*)()>("_ZN3c1022memoryProfilingEnabledEv");
  reporter_ = required<void* (*)()>("_ZN3c1025profiledCPUMemoryReporterEv")();
  report_new_ = required<decltype(report_new_)>("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm");
  report_delete_ =
      required<decltype(report_delete_)>("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv");
  report_oom_ =
      required<decltype(report_oom_)>("_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm");
  openmp_level_ = optional<decltype(openmp_level_)>("omp_get_level");

  construct_error_ = required<decltype(construct_error_)>(
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  error_type_ = required<const std::type_info*>("_ZTIN3c105ErrorE");
  // Older versions don't export OutOfMemoryError. It adds nothing to Error, and a handler matches
  // types by name, so a description of our own serves everywhere.
  out_of_memory_type_ = new abi::__si_class_type_info(
      "N3c1016OutOfMemoryErrorE", static_cast<const abi::__class_type_info*>(error_type_));
}

// Looks before it calls anything, so that a changed layout is a refusal rather than a crash.
void Library::verify_allocator() const {
  const AllocatorMethods& stock = stock_vtable_->methods;
  if (symbol_size(stock_vtable_) != sizeof(AllocatorVtable) ||
      stock.is_simple_data_ptr !=
          required<void*>("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE")) {
    throw Mismatch("c10::Allocator has other virtual methods than we know");
  }
  if (default_allocator_->methods != &stock ||
      required<Allocator* (*)()>("_ZN3c1015GetCPUAllocatorEv")() != default_allocator_) {
    throw Mismatch("another library has already replaced its CPU allocator");
  }
  const DataPtr probe = stock.allocate(default_allocator_, 1);
  if (!probe.data || probe.context != probe.data || probe.device_type != 0 ||
      probe.deleter != stock.raw_deleter(default_allocator_)) {
    throw Mismatch("c10::DataPtr has another layout than we know");
  }
  probe.deleter(probe.context);
}

void Library::throw_error(std::string message) const { throw_as(*error_type_, std::move(message)); }

void Library::throw_out_of_memory(std::string message) const {
  throw_as(*out_of_memory_type_, std::move(message));
}

void Library::throw_as(const std::type_info& type, std::string message) const {
  void* error = abi::__cxa_allocate_exception(kErrorSize);
  construct_error_(error, {"allocate", "torchkeel", 0}, std::move(message));
  abi::__cxa_throw(error, const_cast<std::type_info*>(&type), destroy_error);
}

void Library::release_mkl_buffers() const {
  if (const auto release = optional<void (*)()>("mkl_serv_free_buffers")) release();
}

}  // namespace torchkeel::c10
