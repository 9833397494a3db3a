#include "fast/replacement.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {
namespace {

const link_map& torch_cpu_library() {
  Dl_info info;
  void* library = nullptr;
  if (!dladdr1(find_symbol("torch_parallel_for"), &info, &library, RTLD_DL_LINKMAP)) {
    throw Mismatch("libtorch_cpu is not among the loaded libraries");
  }
  return *static_cast<const link_map*>(library);
}

template <typename Value>
Value dynamic_entry(const link_map& library, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return reinterpret_cast<Value>(entry->d_un.d_ptr);
  }
  throw Mismatch("libtorch_cpu has no procedure linkage table");
}

const std::uintptr_t kPageSize = sysconf(_SC_PAGESIZE);

// The loader makes the table of a library read-only if that was linked with `-z now`.
bool is_read_only(std::uintptr_t page) {
  const auto holds_page = [](dl_phdr_info* library, std::size_t, void* wanted) {
    const std::uintptr_t page = *static_cast<std::uintptr_t*>(wanted);
    for (const ElfW(Phdr) & segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const std::uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
      const std::uintptr_t end = (begin + segment.p_memsz) & -kPageSize;
      if (segment.p_type == PT_GNU_RELRO && (begin & -kPageSize) <= page && page < end) return 1;
    }
    return 0;
  };
  return dl_iterate_phdr(holds_page, &page);
}

void write_pointer(void** address, void* value) {
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(address) & -kPageSize;
  const auto protect = [page](int access) {
    if (is_read_only(page) && mprotect(reinterpret_cast<void*>(page), kPageSize, access) != 0) {
      throw Mismatch(std::string("libtorch_cpu can't be written to: ") + std::strerror(errno));
    }
  };
  protect(PROT_READ | PROT_WRITE);
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
  protect(PROT_READ);
}

}  // namespace

Slot linked_function(const std::string& symbol) {
  static const link_map& library = torch_cpu_library();
  const auto* names = dynamic_entry<const char*>(library, DT_STRTAB);
  const auto* symbols = dynamic_entry<const ElfW(Sym)*>(library, DT_SYMTAB);
  const std::span relocations(dynamic_entry<const ElfW(Rela)*>(library, DT_JMPREL),
                              dynamic_entry<ElfW(Addr)>(library, DT_PLTRELSZ) / sizeof(ElfW(Rela)));
  for (const ElfW(Rela) & relocation : relocations) {
    if (std::strcmp(symbol.c_str(), names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) == 0) {
      // The entry may still point to the lazy binder, which would overwrite ours if we called it.
      // Like the binder, we prefer a preloaded library's definition.
      void* preloaded = dlsym(RTLD_DEFAULT, symbol.c_str());
      return {reinterpret_cast<void**>(library.l_addr + relocation.r_offset),
              preloaded ? preloaded : find_symbol(symbol)};
    }
  }
  throw Mismatch("libtorch_cpu doesn't call " + symbol + " through its linkage table");
}

Slot dispatch_stub(const std::string& name, const std::string& mangled_type,
                   const std::string& scope) {
  const auto mangle = [](const std::string& word) { return std::to_string(word.size()) + word; };
  const std::string prefix = scope.empty() ? "" : mangle(scope);
  const auto kernel_for = [&](const std::string& instructions) {
    return *static_cast<void**>(find_symbol("_ZN2at6native12DispatchStubI" + mangled_type + "NS0_" +
                                            prefix + mangle(name + "_DECLARE_DISPATCH_type") +
                                            "EE" + mangle(instructions) + "E"));
  };
  void* widest = kLanes == 16 ? kernel_for("AVX512") : nullptr;  // which many kernels lack
  void* original = widest ? widest : kernel_for("AVX2");
  // The stub begins with the pointer to the kernel that it has chosen, which is null until its use.
  auto** chosen = static_cast<void**>(find_symbol("_ZN2at6native" + prefix + mangle(name) + "E"));
  if (!original || (*chosen && *chosen != original)) {
    throw Mismatch(name + " doesn't hold the kernel that we expect");
  }
  return {chosen, original};
}

std::vector<Replacement*>& Replacement::all() {
  static std::vector<Replacement*> replacements;
  return replacements;
}

void Replacement::set_state(State state) {
  if (!slot_.address) slot_ = locate_();
  write_pointer(slot_.address, state == State::kOff ? slot_.original : kernel_);
  state_ = state;
}

}  // namespace torchkeel::fast
