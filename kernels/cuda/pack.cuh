// The unit in which the row kernels read and write memory.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <muster/status.h>
#include <muster/types.h>

namespace muster::kernels {

inline constexpr size_t kVectorBytes = 16;

// `kCount` adjacent elements: 128 bits, or one element on the tail path.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;

  __device__ static Pack Load(const void* base, int64_t index) {
    Pack pack;
    const Word word = static_cast<const Word*>(base)[index];
    memcpy(static_cast<void*>(&pack), &word, sizeof(word));
    return pack;
  }
  __device__ void Store(void* base, int64_t index) const {
    Word word;
    memcpy(&word, this, sizeof(word));
    static_cast<Word*>(base)[index] = word;
  }

  __device__ static float Round(float value) { return static_cast<float>(static_cast<T>(value)); }
  __device__ float Get(int i) const { return static_cast<float>(elements[i]); }
  __device__ void Set(int i, float value) { elements[i] = static_cast<T>(value); }

  // Going through a built-in type keeps the compiler from splitting the access.
  using Word = std::conditional_t<(kCount > 1), uint4,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  T elements[kCount];
};

// Calls `launch` with the widest Pack that every row of these arrays starts on a multiple of.
template <typename Launch>
Status WithWidestPack(DType dtype, int64_t hidden, std::initializer_list<const void*> arrays,
                      Launch launch) {
  uintptr_t offsets = hidden * SizeOf(dtype);
  for (const void* array : arrays) offsets |= reinterpret_cast<uintptr_t>(array);
  const auto launch_for = [&]<typename T>(T /*element*/) {
    return offsets % kVectorBytes == 0 ? launch(Pack<T, kVectorBytes / sizeof(T)>())
                                       : launch(Pack<T, 1>());
  };
  if (dtype == DType::kBFloat16) return launch_for(__nv_bfloat16());
  if (dtype == DType::kFloat16) return launch_for(__half());
  return launch_for(0.0F);
}

}  // namespace muster::kernels
