find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(pugixml REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)
find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h REQUIRED)
find_program(FLATC flatc REQUIRED)
# zlib inflates incrementally and combines CRCs; libdeflate computes CRCs several times as fast.
find_path(LIBDEFLATE_INCLUDE_DIR libdeflate.h REQUIRED)
find_library(LIBDEFLATE_LIBRARY deflate REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

set(generated_directory ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(GLOB_RECURSE schemas CONFIGURE_DEPENDS *.fbs)
list(TRANSFORM schemas REPLACE ".*/(.*)\\.fbs" "${generated_directory}/\\1_generated.h"
  OUTPUT_VARIABLE generated_headers)
add_custom_command(OUTPUT ${generated_headers}
  COMMAND ${FLATC} --cpp -o ${generated_directory} ${schemas} DEPENDS ${schemas})
add_custom_target(ckpt_schemas DEPENDS ${generated_headers})

# The private headers and dependencies, for the core and for this repository's tools and tests.
add_library(ckpt_internal INTERFACE)
add_dependencies(ckpt_internal ckpt_schemas)
target_include_directories(ckpt_internal INTERFACE . include)
target_include_directories(ckpt_internal SYSTEM INTERFACE ${generated_directory} ${ASIO_INCLUDE_DIR}
  ${FLATBUFFERS_INCLUDE_DIR} ${LIBDEFLATE_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(ckpt_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json PkgConfig::zstd
  pugixml::pugixml ZLIB::ZLIB ${LIBDEFLATE_LIBRARY} ${XXHASH_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(ckpt_internal INTERFACE -Wall -Wextra)

# One target per layer, lowest first. scripts/check-includes reads this list.
set(layers base tensor codec state storage device distributed transfer planning formats checkpoint manager doctor)

add_custom_target(ckpt_check_layers)
set(objects)
foreach(layer IN LISTS layers)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cc)
  if(NOT sources)
    continue()
  endif()
  add_library(ckpt_${layer} OBJECT ${sources})
  target_link_libraries(ckpt_${layer} PRIVATE ckpt_internal)
  ckpt_enable_unity_build(ckpt_${layer})
  list(APPEND objects $<TARGET_OBJECTS:ckpt_${layer}>)

  # Fails to link if this layer uses a symbol of a higher one.
  add_library(ckpt_link_${layer} MODULE EXCLUDE_FROM_ALL ${objects})
  target_link_libraries(ckpt_link_${layer} PRIVATE ckpt_internal)
  target_link_options(ckpt_link_${layer} PRIVATE LINKER:--no-undefined)
  add_dependencies(ckpt_check_layers ckpt_link_${layer})
endforeach()

add_library(ckpt STATIC ${objects})
add_library(ckpt::ckpt ALIAS ckpt)
# The public headers keep to C++20, so that nvcc can compile them.
target_compile_features(ckpt PUBLIC cxx_std_20)
target_include_directories(ckpt PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(ckpt PRIVATE ckpt_internal)
if(CKPT_INSTALL)
  include(PrivateLinks)
  ckpt_resolve_private_links(ckpt)
endif()

include(RuntimeLibrary)
pkg_search_module(hdf5 QUIET hdf5-serial hdf5)
find_path(HDF5_INCLUDE_DIR hdf5.h HINTS ${hdf5_INCLUDE_DIRS} REQUIRED)
find_library(HDF5_LIBRARY NAMES hdf5_serial hdf5 NAMES_PER_DIR HINTS ${hdf5_LIBRARY_DIRS} REQUIRED)
target_include_directories(ckpt_formats SYSTEM PRIVATE ${HDF5_INCLUDE_DIR})
ckpt_load_at_runtime(ckpt_formats hdf5 ${HDF5_LIBRARY} CKPT_HDF5)
pkg_check_modules(curl REQUIRED QUIET libcurl>=7.88)
find_library(CURL_LIBRARY curl HINTS ${curl_LIBRARY_DIRS} REQUIRED)
target_include_directories(ckpt_storage SYSTEM PRIVATE ${curl_INCLUDE_DIRS})
ckpt_load_at_runtime(ckpt_storage curl ${CURL_LIBRARY} CKPT_CURL)

target_compile_definitions(ckpt_doctor PRIVATE ASIO_NO_DEPRECATED)

include(CheckSymbolExists)
set(CMAKE_REQUIRED_INCLUDES ${XXHASH_INCLUDE_DIR})
set(CMAKE_REQUIRED_LIBRARIES ${XXHASH_LIBRARY})
check_symbol_exists(XXH3_128bits_dispatch xxh_x86dispatch.h CKPT_XXH_DISPATCH)
if(CKPT_XXH_DISPATCH)
  target_compile_definitions(ckpt_codec PRIVATE CKPT_XXH_DISPATCH)
endif()
