add_husk_library(HuskFusion
  ExpandProducts.cpp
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
  UnknownUses.cpp
  LINK HuskAnalysis)
