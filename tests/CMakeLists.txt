find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS cpp/*/*.cc)
add_executable(ckpt_tests ${sources})
ckpt_enable_unity_build(ckpt_tests)
target_include_directories(ckpt_tests PRIVATE cpp ../tools/bench)
target_compile_options(ckpt_tests PRIVATE -O0)  # Compiling takes longer than running.
target_link_libraries(ckpt_tests PRIVATE
  ckpt ckpt_internal GTest::gtest_main GTest::gmock rapidcheck ${CMAKE_DL_LIBS})

# Only so that clang-tidy knows their flags. They are built by fuzz/CMakeLists.txt.
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.cc)
add_library(fuzzers OBJECT EXCLUDE_FROM_ALL ${fuzzers})
target_link_libraries(fuzzers PRIVATE ckpt ckpt_internal)
# For storage/transfers_test.cc.
target_link_options(ckpt_tests PRIVATE LINKER:--wrap=pread,--wrap=pwrite,--wrap=fsync)

include(GoogleTest)
gtest_discover_tests(ckpt_tests TEST_FILTER -Gpu* PROPERTIES ENVIRONMENT RC_PARAMS=seed=1 TIMEOUT 600)
add_test(NAME SimulatedGpu
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/simgpu/run $<TARGET_FILE:ckpt_tests> --gtest_filter=Gpu*)
# The simulator takes its CUDA headers from the first Python on the path.
cmake_path(GET Python_EXECUTABLE PARENT_PATH python_directory)
set_tests_properties(SimulatedGpu PROPERTIES ENVIRONMENT RC_PARAMS=seed=1
  ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${python_directory})

if(TARGET ckpt::libtorch)
  add_subdirectory(libtorch)
endif()
