if(HUSK_BUILD_COMPILER)
  add_subdirectory(Dialect/Husk)
  add_subdirectory(Conversion)
  add_subdirectory(Target)
  add_husk_library(HuskInitAll InitAll.cpp Pipelines.cpp
    LINK HuskTransforms HuskToCPU HuskToCUDA HuskToLinalg HuskTargetProgram)
  set_target_properties(HuskInitAll PROPERTIES EXPORT_NAME Compiler)

  # Another project can use these only where it can share Husk's MLIR.
  if(husk_shares_mlir)
    install(EXPORT HuskCompilerTargets NAMESPACE Husk:: DESTINATION "${husk_package}")
    install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/husk" "${PROJECT_BINARY_DIR}/include/husk"
      DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}"
      FILES_MATCHING REGEX "\\.(h|h\\.inc|def|td|fbs)$"
      REGEX "/(CMakeFiles|Runtime|Simulator)$" EXCLUDE)
  endif()
endif()

if(HUSK_BUILD_RUNTIME)
  add_subdirectory(Runtime)
  add_subdirectory(Simulator)
endif()
