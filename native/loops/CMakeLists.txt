Python_add_library(loops MODULE WITH_SOABI stack.c)
set_target_properties(loops PROPERTIES OUTPUT_NAME _stack)
install(TARGETS loops LIBRARY DESTINATION torchkeel/plan/inside/look_ahead)
