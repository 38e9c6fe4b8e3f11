add_library(muster_kernels STATIC dispatch/split.cc)
set_target_properties(muster_kernels PROPERTIES UNITY_BUILD OFF)  # Highway includes files itself.
target_link_libraries(muster_kernels PUBLIC muster_common)
if(MUSTER_CPU)
  find_package(hwy REQUIRED)
  target_sources(muster_kernels PRIVATE cpu/cpu_kernels.cc cpu/expand_rows.cc cpu/sum_rows.cc)
  target_link_libraries(muster_kernels PRIVATE hwy::hwy)
  target_compile_definitions(muster_kernels INTERFACE MUSTER_HAS_CPU)
endif()
if(MUSTER_HAS_CUDA)
  muster_cuda_sources(muster_kernels cuda/copy_rows.cu cuda/count_routes.cu cuda/for_each.cu
                      cuda/meet.cu cuda/place_bins.cu cuda/quantize_rows.cu
                      cuda/sum_losses.cu cuda/sum_rows.cu)
endif()
