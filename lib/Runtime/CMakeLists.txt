add_library(HuskRuntime STATIC
  API/Executable.cpp
  API/Graphs.cpp
  Devices/CUDADriver.cpp
  Devices/CheckedCall.cpp
  Devices/GPULaunch.cpp
  Devices/Kernels.cpp
  Devices/Probes.cpp
  Machine/Block.cpp
  Machine/Function.cpp
  Machine/Journal.cpp
  Machine/Library.cpp
  Machine/OperatorCall.cpp
  Machine/Operators.cpp
  Machine/Scalars.cpp
  Weights/Book.cpp
  Weights/CodedPlanes.cpp
  Weights/Codes.cpp
  Weights/Contents.cpp
  Weights/Fragments.cpp
  Weights/Groups.cpp
  Weights/Levels.cpp
  Weights/Measure.cpp
  Weights/OutsideMemory.cpp
  Weights/PackSite.cpp
  Weights/Packing.cpp
  Weights/StorageWatch.cpp
  Weights/WeakColumns.cpp
  Weights/WeightCache.cpp
  Weights/WeightMemory.cpp)
add_dependencies(HuskRuntime HuskSchema)
target_include_directories(HuskRuntime PRIVATE . "${HUSK_XXHASH}")
target_link_libraries(HuskRuntime PUBLIC Husk::Torch PRIVATE ${CMAKE_DL_LIBS})

add_library(HuskFiles STATIC
  API/Program.cpp
  API/Session.cpp
  API/TensorFile.cpp
  Files/Checksums.cpp
  Files/Conditions.cpp
  Files/Disk.cpp
  Files/Entry.cpp
  Files/Flags.cpp
  Files/ProgramFile.cpp
  Files/Safetensors.cpp
  Files/Seal.cpp
  Files/Source.cpp
  Files/Store.cpp
  Files/Version1Code.cpp
  Files/Version1Manifest.cpp)
target_include_directories(HuskFiles PRIVATE . "${HUSK_XXHASH}")
target_link_libraries(HuskFiles
  PUBLIC HuskRuntime
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ZLIB::ZLIB)
target_compile_features(HuskFiles PUBLIC cxx_std_20)

set_target_properties(HuskFiles PROPERTIES EXPORT_NAME Runtime)
set_target_properties(HuskRuntime PROPERTIES EXPORT_NAME Executor)
install(TARGETS HuskFiles HuskRuntime EXPORT HuskRuntimeTargets
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT HuskRuntimeTargets NAMESPACE Husk:: DESTINATION "${husk_package}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/husk/Runtime"
  DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/husk")
