find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd)

# The state machines and their storage. They own no socket, thread or clock.
add_library(muster_state STATIC
  diagnosis/hang.cc diagnosis/lateness.cc diagnosis/sampler.cc diagnosis/stack_store.cc
  diagnosis/stall_watch.cc diagnosis/verdict.cc diagnosis/wait_graph.cc
  state/event_log.cc state/expert_loads.cc state/host_facts.cc state/job_diagnosis.cc
  state/guests.cc state/job.cc state/job_directives.cc state/job_guests.cc
  state/lifecycle.cc state/made_groups.cc state/profiling.cc state/queries.cc state/rendezvous.cc
  state/report_checks.cc state/roster.cc state/spares.cc state/step_log.cc state/timing_store.cc
  state/timing_sums.cc state/timing_table.cc storage/database.cc)
set_target_properties(muster_state PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster_state PUBLIC muster_control absl::flat_hash_map
                      PRIVATE SQLite::SQLite3 ZLIB::ZLIB)

muster_program(musterd coordinator.cc daemon.cc main.cc presence.cc rpc/access.cc
               rpc/agent_service.cc rpc/job_service.cc rpc/listener.cc rpc/rpc_server.cc)
target_link_libraries(musterd PRIVATE muster_state muster_health_descriptor
                      gRPC::grpc++_reflection OpenSSL::SSL)

# --http. The page's files become string literals.
set(page_files "")
foreach(name charts.js format.js index.html map.js page.css page.js tables.js)
  file(READ http/page/${name} text)
  string(APPEND page_files "{\"/${name}\", R\"page(${text})page\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS http/page/${name})
endforeach()
file(CONFIGURE OUTPUT page/page_files.inc CONTENT "@page_files@" @ONLY)
target_sources(musterd PRIVATE http/guard.cc http/http_server.cc http/metrics.cc http/monitor.cc
               http/site.cc http/views.cc)
target_include_directories(musterd PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page)
target_link_libraries(musterd PRIVATE PkgConfig::MICROHTTPD)
