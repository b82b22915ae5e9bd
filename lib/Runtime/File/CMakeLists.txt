add_library(HuskFiles STATIC
  Checksums.cpp
  Conditions.cpp
  Disk.cpp
  Entry.cpp
  Flags.cpp
  Program.cpp
  ProgramFile.cpp
  Safetensors.cpp
  Seal.cpp
  Source.cpp
  Store.cpp
  TensorFile.cpp)
target_include_directories(HuskFiles PRIVATE .. "${HUSK_XXHASH}")
target_link_libraries(HuskFiles
  PUBLIC HuskRuntime
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ZLIB::ZLIB)

set_target_properties(HuskFiles PROPERTIES EXPORT_NAME Runtime)
set_target_properties(HuskRuntime PROPERTIES EXPORT_NAME Executor)
set_target_properties(HuskSimulator PROPERTIES EXPORT_NAME Simulator)
target_compile_features(HuskFiles PUBLIC cxx_std_20)

include(CMakePackageConfigHelpers)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/Husk")
configure_file(HuskConfig.cmake.in HuskConfig.cmake @ONLY)
write_basic_package_version_file(HuskConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS HuskFiles HuskRuntime HuskSimulator EXPORT HuskTargets
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT HuskTargets NAMESPACE Husk:: DESTINATION "${package}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/HuskConfig.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/HuskConfigVersion.cmake" DESTINATION "${package}")
foreach(folder Runtime Simulator)
  install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/husk/${folder}"
    DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/husk")
endforeach()
