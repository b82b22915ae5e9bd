add_husk_library(HuskDialect
  IR/BoundaryOps.cpp
  IR/Canonicalization.cpp
  IR/ClassOps.cpp
  IR/DecodeOps.cpp
  IR/DiscardableAttrs.cpp
  IR/Elements.cpp
  IR/Formulas.cpp
  IR/FusedOps.cpp
  IR/GroupOps.cpp
  IR/GradientOps.cpp
  IR/HuskAttrs.cpp
  IR/HuskDialect.cpp
  IR/HuskTypes.cpp
  IR/KernelOps.cpp
  IR/Lookup.cpp
  IR/MapOp.cpp
  IR/ObjectOps.cpp
  IR/Operators.cpp
  IR/TensorAttributes.cpp
  IR/TensorOps.cpp
  IR/TorchBuilder.cpp)

add_husk_library(HuskAnalysis
  Analysis/Aliasing.cpp
  Analysis/Entry.cpp
  Analysis/Provenance.cpp
  Analysis/RowOps.cpp
  LINK HuskDialect)

add_subdirectory(Transforms)
