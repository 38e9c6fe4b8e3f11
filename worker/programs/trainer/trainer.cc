#include "worker/programs/trainer/trainer.h"

#include <cstdio>
#include <optional>

#include "worker/programs/trainer/checkpoint.h"

namespace muster::trainer {
namespace {

// 0, 10, 20, ..., 100, 200, ..., 1000, 2000, ...
bool IsRound(int64_t step) {
  int64_t unit = 10;
  while (step >= 10 * unit) unit *= 10;
  return step % unit == 0;
}

// The weights and the optimiser's state.
std::vector<SnapshotPart> StateOf(const Model& model) {
  std::vector<SnapshotPart> parts;
  for (const Model::Parameters* each : {&model.dense(), &model.experts()}) {
    for (const Tensor* tensor : {&each->weights, &each->means, &each->squares}) {
      parts.push_back(
          {tensor->data(), tensor->size() * sizeof(float), SnapshotPart::Kind::kSteady});
    }
  }
  return parts;
}

// From a snapshot, or else from the checkpoint. Returns the steps that were complete.
Result<int64_t> Resume(Session& session, Engine& engine, std::optional<Checkpoint>& checkpoint,
                       Model& model) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<Restored> snapshot, session.Restore());
  if (!snapshot) return checkpoint ? checkpoint->Restore(model) : 0;
  for (auto saved = snapshot->parts.begin(); const SnapshotPart& part : StateOf(model)) {
    MUSTER_RETURN_IF_ERROR(
        engine.CopyAndWait(const_cast<void*>(part.data), saved++->data(), part.bytes));
  }
  model.set_num_updates(session.step());
  return session.step();
}

// Too little memory costs a warning, and is the end of the snapshots.
Status TakeSnapshot(Session& session, std::vector<SnapshotPart>& state, Stream stream) {
  Status taken = state.empty() ? Status() : session.Snapshot(state, stream);
  if (taken.code() != StatusCode::kResourceExhausted) return taken;
  std::fprintf(stderr, "muster-trainer: going on without snapshots: %s\n", taken.message().c_str());
  state.clear();
  return {};
}

}  // namespace

Status Train(Session& session, const Corpus& corpus, const TrainOptions& options) {
  MUSTER_ASSIGN_OR_RETURN(const auto engine, Engine::Create(session.device()));
  MUSTER_ASSIGN_OR_RETURN(Model model, Model::Create(session, *engine, options.spare_experts));
  const Share sequences = {session.GetDataParallelRank(), session.GetDataParallelWorldSize()};
  const Share positions = {session.GetSequenceParallelRank(),
                           session.GetSequenceParallelWorldSize()};

  std::optional<Checkpoint> checkpoint;
  if (!options.checkpoint.empty()) {
    MUSTER_ASSIGN_OR_RETURN(Group world, session.GetGroup("world"));
    checkpoint.emplace(session, *engine, std::move(world), options.checkpoint);
  }
  MUSTER_ASSIGN_OR_RETURN(const int64_t first_step, Resume(session, *engine, checkpoint, model));
  std::vector<SnapshotPart> state = StateOf(model);
  // Freeing the model changes it too.
  const std::shared_ptr<void> on_leaving(
      nullptr, [&](void* /*nothing*/) { std::ignore = session.BeforeUpdate(engine->stream()); });

  for (int64_t step = first_step; options.steps == 0 || step < options.steps; ++step) {
    MUSTER_ASSIGN_OR_RETURN(const Tensor loss,
                            model.ComputeGradients(corpus.Sample(step, sequences, positions)));
    MUSTER_RETURN_IF_ERROR(session.BeforeUpdate(engine->stream()));
    MUSTER_RETURN_IF_ERROR(model.Update());
    MUSTER_RETURN_IF_ERROR(session.StepTo(step + 1, engine->stream()));
    // Never after the last step, so that a restart has a loss to end on.
    const bool is_last = step + 1 == options.steps;
    if (!is_last) MUSTER_RETURN_IF_ERROR(TakeSnapshot(session, state, engine->stream()));
    if (!is_last && checkpoint && (step + 1) % options.checkpoint_every == 0) {
      MUSTER_RETURN_IF_ERROR(checkpoint->Save(model, step + 1));
    }
    if (!is_last && !(options.log && IsRound(step))) continue;
    float value = 0;
    MUSTER_RETURN_IF_ERROR(engine->CopyAndWait(&value, loss.data<float>(), sizeof(value)));
    MUSTER_RETURN_IF_ERROR(session.Health());
    if (options.log) options.log(step, value);
  }
  return {};
}

}  // namespace muster::trainer
