# For a library that `target` loads on first use, because it depends on dozens of others. Defines
# the macro `macro` as the path to pass to dlopen().
function(ckpt_load_at_runtime target name library macro)
  file(REAL_PATH ${library} path)
  string(REGEX REPLACE "(\\.so\\.[0-9]+).*" "\\1" path ${path})
  # auditwheel bundles only linked libraries, so a wheel gets an empty library that links this one.
  if(CKPT_BUNDLE_LIBRARIES)
    file(CONFIGURE OUTPUT empty.cc CONTENT "")
    add_library(ckpt_${name} MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
    target_link_libraries(ckpt_${name} PRIVATE -Wl,--no-as-needed ${library})
    install(TARGETS ckpt_${name} DESTINATION libckpt.libs)
    set(path libckpt_${name}.so)
  endif()
  target_compile_definitions(${target} PRIVATE ${macro}="${path}")
endfunction()
