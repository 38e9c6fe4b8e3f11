# What a worker and its agent say to each other.
add_library(muster_ipc STATIC ipc/messages.cc ipc/shared_page.cc ipc/socket.cc)
target_link_libraries(muster_ipc PUBLIC muster_common)

# The devices, with their memory and their communicators. The kernels' benchmark links this too.
add_library(muster_device STATIC device/device.cc)
target_include_directories(muster_device PUBLIC include)
target_link_libraries(muster_device PUBLIC muster_kernels Threads::Threads)
if(MUSTER_CPU)
  find_package(Gloo REQUIRED)
  target_sources(muster_device PRIVATE comm/gloo_communicator.cc device/cpu_device.cc
                 device/host_pool.cc)
  target_link_libraries(muster_device PRIVATE gloo)
endif()
if(MUSTER_HAS_CUDA)
  target_sources(muster_device PRIVATE comm/nccl_api.cc comm/nccl_communicator.cc
                 device/cuda_device.cc device/cuda_memory.cc)
  target_link_libraries(muster_device PUBLIC muster_cudart ${CMAKE_DL_LIBS})
endif()

# libmuster lives in other people's processes: no gRPC, Protobuf or Abseil may be linked here.
add_library(libmuster SHARED
  ep/count_exchange.cc ep/expert_parallel.cc ep/fault_inbox.cc ep/layer.cc ep/muster_engine.cc
  ep/options.cc ep/plan.cc ep/wire.cc
  loss/loss.cc
  profiler/op_timer.cc profiler/profiler.cc profiler/selection_gate.cc
  profiler/step_clock.cc
  session/agent_client.cc session/group.cc session/operation.cc session/overlap.cc
  session/runtime.cc session/session.cc)
add_library(Muster::muster ALIAS libmuster)
set_target_properties(libmuster PROPERTIES OUTPUT_NAME muster
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
target_include_directories(libmuster PUBLIC include ${PROJECT_SOURCE_DIR}/common/include)
target_link_libraries(libmuster PRIVATE muster_device muster_ipc)
target_link_options(libmuster PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
if(MUSTER_HAS_CUDA AND NCCL_EP_INCLUDE_DIR)
  target_sources(libmuster PRIVATE ep/nccl_ep/api.cc ep/nccl_ep/ep_group.cc
                 ep/nccl_ep/nccl_ep_engine.cc ep/nccl_ep/requirements.cc)
  target_include_directories(libmuster SYSTEM PRIVATE ${NCCL_EP_INCLUDE_DIR})
else()
  target_sources(libmuster PRIVATE ep/nccl_ep/absent.cc)
endif()

add_subdirectory(selftest)
add_subdirectory(trainer)
