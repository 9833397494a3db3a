nanobind_add_module(symmetric NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN torchkeel
                    board.cpp module.cpp reduce.cpp)
set_target_properties(symmetric PROPERTIES OUTPUT_NAME _native)
target_include_directories(symmetric PRIVATE ..)
# Without traps, the compiler may vectorise selections among floats. No result changes.
target_compile_options(symmetric PRIVATE -Wall -Wextra -O3 -fwrapv -fno-trapping-math)
install(TARGETS symmetric LIBRARY DESTINATION torchkeel/symmetric_memory)
