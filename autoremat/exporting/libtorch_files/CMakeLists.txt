# cmake -S . -B build && cmake --build build && build/train
cmake_minimum_required(VERSION 3.18)
project(exported_model LANGUAGES CXX)

include(autoremat.cmake)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE autoremat)
target_compile_definitions(train PRIVATE EXPORT_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
