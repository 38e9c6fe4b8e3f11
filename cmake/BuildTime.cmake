# What keeps a build from cold short. Include it after every target.

# The presets and the Python package compile these alike. Their batches lie in different build
# folders, so ccache shares an object only if those paths are relative.
foreach(target muster_common muster_ipc muster_recording muster_device libmuster
               muster_test_support common_test)
  if(CCACHE AND TARGET ${target})
    set_target_properties(${target} PROPERTIES
                          CXX_COMPILER_LAUNCHER "${CMAKE_CURRENT_LIST_DIR}/relative.sh;${CCACHE}")
  endif()
endforeach()
