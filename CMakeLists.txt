cmake_minimum_required(VERSION 3.20)
project(torchkeel LANGUAGES C CXX)

# pyproject.toml says when the package is built without it.
add_subdirectory(native)
