# Finds LibTorch in a prefix or in the torch wheel. Unlike TorchConfig.cmake, it needs no CUDA toolkit
# for a CUDA build.
#
# It takes the first of: the project's own find_package(Torch), LibTorch_ROOT, Torch_DIR,
# CMAKE_PREFIX_PATH, LibTorch_FALLBACK, and the wheel of Python_EXECUTABLE or else of python3.
#
# Defines LibTorch::LibTorch, LibTorch_PREFIX and LibTorch_VERSION.

function(libtorch_locate)
  set(python python3)
  if(Python_EXECUTABLE)
    set(python ${Python_EXECUTABLE})
  endif()
  execute_process(
    COMMAND ${python} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)

  foreach(hint IN LISTS TORCH_INSTALL_PREFIX LibTorch_ROOT Torch_DIR CMAKE_PREFIX_PATH
      from_environment LibTorch_FALLBACK wheel)
    # PyTorch's own instructions name <prefix>/share/cmake.
    string(REGEX REPLACE "/share/cmake(/Torch)?/?$" "" prefix "${hint}")
    set(header ${prefix}/include/torch/csrc/api/include/torch/version.h)
    if(prefix AND EXISTS ${header} AND EXISTS ${prefix}/lib/libtorch.so)
      include(${prefix}/share/cmake/Torch/TorchConfigVersion.cmake)
      set(LibTorch_PREFIX ${prefix} PARENT_SCOPE)
      set(LibTorch_VERSION ${PACKAGE_VERSION} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()
libtorch_locate()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_PREFIX
  VERSION_VAR LibTorch_VERSION HANDLE_VERSION_RANGE
  REASON_FAILURE_MESSAGE "Set LibTorch_ROOT to a LibTorch directory, or install the torch wheel.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    ${LibTorch_PREFIX}/include ${LibTorch_PREFIX}/include/torch/csrc/api/include)
  target_compile_definitions(LibTorch::LibTorch INTERFACE USE_DISTRIBUTED)
  # No symbol is used from libtorch.so, but loading it registers the CUDA backend.
  target_link_libraries(LibTorch::LibTorch INTERFACE
    -Wl,--push-state,--no-as-needed ${LibTorch_PREFIX}/lib/libtorch.so -Wl,--pop-state
    ${LibTorch_PREFIX}/lib/libtorch_cpu.so ${LibTorch_PREFIX}/lib/libc10.so)
endif()
