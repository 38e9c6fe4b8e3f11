find_package(GTest REQUIRED)
find_package(hwy REQUIRED)
include(GoogleTest)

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
          common/scalar_test.cc common/text_test.cc
  LIBRARIES muster_common)

# One suite, for the CPU and for whichever GPU the build has: simulated or real.
muster_test(library_test
  SOURCES library/dispatch_error_test.cc library/dispatch_test.cc library/failure_test.cc
          library/fake_agent.cc library/harness.cc library/loss_test.cc library/profiler_test.cc
          library/reference.cc library/session_test.cc library/trainer_test.cc
  LIBRARIES Muster::muster muster_ipc muster_trainer hwy::hwy)
if(MUSTER_HAS_CUDA)
  target_link_libraries(library_test PRIVATE muster_cudart)
endif()
if(MUSTER_CUDA STREQUAL "SIMULATED")
  target_sources(library_test PRIVATE library/gpu_cost_test.cc)
  muster_cuda_sources(library_test sim/simulator_test.cu)
endif()

if(MUSTER_PROGRAMS)
  muster_test(control_test
    SOURCES agent/batcher_test.cc agent/network_test.cc server/database_test.cc
            server/joining_test.cc server/lifecycle_test.cc server/profiling_test.cc
            server/timings_test.cc server/test_cluster.cc
    LIBRARIES muster_agent muster_state)

  # For the end-to-end tests, which pytest runs.
  add_executable(test_worker e2e/test_worker.cc)
  target_link_libraries(test_worker PRIVATE Muster::muster)
  add_library(fake_driver MODULE e2e/fake_driver.cc)
  set_target_properties(fake_driver PROPERTIES PREFIX "" OUTPUT_NAME libcuda SUFFIX .so.1
    CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
endif()
