file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
add_library(ckpt_libtorch STATIC ${sources})
add_library(ckpt::libtorch ALIAS ckpt_libtorch)
set_target_properties(ckpt_libtorch PROPERTIES EXPORT_NAME libtorch)
target_include_directories(ckpt_libtorch
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  # Only for headers that use no other library: torch brings its own release of fmt.
  PRIVATE ${PROJECT_SOURCE_DIR}/libckpt)
target_compile_options(ckpt_libtorch PRIVATE -Wall -Wextra)
target_link_libraries(ckpt_libtorch PUBLIC ckpt LibTorch::LibTorch)

# Parsing torch's headers takes most of the time, so do it once.
set_target_properties(ckpt_libtorch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
