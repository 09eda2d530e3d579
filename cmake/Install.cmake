# Installs the libraries, their headers and the package for find_package(ckpt).
include(CMakePackageConfigHelpers)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/ckpt)

install(TARGETS ckpt EXPORT ckptTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY libckpt/include/ TYPE INCLUDE)
install(EXPORT ckptTargets NAMESPACE ckpt:: DESTINATION ${package})

if(TARGET ckpt_libtorch)
  install(TARGETS ckpt_libtorch EXPORT ckptLibTorchTargets)
  install(DIRECTORY bindings/libtorch/include/ TYPE INCLUDE)
  install(EXPORT ckptLibTorchTargets NAMESPACE ckpt:: DESTINATION ${package})
  install(FILES cmake/FindLibTorch.cmake DESTINATION ${package})
endif()

configure_package_config_file(cmake/ckptConfig.cmake.in ckptConfig.cmake
  INSTALL_DESTINATION ${package})
write_basic_package_version_file(ckptConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ckptConfig.cmake ${PROJECT_BINARY_DIR}/ckptConfigVersion.cmake
  DESTINATION ${package})
