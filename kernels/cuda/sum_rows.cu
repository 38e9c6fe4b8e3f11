// The row kernels that multiply and add: combine's reduction, and its backward.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/segment.cuh"

namespace muster::kernels {
namespace {

// An fp32 sum of segments, in registers.
template <typename P>
struct SegmentSum {
  __device__ void Add(const P (&packs)[kPacksPerLane], float weight) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += weight * packs[i / P::kSize].Get(i % P::kSize);
  }

  __device__ void Add(const Segment<P>& segment, const void* base, Link link, float weight) {
    P packs[kPacksPerLane];
    segment.Load(base, link.index(), packs);
    Add(packs, weight);
  }

  __device__ void Round(P (&packs)[kPacksPerLane]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) packs[i / P::kSize].Set(i % P::kSize, values[i]);
  }

  static constexpr int kSize = kPacksPerLane * P::kSize;
  float values[kSize] = {};
};

// The local rows are summed first and kept rounded, so that one sum at a time holds registers.
template <typename P>
__global__ void ReduceSegments(ReduceRowsArgs args) {
  const Segment<P> segment(args.linked.hidden / P::kSize);
  const TokenLinks links(args.linked, segment.token());
  if (segment.token() >= args.linked.num_tokens) return;
  if (args.skip_unlinked && links[0].is_none()) return;

  int32_t first_row = 0;
  while (links[first_row].is_wire()) ++first_row;
  int32_t k = first_row;
  SegmentSum<P> local;
  for (; links[k].is_row(); ++k) {
    const Link row = links[k];
    local.Add(segment, args.rows, row, args.weights != nullptr ? args.weights[row.index()] : 1);
  }
  P packs[kPacksPerLane];
  local.Round(packs);

  if (first_row > 0 || links[k].is_wire()) {
    SegmentSum<P> sum;
    for (int32_t lower = 0; lower < first_row; ++lower) {
      sum.Add(segment, args.wire, links[lower], 1);
    }
    sum.Add(packs, 1);
    for (; links[k].is_wire(); ++k) sum.Add(segment, args.wire, links[k], 1);
    sum.Round(packs);
  }
  segment.Store(packs, args.tokens, segment.token());
}

// A dot product spans a row's segments. So each warp leaves its part, for each of its token's
// links, in a workspace of [N, segments, K], and a second kernel adds the parts in order.
template <typename P>
__global__ void ExpandWeightedSegments(ExpandWeightedArgs args) {
  const ExpandRowsArgs& expand = args.gradients;
  const Segment<P> segment(expand.linked.hidden / P::kSize);
  const TokenLinks links(expand.linked, segment.token());
  if (links[0].is_none()) return;
  P gradient[kPacksPerLane];
  segment.Load(expand.tokens, segment.token(), gradient);

  for (int32_t k = 0; !links[k].is_none(); ++k) {
    const Link link = links[k];
    if (link.is_wire()) {
      segment.Store(gradient, expand.wire, link.index());
      continue;
    }
    P packs[kPacksPerLane];
    segment.Load(args.rows, link.index(), packs);
    const float weight = args.weights[link.index()];
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPacksPerLane * P::kSize; ++i) {
      const float value = gradient[i / P::kSize].Get(i % P::kSize);
      dot += value * packs[i / P::kSize].Get(i % P::kSize);
      packs[i / P::kSize].Set(i % P::kSize, weight * value);
    }
    segment.Store(packs, expand.rows, link.index());
    dot = WarpSum(dot);
    if (Lane() == 0) {
      static_cast<float*>(args.workspace)[WarpIndex() * expand.linked.top_k + k] = dot;
    }
  }
}

struct AddDotsArgs {
  ExpandWeightedArgs weighted;
  int64_t num_segments;
};

// A thread for each link.
__global__ void AddDots(AddDotsArgs args) {
  const LinkedTokens& linked = args.weighted.gradients.linked;
  const int64_t token = ThreadIndex() / linked.top_k;
  const auto k = static_cast<int32_t>(ThreadIndex() % linked.top_k);
  const Link link = TokenLinks(linked, token)[k];
  if (!link.is_row()) return;
  const auto* parts = static_cast<const float*>(args.weighted.workspace);
  float dot = 0;
  for (int64_t segment = 0; segment < args.num_segments; ++segment) {
    dot += parts[(token * args.num_segments + segment) * linked.top_k + k];
  }
  args.weighted.weight_gradients[link.index()] = dot;
}

bool IsVector(const LinkedTokens& linked, std::initializer_list<const void*> arrays) {
  return RowsAlign(kVectorBytes, linked.hidden * SizeOf(linked.dtype), arrays);
}

}  // namespace

Status CudaKernels::LoadSumKernels() {
  return ForEveryPack([]<typename P>(P) {
    return LoadKernels(ReduceSegments<P>, ExpandWeightedSegments<P>, AddDots);
  });
}

Status CudaKernels::ReduceRows(const ReduceRowsArgs& args, Stream stream) const {
  const LinkedTokens& linked = args.linked;
  const bool vector = IsVector(linked, {args.tokens, args.rows, args.wire});
  return WithPack(linked.dtype, vector, [&]<typename P>(P) {
    const int64_t num_segments = Segment<P>::PerRow(linked.hidden / P::kSize);
    return LaunchWarps(ReduceSegments<P>, linked.num_tokens * num_segments, stream, args);
  });
}

// Enough for the tail path, which has the most segments.
size_t CudaKernels::DotWorkspaceBytes(const LinkedTokens& linked) const {
  return linked.num_tokens * Segment<Pack<float, 1>>::PerRow(linked.hidden) * linked.top_k *
         sizeof(float);
}

Status CudaKernels::ExpandWeighted(const ExpandWeightedArgs& args, Stream stream) const {
  const auto& [linked, tokens, rows, wire] = args.gradients;
  const int64_t num_tokens = linked.num_tokens;
  const int64_t num_links = num_tokens * linked.top_k;
  const int64_t hidden = linked.hidden;
  return WithPack(
      linked.dtype, IsVector(linked, {tokens, rows, wire, args.rows}), [&]<typename P>(P) {
        const int64_t num_segments = Segment<P>::PerRow(hidden / P::kSize);
        MUSTER_RETURN_IF_ERROR(
            LaunchWarps(ExpandWeightedSegments<P>, num_tokens * num_segments, stream, args));
        return LaunchThreads(AddDots, num_links, stream, AddDotsArgs{args, num_segments});
      });
}

}  // namespace muster::kernels
