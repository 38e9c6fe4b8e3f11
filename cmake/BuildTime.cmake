# What keeps a build from cold short. Include it after every target.

# The presets and the packages compile most files alike. Their batches and generated code lie in
# different build folders, so ccache shares an object only if those paths are relative.
function(muster_share_objects folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(launcher ${target} CXX_COMPILER_LAUNCHER)
    if(launcher STREQUAL CCACHE)
      set_target_properties(${target} PROPERTIES
                            CXX_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/cmake/relative.sh;${CCACHE}")
    endif()
  endforeach()
  get_directory_property(folders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(inner IN LISTS folders)
    muster_share_objects(${inner})
  endforeach()
endfunction()

if(CCACHE AND CMAKE_GENERATOR STREQUAL "Ninja")
  muster_share_objects(${PROJECT_SOURCE_DIR})
endif()
