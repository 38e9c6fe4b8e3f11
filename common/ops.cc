#include "common/ops.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/text.h"

namespace muster {
namespace {

constexpr std::pair<std::string_view, Op> kAliases[] = {
    {"allreduce", Op::kAllReduce},
    {"all_reduce_coalesced", Op::kAllReduce},
    {"inference_all_reduce", Op::kAllReduce},
    {"allgather", Op::kAllGather},
    {"allgather_fn", Op::kAllGather},
    {"all_gather_base", Op::kAllGather},
    {"all_gather_coalesced", Op::kAllGather},
    {"all_gather_into_tensor", Op::kAllGather},
    {"all_gather_single", Op::kAllGather},
    {"all_gather_object", Op::kAllGather},
    {"reduce_scatter_base", Op::kReduceScatter},
    {"reducescatter", Op::kReduceScatter},
    {"reduce_scatter_coalesced", Op::kReduceScatter},
    {"reduce_scatter_single", Op::kReduceScatter},
    {"reduce_scatter_fn", Op::kReduceScatter},
    {"reduce_scatter_tensor", Op::kReduceScatter},
    {"alltoall", Op::kAllToAll},
    {"all_to_all_single", Op::kAllToAll},
    {"broadcast_object_list", Op::kBroadcast},
    {"isend", Op::kSend},
    {"irecv", Op::kRecv},
    {"monitored_barrier", Op::kBarrier},
};

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string CanonicalOpName(std::string_view name) {
  std::string lower = ToLower(Trim(name));
  std::ranges::replace_if(lower, [](char c) { return c == ' ' || c == ','; }, '_');
  for (const auto& [alias, op] : kAliases) {
    if (lower == alias) return std::string(NameOf(op));
  }
  return lower;
}

std::optional<double> BusBandwidthFactor(std::string_view op, int group_size) {
  const auto* known = std::ranges::find(kOpNames, CanonicalOpName(op));
  if (known == kOpNames.end() || group_size < 1) return std::nullopt;
  const double remote_share = (group_size - 1.0) / group_size;
  switch (static_cast<Op>(known - kOpNames.begin())) {
    case Op::kAllReduce:
      return 2 * remote_share;
    case Op::kLossAggregate:  // It is one all-gather.
    case Op::kAllGather:
    case Op::kReduceScatter:
    case Op::kAllToAll:
    case Op::kGather:
    case Op::kScatter:
      return remote_share;
    case Op::kBroadcast:
    case Op::kReduce:
    case Op::kSend:
    case Op::kRecv:
      return 1;
    default:
      return std::nullopt;
  }
}

std::string_view NearestName(std::string_view name, std::span<const std::string> known) {
  return *std::ranges::min_element(known, {},
                                   [name](const std::string& k) { return EditDistance(name, k); });
}

}  // namespace muster
