find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)

add_library(muster_control STATIC connection/certificate.cc connection/channel.cc
  connection/credentials.cc connection/folder_claim.cc connection/git_ignore.cc
  connection/job_folder.cc convert.cc describe.cc ending.cc json.cc flags/completion.cc
  flags/deepspeed_config.cc flags/first_selection.cc flags/flags.cc flags/slips.cc
  launch/host_directory.cc launch/observer_variables.cc launch/open_mpi.cc log.cc
  measurements/balancing.cc measurements/expert_sums.cc
  measurements/output_tails.cc measurements/settings.cc
  os/crypto.cc os/files.cc os/foreign_process.cc os/gpus.cc os/init.cc os/network.cc os/process.cc
  os/signals.cc os/slurm.cc os/signal_probe.cc version.cc)
set_target_properties(muster_control PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster_control
  PUBLIC muster_common muster_services absl::status absl::statusor absl::strings absl::str_format
         absl::synchronization absl::time CLI11::CLI11 nlohmann_json::nlohmann_json
  PRIVATE OpenSSL::Crypto spdlog::spdlog ${CMAKE_DL_LIBS})
set_source_files_properties(version.cc PROPERTIES
                            COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")

# The analysis of steps. It is pure, and the daemon and the CLI both use it.
file(GLOB breakdown_sources CONFIGURE_DEPENDS breakdown/*.cc)
add_library(muster_breakdown STATIC ${breakdown_sources})
set_target_properties(muster_breakdown PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster_breakdown PUBLIC muster_control absl::flat_hash_map
                      absl::flat_hash_set)
