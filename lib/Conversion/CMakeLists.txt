include_directories(.)

add_husk_library(HuskConversionCommon
  Common/ElementGenerator.cpp
  Common/ElementMath.cpp
  Common/Expr.cpp
  Common/Functions.cpp
  Common/Lowering.cpp
  Common/MapGenerator.cpp
  Common/Subscripts.cpp
  LINK HuskAnalysis)

add_husk_library(HuskToCPU
  HuskToCPU/AttentionKernel.cpp
  HuskToCPU/AttentionOperands.cpp
  HuskToCPU/AttentionTiles.cpp
  HuskToCPU/BlockProduct.cpp
  HuskToCPU/Decoder.cpp
  HuskToCPU/DecodingKernels.cpp
  HuskToCPU/ElementReader.cpp
  HuskToCPU/FloatProduct.cpp
  HuskToCPU/HuskToCPU.cpp
  HuskToCPU/KernelBuilder.cpp
  HuskToCPU/LowerAttention.cpp
  HuskToCPU/LowerDecoding.cpp
  HuskToCPU/LowerMaps.cpp
  HuskToCPU/MapKernel.cpp
  HuskToCPU/Math.cpp
  HuskToCPU/MultiplyKernel.cpp
  HuskToCPU/PrepareKernel.cpp
  HuskToCPU/Routing.cpp
  HuskToCPU/RowsKernel.cpp
  HuskToCPU/SparseKernel.cpp
  HuskToCPU/TransposedKernel.cpp
  LINK HuskConversionCommon HuskTargetCPU)

add_husk_library(HuskToCUDA
  HuskToCUDA/AttentionKernel.cpp
  HuskToCUDA/Callee.cpp
  HuskToCUDA/DecodeKernels.cpp
  HuskToCUDA/DecodingKernels.cpp
  HuskToCUDA/DeviceBuilder.cpp
  HuskToCUDA/ExpandMaps.cpp
  HuskToCUDA/HostFunction.cpp
  HuskToCUDA/HuskToCUDA.cpp
  HuskToCUDA/LowerDecoding.cpp
  HuskToCUDA/LowerGroups.cpp
  HuskToCUDA/LowerProducts.cpp
  HuskToCUDA/MapKernel.cpp
  HuskToCUDA/MultiplyKernel.cpp
  HuskToCUDA/PairDecoder.cpp
  HuskToCUDA/Plan.cpp
  HuskToCUDA/PrepareKernel.cpp
  HuskToCUDA/ProductResults.cpp
  HuskToCUDA/Routing.cpp
  HuskToCUDA/RowLaunch.cpp
  HuskToCUDA/SparseKernel.cpp
  HuskToCUDA/SquareProduct.cpp
  HuskToCUDA/Tile.cpp
  HuskToCUDA/TileProduct.cpp
  HuskToCUDA/TransposedKernel.cpp
  HuskToCUDA/Tuning.cpp
  LINK HuskConversionCommon HuskTargetCUDA)

add_husk_library(HuskToLinalg
  HuskToLinalg/Elementwise.cpp
  HuskToLinalg/FusedOps.cpp
  HuskToLinalg/HuskToLinalg.cpp
  HuskToLinalg/LinalgBuilder.cpp
  HuskToLinalg/Lookups.cpp
  HuskToLinalg/Movement.cpp
  HuskToLinalg/Products.cpp
  HuskToLinalg/Reductions.cpp
  HuskToLinalg/Scatters.cpp
  LINK HuskTransforms)

# Each table of schedules, such as sm_90.json, is built into the compiler.
file(GLOB tables CONFIGURE_DEPENDS HuskToCUDA/Tuned/sm_*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables})
set(entries "")
foreach(table IN LISTS tables)
  string(REGEX REPLACE ".*sm_([0-9]+)\\.json" "\\1" capability "${table}")
  file(READ "${table}" text)
  string(APPEND entries "{${capability}, R\"json(${text})json\"},\n")
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/include/HuskTunedTables.inc" CONTENT "@entries@" @ONLY)
