// The row kernels that multiply and add: combine's reduction, and its backward.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/segment.cuh"

namespace muster::kernels {
namespace {

// An element of a sum takes a register, and so these segments are shorter than those of a copy.
template <typename P>
using ReducedSegment = Segment<P, 2>;
template <typename P>
using WeightedSegment = Segment<P, 2>;

constexpr int kTermsInFlight = 2;

// An fp32 sum of segments, in registers.
template <typename P>
class SegmentSum {
 public:
  using Packs = typename ReducedSegment<P>::Packs;

  __device__ void Add(const Packs& term, float weight) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values_[i] += weight * term.Get(i);
  }

  // Adds, in order, the rows of `base` that `links[begin]` up to `links[end]` lead to. Null
  // `weights` are ones.
  __device__ void AddLinked(const ReducedSegment<P>& segment, const TokenLinks& links,
                            int32_t begin, int32_t end, const void* base, const float* weights) {
#pragma unroll 1
    for (int32_t k = begin; k < end; k += kTermsInFlight) {
      Packs terms[kTermsInFlight] = {};
      float term_weights[kTermsInFlight] = {};
#pragma unroll
      for (int t = 0; t < kTermsInFlight; ++t) {
        if (k + t >= end) continue;
        const int64_t row = links[k + t].index();
        terms[t] = segment.Load(base, row);
        term_weights[t] = weights != nullptr ? weights[row] : 1;
      }
#pragma unroll
      for (int t = 0; t < kTermsInFlight; ++t) Add(terms[t], term_weights[t]);
    }
  }

  __device__ Packs Rounded() const { return Packs::Of(values_); }

 private:
  static constexpr int kSize = ReducedSegment<P>::kSize;
  float values_[kSize] = {};
};

// The local rows are summed first and kept rounded, so that one sum at a time holds registers.
template <typename P>
__global__ void ReduceSegments(ReduceRowsArgs args) {
  const ReducedSegment<P> segment(args.linked.hidden);
  const TokenLinks links(args.linked, segment.token());
  if (segment.token() >= args.linked.num_tokens) return;
  if (args.skip_unlinked && links[0].is_none()) return;

  // The links lead to lower ranks, then to local rows, and then to higher ranks.
  int32_t rows_begin = 0;
  while (links[rows_begin].is_wire()) ++rows_begin;
  int32_t rows_end = rows_begin;
  while (links[rows_end].is_row()) ++rows_end;
  int32_t end = rows_end;
  while (links[end].is_wire()) ++end;

  SegmentSum<P> local;
  local.AddLinked(segment, links, rows_begin, rows_end, args.rows, args.weights);
  auto rounded = local.Rounded();
  if (rows_begin > 0 || end > rows_end) {
    SegmentSum<P> sum;
    sum.AddLinked(segment, links, 0, rows_begin, args.wire, nullptr);
    sum.Add(rounded, 1);
    sum.AddLinked(segment, links, rows_end, end, args.wire, nullptr);
    rounded = sum.Rounded();
  }
  segment.Store(rounded, args.tokens, segment.token());
}

// A dot product spans a row's segments. So each warp leaves its part, for each of its token's
// links, in a workspace of [N, segments, K], and a second kernel adds the parts in order.
template <typename P>
__global__ void ExpandWeightedSegments(ExpandWeightedArgs args) {
  using Packs = typename WeightedSegment<P>::Packs;
  const ExpandRowsArgs& expand = args.gradients;
  const WeightedSegment<P> segment(expand.linked.hidden);
  const TokenLinks links(expand.linked, segment.token());
  if (links[0].is_none()) return;
  const Packs gradient = segment.Load(expand.tokens, segment.token());

  for (int32_t k = 0; !links[k].is_none(); ++k) {
    const Link link = links[k];
    if (link.is_wire()) {
      segment.Store(gradient, expand.wire, link.index());
      continue;
    }
    const Packs row = segment.Load(args.rows, link.index());
    const float weight = args.weights[link.index()];
    float weighted[WeightedSegment<P>::kSize];
    float dot = 0;
#pragma unroll
    for (int i = 0; i < WeightedSegment<P>::kSize; ++i) {
      weighted[i] = weight * gradient.Get(i);
      dot += gradient.Get(i) * row.Get(i);
    }
    segment.Store(Packs::Of(weighted), expand.rows, link.index());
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

bool IsVector(const ExpandWeightedArgs& args) {
  const auto& [linked, tokens, rows, wire] = args.gradients;
  return IsVector(linked, {tokens, rows, wire, args.rows});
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
    const int64_t num_segments = ReducedSegment<P>::PerRow(linked.hidden);
    return LaunchWarps(ReduceSegments<P>, linked.num_tokens * num_segments, stream, args);
  });
}

size_t CudaKernels::DotWorkspaceBytes(const ExpandWeightedArgs& args) const {
  const LinkedTokens& linked = args.gradients.linked;
  return WithPack(linked.dtype, IsVector(args), [&]<typename P>(P) {
    const int64_t num_segments = WeightedSegment<P>::PerRow(linked.hidden);
    return linked.num_tokens * num_segments * linked.top_k * sizeof(float);
  });
}

Status CudaKernels::ExpandWeighted(const ExpandWeightedArgs& args, Stream stream) const {
  const LinkedTokens& linked = args.gradients.linked;
  return WithPack(linked.dtype, IsVector(args), [&]<typename P>(P) {
    const int64_t num_segments = WeightedSegment<P>::PerRow(linked.hidden);
    MUSTER_RETURN_IF_ERROR(
        LaunchWarps(ExpandWeightedSegments<P>, linked.num_tokens * num_segments, stream, args));
    return LaunchThreads(AddDots, linked.num_tokens * linked.top_k, stream,
                         AddDotsArgs{args, num_segments});
  });
}

}  // namespace muster::kernels
