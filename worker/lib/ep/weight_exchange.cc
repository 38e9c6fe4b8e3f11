#include "worker/lib/ep/weight_exchange.h"

#include "common/mix.h"
#include "worker/lib/ep/options.h"

namespace muster::internal {
namespace {

size_t BytesPerExpert(const TensorView& weight) { return weight.cols * SizeOf(weight.dtype); }

Transfer RowOf(const TensorView& weight, int64_t row, int peer) {
  char* data = const_cast<char*>(static_cast<const char*>(weight.data));
  return {peer, data + row * BytesPerExpert(weight), BytesPerExpert(weight)};
}

Status CheckWeight(const std::string& name, const TensorView& view, int64_t rows,
                   std::string_view each) {
  MUSTER_RETURN_IF_ERROR(CheckView(name, view));
  if (view.rows == rows && view.cols <= kMaxLinks) return {};
  return InvalidArgument(name, " is ", Describe(view), " but must have ", Plural(rows, "row"),
                         ", one for each ", each, ", of at most ", kMaxLinks, " elements");
}

}  // namespace

Status CheckOwnWeights(std::string_view name, const ExpertWeights& own, int32_t num_local_experts) {
  for (size_t i = 0; i < own.size(); ++i) {
    MUSTER_RETURN_IF_ERROR(
        CheckWeight(StrCat(name, "[", i, "]"), own[i], num_local_experts, "local expert"));
  }
  return {};
}

Status CheckLentGradients(const ExpertWeights& gradients, const Lending& lending, int32_t rank) {
  const bool is_borrower = std::ranges::count(lending.loans, rank, &Loan::borrower) > 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const std::string name = StrCat("gradients[", i, "]");
    const bool is_left_out = !is_borrower && gradients[i].rows == 0;
    MUSTER_RETURN_IF_ERROR(
        CheckWeight(name, gradients[i], is_left_out ? 0 : lending.spare_experts, "spare slot"));
    if (!IsFloat(gradients[i].dtype)) {
      return InvalidArgument(name, " is ", Describe(gradients[i]),
                             " but must be bf16, fp16 or fp32");
    }
  }
  return {};
}

kernels::WeightShapes ShapesOf(const ExpertWeights& weights) {
  kernels::WeightShapes shapes = {};
  std::string text;
  for (const TensorView& weight : weights) {
    shapes.digest = Mix(Mix(shapes.digest, static_cast<uint64_t>(weight.dtype)), weight.cols);
    text += StrCat(text.empty() ? "" : ", ", weight.cols, " ", NameOf(weight.dtype));
  }
  text.copy(shapes.text, sizeof(shapes.text) - 1);
  return shapes;
}

Result<WeightExchange> WeightExchange::Out(const Operation& op, const Lending& lending,
                                           const ExpertWeights& own) {
  WeightExchange exchange(op);
  if (own.empty()) return exchange;
  std::vector<End> lent;
  for (const Loan& loan : lending.MadeBy(op.spec().rank)) {
    lent.push_back({loan.borrower, loan.expert % lending.share});
  }
  const std::vector<End> borrowed = exchange.BorrowersEnds(lending);
  for (const TensorView& weight : own) {
    MUSTER_ASSIGN_OR_RETURN(const Tensor copies,
                            op.NewTensor(weight.dtype, lending.spare_experts, weight.cols));
    const size_t used = borrowed.size() * BytesPerExpert(weight);
    if (const size_t unused = copies.rows * BytesPerExpert(weight) - used; unused > 0) {
      MUSTER_RETURN_IF_ERROR(op.Fill(copies.data<char>() + used, 0, unused));
    }
    exchange.arrivals_.push_back(copies);
  }
  MUSTER_RETURN_IF_ERROR(exchange.List(own, lent, borrowed));
  return exchange;
}

Result<WeightExchange> WeightExchange::Home(const Operation& op, const Lending& lending,
                                            const ExpertWeights& gradients) {
  WeightExchange exchange(op);
  exchange.returning_ = &lending;
  std::vector<End> lent;
  for (const Loan& loan : lending.MadeBy(op.spec().rank)) {
    lent.push_back({loan.borrower, std::ssize(lent)});
  }
  for (const TensorView& gradient : gradients) {
    MUSTER_ASSIGN_OR_RETURN(Buffer memory, op.NewBuffer(lent.size() * BytesPerExpert(gradient)));
    exchange.arrivals_.push_back(
        {std::move(memory), gradient.dtype, std::ssize(lent), gradient.cols});
  }
  MUSTER_RETURN_IF_ERROR(exchange.List(gradients, exchange.BorrowersEnds(lending), lent));
  return exchange;
}

std::vector<WeightExchange::End> WeightExchange::BorrowersEnds(const Lending& lending) const {
  std::vector<End> ends;
  for (const Loan& loan : lending.loans) {
    if (loan.borrower == op_->spec().rank) ends.push_back({loan.expert / lending.share, loan.slot});
  }
  return ends;
}

// Both ends of a loan list it in the plan's order: a mark if NCCL needs one, and then its weights.
Status WeightExchange::List(const ExpertWeights& from, std::span<const End> sent,
                            std::span<const End> received) {
  if (op_->needs_marks() && !(sent.empty() && received.empty())) {
    num_marks_ = 1 + std::ssize(received);
    MUSTER_ASSIGN_OR_RETURN(marks_, op_->NewArray<kernels::CallMark>(num_marks_));
    MUSTER_RETURN_IF_ERROR(
        op_->ForEach(num_marks_, kernels::StampLoans{op_->proof().own, marks_.get()}));
  }
  const auto list = [&](std::vector<Transfer>& messages, const End& end, const auto& weights,
                        int64_t mark) {
    if (num_marks_ > 0) messages.push_back({end.peer, marks_.get() + mark, sizeof(*marks_)});
    for (const TensorView weight : weights) {
      if (weight.cols > 0) messages.push_back(RowOf(weight, end.row, end.peer));
    }
  };
  for (const End& end : sent) list(messages_.sends, end, from, 0);
  for (int64_t i = 0; i < std::ssize(received); ++i) {
    list(messages_.receives, received[i], arrivals_, 1 + i);
  }
  for (const TensorView& weight : from) bytes_sent_ += sent.size() * BytesPerExpert(weight);
  return {};
}

Status WeightExchange::AddUpReturns() {
  for (Tensor& returned : arrivals_) {
    const int64_t num_experts = returned.rows > 0 ? returning_->share : 0;
    MUSTER_ASSIGN_OR_RETURN(Tensor sums,
                            op_->NewTensor(returned.dtype, num_experts, returned.cols));
    const kernels::LinkedTokens linked = {returning_->returns, num_experts,
                                          returning_->most_borrowers, sums.cols, sums.dtype};
    if (sums.size() > 0) {
      MUSTER_RETURN_IF_ERROR(op_->kernels().ReduceRows(
          {linked, returned.data(), nullptr, {}, kernels::TokenData::In(sums.data())},
          op_->limited()));
    }
    returned = std::move(sums);
  }
  return {};
}

Result<std::vector<Tensor>> WeightExchange::Close() {
  if (num_marks_ > 1) {
    MUSTER_RETURN_IF_ERROR(
        op_->ForEach(1, kernels::CheckLoans{op_->proof(), marks_.get(), num_marks_}));
  }
  if (returning_ != nullptr) MUSTER_RETURN_IF_ERROR(AddUpReturns());
  // Only what has come from a peer is in doubt.
  for (size_t first = 0; num_marks_ > 1 && first < arrivals_.size(); first += 3) {
    std::array<Tensor, 3> outputs;
    std::copy_n(&arrivals_[first], std::min(outputs.size(), arrivals_.size() - first),
                outputs.begin());
    MUSTER_RETURN_IF_ERROR(op_->Prove(outputs));
  }
  return std::move(arrivals_);
}

}  // namespace muster::internal
