file(GLOB gpu_core_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(gpu_core NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN torchkeel
                    ${gpu_core_sources} ../python/stacks.cpp ../python/frames.c)
set_target_properties(gpu_core PROPERTIES OUTPUT_NAME _native)
# bridge/core.h lies in the package, since the bridge is built from there on first use.
target_include_directories(gpu_core PRIVATE .. ../../src/torchkeel/virtual_gpu)
target_compile_options(gpu_core PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -O2>)
install(TARGETS gpu_core LIBRARY DESTINATION torchkeel/gpu_core)
