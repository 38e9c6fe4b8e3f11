find_package(nlohmann_json REQUIRED)

add_library(muster_client STATIC client.cc exec/launch_shape.cc expert_placement.cc local_daemon.cc)
target_link_libraries(muster_client PUBLIC muster_control)

muster_program(muster cli/answer.cc cli/commands.cc cli/credentials.cc cli/diagnosis.cc
               cli/experts.cc cli/json.cc cli/main.cc
               cli/run.cc cli/selftest.cc cli/table.cc cli/text.cc exec/companions.cc exec/exec.cc
               exec/signal_relay.cc)
target_link_libraries(muster PRIVATE muster_client nlohmann_json::nlohmann_json)
add_dependencies(muster musterd muster-selftest muster-worker)
