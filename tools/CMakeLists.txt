# Where MLIR is linked in, the executables share one copy of it.
if(HUSK_STATIC_MLIR)
  add_library(HuskTools SHARED)
  target_link_options(HuskTools PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  install(TARGETS HuskTools LIBRARY)
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY "${CMAKE_INSTALL_FULL_BINDIR}"
    OUTPUT_VARIABLE libraries)
  set(CMAKE_INSTALL_RPATH "$ORIGIN/${libraries}")
else()
  add_library(HuskTools STATIC)
endif()
target_sources(HuskTools PRIVATE husk-compile/Input.cpp)
target_include_directories(HuskTools PUBLIC .)
target_link_libraries(HuskTools PRIVATE HuskInitAll HuskTargetProgram)

set(installed husk-compile husk-lsp-server husk-opt)
set(entry_points runCompile runLspServer runOpt)
foreach(tool entry_point IN ZIP_LISTS installed entry_points)
  target_sources(HuskTools PRIVATE ${tool}/${tool}.cpp)
  add_executable(${tool} Main.cpp)
  target_compile_definitions(${tool} PRIVATE HUSK_TOOL=${entry_point})
  target_link_libraries(${tool} PRIVATE HuskTools)
endforeach()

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
