find_package(Boost CONFIG REQUIRED COMPONENTS context)

# One library stands in for the CUDA runtime and for NCCL. It has NCCL's name, so that libmuster
# finds it as it would find a copy that PyTorch had loaded.
add_library(simulated_gpu SHARED cuda_runtime.cc machine.cc memory.cc nccl.cc threads.cc)
set_target_properties(simulated_gpu PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      CXX_VISIBILITY_PRESET default)
target_include_directories(simulated_gpu PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(simulated_gpu SYSTEM PUBLIC
                           ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_compile_definitions(simulated_gpu INTERFACE MUSTER_SIMULATED_GPU)
target_link_libraries(simulated_gpu PRIVATE Boost::context Threads::Threads)
# An RPATH, unlike a RUNPATH, wins over a real NCCL on LD_LIBRARY_PATH.
target_link_options(simulated_gpu INTERFACE LINKER:--disable-new-dtags)
