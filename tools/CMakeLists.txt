add_executable(husk-opt husk-opt/husk-opt.cpp)
target_link_libraries(husk-opt PRIVATE HuskInitAll)

add_executable(husk-compile husk-compile/husk-compile.cpp)
target_link_libraries(husk-compile PRIVATE HuskInitAll HuskTargetProgram)

add_executable(husk-lsp-server husk-lsp-server/husk-lsp-server.cpp)
target_link_libraries(husk-lsp-server PRIVATE HuskInitAll)

set(installed husk-opt husk-compile husk-lsp-server)

# A plugin must share the one MLIR library of the mlir-opt that loads it.
if(husk_shares_mlir AND NOT HUSK_SANITIZE)
  add_library(HuskPlugin MODULE husk-plugin/HuskPlugin.cpp)
  target_link_libraries(HuskPlugin PRIVATE HuskInitAll)
  set_target_properties(HuskPlugin PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  list(APPEND installed HuskPlugin)
endif()

set_target_properties(${installed} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${installed} DESTINATION "${CMAKE_INSTALL_BINDIR}")
