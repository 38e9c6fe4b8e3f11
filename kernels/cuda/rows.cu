// The kernels that move rows. A warp takes one segment of one token, so that a few long tokens
// still fill the GPU, and its lanes touch adjacent packs.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"

namespace muster::kernels {
namespace {

constexpr int kPacksPerLane = 4;  // Independent loads, which hide each other's latency.
constexpr int kSegmentPacks = kPacksPerLane * kWarpSize;

template <typename P>
__host__ __device__ int64_t SegmentsPerToken(const LinkedTokens& linked) {
  return CeilDiv(linked.hidden / P::kSize, kSegmentPacks);
}

// The calling lane's share of its warp's segment.
template <typename P>
class Segment {
 public:
  __device__ explicit Segment(const LinkedTokens& linked)
      : row_packs_(linked.hidden / P::kSize),
        token_(WarpIndex() / SegmentsPerToken<P>(linked)),
        first_(WarpIndex() % SegmentsPerToken<P>(linked) * kSegmentPacks + Lane()) {}

  __device__ int64_t token() const { return token_; }

  // Packs past the end of the row read as zeros.
  __device__ void Load(const void* base, int64_t row, P (&packs)[kPacksPerLane]) const {
#pragma unroll
    for (int p = 0; p < kPacksPerLane; ++p) {
      packs[p] = column(p) < row_packs_ ? P::Load(base, row * row_packs_ + column(p)) : P();
    }
  }

  __device__ void Store(const P (&packs)[kPacksPerLane], void* base, int64_t row) const {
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

template <typename P>
__global__ void ExpandSegments(ExpandRowsArgs args) {
  const Segment<P> segment(args.linked);
  if (segment.token() >= args.linked.num_tokens) return;
  const Link* links = args.linked.links + segment.token() * args.linked.top_k;
  P packs[kPacksPerLane];
  segment.Load(args.tokens, segment.token(), packs);
  for (int k = 0; k < args.linked.top_k && !links[k].is_none(); ++k) {
    const Link link = links[k];
    segment.Store(packs, link.is_row() ? args.rows : args.wire, link.index());
  }
}

// An fp32 sum of segments, in registers.
template <typename P>
struct SegmentSum {
  __device__ void Add(const Segment<P>& segment, const void* base, int64_t row, float weight) {
    P packs[kPacksPerLane];
    segment.Load(base, row, packs);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += weight * packs[i / P::kSize].Get(i % P::kSize);
  }

  __device__ void AddRounded(const SegmentSum& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += P::Round(other.values[i]);
  }

  __device__ void Store(const Segment<P>& segment, void* base, int64_t row) const {
    P packs[kPacksPerLane];
#pragma unroll
    for (int i = 0; i < kSize; ++i) packs[i / P::kSize].Set(i % P::kSize, values[i]);
    segment.Store(packs, base, row);
  }

  static constexpr int kSize = kPacksPerLane * P::kSize;
  float values[kSize] = {};
};

template <typename P>
__global__ void ReduceSegments(ReduceRowsArgs args) {
  const Segment<P> segment(args.linked);
  if (segment.token() >= args.linked.num_tokens) return;
  const Link* link = args.linked.links + segment.token() * args.linked.top_k;
  const Link* const end = link + args.linked.top_k;

  SegmentSum<P> sum;
  SegmentSum<P> local;
  for (; link != end && link->is_wire(); ++link) sum.Add(segment, args.wire, link->index(), 1);
  for (; link != end && link->is_row(); ++link) {
    const float weight = args.weights != nullptr ? args.weights[link->index()] : 1;
    local.Add(segment, args.rows, link->index(), weight);
  }
  sum.AddRounded(local);
  for (; link != end && link->is_wire(); ++link) sum.Add(segment, args.wire, link->index(), 1);
  sum.Store(segment, args.tokens, segment.token());
}

// A warp for each link, since a dot product needs the whole row.
template <typename P>
__global__ void ExpandWeightedLinks(ExpandWeightedArgs args) {
  const ExpandRowsArgs& gradients = args.gradients;
  const int64_t token = WarpIndex() / gradients.linked.top_k;
  if (token >= gradients.linked.num_tokens) return;
  const Link link = gradients.linked.links[WarpIndex()];
  if (link.is_none()) return;

  const int64_t row_packs = gradients.linked.hidden / P::kSize;
  const float weight = link.is_row() ? args.weights[link.index()] : 1;
  float dot = 0;
  for (int64_t column = Lane(); column < row_packs; column += kWarpSize) {
    P gradient = P::Load(gradients.tokens, token * row_packs + column);
    const int64_t target = link.index() * row_packs + column;
    if (link.is_row()) {
      const P row = P::Load(args.rows, target);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        dot += row.Get(i) * gradient.Get(i);
        gradient.Set(i, weight * gradient.Get(i));
      }
    }
    gradient.Store(link.is_row() ? gradients.rows : gradients.wire, target);
  }
  if (!link.is_row()) return;
  dot = WarpSum(dot);
  if (Lane() == 0) args.weight_gradients[link.index()] = dot;
}

constexpr int kThreadsPerRange = 8 * kBlockThreads;

template <typename P>
__global__ void ZeroRanges(ZeroRowsArgs args) {
  const RowRange range = args.ranges[ThreadIndex() / kThreadsPerRange];
  const int64_t row_packs = args.hidden / P::kSize;
  for (int64_t i = range.begin * row_packs + ThreadIndex() % kThreadsPerRange;
       i < range.end * row_packs; i += kThreadsPerRange) {
    P().Store(args.rows, i);
  }
}

}  // namespace

Status CudaKernels::LoadRowKernels() {
  const auto load = []<typename P>(P) {
    return LoadKernels(ExpandSegments<P>, ReduceSegments<P>, ExpandWeightedLinks<P>, ZeroRanges<P>);
  };
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    MUSTER_RETURN_IF_ERROR(WithWidestPack(dtype, /*hidden=*/kVectorBytes, {}, load));
    MUSTER_RETURN_IF_ERROR(WithWidestPack(dtype, /*hidden=*/1, {}, load));
  }
  return {};
}

Status CudaKernels::ExpandRows(const ExpandRowsArgs& args, Stream stream) const {
  const LinkedTokens& linked = args.linked;
  return WithWidestPack(
      linked.dtype, linked.hidden, {args.tokens, args.rows, args.wire}, [&]<typename P>(P) {
        return LaunchWarps(ExpandSegments<P>, linked.num_tokens * SegmentsPerToken<P>(linked),
                           stream, args);
      });
}

Status CudaKernels::ReduceRows(const ReduceRowsArgs& args, Stream stream) const {
  const LinkedTokens& linked = args.linked;
  return WithWidestPack(
      linked.dtype, linked.hidden, {args.tokens, args.rows, args.wire}, [&]<typename P>(P) {
        return LaunchWarps(ReduceSegments<P>, linked.num_tokens * SegmentsPerToken<P>(linked),
                           stream, args);
      });
}

Status CudaKernels::ExpandWeighted(const ExpandWeightedArgs& args, Stream stream) const {
  const ExpandRowsArgs& gradients = args.gradients;
  const LinkedTokens& linked = gradients.linked;
  return WithWidestPack(
      linked.dtype, linked.hidden, {gradients.tokens, gradients.rows, gradients.wire, args.rows},
      [&]<typename P>(P) {
        return LaunchWarps(ExpandWeightedLinks<P>, linked.num_tokens * linked.top_k, stream, args);
      });
}

Status CudaKernels::ZeroRows(const ZeroRowsArgs& args, Stream stream) const {
  return WithWidestPack(args.dtype, args.hidden, {args.rows}, [&]<typename P>(P) {
    return LaunchThreads(ZeroRanges<P>, int64_t{args.num_ranges} * kThreadsPerRange, stream, args);
  });
}

}  // namespace muster::kernels
