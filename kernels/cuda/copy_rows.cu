// The row kernels that do no arithmetic, and so see only bytes.
#include <algorithm>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/segment.cuh"

namespace muster::kernels {
namespace {

template <typename P>
using CopiedSegment = Segment<P, 4>;

struct ExpandWordsArgs {
  ExpandRowsArgs expand;
  int64_t row_words;
};

template <typename P>
__global__ void ExpandSegments(ExpandWordsArgs args) {
  const ExpandRowsArgs& expand = args.expand;
  const CopiedSegment<P> segment(args.row_words);
  const TokenLinks links(expand.linked, segment.token());
  if (links[0].is_none()) return;
  const auto packs = segment.Load(expand.tokens, segment.token());
  for (int32_t k = 0; !links[k].is_none(); ++k) {
    const Link link = links[k];
    segment.Store(packs, link.is_row() ? expand.rows : expand.wire, link.index());
  }
}

struct ZeroRangesArgs {
  ZeroRowsArgs zero;
  int32_t range_threads;
};

// `num_threads` threads, of which this is `thread`, zero the bytes from `begin` up to `end`.
__device__ void ZeroBytes(void* data, int64_t begin, int64_t end, int thread, int num_threads) {
  const int64_t body = Min(CeilDiv(begin, kVectorBytes) * kVectorBytes, end);
  const int64_t tail = Max(end / kVectorBytes * kVectorBytes, body);
  for (int64_t i = body / kVectorBytes + thread; i < tail / kVectorBytes; i += num_threads) {
    Vector<uint32_t>().Store(data, i);
  }
  if (begin + thread < body) static_cast<char*>(data)[begin + thread] = 0;
  if (tail + thread < end) static_cast<char*>(data)[tail + thread] = 0;
}

__global__ void ZeroRanges(ZeroRangesArgs args) {
  const RowRange range = args.zero.ranges[ThreadIndex() / args.range_threads];
#pragma unroll
  for (const auto& [data, row_bytes] : args.zero.arrays) {
    ZeroBytes(data, range.begin * row_bytes, range.end * row_bytes,
              static_cast<int>(ThreadIndex() % args.range_threads), args.range_threads);
  }
}

}  // namespace

Status CudaKernels::LoadCopyKernels() {
  return LoadKernels(ExpandSegments<Vector<uint32_t>>, ExpandSegments<Pack<uint32_t, 1>>,
                     ExpandSegments<Pack<uint16_t, 1>>, ExpandSegments<Pack<uint8_t, 1>>,
                     ZeroRanges);
}

Status CudaKernels::ExpandRows(const ExpandRowsArgs& args, Stream stream) const {
  const size_t row_bytes = args.linked.hidden * SizeOf(args.linked.dtype);
  const auto aligned = [&](size_t bytes) {
    return RowsAlign(bytes, row_bytes, {args.tokens, args.rows, args.wire});
  };
  const auto launch = [&]<typename P>(P) {
    const auto row_words = static_cast<int64_t>(row_bytes / sizeof(typename P::Word));
    const int64_t num_warps = args.linked.num_tokens * CopiedSegment<P>::PerRow(row_words);
    return LaunchWarps(ExpandSegments<P>, num_warps, stream, ExpandWordsArgs{args, row_words});
  };
  if (aligned(kVectorBytes)) return launch(Vector<uint32_t>());
  if (aligned(4)) return launch(Pack<uint32_t, 1>());
  return aligned(2) ? launch(Pack<uint16_t, 1>()) : launch(Pack<uint8_t, 1>());
}

// The ranges are on the device, so each gets the blocks that the longest possible would need.
Status CudaKernels::ZeroRows(const ZeroRowsArgs& args, Stream stream) const {
  constexpr int64_t kBlockBytes = 16 * kBlockThreads * kVectorBytes;
  constexpr int64_t kMaxBlocks = 4096;  // About as many as a large GPU runs at once.
  const int64_t blocks =
      std::clamp<int64_t>(args.max_rows * args.arrays[0].row_bytes / kBlockBytes, 1, kMaxBlocks);
  return LaunchBlocks(ZeroRanges, args.num_ranges * blocks, kBlockThreads, stream,
                      ZeroRangesArgs{args, static_cast<int32_t>(blocks * kBlockThreads)});
}

}  // namespace muster::kernels
