# What the tests and the benchmarks need in place of an agent and a daemon.
add_library(muster_test_support STATIC fake_agent.cc file_store.cc)
target_link_libraries(muster_test_support PUBLIC muster_checks muster_ipc)
