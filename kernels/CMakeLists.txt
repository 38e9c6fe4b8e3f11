find_package(hwy REQUIRED)

add_library(muster_kernels STATIC cpu/cpu_kernels.cc cpu/rows.cc)
target_link_libraries(muster_kernels PUBLIC muster_common PRIVATE hwy::hwy)
if(MUSTER_HAS_CUDA)
  muster_cuda_sources(muster_kernels cuda/count_routes.cu cuda/for_each.cu cuda/rows.cu
                      cuda/sum_losses.cu)
endif()
