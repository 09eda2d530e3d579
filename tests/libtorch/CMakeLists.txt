# test_cpp_package.py builds the sample against the installed package. Here it is only for clang-tidy.
add_subdirectory(${PROJECT_SOURCE_DIR}/samples/cpp sample EXCLUDE_FROM_ALL)

# One translation unit, because parsing torch's headers takes most of the time.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(libtorch_tests ${sources})
set_target_properties(libtorch_tests PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_options(libtorch_tests PRIVATE -O0 -Wall -Wextra)
target_link_libraries(libtorch_tests PRIVATE ckpt::libtorch c10d_gloo GTest::gmock)

# In one process, because loading torch takes longer than any of them.
add_test(NAME LibTorch COMMAND libtorch_tests)
set_tests_properties(LibTorch PROPERTIES TIMEOUT 600)
