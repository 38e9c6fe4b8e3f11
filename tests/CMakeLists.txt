include(GoogleTest)
add_subdirectory(support)

# Tests are built without optimisation, which halves their build time.
function(muster_test name)
  cmake_parse_arguments(TEST "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${TEST_SOURCES})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${TEST_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

muster_test(common_test
  SOURCES common/histogram_test.cc common/layout_test.cc common/lock_free_test.cc
          common/made_groups_test.cc common/scalar_test.cc common/text_test.cc
  LIBRARIES muster_common)

# One suite, for the CPU and for whichever GPU the build has: simulated or real.
muster_test(library_test
  SOURCES library/dispatch_error_test.cc library/dispatch_test.cc library/failure_test.cc
          library/fp8_test.cc library/harness.cc library/load_test.cc library/loss_test.cc
          library/overlap_test.cc
          library/profiler_test.cc library/scratch_test.cc library/selftest_test.cc
          library/session_test.cc library/static_test.cc library/trainer_test.cc library/trials.cc
  LIBRARIES muster_test_support muster_trainer)
if(MUSTER_CPU)
  find_package(hwy REQUIRED)
  target_sources(library_test PRIVATE library/cpu_test.cc)
  target_link_libraries(library_test PRIVATE hwy::hwy)
  target_compile_definitions(library_test PRIVATE MUSTER_HAS_CPU)
endif()
if(MUSTER_HAS_CUDA)
  target_sources(library_test PRIVATE library/graph_test.cc library/nccl_ep_test.cc
                 library/streams_test.cc)
  if(NCCL_EP_INCLUDE_DIR)
    target_compile_definitions(library_test PRIVATE MUSTER_HAS_NCCL_EP)
  endif()
endif()
if(MUSTER_CUDA STREQUAL "SIMULATED")
  target_sources(library_test PRIVATE library/gpu_cost_test.cc library/gpu_failure_test.cc
                 library/kernel_shape_test.cc)
  target_link_libraries(library_test PRIVATE muster_kernels)
  if(NCCL_EP_INCLUDE_DIR)
    add_dependencies(library_test simulated_nccl_ep)
    target_compile_definitions(library_test PRIVATE CUDA_ROOT="${CUDAToolkit_BIN_DIR}/.."
                               SIMULATED_NCCL_EP_HOME="${PROJECT_BINARY_DIR}/simulated_nccl_ep")
  endif()

  muster_test(simulator_test LIBRARIES muster_common)
  muster_cuda_sources(simulator_test sim/simulator_test.cu)
  muster_test(simulated_nccl_test SOURCES sim/nccl_test.cc LIBRARIES muster_cudart)
endif()

muster_test(nccl_environment_test SOURCES library/nccl_environment_test.cc
            LIBRARIES muster_device muster_test_support)

if(MUSTER_PROGRAMS)
  muster_test(control_test
    SOURCES agent/batcher_test.cc agent/network_test.cc agent/reporter_test.cc
            client/deepspeed_config_test.cc
            client/launch_shape_test.cc server/database_test.cc server/diagnosis_test.cc
            client/expert_placement_test.cc server/expert_loads_test.cc server/guests_test.cc
            server/joining_test.cc server/lifecycle_test.cc server/limits_test.cc
            server/profiling_test.cc server/simulation_test.cc server/spares_test.cc
            server/timings_test.cc server/test_cluster.cc client/comparison_test.cc
    LIBRARIES muster_agent muster_client muster_state)

  # For the end-to-end tests, which pytest runs.
  add_executable(test_worker e2e/test_worker.cc)
  target_link_libraries(test_worker PRIVATE Muster::muster)
  add_library(fake_driver SHARED e2e/fake_driver.cc)
  set_target_properties(fake_driver PROPERTIES PREFIX "" OUTPUT_NAME libcuda SUFFIX .so.1
    CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
  target_include_directories(fake_driver PRIVATE ${PROJECT_SOURCE_DIR})
  add_library(new_backend MODULE e2e/new_backend.cc)
  set_target_properties(new_backend PROPERTIES CXX_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  if(NVTX_INCLUDE_DIR)
    target_include_directories(fake_driver SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
  endif()
endif()

add_subdirectory(plugin)
