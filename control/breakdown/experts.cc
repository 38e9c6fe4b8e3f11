#include "control/breakdown/experts.h"

#include <cmath>

#include <absl/container/flat_hash_map.h>

#include "common/ops.h"
#include "common/text.h"

namespace muster::breakdown {
namespace {

constexpr double kLeastCorrelation = 0.7;
constexpr double kLeastSpreadOfRows = 0.03;

// The cells that come before the calls of one meeting.
struct Layer {
  int num_cells = 0;
  double ns = 0;
  double bytes = 0;
  double longest_ns = 0;
};

// Of each cell's bytes and time, about the means of its layer.
struct Moments {
  bool DoesTimeFollowBytes() const {
    return bytes_squared > count * kLeastSpreadOfRows * kLeastSpreadOfRows &&
           product > kLeastCorrelation * std::sqrt(bytes_squared * ns_squared);
  }

  double count = 0;
  double bytes_squared = 0;
  double ns_squared = 0;
  double product = 0;
};

// Which of the cells before a meeting's calls: the meeting, and how many cells lie between.
using LayerKey = std::pair<int, size_t>;

// For each cell before an op that sends the experts' rows home, it visits the cell's index, its
// layer and that op's call, whose bytes grow with those rows. Loans cut the experts' work into
// several cells, so it also visits those before the loans that lead up to that op.
template <typename Visit>
void ForEachCandidate(const Recording& recording, Visit visit) {
  enum class Role { kNone, kReturns, kMayReturn, kLends };
  std::vector<Role> roles;
  for (const OpType& type : recording.types) {
    const auto is = [&](Op op) { return type.op.name() == NameOf(op); };
    roles.push_back(is(Op::kAllToAll)                                   ? Role::kMayReturn
                    : is(Op::kEpCombine) || is(Op::kEpDispatchBackward) ? Role::kReturns
                    : is(Op::kEpBorrow) || is(Op::kEpBorrowBackward)    ? Role::kLends
                                                                        : Role::kNone);
  }
  for (size_t index = 1, first = 1; index < recording.cells.size(); ++index) {
    const int opening = recording.cells[index - 1].next_call;
    const int closing = recording.cells[index].next_call;
    if (opening < 0 || roles[recording.calls[opening].type] != Role::kLends) first = index;
    if (opening < 0 || closing < 0) continue;
    const Call& call = recording.calls[closing];
    const bool is_mirror =
        recording.calls[opening].type == call.type && recording.calls[opening].bytes == call.bytes;
    const Role role = roles[call.type];
    if (role != Role::kReturns && (role != Role::kMayReturn || !is_mirror)) continue;
    for (size_t cell = first; cell <= index; ++cell) {
      visit(cell, LayerKey(call.meeting, index - cell), call);
    }
  }
}

// Only Muster's own dispatch lends experts, and counts each one's rows.
const char* AdviceFor(const Recording& recording) {
  const bool is_musters = std::ranges::any_of(
      recording.types, [](const OpType& type) { return type.op.name() == NameOf(Op::kEpCombine); });
  return is_musters ? "spare_experts, which needs eager mode. `muster experts` shows what lending "
                      "gains, and what a better placement would."
                    : "spreading the busy experts over the ranks.";
}

}  // namespace

ExpertWork ExpertWork::In(const Study& study) {
  const Recording& recording = study.recording;
  absl::flat_hash_map<LayerKey, Layer> layers;
  ForEachCandidate(recording, [&](size_t cell, LayerKey key, const Call& call) {
    Layer& layer = layers[key];
    ++layer.num_cells;
    layer.ns += recording.cells[cell].ns;
    layer.bytes += static_cast<double>(call.bytes);
    layer.longest_ns = std::max(layer.longest_ns, recording.cells[cell].ns);
  });
  std::vector<Moments> moments(study.peers.num_slots);
  ForEachCandidate(recording, [&](size_t cell, LayerKey key, const Call& call) {
    const Layer& layer = layers[key];
    if (layer.bytes == 0) return;
    const double bytes = static_cast<double>(call.bytes) * layer.num_cells / layer.bytes - 1;
    const double ns = recording.cells[cell].ns - layer.ns / layer.num_cells;
    Moments& of_slot = moments[study.peers.slots[cell]];
    ++of_slot.count;
    of_slot.bytes_squared += bytes * bytes;
    of_slot.ns_squared += ns * ns;
    of_slot.product += bytes * ns;
  });

  ExpertWork work = {.evened = study.RecordedCells()};
  for (const Moments& each : moments) work.is_slot.push_back(each.DoesTimeFollowBytes());
  ForEachCandidate(recording, [&](size_t cell, LayerKey key, const Call& /*call*/) {
    if (!work.is_slot[study.peers.slots[cell]]) return;
    const Layer& layer = layers[key];
    work.evened[cell] = layer.ns / layer.num_cells;
    work.mean_ns += work.evened[cell] / layer.num_cells;
    work.longest_ns += layer.longest_ns / layer.num_cells;
  });
  return work;
}

std::optional<v1::Finding> ExpertWork::Finding(const Study& study) const {
  if (mean_ns == 0) return std::nullopt;
  std::optional<v1::Finding> finding = study.Weigh(v1::FINDING_KIND_EXPERTS, {.cell_ns = evened});
  if (!finding) return finding;
  finding->set_message(
      StrCat("The rank with the most rows computes its experts for ", Times(longest_ns / mean_ns),
             " as long as the mean; evening the rows out would save ", Percent(finding->gain()),
             " of each step. Try a stronger balancing loss, or ", AdviceFor(study.recording)));
  return finding;
}

}  // namespace muster::breakdown
