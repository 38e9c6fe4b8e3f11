find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)

add_library(muster_control STATIC certificate.cc channel.cc completion.cc convert.cc credentials.cc
            deepspeed_config.cc describe.cc expert_sums.cc first_selection.cc flags.cc gpus.cc
            host_directory.cc init.cc job_folder.cc log.cc network.cc observer_variables.cc process.cc
            random_id.cc slurm.cc version.cc)
set_target_properties(muster_control PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(muster_control
  PUBLIC muster_common muster_services absl::status absl::statusor absl::strings absl::str_format
         absl::synchronization absl::time CLI11::CLI11
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto spdlog::spdlog ${CMAKE_DL_LIBS})
set_source_files_properties(version.cc PROPERTIES
                            COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")
