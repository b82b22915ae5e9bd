add_subdirectory(Fusion)
add_subdirectory(Gradients)
add_subdirectory(Optimization)
add_subdirectory(Resolution)

add_husk_library(HuskTransforms
  DropDeadOps.cpp
  FlattenSignature.cpp
  FreezeWeights.cpp
  MoveToGPU.cpp
  Pipelines.cpp
  LINK HuskFusion HuskGradients HuskOptimization HuskResolution)
