add_library(HuskRuntime STATIC
  Codes.cpp
  Executable.cpp
  Function.cpp
  Groups.cpp
  Journal.cpp
  Kernels.cpp
  Measure.cpp
  OperatorCall.cpp
  Operators.cpp
  Packing.cpp
  Scalars.cpp
  StorageWatch.cpp
  WeightCache.cpp
  WeightMemory.cpp)
target_link_libraries(HuskRuntime PUBLIC Husk::Torch PRIVATE nlohmann_json::nlohmann_json)
