# A standalone project: cmake -S samples/cpp -B build/sample -DCMAKE_PREFIX_PATH=<ckpt's prefix>
cmake_minimum_required(VERSION 4.4)
project(ckpt_sample LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT TARGET ckpt::libtorch)
  find_package(ckpt REQUIRED COMPONENTS libtorch)
endif()
include(backends.cmake)

add_executable(train train.cc)
target_link_libraries(train PRIVATE ckpt::libtorch c10d_gloo c10d_nccl)

add_executable(buffers buffers.cc)
target_link_libraries(buffers PRIVATE ckpt::ckpt)
