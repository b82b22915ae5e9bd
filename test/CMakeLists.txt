if(HUSK_BUILD_COMPILER)
  find_program(HUSK_LIT NAMES lit llvm-lit HINTS "${PROJECT_SOURCE_DIR}/.venv/bin"
    "${LLVM_TOOLS_BINARY_DIR}" REQUIRED)
  if(HUSK_BUILD_RUNTIME AND NOT HUSK_SANITIZE)
    set(python "--param=python=${Python_EXECUTABLE}")
  endif()
  add_test(NAME lit COMMAND "${HUSK_LIT}" --succinct --verbose "${CMAKE_CURRENT_SOURCE_DIR}"
    "--param=build=${PROJECT_BINARY_DIR}" "--param=llvm_tools=${LLVM_TOOLS_BINARY_DIR}" ${python})
endif()

if(HUSK_BUILD_RUNTIME)
  find_package(GTest REQUIRED)
  add_executable(husk-unit-tests
    unit/CUDADriverTest.cpp
    unit/DeviceWorkTest.cpp
    unit/ExecutableTest.cpp
    unit/PackingTest.cpp
    unit/StorageWatchTest.cpp)
  target_include_directories(husk-unit-tests PRIVATE "${PROJECT_SOURCE_DIR}/lib/Runtime")
  target_link_libraries(husk-unit-tests PRIVATE HuskFiles GTest::gtest_main)
  add_test(NAME unit COMMAND husk-unit-tests)

  add_library(HuskReaderFuzzer OBJECT fuzz/ReaderFuzzer.cpp)
  target_include_directories(HuskReaderFuzzer PRIVATE "${PROJECT_SOURCE_DIR}/lib/Runtime")
  target_link_libraries(HuskReaderFuzzer PRIVATE HuskFiles nlohmann_json::nlohmann_json)
  if(HUSK_BUILD_FUZZER)
    add_executable(husk-fuzz-reader)
    target_link_libraries(husk-fuzz-reader PRIVATE HuskReaderFuzzer HuskFiles)
    target_link_options(husk-fuzz-reader PRIVATE -fsanitize=fuzzer)
  endif()
endif()
