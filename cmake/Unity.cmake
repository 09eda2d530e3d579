# With CKPT_UNITY_BUILD, compiles each directory of a target's sources as one translation unit.
# Parsing headers takes most of the compiler's and clang-tidy's time, and this does it once per
# directory. File-local names must therefore differ within a directory.
function(ckpt_enable_unity_build target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${CKPT_UNITY_BUILD} UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(GET directory FILENAME group)
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
  endforeach()
endfunction()
