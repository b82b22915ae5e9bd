add_executable(husk-run husk-run.cpp)
target_link_libraries(husk-run PRIVATE HuskFiles CLI11::CLI11 nlohmann_json::nlohmann_json)
# In a wheel, torch is the package beside Husk's.
set_target_properties(husk-run PROPERTIES
  INSTALL_RPATH "$ORIGIN/../../torch/lib" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS husk-run DESTINATION "${CMAKE_INSTALL_BINDIR}")
