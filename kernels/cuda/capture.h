#pragma once

#include <optional>

#include "kernels/cuda/cuda_status.h"

namespace muster {

// A graph that a stream's work is going into.
struct Capture {
  unsigned long long id;
  cudaGraph_t graph;
};

inline std::optional<Capture> CaptureOf(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  Capture capture = {};
  // It fails for the default stream while another is captured, and the default stream never is.
  if (stream == nullptr ||
      cudaStreamGetCaptureInfo(AsCuda(stream), &status, &capture.id, &capture.graph) !=
          cudaSuccess ||
      status == cudaStreamCaptureStatusNone) {
    return std::nullopt;
  }
  return capture;
}

}  // namespace muster
