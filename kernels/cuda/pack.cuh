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

inline constexpr int kVectorBytes = 16;

// `kCount` adjacent elements: 128 bits, or one element on the tail path.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;

  // Only for memory that the kernel does not write.
  __device__ static Pack Load(const void* base, int64_t index) {
    Pack pack;
    const Word word = __ldg(static_cast<const Word*>(base) + index);
    memcpy(static_cast<void*>(&pack), &word, sizeof(word));
    return pack;
  }
  __device__ void Store(void* base, int64_t index) const {
    Word word;
    memcpy(&word, this, sizeof(word));
    static_cast<Word*>(base)[index] = word;
  }

  __device__ float Get(int i) const { return static_cast<float>(elements[i]); }
  __device__ void Set(int i, float value) { elements[i] = static_cast<T>(value); }

  // Going through a built-in type keeps the compiler from splitting the access.
  using Word =
      std::conditional_t<(kCount > 1), uint4,
                         std::conditional_t<sizeof(T) == 4, uint32_t,
                                            std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>>;
  T elements[kCount];
};

template <typename T>
using Vector = Pack<T, kVectorBytes / sizeof(T)>;

// Whether every row of these arrays starts on a multiple of `bytes`.
inline bool RowsAlign(size_t bytes, size_t row_bytes, std::initializer_list<const void*> arrays) {
  uintptr_t offsets = row_bytes;
  for (const void* array : arrays) offsets |= reinterpret_cast<uintptr_t>(array);
  return offsets % bytes == 0;
}

// Calls `launch` with a Pack of `dtype`: a vector, or a single element.
template <typename Launch>
Status WithPack(DType dtype, bool vector, Launch launch) {
  const auto launch_for = [&]<typename T>(T /*element*/) {
    return vector ? launch(Vector<T>()) : launch(Pack<T, 1>());
  };
  if (dtype == DType::kBFloat16) return launch_for(__nv_bfloat16());
  if (dtype == DType::kFloat16) return launch_for(__half());
  return launch_for(0.0F);
}

// Calls `visit` with each Pack that WithPack can give.
template <typename Visit>
Status ForEveryPack(Visit visit) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const bool vector : {true, false}) MUSTER_RETURN_IF_ERROR(WithPack(dtype, vector, visit));
  }
  return {};
}

}  // namespace muster::kernels
