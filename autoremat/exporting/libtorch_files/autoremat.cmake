# Defines the target `autoremat`: the header-only runtime, and the libtorch that it links to.
#
# libtorch is looked for under CMAKE_PREFIX_PATH or Torch_DIR, and then in the active Python
# environment. find_package(Torch) is not used, because with a CUDA wheel it fails unless the CUDA
# toolkit is installed.
include_guard(GLOBAL)

option(AUTOREMAT_CUDA "Link libtorch's CUDA kernels" OFF)

find_package(Python3 COMPONENTS Interpreter QUIET)
if(Python3_FOUND)
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(Torch_DIR TorchConfig.cmake
  PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH "${torch_wheel}"
  PATH_SUFFIXES Torch share/cmake/Torch NO_DEFAULT_PATH)
if(NOT Torch_DIR)
  message(FATAL_ERROR "Cannot find libtorch. Activate a Python environment that has torch, "
                      "or pass -DCMAKE_PREFIX_PATH=/path/to/libtorch.")
endif()
get_filename_component(torch_root "${Torch_DIR}/../../.." ABSOLUTE)

add_library(autoremat INTERFACE)
target_compile_features(autoremat INTERFACE cxx_std_20)
target_include_directories(autoremat INTERFACE "${CMAKE_CURRENT_LIST_DIR}/include")
target_include_directories(autoremat SYSTEM INTERFACE
  "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")

set(torch_libraries torch_cpu c10)
if(AUTOREMAT_CUDA)
  list(APPEND torch_libraries torch_cuda c10_cuda)
  # The kernels register themselves and nothing names them, so the linker would drop the library.
  target_link_options(autoremat INTERFACE "$<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>")
endif()
foreach(name IN LISTS torch_libraries)
  find_library(${name}_library ${name} PATHS "${torch_root}/lib" NO_DEFAULT_PATH REQUIRED)
  target_link_libraries(autoremat INTERFACE "${${name}_library}")
endforeach()
