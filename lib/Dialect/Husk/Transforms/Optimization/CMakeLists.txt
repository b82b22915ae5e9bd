add_husk_library(HuskOptimization
  AttentionSources.cpp
  BoundAttention.cpp
  CollapseViews.cpp
  FuseElementwise.cpp
  FuseEpilogues.cpp
  GroupKernels.cpp
  GroupProducts.cpp
  GroupRows.cpp
  MapBody.cpp
  MergeLaunches.cpp
  OverwriteGradients.cpp
  PlanMemory.cpp
  ShareValues.cpp
  Views.cpp
  LINK HuskAnalysis)
