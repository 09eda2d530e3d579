find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
ckpt_enable_unity_build(_core)
target_link_libraries(_core PRIVATE ckpt ckpt_internal)
install(TARGETS _core LIBRARY DESTINATION libckpt)
