#include "worker/trainer/trainer.h"

namespace muster::trainer {
namespace {

// 0, 10, 20, ..., 100, 200, ..., 1000, 2000, ...
bool IsRound(int64_t step) {
  int64_t unit = 10;
  while (step >= 10 * unit) unit *= 10;
  return step % unit == 0;
}

}  // namespace

Status Train(Session& session, const Corpus& corpus, const TrainOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(const auto engine, Engine::Create(session.device()));
  MUSTER_ASSIGN_OR_RETURN(Model model, Model::Create(session, *engine));
  const Share sequences = {session.GetDataParallelRank(), session.GetDataParallelWorldSize()};
  const Share positions = {session.GetSequenceParallelRank(),
                           session.GetSequenceParallelWorldSize()};

  for (int64_t step = 0; options.steps == 0 || step < options.steps; ++step) {
    MUSTER_ASSIGN_OR_RETURN(const Tensor loss,
                            model.ComputeGradients(corpus.Sample(step, sequences, positions)));
    MUSTER_RETURN_IF_ERROR(model.Update());
    MUSTER_RETURN_IF_ERROR(session.Step(engine->stream()));
    if (step + 1 != options.steps && !(options.log && IsRound(step))) continue;
    MUSTER_ASSIGN_OR_RETURN(const float value, engine->Download(loss.data<float>()));
    MUSTER_RETURN_IF_ERROR(session.Health());
    if (options.log) options.log(step, value);
  }
  return {};
}

}  // namespace muster::trainer
