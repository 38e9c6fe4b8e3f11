# The installed tree. Its parts find each other by relative paths, so it can be moved. An editable
# Python package takes only `libraries` and `extension`, and the tarball all but `extension`.

install(TARGETS libmuster EXPORT Muster LIBRARY DESTINATION lib COMPONENT libraries
        INCLUDES DESTINATION include)
install(TARGETS nccl-profiler-muster LIBRARY DESTINATION lib COMPONENT libraries)
set_target_properties(nccl-profiler-muster PROPERTIES INSTALL_RPATH $ORIGIN)
if(MUSTER_PYTHON)
  install(TARGETS _core LIBRARY DESTINATION . COMPONENT extension)
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(MusterConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT Muster NAMESPACE Muster:: FILE MusterConfig.cmake DESTINATION lib/cmake/Muster)
install(FILES ${PROJECT_BINARY_DIR}/MusterConfigVersion.cmake DESTINATION lib/cmake/Muster)
install(DIRECTORY common/include/ worker/include/ DESTINATION include)

if(MUSTER_PROGRAMS)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)
  set(workers muster-demo muster-selftest muster-trainer)
  install(TARGETS muster musterd muster-worker DESTINATION bin)
  install(TARGETS ${workers} DESTINATION libexec)
  set_target_properties(${workers} PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/python DESTINATION lib PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY deploy docs DESTINATION share/muster USE_SOURCE_PERMISSIONS)
  install(DIRECTORY proto/muster DESTINATION share/muster/proto)
  install(FILES README.md DESTINATION share/muster)
endif()
