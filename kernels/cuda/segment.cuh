// How the row kernels divide their work. A warp takes one segment of one token, so that a few long
// tokens still fill the GPU, and it reads that segment once for all of the token's links.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"
#include "kernels/rows.h"

namespace muster::kernels {

inline constexpr int kPacksPerLane = 4;  // Independent loads, which hide each other's latency.

// A token's links, up to the first that leads nowhere.
class TokenLinks {
 public:
  __device__ TokenLinks(const LinkedTokens& linked, int64_t token)
      : first_(linked.links + token * linked.top_k),
        size_(token < linked.num_tokens ? linked.top_k : 0) {}

  // Link::None() past the end, and for a warp that is past the last token.
  __device__ Link operator[](int32_t k) const { return k < size_ ? first_[k] : Link::None(); }

 private:
  const Link* first_;
  int32_t size_;
};

// The calling lane's share of its warp's segment. Adjacent lanes have adjacent packs.
template <typename P>
class Segment {
 public:
  using Packs = P[kPacksPerLane];

  __host__ __device__ static int64_t PerRow(int64_t row_packs) {
    return CeilDiv(row_packs, kPacksPerLane * kWarpSize);
  }

  __device__ explicit Segment(int64_t row_packs)
      : row_packs_(row_packs),
        token_(WarpIndex() / PerRow(row_packs)),
        first_(WarpIndex() % PerRow(row_packs) * kPacksPerLane * kWarpSize + Lane()) {}

  __device__ int64_t token() const { return token_; }

  // Packs past the end of the row read as zeros.
  __device__ void Load(const void* base, int64_t row, Packs& packs) const {
#pragma unroll
    for (int p = 0; p < kPacksPerLane; ++p) {
      packs[p] = column(p) < row_packs_ ? P::Load(base, row * row_packs_ + column(p)) : P();
    }
  }

  __device__ void Store(const Packs& packs, void* base, int64_t row) const {
#pragma unroll
    for (int p = 0; p < kPacksPerLane; ++p) {
      if (column(p) < row_packs_) packs[p].Store(base, row * row_packs_ + column(p));
    }
  }

 private:
  __device__ int64_t column(int p) const { return first_ + int64_t{p} * kWarpSize; }

  int64_t row_packs_;
  int64_t token_;
  int64_t first_;
};

}  // namespace muster::kernels
