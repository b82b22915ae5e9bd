add_husk_library(HuskGradients
  AbsentTangents.cpp
  Recomputation.cpp
  SplitBackward.cpp
  LINK HuskFusion)
target_include_directories(HuskGradients PRIVATE ..)
