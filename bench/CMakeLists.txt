function(muster_benchmark name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

muster_benchmark(kernels_bench muster_device benchmark::benchmark)
target_sources(kernels_bench PRIVATE rank_of_two.cc)
muster_benchmark(profiler_bench muster_test_support benchmark::benchmark)
muster_benchmark(ranks_bench muster_test_support)

add_custom_target(benchmarks DEPENDS kernels_bench profiler_bench ranks_bench)
