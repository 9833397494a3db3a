cmake_minimum_required(VERSION 3.20)
project(torchkeel LANGUAGES NONE)

# Elsewhere the package is pure Python, and the commands that need the heap say so.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  enable_language(C CXX)
  add_subdirectory(native)
endif()
