# Builds the runtime inside a GPU bundle, as a library of PyTorch operators.
cmake_minimum_required(VERSION 3.18)
project(HuskBundle LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Most of the time goes into reading torch's headers.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10)
add_compile_options(-O2 $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
include_directories(include)

include(third_party/Torch.cmake)
add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
target_include_directories(nlohmann_json::nlohmann_json INTERFACE
  "${PROJECT_SOURCE_DIR}/third_party/include")
add_subdirectory(lib/Runtime)
add_subdirectory(lib/Simulator)

add_library(husk_bundle MODULE Operators.cpp)
target_link_libraries(husk_bundle PRIVATE HuskRuntime)
