# The reference, and the checks against it. The tests and the benchmarks use them too.
add_library(muster_checks STATIC checks.cc problem.cc reference.cc survey.cc trial.cc whole_layer.cc
            workbench.cc)
target_link_libraries(muster_checks PUBLIC Muster::muster muster_common)
if(MUSTER_HAS_CUDA)
  target_link_libraries(muster_checks PUBLIC muster_cudart)
endif()

if(MUSTER_PROGRAMS OR MUSTER_CUDA STREQUAL "SIMULATED")
  find_package(nlohmann_json REQUIRED)
  add_executable(muster-selftest main.cc report.cc)
  target_link_libraries(muster-selftest PRIVATE muster_checks nlohmann_json::nlohmann_json)
  set_target_properties(muster-selftest PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
endif()
