Python_add_library(HuskPython MODULE WITH_SOABI
  extension/Autograd.cpp
  extension/Calls.cpp
  extension/CallWatcher.cpp
  extension/Exports.cpp
  extension/Files.cpp
  extension/Graphs.cpp
  extension/Guard.cpp
  extension/Module.cpp
  extension/Schema.cpp
  extension/Sketches.cpp
  extension/Values.cpp)
set_target_properties(HuskPython PROPERTIES OUTPUT_NAME _C CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(HuskPython PRIVATE HUSK_TORCH_VERSION="${HUSK_TORCH_VERSION}")
target_link_libraries(HuskPython PRIVATE HuskFiles Husk::TorchPython)

Python_add_library(HuskPythonSimulator MODULE WITH_SOABI extension/Simulation.cpp)
set_target_properties(HuskPythonSimulator PROPERTIES
  OUTPUT_NAME _simulator CXX_VISIBILITY_PRESET hidden)
target_link_libraries(HuskPythonSimulator PRIVATE HuskSimulatedDriver Husk::TorchPython)

if(SKBUILD)
  install(TARGETS HuskPython HuskPythonSimulator LIBRARY DESTINATION husk)
endif()
