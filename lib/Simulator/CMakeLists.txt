add_library(HuskSimulator STATIC
  Arithmetic.cpp
  Block.cpp
  Conversion.cpp
  Decoder.cpp
  Memory.cpp
  MemoryOps.cpp
  Numbers.cpp
  Parser.cpp
  Simulator.cpp
  WarpOps.cpp)
# The simulator must round each product, as PTX says, on every host.
target_compile_options(HuskSimulator PRIVATE -ffp-contract=off)
