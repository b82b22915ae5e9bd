add_husk_library(HuskFusion
  FormAlgebra.cpp
  FormFinder.cpp
  FormOfWrites.cpp
  FuseDequantMatmul.cpp
  NormalizeIntegerProducts.cpp
  OpaqueProducts.cpp
  Product.cpp
  Recipe.cpp
  RemoveMutation.cpp
  RowLookup.cpp
  SplitBatches.cpp
  LINK HuskAnalysis)
