add_executable(husk-run husk-run.cpp)
target_link_libraries(husk-run PRIVATE HuskFiles CLI11::CLI11 nlohmann_json::nlohmann_json)
if(is_wheel)
  # torch is the package beside Husk's. conda has its libraries in the environment's lib.
  set_target_properties(husk-run PROPERTIES
    INSTALL_RPATH "$ORIGIN/../../torch/lib;$ORIGIN/../../../..")
else()
  # INSTALL_RPATH_USE_LINK_PATH would leave out a torch in the checkout's .venv.
  cmake_path(GET torch_cpu_library PARENT_PATH torch_libraries)
  set_target_properties(husk-run PROPERTIES INSTALL_RPATH "${torch_libraries}")
endif()
install(TARGETS husk-run DESTINATION "${CMAKE_INSTALL_BINDIR}")
