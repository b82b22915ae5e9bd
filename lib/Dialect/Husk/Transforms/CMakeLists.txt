add_subdirectory(Fusion)
add_subdirectory(Resolution)

add_husk_library(HuskTransforms
  DropDeadOps.cpp
  FlattenSignature.cpp
  MoveToGPU.cpp
  Pipelines.cpp
  LINK HuskFusion HuskResolution)
