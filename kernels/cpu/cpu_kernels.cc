#include <cstring>
#include <span>

#include "kernels/cpu/rows.h"
#include "kernels/kernels.h"

namespace muster::kernels {
namespace {

class Cpu final : public Kernels {
 public:
  Status ForEach(int64_t count, const IndexKernel& kernel, Stream /*stream*/) const override {
    std::visit(
        [count](const auto function) {
          for (int64_t i = 0; i < count; ++i) function(i);
        },
        kernel);
    return {};
  }

  size_t CountWorkspaceBytes(const Routes& /*routes*/) const override { return 0; }

  Status CountRoutes(const CountRoutesArgs& args, Stream /*stream*/) const override {
    const Routes& routes = args.routes;
    const Placement& placement = routes.placement;
    std::memset(args.counts.data, 0, args.counts.bytes_per_rank);
    CountHeader& header = args.counts.header(0) = args.header;
    int32_t* bins = args.counts.bins(0);
    header.bad_slot = -1;
    for (int32_t slot = 0; slot < routes.num_slots(); ++slot) {
      const int64_t id = routes.ids.AsInt(slot);
      if (placement.IsExpert(id)) {
        args.expert_ordinal[slot] = bins[id]++;
        if (routes.CarrierOf(slot) == slot) {
          args.rank_ordinal[slot] = bins[placement.BinOfRank(placement.OwnerOf(id))]++;
        }
      } else if (id != kSkipSlot && header.bad_slot < 0) {
        header.bad_slot = slot;
        header.bad_id = id;
      }
    }
    return {};
  }

  Status ExpandRows(const ExpandRowsArgs& args, Stream /*stream*/) const override {
    const auto& [links, num_tokens, top_k, hidden, dtype] = args.linked;
    const size_t row_bytes = hidden * SizeOf(dtype);
    for (int64_t token = 0; token < num_tokens; ++token) {
      const char* from = static_cast<const char*>(args.tokens) + token * row_bytes;
      for (const Link link : std::span(links + token * top_k, top_k)) {
        if (link.is_none()) break;
        char* base = static_cast<char*>(link.is_row() ? args.rows : args.wire);
        std::memcpy(base + link.index() * row_bytes, from, row_bytes);
      }
    }
    return {};
  }

  Status ReduceRows(const ReduceRowsArgs& args, Stream /*stream*/) const override {
    cpu::ReduceRows(args);
    return {};
  }

  Status ExpandWeighted(const ExpandWeightedArgs& args, Stream /*stream*/) const override {
    cpu::ExpandWeighted(args);
    return {};
  }

  Status ZeroRows(const ZeroRowsArgs& args, Stream /*stream*/) const override {
    const size_t row_bytes = args.hidden * SizeOf(args.dtype);
    for (const auto [begin, end] : std::span(args.ranges, args.num_ranges)) {
      if (begin == end) continue;
      std::memset(static_cast<char*>(args.rows) + begin * row_bytes, 0, (end - begin) * row_bytes);
    }
    return {};
  }

  Status SumLosses(const SumLossesArgs& args, Stream /*stream*/) const override {
    LossSum total = {0, 0};
    for (int64_t i = 0; i < args.size; ++i) args.AddTo(total, i);
    *args.out = total;
    return {};
  }
};

}  // namespace

const Kernels& CpuKernels() {
  static const Cpu kKernels;
  return kKernels;
}

}  // namespace muster::kernels
