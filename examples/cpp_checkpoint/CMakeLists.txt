# cmake -S . -B build && cmake --build build && build/checkpoint
cmake_minimum_required(VERSION 3.18)
project(checkpoint_example LANGUAGES CXX)

# Outside this repository: python -c "from autoremat.exporting import CMAKE_FILE; print(CMAKE_FILE)"
include(../../autoremat/exporting/libtorch_files/autoremat.cmake)

add_executable(checkpoint main.cpp)
target_link_libraries(checkpoint PRIVATE autoremat)
