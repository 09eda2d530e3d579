# A project of its own, since the whole core is built again with Clang and its sanitizers.
cmake_minimum_required(VERSION 4.4)
project(ckpt_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
  -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
add_subdirectory(../.. core EXCLUDE_FROM_ALL)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES CXX_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY bin)
  target_link_libraries(${name} PRIVATE ckpt ckpt_internal)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer,address,undefined)
endforeach()
