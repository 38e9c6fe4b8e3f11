if(MUSTER_HAS_CUDA AND NOT MUSTER_CUDA STREQUAL "SIMULATED")
  # For `make gpu-check`.
  add_executable(real_nccl_test real_nccl_test.cc)
  target_compile_options(real_nccl_test PRIVATE -O0)
  target_link_libraries(real_nccl_test PRIVATE muster_test_support muster_device)
  add_dependencies(real_nccl_test nccl-profiler-muster)
  add_test(NAME Plugin.InsideARealNccl COMMAND real_nccl_test $<TARGET_FILE:nccl-profiler-muster>)
  set_tests_properties(Plugin.InsideARealNccl PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(NOT MUSTER_PROGRAMS)
  return()
endif()

add_executable(replayed_job nccl_replay.cc replayed_job.cc)
target_compile_options(replayed_job PRIVATE -O0)
target_link_libraries(replayed_job PRIVATE muster_common Threads::Threads)

# The plugin's own sources again, since ThreadSanitizer must see every access.
get_target_property(recording_sources muster_recording SOURCES)
list(TRANSFORM recording_sources PREPEND ${PROJECT_SOURCE_DIR}/worker/)
add_executable(plugin_test ${recording_sources} nccl_replay.cc plugin_test.cc
               ../support/fake_agent.cc ../support/file_store.cc)
target_include_directories(plugin_test PRIVATE ${PROJECT_SOURCE_DIR}/worker/include)
target_compile_definitions(plugin_test PRIVATE FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
target_compile_options(plugin_test PRIVATE -O0 -g1 -fsanitize=thread)
target_link_options(plugin_test PRIVATE -fsanitize=thread)
target_link_libraries(plugin_test PRIVATE muster_ipc GTest::gmock GTest::gtest_main)
add_dependencies(plugin_test fake_driver)
# Older sanitizers cannot start under the wide address randomisation of newer kernels.
execute_process(COMMAND setarch --addr-no-randomize true RESULT_VARIABLE cannot_fix_addresses
                OUTPUT_QUIET ERROR_QUIET)
if(NOT cannot_fix_addresses)
  set_target_properties(plugin_test PROPERTIES CROSSCOMPILING_EMULATOR "setarch;--addr-no-randomize")
endif()
gtest_discover_tests(plugin_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
