add_library(muster_agent STATIC
  agent.cc agent_loop.cc batcher.cc crew.cc daemon_link.cc environment.cc evidence.cc
  facts.cc guest_agent.cc
  guest_process.cc guests.cc janitor.cc page_reader.cc reporter.cc setup.cc
  worker_page.cc worker_port.cc)
set_target_properties(muster_agent PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster_agent PUBLIC muster_control muster_ipc)

muster_program(muster-worker main.cc)
target_link_libraries(muster-worker PRIVATE muster_agent)
add_dependencies(muster-worker muster-trainer nccl-profiler-muster)
