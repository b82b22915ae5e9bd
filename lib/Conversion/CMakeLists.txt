add_husk_library(HuskToCPU
  HuskToCPU/BlockProduct.cpp
  HuskToCPU/Decoder.cpp
  HuskToCPU/HuskToCPU.cpp
  HuskToCPU/KernelBuilder.cpp
  HuskToCPU/MultiplyKernel.cpp
  HuskToCPU/PrepareKernel.cpp
  HuskToCPU/RowsKernel.cpp
  LINK HuskAnalysis HuskTargetCPU)
