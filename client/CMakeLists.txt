find_package(nlohmann_json REQUIRED)

add_library(muster_client STATIC client.cc comparison.cc exec/launch_shape.cc expert_placement.cc
            local_daemon.cc setup_comparison.cc timeline.cc)
target_link_libraries(muster_client PUBLIC muster_control)

muster_program(muster cli/answer.cc cli/commands.cc cli/credentials.cc cli/demo.cc
               cli/diagnosis.cc cli/diff.cc cli/examples.cc cli/experts.cc cli/json.cc cli/main.cc
               cli/run.cc cli/selftest.cc cli/table.cc cli/text.cc cli/trace.cc exec/companions.cc
               exec/exec.cc exec/signal_relay.cc)
set_target_properties(muster PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster PRIVATE muster_client nlohmann_json::nlohmann_json)
add_dependencies(muster musterd muster-demo muster-selftest muster-worker)
