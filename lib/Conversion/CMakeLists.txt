include_directories(.)

add_husk_library(HuskConversionCommon Common/Expr.cpp Common/Lowering.cpp LINK HuskAnalysis)

add_husk_library(HuskToCPU
  HuskToCPU/AttentionKernel.cpp
  HuskToCPU/BlockProduct.cpp
  HuskToCPU/Decoder.cpp
  HuskToCPU/HuskToCPU.cpp
  HuskToCPU/KernelBuilder.cpp
  HuskToCPU/LowerAttention.cpp
  HuskToCPU/LowerMaps.cpp
  HuskToCPU/MapKernel.cpp
  HuskToCPU/Math.cpp
  HuskToCPU/MultiplyKernel.cpp
  HuskToCPU/PrepareKernel.cpp
  HuskToCPU/RowsKernel.cpp
  HuskToCPU/TransposedKernel.cpp
  LINK HuskConversionCommon HuskTargetCPU)

add_husk_library(HuskToCUDA
  HuskToCUDA/DecodeKernels.cpp
  HuskToCUDA/DeviceBuilder.cpp
  HuskToCUDA/HostFunction.cpp
  HuskToCUDA/HuskToCUDA.cpp
  HuskToCUDA/MultiplyKernel.cpp
  HuskToCUDA/PairDecoder.cpp
  HuskToCUDA/Plan.cpp
  HuskToCUDA/PrepareKernel.cpp
  HuskToCUDA/Tile.cpp
  HuskToCUDA/TileProduct.cpp
  HuskToCUDA/TransposedKernel.cpp
  LINK HuskConversionCommon HuskTargetCUDA)
