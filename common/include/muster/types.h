// Element types, devices and streams.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#define MUSTER_EXPORT [[gnu::visibility("default")]]

namespace muster {

// kFloat8E4M3 is the variant with no infinities, PyTorch's float8_e4m3fn.
enum class DType : int32_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kBool, kFloat8E4M3 };

// FP8 rows have one scale for this many elements. A row's last block may be shorter.
inline constexpr int kScaleBlock = 128;

enum class DeviceKind { kCpu, kCuda };

// A cudaStream_t on the GPU, where null is the default stream. The CPU ignores it, and has finished
// its work when a call returns.
using Stream = void*;

// Whether tokens and losses may have this type.
constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

constexpr size_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
    case DType::kBool:
    case DType::kFloat8E4M3:
      break;
  }
  return 1;
}

constexpr std::string_view NameOf(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
    case DType::kFloat32:
      return "fp32";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
    case DType::kFloat8E4M3:
      return "fp8";
    case DType::kBool:
      break;
  }
  return "bool";
}

}  // namespace muster
