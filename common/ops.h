// The names of ops, and their bandwidth formulas.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace muster {

enum class Op {
  kEpDispatch,
  kEpCombine,
  kEpDispatchBackward,
  kEpCombineBackward,
  kEpBorrow,
  kEpBorrowBackward,
  kLossAggregate,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kSend,
  kRecv,
  kBarrier,
  // These are noted for diagnosis, and never timed.
  kInitProcessGroup,
  kNewGroup,
};

// Those that can be timed, indexed by Op.
inline constexpr std::array<std::string_view, 18> kOpNames = {"ep_dispatch",
                                                              "ep_combine",
                                                              "ep_dispatch_backward",
                                                              "ep_combine_backward",
                                                              "ep_borrow",
                                                              "ep_borrow_backward",
                                                              "loss_aggregate",
                                                              "all_reduce",
                                                              "all_gather",
                                                              "reduce_scatter",
                                                              "all_to_all",
                                                              "broadcast",
                                                              "reduce",
                                                              "gather",
                                                              "scatter",
                                                              "send",
                                                              "recv",
                                                              "barrier"};
static_assert(kOpNames.size() == static_cast<size_t>(Op::kBarrier) + 1);

inline constexpr int kNumOps = static_cast<int>(Op::kNewGroup) + 1;

constexpr std::string_view NameOf(Op op) {
  if (op <= Op::kBarrier) return kOpNames[static_cast<int>(op)];
  return op == Op::kInitProcessGroup ? "init_process_group" : "new_group";
}

// The form in which names are compared: lower case, with '_' for what separates the items of a
// list, and with Muster's names for DeepSpeed's and PyTorch's (all_gather_into_tensor, isend).
std::string CanonicalOpName(std::string_view name);

// busbw / algbw as nccl-tests defines it, or nothing for an op that it has no formula for.
std::optional<double> BusBandwidthFactor(std::string_view op, int group_size);

// The one of `known`, which is not empty, that takes the fewest edits to become `name`.
std::string_view NearestName(std::string_view name, std::span<const std::string> known);

}  // namespace muster
