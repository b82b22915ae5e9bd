include_directories(.)

add_husk_library(HuskTargetCommon Common/Backend.cpp)
add_husk_library(HuskTargetCPU
  CPU/CodeImage.cpp CPU/KernelCache.cpp CPU/Link.cpp CPU/LowerToLLVM.cpp CPU/Processor.cpp
  LINK HuskTargetCommon)
add_husk_library(HuskTargetCUDA CUDA/PTX.cpp LINK HuskTargetCommon)
add_husk_library(HuskTargetProgram
  Program/Actions.cpp Program/Boundary.cpp Program/Export.cpp Program/File.cpp
  Program/Instructions.cpp
  LINK HuskAnalysis)
