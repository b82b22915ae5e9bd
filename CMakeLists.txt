cmake_minimum_required(VERSION 3.25)
project(Husk VERSION 0.1.0 LANGUAGES C CXX)

option(HUSK_BUILD_COMPILER "Build the dialect, the passes and their tools (needs MLIR)" ON)
option(HUSK_BUILD_RUNTIME "Build the runtime and its Python extension (needs torch)" ON)
option(HUSK_BUILD_TESTS "Build the lit and GoogleTest suites" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_compile_options(-Wall -Wextra -Wno-unused-parameter)
include_directories(include)
include_directories(SYSTEM "${PROJECT_BINARY_DIR}/include") # What TableGen writes.

# A wheel keeps everything inside the package.
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR husk/bin)
endif()
include(GNUInstallDirs)

if(HUSK_BUILD_COMPILER)
  include(third_party/MLIR.cmake)
  add_subdirectory(include/husk)
  add_subdirectory(tools)
endif()
if(HUSK_BUILD_RUNTIME)
  include(third_party/Torch.cmake)
  add_subdirectory(python)
endif()
add_subdirectory(lib)

if(HUSK_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
