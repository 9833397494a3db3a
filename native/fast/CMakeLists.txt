# The same sources make one module for each instruction set. Python loads the one that PyTorch uses.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)

function(add_kernels name)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN torchkeel ${sources})
  target_include_directories(${name} PRIVATE ..)
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  # No contraction: where a kernel rounds is written in its source, and is the same for any compiler.
  target_compile_options(${name} PRIVATE -Wall -Wextra -O3 -ffp-contract=off -mavx2 -mfma -mf16c ${ARGN})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION torchkeel/fast)
endfunction()

add_kernels(_avx2)
add_kernels(_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
