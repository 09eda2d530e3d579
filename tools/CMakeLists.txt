find_package(CLI11 2 REQUIRED)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

file(GLOB sources CONFIGURE_DEPENDS ckpt/*.cc)
list(FILTER sources EXCLUDE REGEX "main\\.cc$")
add_library(ckpt_commands STATIC ${sources})
ckpt_compile_by_folder(ckpt_commands)
target_link_libraries(ckpt_commands PUBLIC ckpt ckpt_internal PRIVATE CLI11::CLI11)
target_compile_definitions(ckpt_commands PRIVATE CKPT_VERSION="${PROJECT_VERSION}")

add_executable(ckpt_cli ckpt/main.cc)
set_target_properties(ckpt_cli PROPERTIES OUTPUT_NAME ckpt)
add_executable(ckpt-inspect ckpt/inspect_main.cc)
target_link_libraries(ckpt_cli PRIVATE ckpt_commands)
target_link_libraries(ckpt-inspect PRIVATE ckpt_commands)

if(SKBUILD)
  install(TARGETS ckpt_cli ckpt-inspect DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS ckpt_cli ckpt-inspect)
endif()

if(CKPT_TESTS)
  foreach(program latency machine_limit scale)
    add_executable(${program} bench/${program}.cc)
    target_link_libraries(${program} PRIVATE ckpt ckpt_internal)
  endforeach()
endif()
