add_husk_library(HuskResolution
  Attributes.cpp
  ControlFlow.cpp
  Evaluator.cpp
  Heap.cpp
  ResolveAttributes.cpp
  ResolveDispatch.cpp
  LINK HuskAnalysis)
