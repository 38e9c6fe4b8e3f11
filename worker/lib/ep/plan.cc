#include "worker/lib/ep/plan.h"

namespace muster {

namespace {

const internal::PlanState& StateOf(const Plan& plan) {
  static const internal::PlanState kEmpty;
  return plan.state() != nullptr ? *plan.state() : kEmpty;
}

}  // namespace

int64_t Plan::num_tokens() const { return StateOf(*this).num_tokens; }
int64_t Plan::num_rows() const { return StateOf(*this).num_rows; }
const std::vector<int64_t>& Plan::rows_per_expert() const { return StateOf(*this).rows_per_expert; }
Tensor Plan::device_rows_per_expert() const { return StateOf(*this).device_rows_per_expert; }
Tensor Plan::num_dropped() const { return StateOf(*this).num_dropped; }
const std::vector<int64_t>& Plan::experts() const { return StateOf(*this).experts; }
int64_t Plan::num_loans() const { return std::ssize(StateOf(*this).lending.loans); }
const std::vector<int64_t>& Plan::lent() const { return StateOf(*this).lent; }

namespace internal {
namespace {

Status ZeroEmptyRows(const Operation& op, const PlanState& plan, const Tensor& rows,
                     const Tensor& scales, const Tensor& weights) {
  const auto bytes_of = [](const Tensor& tensor) {
    const auto row_bytes = static_cast<int64_t>(tensor.cols * SizeOf(tensor.dtype));
    return kernels::ZeroRowsArgs::Rows{tensor.data(), tensor.size() > 0 ? row_bytes : 0};
  };
  const auto zero = [&](int32_t first_range, int32_t num_ranges, int64_t max_rows) -> Status {
    if (max_rows == 0) return {};
    return op.kernels().ZeroRows({plan.empty_rows + first_range,
                                  num_ranges,
                                  max_rows,
                                  {bytes_of(rows), bytes_of(scales), bytes_of(weights)}},
                                 op.limited());
  };
  MUSTER_RETURN_IF_ERROR(zero(0, plan.num_blocks(), plan.max_padding));
  return zero(plan.num_blocks(), 1, plan.max_unused);
}

}  // namespace

Result<Dispatched> NewDispatched(const Operation& op, const PlanState& plan) {
  Dispatched out;
  MUSTER_ASSIGN_OR_RETURN(out.rows, op.NewTensor(plan.fp8 ? DType::kFloat8E4M3 : plan.dtype,
                                                 plan.num_rows, plan.hidden));
  MUSTER_ASSIGN_OR_RETURN(out.weights, op.NewTensor(DType::kFloat32, plan.num_rows));
  if (plan.fp8) {
    MUSTER_ASSIGN_OR_RETURN(out.scales, op.NewTensor(DType::kFloat32, plan.num_rows,
                                                     kernels::ScalesPerRow(plan.hidden)));
  }
  MUSTER_RETURN_IF_ERROR(ZeroEmptyRows(op, plan, out.rows, out.scales, out.weights));
  return out;
}

Result<CombineGradients> NewCombineGradients(const Operation& op, const PlanState& plan,
                                             bool weighted) {
  CombineGradients out;
  MUSTER_ASSIGN_OR_RETURN(out.rows, op.NewTensor(plan.dtype, plan.num_rows, plan.hidden));
  if (weighted) {
    MUSTER_ASSIGN_OR_RETURN(out.weights, op.NewTensor(DType::kFloat32, plan.num_rows));
  }
  MUSTER_RETURN_IF_ERROR(ZeroEmptyRows(op, plan, out.rows, {}, out.weights));
  return out;
}

}  // namespace internal
}  // namespace muster
