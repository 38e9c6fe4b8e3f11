#include "worker/programs/trainer/model.h"

namespace muster::trainer {
namespace {

// Where each matrix starts among the dense weights.
constexpr int64_t kEmbeddingAt = 0;
constexpr int64_t kRouterAt = kEmbeddingAt + kHidden * kContext * (kNoByte + 1);
constexpr int64_t kOutputAt = kRouterAt + kHidden * kExperts;
constexpr int64_t kDenseSize = kOutputAt + kHidden * kVocabulary;
// An expert has a matrix up to its own width, and one back down.
constexpr int64_t kDownAt = kHidden * kExpertHidden;
constexpr int64_t kExpertSize = 2 * kDownAt;

constexpr float kLearningRate = 0.01F;
// The batch is so small that the default would lend little on the CPU, and nothing on a GPU.
constexpr LoanCost kLoanCost = {.inside_host = 32, .between_hosts = 128};

float* Floats(const Tensor& tensor) { return tensor.data<float>(); }

// The weights, or their gradients, for a block of a plan's rows. The spare slots' blocks come last.
float* OfBlock(int64_t block, const Tensor& own, const Tensor& borrowed) {
  return block < own.rows ? Floats(own) + block * kExpertSize
                          : Floats(borrowed) + (block - own.rows) * kExpertSize;
}

Result<Tensor> Allocate(const Group& group, Stream stream, int64_t rows, int64_t cols,
                        DType dtype) {
  Tensor tensor = {nullptr, dtype, rows, cols};
  if (tensor.size() == 0) return tensor;
  MUSTER_ASSIGN_OR_RETURN(tensor.buffer,
                          group.allocator().Allocate(tensor.size() * SizeOf(dtype), stream));
  return tensor;
}

Result<Model::Parameters> NewParameters(Engine& engine, const Group& holders, int64_t rows,
                                        int64_t cols, float gradient_scale) {
  Model::Parameters parameters = {holders, gradient_scale};
  for (Tensor* tensor :
       {&parameters.weights, &parameters.gradients, &parameters.means, &parameters.squares}) {
    MUSTER_ASSIGN_OR_RETURN(*tensor,
                            Allocate(holders, engine.stream(), rows, cols, DType::kFloat32));
    MUSTER_RETURN_IF_ERROR(engine.Run(tensor->size(), Zero{Floats(*tensor)}));
  }
  return parameters;
}

}  // namespace

// What the backward pass needs of the forward pass.
struct Model::Activations {
  const int32_t* contexts() const { return batch.data<int32_t>(); }
  const int32_t* targets() const { return contexts() + x.rows * kContext; }
  const int32_t* mask() const { return targets() + x.rows; }
  const Tensor& borrowed() const { return dispatched.borrowed[0]; }

  Tensor batch;
  Tensor x;
  Tensor router_probabilities;
  Tensor expert_ids;
  Dispatched dispatched;
  Tensor expert_hidden;
  Tensor expert_outputs;
  Tensor y;
  Tensor probabilities;
};

Result<Model> Model::Create(Session& session, Engine& engine, int spare_experts) {
  MUSTER_ASSIGN_OR_RETURN(const Group data_group, session.GetGroup(kGroups[0]));
  MUSTER_ASSIGN_OR_RETURN(const Group expert_group, session.GetGroup(kGroups[1]));
  MUSTER_ASSIGN_OR_RETURN(const Group expert_replicas, session.GetGroup(kGroups[2]));
  const int ep = expert_group.size();
  if (spare_experts > 0 && ep == 1) {
    return Status(StatusCode::kInvalidArgument, "--spare-experts needs an --ep of 2 or more");
  }
  // Experts that the router never picks make the count divisible by any ep.
  const int per_rank = static_cast<int>((kExperts + ep - 1) / ep);
  MUSTER_ASSIGN_OR_RETURN(ExpertParallel routing,
                          ExpertParallel::Create(expert_group, {.num_experts = per_rank * ep,
                                                                .name = "moe",
                                                                .handles_etp = true,
                                                                .spare_experts = spare_experts,
                                                                .loan_cost = kLoanCost}));

  MUSTER_ASSIGN_OR_RETURN(Parameters dense, NewParameters(engine, data_group, kDenseSize, 1, 1));
  // Every tp rank sends the experts the same tokens, so between them they see each token tp times.
  const float share = 1.0F / static_cast<float>(session.GetTensorParallelWorldSize());
  MUSTER_ASSIGN_OR_RETURN(Parameters experts,
                          NewParameters(engine, expert_replicas, per_rank, kExpertSize, share));
  Model model(engine, std::move(routing), std::move(dense), std::move(experts));
  MUSTER_RETURN_IF_ERROR(model.Initialize());
  return model;
}

Status Model::Initialize() {
  float* dense = Floats(dense_.weights);
  MUSTER_RETURN_IF_ERROR(engine_->Run(kOutputAt, trainer::Initialize{dense, 0, 0.5F}));
  MUSTER_RETURN_IF_ERROR(engine_->Run(kDenseSize - kOutputAt,
                                      trainer::Initialize{dense + kOutputAt, kOutputAt, 0.05F}));
  const int64_t first_id = kDenseSize + routing_.first_local_expert() * kExpertSize;
  return engine_->Run(experts_.weights.size(),
                      trainer::Initialize{Floats(experts_.weights), first_id, 0.2F});
}

Result<Tensor> Model::ComputeGradients(const Batch& batch) {
  Activations kept;
  MUSTER_ASSIGN_OR_RETURN(const Loss loss, Forward(batch, kept));
  MUSTER_RETURN_IF_ERROR(Backward(loss, kept));
  for (const Parameters* each : {&dense_, &experts_}) {
    MUSTER_RETURN_IF_ERROR(
        each->holders.AllReduce(Floats(each->gradients), each->gradients.size(), call()));
  }
  return loss.value();
}

Status Model::Update() {
  const auto updates = static_cast<float>(++num_updates_);
  const float rate = kLearningRate * std::sqrt(1 - std::pow(AdamStep::kSquareDecay, updates)) /
                     (1 - std::pow(AdamStep::kMeanDecay, updates));
  for (const Parameters* each : {&dense_, &experts_}) {
    MUSTER_RETURN_IF_ERROR(
        engine_->Run(each->weights.size(),
                     AdamStep{Floats(each->weights), Floats(each->gradients), Floats(each->means),
                              Floats(each->squares), each->gradient_scale, rate}));
  }
  return {};
}

Result<Loss> Model::Forward(const Batch& batch, Activations& kept) const {
  const int64_t tokens = batch.num_tokens();
  const float* weights = Floats(dense_.weights);
  std::vector<int32_t> packed = batch.contexts;
  packed.insert(packed.end(), batch.targets.begin(), batch.targets.end());
  packed.insert(packed.end(), batch.mask.begin(), batch.mask.end());
  MUSTER_ASSIGN_OR_RETURN(kept.batch, NewTensor(std::ssize(packed), 1, DType::kInt32));
  MUSTER_RETURN_IF_ERROR(engine_->Upload(packed, kept.batch.data<int32_t>()));

  MUSTER_ASSIGN_OR_RETURN(kept.x, NewTensor(tokens, kHidden));
  MUSTER_RETURN_IF_ERROR(
      engine_->Run(kept.x.size(), Embed{kept.contexts(), weights + kEmbeddingAt, Floats(kept.x)}));

  MUSTER_ASSIGN_OR_RETURN(kept.router_probabilities, NewTensor(tokens, kExperts));
  MUSTER_ASSIGN_OR_RETURN(kept.expert_ids, NewTensor(tokens, kTopK, DType::kInt32));
  MUSTER_ASSIGN_OR_RETURN(const Tensor expert_weights, NewTensor(tokens, kTopK));
  float* scores = Floats(kept.router_probabilities);
  MUSTER_RETURN_IF_ERROR(
      Linear(Floats(kept.x), tokens, weights + kRouterAt, kHidden, kExperts, scores));
  MUSTER_RETURN_IF_ERROR(engine_->Run(
      tokens, Route{scores, kept.mask(), kept.expert_ids.data<int32_t>(), Floats(expert_weights)}));

  MUSTER_ASSIGN_OR_RETURN(kept.dispatched,
                          routing_.Dispatch(kept.x, kept.expert_ids, expert_weights, call(),
                                            /*lend=*/{experts_.weights}));
  MUSTER_RETURN_IF_ERROR(RunExperts(kept));
  MUSTER_ASSIGN_OR_RETURN(kept.y, routing_.Combine(kept.expert_outputs, kept.dispatched.plan,
                                                   kept.dispatched.weights, call()));
  MUSTER_RETURN_IF_ERROR(engine_->Run(kept.y.size(), AddInto{Floats(kept.y), Floats(kept.x)}));

  MUSTER_ASSIGN_OR_RETURN(kept.probabilities, NewTensor(tokens, kVocabulary));
  MUSTER_ASSIGN_OR_RETURN(const Tensor losses, NewTensor(tokens, 1));
  float* logits = Floats(kept.probabilities);
  MUSTER_RETURN_IF_ERROR(
      Linear(Floats(kept.y), tokens, weights + kOutputAt, kHidden, kVocabulary, logits));
  MUSTER_RETURN_IF_ERROR(
      engine_->Run(tokens, CrossEntropy{logits, kept.targets(), Floats(losses)}));
  return AggregateTokenLosses(dense_.holders, losses, {kept.mask(), DType::kInt32, tokens},
                              {.grad_reduction = GradReduction::kSum}, call());
}

Status Model::Backward(const Loss& loss, Activations& kept) const {
  const int64_t tokens = kept.x.rows;
  const float* weights = Floats(dense_.weights);
  float* gradients = Floats(dense_.gradients);
  const Plan& plan = kept.dispatched.plan;

  MUSTER_ASSIGN_OR_RETURN(const Tensor d_losses, loss.Backward(nullptr, call()));
  MUSTER_ASSIGN_OR_RETURN(const Tensor d_y, NewTensor(tokens, kHidden));
  float* d_logits = Floats(kept.probabilities);
  MUSTER_RETURN_IF_ERROR(engine_->Run(
      kept.probabilities.size(), CrossEntropyBackward{d_logits, kept.targets(), Floats(d_losses)}));
  MUSTER_RETURN_IF_ERROR(LinearBackward(Floats(kept.y), tokens, weights + kOutputAt, kHidden,
                                        kVocabulary, d_logits, gradients + kOutputAt, Floats(d_y)));

  MUSTER_ASSIGN_OR_RETURN(
      const CombineGradients d_combined,
      routing_.CombineBackward(d_y, kept.expert_outputs, plan, kept.dispatched.weights, call()));
  MUSTER_ASSIGN_OR_RETURN(const Tensor d_rows, RunExpertsBackward(kept, d_combined.rows));
  MUSTER_ASSIGN_OR_RETURN(const DispatchGradients d_dispatched,
                          routing_.DispatchBackward(d_rows, plan, d_combined.weights, call()));

  MUSTER_ASSIGN_OR_RETURN(const Tensor d_x, NewTensor(tokens, kHidden));
  float* d_scores = Floats(kept.router_probabilities);
  MUSTER_RETURN_IF_ERROR(engine_->Run(
      tokens,
      RouteBackward{d_scores, kept.expert_ids.data<int32_t>(), Floats(d_dispatched.weights)}));
  MUSTER_RETURN_IF_ERROR(LinearBackward(Floats(kept.x), tokens, weights + kRouterAt, kHidden,
                                        kExperts, d_scores, gradients + kRouterAt, Floats(d_x)));

  // x also feeds the experts, and goes round them.
  MUSTER_RETURN_IF_ERROR(
      engine_->Run(d_x.size(), AddInto{Floats(d_x), Floats(d_dispatched.tokens)}));
  MUSTER_RETURN_IF_ERROR(engine_->Run(d_x.size(), AddInto{Floats(d_x), Floats(d_y)}));
  MUSTER_RETURN_IF_ERROR(engine_->Run(kRouterAt - kEmbeddingAt, Zero{gradients + kEmbeddingAt}));
  return engine_->Run(kContext * kHidden, EmbedBackward{kept.contexts(), tokens, Floats(d_x),
                                                        gradients + kEmbeddingAt});
}

Status Model::RunExperts(Activations& kept) const {
  const Plan& plan = kept.dispatched.plan;
  MUSTER_ASSIGN_OR_RETURN(kept.expert_hidden, NewTensor(plan.num_rows(), kExpertHidden));
  MUSTER_ASSIGN_OR_RETURN(kept.expert_outputs, NewTensor(plan.num_rows(), kHidden));
  for (int64_t first = 0, block = 0; const int64_t rows : plan.rows_per_expert()) {
    const float* weights = OfBlock(block, experts_.weights, kept.borrowed());
    const float* in = Floats(kept.dispatched.rows) + first * kHidden;
    float* hidden = Floats(kept.expert_hidden) + first * kExpertHidden;
    float* out = Floats(kept.expert_outputs) + first * kHidden;
    MUSTER_RETURN_IF_ERROR(Linear(in, rows, weights, kHidden, kExpertHidden, hidden));
    MUSTER_RETURN_IF_ERROR(engine_->Run(rows * kExpertHidden, ZeroWhereNegative{hidden, hidden}));
    MUSTER_RETURN_IF_ERROR(Linear(hidden, rows, weights + kDownAt, kExpertHidden, kHidden, out));
    first += rows;
    ++block;
  }
  return {};
}

Result<Tensor> Model::RunExpertsBackward(const Activations& kept, const Tensor& d_outputs) const {
  const Plan& plan = kept.dispatched.plan;
  MUSTER_ASSIGN_OR_RETURN(const Tensor d_all_hidden, NewTensor(plan.num_rows(), kExpertHidden));
  MUSTER_ASSIGN_OR_RETURN(Tensor d_rows, NewTensor(plan.num_rows(), kHidden));
  MUSTER_ASSIGN_OR_RETURN(const Tensor d_borrowed, NewTensor(kept.borrowed().rows, kExpertSize));
  for (int64_t first = 0, block = 0; const int64_t rows : plan.rows_per_expert()) {
    const float* weights = OfBlock(block, experts_.weights, kept.borrowed());
    float* gradients = OfBlock(block, experts_.gradients, d_borrowed);
    const float* hidden = Floats(kept.expert_hidden) + first * kExpertHidden;
    float* d_hidden = Floats(d_all_hidden) + first * kExpertHidden;
    MUSTER_RETURN_IF_ERROR(LinearBackward(hidden, rows, weights + kDownAt, kExpertHidden, kHidden,
                                          Floats(d_outputs) + first * kHidden, gradients + kDownAt,
                                          d_hidden));
    MUSTER_RETURN_IF_ERROR(engine_->Run(rows * kExpertHidden, ZeroWhereNegative{d_hidden, hidden}));
    MUSTER_RETURN_IF_ERROR(LinearBackward(Floats(kept.dispatched.rows) + first * kHidden, rows,
                                          weights, kHidden, kExpertHidden, d_hidden, gradients,
                                          Floats(d_rows) + first * kHidden));
    first += rows;
    ++block;
  }
  MUSTER_RETURN_IF_ERROR(ReturnGradients(d_borrowed, plan));
  return d_rows;
}

// Each replica has a plan of its own, so this must come before the sum over them.
Status Model::ReturnGradients(const Tensor& d_borrowed, const Plan& plan) const {
  if (plan.num_loans() == 0) return {};
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Tensor> d_lent,
                          routing_.BorrowBackward({d_borrowed}, plan, call()));
  return engine_->Run(d_lent[0].size(), AddInto{Floats(experts_.gradients), Floats(d_lent[0])});
}

Result<Tensor> Model::NewTensor(int64_t rows, int64_t cols, DType dtype) const {
  return Allocate(dense_.holders, engine_->stream(), rows, cols, dtype);
}

Status Model::Linear(const float* in, int64_t rows, const float* weights, int64_t from, int64_t to,
                     float* out) const {
  return engine_->Run(rows * to / MatMul::kStrip, MatMul{in, from, 1, weights, out, to, from});
}

Status Model::LinearBackward(const float* in, int64_t rows, const float* weights, int64_t from,
                             int64_t to, const float* d_out, float* d_weights, float* d_in) const {
  MUSTER_RETURN_IF_ERROR(
      engine_->Run(from * to / MatMul::kStrip, MatMul{in, 1, from, d_out, d_weights, to, rows}));
  MUSTER_ASSIGN_OR_RETURN(const Tensor transposed, NewTensor(to, from));
  MUSTER_RETURN_IF_ERROR(engine_->Run(from * to, Transpose{weights, from, to, Floats(transposed)}));
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the gradient flows the other way.
  return Linear(d_out, rows, Floats(transposed), to, from, d_in);
}

}  // namespace muster::trainer
