# Defines the targets c10d_gloo and c10d_nccl, which a program needs to create process groups.

add_library(c10d_gloo INTERFACE)
target_compile_definitions(c10d_gloo INTERFACE USE_C10D_GLOO)
# Gloo is compiled into LibTorch, which does not ship its headers. ProcessGroupGloo.hpp includes
# them for a few declarations.
if(NOT EXISTS ${LibTorch_PREFIX}/include/gloo/context.h)
  set(directory ${CMAKE_CURRENT_BINARY_DIR}/gloo-stubs)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT ${directory}/gloo/${header}.h
      CONTENT "#include \"${CMAKE_CURRENT_LIST_DIR}/gloo_declarations.h\"\n")
  endforeach()
  target_include_directories(c10d_gloo SYSTEM INTERFACE ${directory})
endif()

# Empty unless LibTorch has CUDA, and the headers are in NVIDIA's wheels or in a toolkit.
add_library(c10d_nccl INTERFACE)
file(GLOB hints ${LibTorch_PREFIX}/../nvidia/*/include)
list(APPEND hints $ENV{CUDA_HOME}/include /usr/local/cuda/include)
set(includes)
foreach(header nccl.h cuda_runtime.h crt/host_defines.h)
  string(MAKE_C_IDENTIFIER "directory_of_${header}" directory)
  find_path(${directory} ${header} HINTS ${hints})
  list(APPEND includes ${${directory}})
endforeach()
if(EXISTS ${LibTorch_PREFIX}/lib/libtorch_cuda.so AND NOT includes MATCHES NOTFOUND)
  target_compile_definitions(c10d_nccl INTERFACE USE_C10D_NCCL)
  target_include_directories(c10d_nccl SYSTEM INTERFACE ${includes})
  target_link_libraries(c10d_nccl INTERFACE
    ${LibTorch_PREFIX}/lib/libtorch_cuda.so ${LibTorch_PREFIX}/lib/libc10_cuda.so)
else()
  message(NOTICE "The sample will run on CPUs only. For GPUs it needs a CUDA build of LibTorch, and "
    "CUDA's and NCCL's headers: beside the wheel, pip install 'cuda-toolkit[cudart,crt]'.")
endif()
