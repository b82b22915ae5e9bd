add_library(HuskRuntime STATIC
  Codes.cpp
  Contents.cpp
  CUDA/CheckedCall.cpp
  CUDA/CUDADriver.cpp
  CUDA/Fragments.cpp
  CUDA/Launch.cpp
  CUDA/SimulatedDriver.cpp
  Executable.cpp
  Function.cpp
  Groups.cpp
  Journal.cpp
  Kernels.cpp
  Levels.cpp
  Library.cpp
  Measure.cpp
  OperatorCall.cpp
  Operators.cpp
  OutsideMemory.cpp
  Packing.cpp
  PackSite.cpp
  Scalars.cpp
  StorageWatch.cpp
  WeakColumns.cpp
  WeightCache.cpp
  WeightMemory.cpp)
target_include_directories(HuskRuntime PRIVATE .)
target_link_libraries(HuskRuntime
  PUBLIC Husk::Torch HuskSimulator
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${CMAKE_DL_LIBS})
