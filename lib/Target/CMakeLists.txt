add_husk_library(HuskTargetCPU CPU/CodeImage.cpp CPU/Link.cpp CPU/LowerToLLVM.cpp CPU/Processor.cpp)
add_husk_library(HuskTargetProgram Program/Boundary.cpp Program/Export.cpp Program/Instructions.cpp
  LINK HuskAnalysis)
