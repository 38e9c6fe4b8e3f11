#include "worker/programs/selftest/survey.h"

#include <numeric>
#include <set>

#include "common/must.h"
#include "common/text.h"

namespace muster::selftest {
namespace {

// Each rank fills in what it has, and leaves zeros elsewhere. The sum over the group has it all.
struct Sightings {
  Floats num_rows;  // By the slot's number in the group.
  Floats holders;
  Floats borrowed;  // By rank and spare slot: the expert plus 1.
};

Sightings Look(const Problem& problem, Workbench& bench, const Group& group) {
  const Floats& ids = problem.ids[group.rank()];
  size_t num_slots = 0;
  Floats numbers(ids.size());  // From 1, since padding has weight 0.
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) std::iota(numbers.begin(), numbers.end(), num_slots + 1);
    num_slots += problem.ids[rank].size();
  }
  const ExpertParallel experts = Must(ExpertParallel::Create(group, problem.Options()));
  const Dispatched sent = Must(
      experts.Dispatch(bench.Upload(problem.tokens[group.rank()], problem.dtype, problem.hidden),
                       bench.Upload(ids, problem.id_dtype, problem.top_k),
                       bench.Upload(numbers, kFloat, problem.top_k), bench.call));

  const size_t num_spares = problem.spare_experts;
  Sightings seen = {Floats(num_slots), Floats(num_slots), Floats(num_spares * group.size())};
  for (const float number : bench.Read(sent.weights)) {
    if (!(number >= 1 && number <= static_cast<float>(num_slots))) continue;
    const auto slot = static_cast<size_t>(number) - 1;
    seen.num_rows[slot] += 1;
    seen.holders[slot] = static_cast<float>(group.rank());
  }
  for (size_t slot = 0; slot < num_spares; ++slot) {
    seen.borrowed[num_spares * group.rank() + slot] =
        static_cast<float>(sent.plan.experts().at(problem.experts_per_rank() + slot) + 1);
  }
  for (Floats* part : {&seen.num_rows, &seen.holders, &seen.borrowed}) {
    if (part->empty()) continue;
    const Tensor sums = bench.Upload(*part, kFloat);
    Must(group.AllReduce(sums.data<float>(), sums.size(), bench.call));
    *part = bench.Read(sums);
  }
  return seen;
}

Result<Loans> Interpret(const Problem& problem, const Sightings& seen) {
  const auto wrong = [](const auto&... words) {
    return Status(StatusCode::kInternal, StrCat(words...));
  };
  Loans loans = {std::vector<std::vector<int>>(problem.num_ranks()),
                 std::vector<std::vector<int>>(problem.num_ranks())};
  std::set<std::pair<int, int>> needed;  // Ranks that have rows of another's expert, and that one.
  size_t number = 0;
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    for (size_t slot = 0; slot < problem.ids[rank].size(); ++slot, ++number) {
      const auto id = static_cast<int>(problem.ids[rank][slot]);
      const auto holder = static_cast<int>(seen.holders[number]);
      if (seen.num_rows[number] != (id < 0 ? 0.0F : 1.0F)) {
        return wrong("slot ", slot, " of member ", rank, ", whose id is ", id, ", became ",
                     seen.num_rows[number], " rows");
      }
      loans.holders[rank].push_back(holder);
      if (id >= 0 && holder != id / problem.experts_per_rank()) needed.emplace(holder, id);
    }
  }
  for (int i = 0; i < std::ssize(seen.borrowed); ++i) {
    const int rank = i / problem.spare_experts;
    const int expert = static_cast<int>(seen.borrowed[i]) - 1;
    if (expert == -1) continue;
    if (needed.erase({rank, expert}) == 0) {
      return wrong("member ", rank, " borrows expert ", expert, " for nothing");
    }
    loans.borrowed[rank].push_back(expert);
  }
  if (needed.empty()) return loans;
  const auto [rank, expert] = *needed.begin();
  return wrong("member ", rank, " has rows of expert ", expert, ", but has not borrowed it");
}

}  // namespace

std::optional<Loans> SurveyLoans(const Problem& problem, Workbench& bench, const Group& group) {
  Result<Loans> loans = Interpret(problem, Look(problem, bench, group));
  if (loans.ok()) return *std::move(loans);
  bench.Complain(StrCat("in a balanced dispatch, ", loans.status().message()));
  return std::nullopt;
}

}  // namespace muster::selftest
