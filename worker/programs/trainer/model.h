// A byte-level language model with one mixture-of-experts layer:
//
//   x      = the sum of the embeddings of the last few bytes
//   y      = x + the sum, over the router's top two experts, of probability x expert(x)
//   logits = y x output
#pragma once

#include <array>

#include "worker/programs/trainer/engine.h"

namespace muster::trainer {

class Model {
 public:
  // The groups that it uses.
  static constexpr std::array kGroups = {"dp-cp", "ep", "etp-edp"};

  // Weights, with their gradients and the optimiser's state, and the ranks that share them.
  struct Parameters {
    Group holders;
    float gradient_scale;
    Tensor weights;
    Tensor gradients;
    Tensor means;
    Tensor squares;
  };

  // Collective. The engine must outlive the model.
  static Result<Model> Create(Session& session, Engine& engine, int spare_experts = 0);

  // Returns the global batch's loss, on the device, and leaves its gradients. Collective.
  Result<Tensor> ComputeGradients(const Batch& batch);
  Status Update();

  void set_num_updates(int64_t count) { num_updates_ = count; }
  const Parameters& dense() const { return dense_; }
  const Parameters& experts() const { return experts_; }

 private:
  struct Activations;

  Model(Engine& engine, ExpertParallel routing, Parameters dense, Parameters experts)
      : engine_(&engine),
        routing_(std::move(routing)),
        dense_(std::move(dense)),
        experts_(std::move(experts)) {}

  Status Initialize();
  Result<Loss> Forward(const Batch& batch, Activations& kept) const;
  Status Backward(const Loss& loss, Activations& kept) const;
  Status RunExperts(Activations& kept) const;
  Result<Tensor> RunExpertsBackward(const Activations& kept, const Tensor& d_outputs) const;
  Status ReturnGradients(const Tensor& d_borrowed, const Plan& plan) const;

  CallOptions call() const { return {.stream = engine_->stream()}; }
  Result<Tensor> NewTensor(int64_t rows, int64_t cols, DType dtype = DType::kFloat32) const;
  // out [rows, to] = in [rows, from] x weights [from, to].
  Status Linear(const float* in, int64_t rows, const float* weights, int64_t from, int64_t to,
                float* out) const;
  Status LinearBackward(const float* in, int64_t rows, const float* weights, int64_t from,
                        int64_t to, const float* d_out, float* d_weights, float* d_in) const;

  Engine* engine_;
  ExpertParallel routing_;
  Parameters dense_;
  Parameters experts_;
  int64_t num_updates_ = 0;
};

}  // namespace muster::trainer
