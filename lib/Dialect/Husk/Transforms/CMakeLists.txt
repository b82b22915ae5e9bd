add_subdirectory(Fusion)
add_subdirectory(Gradients)
add_subdirectory(Optimization)
add_subdirectory(Resolution)

add_husk_library(HuskTransforms
  CheckLevel.cpp
  DropDeadOps.cpp
  FlattenSignature.cpp
  FreezeWeights.cpp
  MoveToGPU.cpp
  LINK HuskFusion HuskGradients HuskOptimization HuskResolution)
