add_library(muster_client STATIC analysis/comparison.cc analysis/expert_placement.cc
  analysis/op_costs.cc analysis/setup_comparison.cc analysis/spare_experts.cc analysis/timeline.cc
  call.cc client.cc launch/launch_shape.cc
  launch/shell_words.cc local_daemon.cc log_reader.cc watch.cc)
target_link_libraries(muster_client PUBLIC muster_breakdown)

file(GLOB dump_sources CONFIGURE_DEPENDS dumps/*.cc)
add_library(muster_dumps STATIC ${dump_sources})
target_link_libraries(muster_dumps PRIVATE muster_state)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cc cli/commands/*.cc)
muster_program(muster ${cli_sources} launch/exec.cc launch/run.cc launch/sidecars.cc launch/signal_relay.cc
  launch/takeover.cc launch/termination.cc)
set_target_properties(muster PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster PRIVATE muster_client muster_dumps)
add_dependencies(muster musterd muster-demo muster-selftest muster-worker)
