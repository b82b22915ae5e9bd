if(HUSK_BUILD_COMPILER)
  add_subdirectory(Dialect/Husk)
  add_subdirectory(Conversion)
  add_subdirectory(Target)
  add_husk_library(HuskInitAll InitAll.cpp Pipelines.cpp
    LINK HuskTransforms HuskToCPU HuskToCUDA HuskToLinalg)
endif()

if(HUSK_BUILD_RUNTIME)
  add_subdirectory(Runtime)
  add_subdirectory(Simulator)
  add_subdirectory(Runtime/File)
endif()
