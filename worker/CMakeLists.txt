find_package(Gloo REQUIRED)

# What a worker and its agent say to each other.
add_library(muster_ipc STATIC ipc/messages.cc ipc/shared_page.cc ipc/socket.cc)
target_link_libraries(muster_ipc PUBLIC muster_common)

# libmuster lives in other people's processes: no gRPC, Protobuf or Abseil may be linked here.
add_library(libmuster SHARED
  comm/gloo_communicator.cc
  device/cpu_device.cc device/device.cc
  ep/count_exchange.cc ep/expert_parallel.cc ep/transfer.cc
  loss/loss.cc
  profiler/name_table.cc profiler/op_timer.cc profiler/profiler.cc profiler/selection_gate.cc
  profiler/step_clock.cc
  session/agent_client.cc session/group.cc session/operation.cc session/runtime.cc
  session/session.cc)
add_library(Muster::muster ALIAS libmuster)
set_target_properties(libmuster PROPERTIES OUTPUT_NAME muster
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
target_include_directories(libmuster PUBLIC include ${PROJECT_SOURCE_DIR}/common/include)
target_link_libraries(libmuster PRIVATE muster_kernels muster_ipc gloo Threads::Threads)
target_link_options(libmuster PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
if(MUSTER_HAS_CUDA)
  target_sources(libmuster PRIVATE comm/nccl_api.cc comm/nccl_communicator.cc device/cuda_device.cc)
  target_link_libraries(libmuster PRIVATE muster_cudart ${CMAKE_DL_LIBS})
endif()

add_subdirectory(trainer)
