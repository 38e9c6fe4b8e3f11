# The worker's side of the page, and what records a job that knows nothing of Muster. It needs no
# device, so a test can build it again under ThreadSanitizer.
add_library(muster_recording OBJECT attach/agent_client.cc attach/attachment.cc
  attach/launch_variables.cc observer/device_times.cc observer/driver_events.cc
  observer/nccl/communicator.cc
  observer/nccl/hooked_call.cc observer/nccl/plugin.cc observer/observer.cc observer/stopwatch.cc
  profiler/op_sequence_table.cc profiler/outside_tools.cc profiler/recorder.cc
  profiler/selection_gate.cc profiler/span_writer.cc profiler/step_counter.cc profiler/timeline.cc)
target_include_directories(muster_recording PUBLIC ../include)
target_link_libraries(muster_recording PUBLIC muster_ipc Threads::Threads)
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NVTX_INCLUDE_DIR)
  target_include_directories(muster_recording SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
  target_compile_definitions(muster_recording PRIVATE MUSTER_HAS_NVTX)
endif()

# The devices, with their memory and their communicators. The kernels' benchmark links this too.
add_library(muster_device STATIC comm/nccl_environment.cc device/device.cc)
target_include_directories(muster_device PUBLIC ../include)
target_link_libraries(muster_device PUBLIC muster_kernels Threads::Threads)
if(MUSTER_CPU)
  find_package(Gloo REQUIRED)
  target_sources(muster_device PRIVATE comm/gloo_communicator.cc device/cpu_device.cc
                 device/host_meeting.cc device/host_pool.cc)
  target_link_libraries(muster_device PRIVATE gloo)
endif()
if(MUSTER_HAS_CUDA)
  target_sources(muster_device PRIVATE comm/nccl_api.cc comm/nccl_communicator.cc comm/release.cc
                 device/cuda_device.cc device/cuda_memory.cc device/cuda_sharing.cc)
  target_link_libraries(muster_device PUBLIC muster_cudart)
endif()

# libmuster lives in other people's processes: no gRPC, Protobuf or Abseil may be linked here.
add_library(libmuster SHARED comm/host_map.cc comm/neighbours.cc comm/ring.cc ep/balancer.cc
  ep/count_exchange.cc ep/crossing.cc ep/expert_parallel.cc ep/layer.cc ep/load_meter.cc
  ep/muster_engine.cc ep/options.cc ep/plan.cc ep/weight_exchange.cc
  loss/loss.cc profiler/op_timer.cc profiler/profiler.cc profiler/step_clock.cc session/call.cc
  session/call_order.cc session/fault_inbox.cc session/group.cc session/kept_memory.cc
  session/load_table.cc session/operation.cc session/overlap.cc session/peer_memory.cc
  session/runtime.cc session/session.cc session/transport.cc snapshot/agreement.cc
  snapshot/host_copy.cc snapshot/slot.cc snapshot/snapshots.cc)
file(GLOB torch_hooks CONFIGURE_DEPENDS observer/torch/*.cc)
target_sources(libmuster PRIVATE ${torch_hooks})
add_library(Muster::muster ALIAS libmuster)
set_target_properties(libmuster PROPERTIES OUTPUT_NAME muster EXPORT_NAME muster
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
target_include_directories(libmuster PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/worker/include>
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/common/include>)
target_compile_features(libmuster PUBLIC cxx_std_20)
target_link_libraries(libmuster PRIVATE muster_device muster_recording)
# NCCL closes its plugin with the last communicator, but the hooks and their thread must stay.
target_link_options(libmuster PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libmuster.map)
if(MUSTER_HAS_CUDA AND NCCL_EP_INCLUDE_DIR)
  target_sources(libmuster PRIVATE ep/nccl_ep/api.cc ep/nccl_ep/ep_group.cc
                 ep/nccl_ep/nccl_ep_engine.cc ep/nccl_ep/requirements.cc)
  target_include_directories(libmuster SYSTEM PRIVATE ${NCCL_EP_INCLUDE_DIR})
else()
  target_sources(libmuster PRIVATE ep/nccl_ep/absent.cc)
endif()

add_subdirectory(observer)
