#include "worker/ep/fault_inbox.h"

#include <cstring>

#include "worker/ep/options.h"

namespace muster::internal {
namespace {

using kernels::Arguments;
using kernels::Fault;

std::string DescribeTokens(const Arguments& arguments) {
  return DescribeShape({arguments.hidden, static_cast<int>(arguments.top_k), arguments.dtype});
}

std::string DescribeFirst(const Arguments& arguments, kernels::Flaw flaw) {
  const kernels::FlawedSlots& slots = arguments.flawed[flaw];
  const int64_t top_k = std::max<int64_t>(arguments.top_k, 1);  // An abort leaves garbage.
  return StrCat("expert_ids[", slots.first / top_k, ", ", slots.first % top_k, "] is ", slots.id);
}

Status Read(kernels::FaultFlag& flag) {
  if (std::atomic_ref(flag.raised) == 0) return {};
  return ErrorFor(flag.fault, {flag.layer.text, strnlen(flag.layer.text, sizeof(flag.layer))});
}

}  // namespace

std::string NameDispatch(std::string_view layer, int job_rank) {
  return StrCat("dispatch", layer.empty() ? "" : " of ", layer, " on rank ", job_rank, ": ");
}

Status ErrorFor(const Fault& fault, std::string_view layer) {
  const std::string where = NameDispatch(layer, fault.culprit.job_rank);
  switch (fault.kind) {
    case Fault::kMismatch:
      return InvalidArgument(where, "it has ", DescribeTokens(fault.culprit), ", but rank ",
                             fault.first.job_rank, " has ", DescribeTokens(fault.first));
    case Fault::kRepeatedId:
      return InvalidArgument(where, DescribeFirst(fault.culprit, kernels::kRepeated),
                             ", which that token already has; engine nccl_ep cannot repeat an id");
    case Fault::kBadId:
      return InvalidArgument(where, DescribeFirst(fault.culprit, kernels::kOutOfRange),
                             " but must be from 0 to ", fault.num_experts - 1, ", or -1 to skip");
    default:
      return Error(StatusCode::kResourceExhausted, where, "it was sent ", fault.num_rows,
                   " rows, padding included, but its capacity is ", fault.capacity);
  }
}

FaultInbox::FaultInbox(Buffer memory) : memory_(std::move(memory)) { *flags() = {}; }

Status FaultInbox::Fatal() const { return Read(flags()->fatal); }

Status FaultInbox::Take() {
  const std::lock_guard lock(mutex_);
  Status error = Read(flags()->passing);
  if (!error.ok()) std::atomic_ref(flags()->passing.raised) = 0;
  return error;
}

}  // namespace muster::internal
