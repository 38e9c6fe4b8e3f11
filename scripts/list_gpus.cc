// Prints each GPU's architecture and a description, or says why there is none.
#include <cstdio>

#include <cuda_runtime_api.h>

int main() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
    return 1;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu = {};
    cudaGetDeviceProperties(&gpu, index);
    std::printf("%d%d %s, %d SMs, %zu GiB\n", gpu.major, gpu.minor, gpu.name,
                gpu.multiProcessorCount, gpu.totalGlobalMem >> 30);
  }
  return count > 0 ? 0 : 1;
}
