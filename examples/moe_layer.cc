// One expert layer and its loss, forward and backward, on the CPU:
//
//   muster run -n 2 --ep 2 --device cpu -- build/examples/moe_layer
//
// Rank 0 has two tokens and the other ranks have none. Expert e multiplies its rows by e + 1.
#include <cstdio>

#include <muster/muster.h>

namespace {

using muster::DType;

// The experts' forward pass, and also their backward pass.
void ApplyExperts(const muster::ExpertParallel& experts, const muster::Plan& plan, float* rows) {
  for (int expert = experts.first_local_expert(); const int64_t count : plan.rows_per_expert()) {
    ++expert;
    for (int64_t i = 0; i < count; ++i) *rows++ *= static_cast<float>(expert);
  }
}

muster::Status Run() {
  MUSTER_ASSIGN_OR_RETURN(auto session, muster::Session::Init({.groups = {"ep", "dp-cp"}}));
  if (session.device() != muster::DeviceKind::kCpu) {
    return {muster::StatusCode::kFailedPrecondition, "this example needs --device cpu"};
  }
  MUSTER_ASSIGN_OR_RETURN(const auto ep, session.GetGroup("ep"));
  MUSTER_ASSIGN_OR_RETURN(const auto data, session.GetGroup("dp-cp"));
  MUSTER_ASSIGN_OR_RETURN(const auto experts,
                          muster::ExpertParallel::Create(ep, {.num_experts = 4}));

  const int64_t tokens = session.rank() == 0 ? 2 : 0;
  const float x[] = {1, 2};                  // [T, H = 1]
  const int32_t ids[] = {0, 3, 2, -1};       // [T, K = 2]
  const float weights[] = {0.5, 0.5, 1, 0};  // [T, K]
  const bool valid[] = {true, true};

  MUSTER_ASSIGN_OR_RETURN(const auto sent, experts.Dispatch({x, DType::kFloat32, tokens, 1},
                                                            {ids, DType::kInt32, tokens, 2},
                                                            {weights, DType::kFloat32, tokens, 2}));
  ApplyExperts(experts, sent.plan, sent.rows.data<float>());
  MUSTER_ASSIGN_OR_RETURN(const auto y, experts.Combine(sent.rows, sent.plan, sent.weights));
  MUSTER_ASSIGN_OR_RETURN(const auto loss,
                          muster::AggregateTokenLosses(data, y, {valid, DType::kBool, tokens},
                                                       {muster::GradReduction::kSum}));

  MUSTER_ASSIGN_OR_RETURN(const auto d_y, loss.Backward());
  MUSTER_ASSIGN_OR_RETURN(const auto d_out,
                          experts.CombineBackward(d_y, sent.rows, sent.plan, sent.weights));
  ApplyExperts(experts, sent.plan, d_out.rows.data<float>());
  MUSTER_ASSIGN_OR_RETURN(const auto d_in,
                          experts.DispatchBackward(d_out.rows, sent.plan, d_out.weights));

  if (session.rank() == 0) {
    const float* d_x = d_in.tokens.data<float>();
    std::printf("loss %g, dx %g %g\n", *loss.value().data<float>(), d_x[0], d_x[1]);
  }
  return session.Step();
}

}  // namespace

int main() {
  const muster::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
