# A user's project without torch. It takes libckpt from CKPT_SOURCE if that is set.
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)  # The oldest standard that the public headers support.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(CKPT_SOURCE)
  add_subdirectory(${CKPT_SOURCE} ckpt)
else()
  find_package(ckpt 0.1 REQUIRED)
endif()
add_executable(buffers ${CMAKE_CURRENT_SOURCE_DIR}/../../../samples/cpp/buffers.cc)
target_link_libraries(buffers PRIVATE ckpt::ckpt)
