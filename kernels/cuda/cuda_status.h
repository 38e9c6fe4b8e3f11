#pragma once

#include <cuda_runtime_api.h>

#include <muster/types.h>

#include "common/errors.h"

namespace muster {

inline cudaStream_t AsCuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

inline Status CudaStatus(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return {};
  return Error(
      error == cudaErrorMemoryAllocation ? StatusCode::kResourceExhausted : StatusCode::kInternal,
      "CUDA could not ", action, ": ", cudaGetErrorString(error));
}

}  // namespace muster
