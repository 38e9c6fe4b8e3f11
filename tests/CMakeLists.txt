include(GoogleTest)
add_subdirectory(support)
if(MUSTER_PROGRAMS)
  add_subdirectory(support/programs)
endif()

# Tests are built without optimisation, which halves their build time.
function(muster_test name)
  cmake_parse_arguments(TEST "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${TEST_SOURCES})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${TEST_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS quick)
endfunction()

muster_test(common_test
  SOURCES
    common/histogram_test.cc common/layout_test.cc common/lending_test.cc
    common/made_groups_test.cc common/text_test.cc kernels/scalar_test.cc worker/ipc/lock_free_test.cc
  LIBRARIES muster_common)

# One suite, for the CPU and for whichever GPU the build has: simulated or real.
muster_test(library_test
  SOURCES
    support/ranks/harness.cc support/ranks/trials.cc worker/lib/ep/balance_error_test.cc
    worker/lib/ep/balance_test.cc worker/lib/ep/dispatch_error_test.cc
    worker/lib/ep/dispatch_test.cc worker/lib/ep/fp8_test.cc worker/lib/ep/load_test.cc
    worker/lib/ep/overlap_test.cc worker/lib/ep/scratch_test.cc worker/lib/ep/static_test.cc
    worker/lib/ep/transport_test.cc
    worker/lib/loss/loss_test.cc worker/lib/profiler/profiler_test.cc
    worker/lib/profiler/timeline_test.cc
    worker/lib/session/call_order_test.cc worker/lib/session/failure_test.cc
    worker/lib/session/session_test.cc worker/lib/session/snapshot_test.cc
    worker/programs/selftest_test.cc
    worker/programs/trainer_test.cc
  LIBRARIES muster_test_support muster_trainer)
if(MUSTER_CPU)
  find_package(hwy REQUIRED)
  target_sources(library_test PRIVATE kernels/cpu_test.cc kernels/traffic_test.cc)
  target_link_libraries(library_test PRIVATE hwy::hwy muster_kernels)
  target_compile_definitions(library_test PRIVATE MUSTER_HAS_CPU)
endif()
if(MUSTER_HAS_CUDA)
  target_sources(library_test PRIVATE worker/lib/ep/graph_test.cc worker/lib/ep/nccl_ep_test.cc
                 worker/lib/ep/streams_test.cc)
  if(NCCL_EP_INCLUDE_DIR)
    target_compile_definitions(library_test PRIVATE MUSTER_HAS_NCCL_EP)
  endif()
endif()
if(MUSTER_CUDA STREQUAL "SIMULATED")
  target_sources(library_test PRIVATE worker/lib/session/gpu_cost_test.cc
    worker/lib/session/gpu_failure_test.cc kernels/kernel_shape_test.cc)
  target_link_libraries(library_test PRIVATE muster_kernels)
  if(NCCL_EP_INCLUDE_DIR)
    add_dependencies(library_test simulated_nccl_ep)
    target_compile_definitions(library_test PRIVATE CUDA_ROOT="${CUDAToolkit_BIN_DIR}/.."
                               SIMULATED_NCCL_EP_HOME="${PROJECT_BINARY_DIR}/simulated_nccl_ep")
  endif()

  muster_test(simulator_test LIBRARIES muster_common)
  muster_cuda_sources(simulator_test support/sim/simulator_test.cu)
  muster_test(simulated_nccl_test SOURCES support/sim/nccl_test.cc LIBRARIES muster_cudart)
endif()

# Parts of that suite again, over the transports and the hosts that it does not have by default.
function(repeat_library_test transport ranks_per_host filter)
  set(name library_test.${transport}.${ranks_per_host}_ranks_per_host)
  add_test(NAME ${name} COMMAND library_test --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "MUSTER_TRANSPORT=${transport};MUSTER_TEST_RANKS_PER_HOST=${ranks_per_host}")
endfunction()
if(MUSTER_CUDA STREQUAL "SIMULATED")
  set(mistakes CallOrders.*gpu:Failures.*gpu:GraphOrders.*)
  repeat_library_test(peer 8 ${mistakes}:Graphs.*:Losses.*gpu:Overlap.*gpu:Static.*gpu:Streams.*)
  repeat_library_test(peer 2 ${mistakes})
  repeat_library_test(network 2 ${mistakes})
elseif(MUSTER_CPU AND MUSTER_PROGRAMS)
  set(mistakes CallOrders.*cpu:Failures.*cpu)
  repeat_library_test(network 8 ${mistakes}:Dispatch*cpu:Losses.*cpu:Static.*cpu)
  repeat_library_test(peer 2 ${mistakes})
endif()

muster_test(device_test SOURCES worker/lib/comm/nccl_environment_test.cc
            LIBRARIES muster_device muster_test_support)
if(MUSTER_CPU)
  target_sources(device_test PRIVATE worker/lib/device/host_pool_test.cc)
endif()

if(MUSTER_PROGRAMS)
  file(GLOB_RECURSE control_tests CONFIGURE_DEPENDS client/*.cc control/*.cc server/*.cc
       worker/agent/*.cc)
  muster_test(control_test SOURCES ${control_tests} support/test_cluster.cc
              LIBRARIES muster_agent muster_client muster_state)
endif()

add_subdirectory(worker/lib/observer)
