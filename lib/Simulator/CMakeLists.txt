add_library(HuskSimulator STATIC
  Arithmetic.cpp
  Block.cpp
  Conversion.cpp
  Decoder.cpp
  GlobalMemory.cpp
  Memory.cpp
  MemoryOps.cpp
  Numbers.cpp
  Parser.cpp
  Simulator.cpp
  WarpgroupOps.cpp
  WarpOps.cpp)
# The simulator must round each product, as PTX says, on every host.
target_compile_options(HuskSimulator PRIVATE -ffp-contract=off)

# It has the interface of the runtime's drivers, and needs none of the runtime's code.
add_library(HuskSimulatedDriver STATIC SimulatedDriver.cpp)
target_link_libraries(HuskSimulatedDriver PUBLIC HuskSimulator Husk::Torch)
