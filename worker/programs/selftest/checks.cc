#include "worker/programs/selftest/checks.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>
#include <span>

#include <muster/loss.h>

#include "common/must.h"
#include "common/text.h"
#include "worker/programs/selftest/survey.h"
#include "worker/programs/selftest/trial.h"
#include "worker/programs/selftest/whole_layer.h"

namespace muster::selftest {
namespace {

constexpr int kExpertsPerRank = 8;
constexpr int kMaxTokens = 24;

// What each rank puts into a timed call.
struct Load {
  int64_t num_floats;
  int num_tokens;
};

constexpr Load kCpuLoad = {2 << 20, 256};
#ifdef MUSTER_SIMULATED_GPU
constexpr Load kGpuLoad = {1 << 10, 2};  // Its times mean nothing, and its kernels are slow.
#else
constexpr Load kGpuLoad = {64 << 20, 4096};
#endif

Load LoadFor(const Group& group) {
  return group.device() == DeviceKind::kCuda ? kGpuLoad : kCpuLoad;
}

Problem ProblemFor(int group_size, Engine engine, Variant variant) {
  Problem problem = {.num_experts = kExpertsPerRank * group_size,
                     .top_k = 4,
                     .hidden = 512,
                     .alignment = 2,
                     .dtype = DType::kBFloat16,
                     .fp8 = variant == Variant::kFp8,
                     .overlap = variant == Variant::kOverlap,
                     .engine = engine};
  if (variant == Variant::kStatic || engine == Engine::kNcclEp) problem.max_tokens = kMaxTokens;
  if (variant == Variant::kStatic) {  // Some rows are dropped.
    problem.capacity = 2 * kMaxTokens;
    problem.pair_capacity = kMaxTokens - 4;
  }
  // Across nodes it rounds once more than the reference does.
  if (engine == Engine::kNcclEp) problem.sum_tolerance = 0x1p-5F;
  return problem;
}

void ExpectNear(Workbench& bench, std::string_view name, float got, double wanted) {
  if (std::abs(got - wanted) <= 1e-6 * std::abs(wanted)) return;
  bench.Complain(StrCat(name, " gave ", got, ", not ", wanted));
}

// The members start together, after one call that is not timed.
float SecondsPerCall(Workbench& bench, const Group& group, const std::function<void()>& call) {
  constexpr int kCalls = 10;
  const Tensor nothing = bench.Zeros(kFloat, 1);
  call();
  Must(group.AllReduce(nothing.data<float>(), 1, bench.call));
  bench.Finish();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCalls; ++i) call();
  bench.Finish();
  return std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count() / kCalls;
}

}  // namespace

void CheckExperts(Workbench& bench, const Group& group, Engine engine, Variant variant) {
  std::mt19937 random(static_cast<unsigned>(variant));
  for (const Skew skew : {Skew::kNone, Skew::kHalfSkipped, Skew::kFirstRank}) {
    Problem problem = ProblemFor(group.size(), engine, variant);
    std::vector<int> counts(group.size(), kMaxTokens);
    if (skew != Skew::kNone) {
      for (int& count : counts) count = 1 + static_cast<int>(random() % kMaxTokens);
      if (group.size() > 1) counts[skew == Skew::kFirstRank ? 1 : 0] = 0;
    }
    // The library would compile its kernels again for each type, and takes no odd width.
    if (engine == Engine::kMuster && skew == Skew::kHalfSkipped) problem.dtype = DType::kFloat16;
    if (engine == Engine::kMuster && skew == Skew::kFirstRank) {
      problem.dtype = kFloat;
      problem.hidden = 131;
    }
    problem.AddTokens(counts, skew, random);
    CheckTrial(Trial(std::move(problem), random), bench, group);
  }
}

void CheckBalancing(Workbench& bench, const Group& group, LoanCost loan_cost) {
  std::mt19937 random(0);
  for (const Skew skew : {Skew::kOneExpert, Skew::kFirstRank}) {
    const bool is_plain = skew == Skew::kOneExpert;
    Problem problem =
        ProblemFor(group.size(), Engine::kMuster, is_plain ? Variant::kEager : Variant::kOverlap);
    problem.hidden = is_plain ? 64 : 35;
    problem.dtype = is_plain ? DType::kBFloat16 : kFloat;
    problem.spare_experts = 2;
    problem.loan_cost = loan_cost;
    problem.expert_weights = {{DType::kBFloat16, 4096}, {DType::kFloat8E4M3, 131}, {kFloat, 7}};
    problem.lends_in_dispatch = !is_plain;
    std::vector<int> counts(group.size(), kMaxTokens);
    if (group.size() > 1 && !is_plain) counts[1] = 0;
    problem.AddTokens(counts, skew, random);

    const std::optional<Loans> loans = SurveyLoans(problem, bench, group);
    if (!loans) return;
    const Trial trial(std::move(problem), random, *loans);
    if (group.size() > 1 && trial.reference.num_loans() == 0) {
      bench.Complain("balancing lent nothing, though one rank had nearly all the rows");
    }
    CheckTrial(trial, bench, group);
    CheckWholeLayer(trial.problem, bench, group);
  }
}

// Member r has r + 1 valid tokens, each with a loss of r + 1, but the second has none.
void CheckLoss(Workbench& bench, const Group& group) {
  const auto count_of = [](int rank) { return rank == 1 ? 0 : rank + 1; };
  double sum = 0;
  double total = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    sum += 1.0 * count_of(rank) * count_of(rank);
    total += count_of(rank);
  }
  const int count = count_of(group.rank());
  Floats losses(count, static_cast<float>(count));
  Floats mask(count, 1);
  losses.push_back(NAN);
  mask.push_back(0);
  const Tensor mean = bench.Upload({losses[0]}, kFloat);
  const Tensor per_token = bench.Upload(losses, kFloat);
  const Tensor valid = bench.Upload(mask, DType::kBool);

  const Loss of_means = Must(AggregateLoss(group, mean, count, {}, bench.call));
  ExpectNear(bench, "the loss from means", bench.ReadOne(of_means.value()), sum / total);
  ExpectNear(bench, "its gradient", bench.ReadOne(Must(of_means.Backward(nullptr, bench.call))),
             1.0 * group.size() * count / total);
  const Loss of_tokens = Must(AggregateTokenLosses(group, per_token, valid, {}, bench.call));
  ExpectNear(bench, "the loss from tokens", bench.ReadOne(of_tokens.value()), sum / total);
  LossAccumulator step = Must(LossAccumulator::Create(group, int64_t{2} * count, {}, bench.call));
  for (int i = 0; i < 2; ++i) Must(step.Add(per_token, valid, bench.call));
  ExpectNear(bench, "the accumulated loss", bench.ReadOne(Must(step.Value(bench.call))),
             sum / total);
}

void CheckAllReduce(Workbench& bench, const Group& group) {
  constexpr int kCount = 10'007;
  const auto term = [](int rank, int i) { return static_cast<float>((rank + i) % 61); };
  Floats own(kCount);
  for (int i = 0; i < kCount; ++i) own[i] = term(group.rank(), i);
  const Tensor values = bench.Upload(own, kFloat);
  Must(group.AllReduce(values.data<float>(), kCount, bench.call));

  Floats sums(61);
  for (int rank = 0; rank < group.size(); ++rank) {
    for (int i = 0; i < std::ssize(sums); ++i) sums[i] += term(rank, i);
  }
  const Floats got = bench.Read(values);
  for (int i = 0; i < kCount; ++i) {
    if (got[i] == sums[i % 61]) continue;
    return bench.Complain(StrCat("all_reduce in group ", group.name(), " gave ", got[i], " at [", i,
                                 "], not ", sums[i % 61]));
  }
}

Timing TimeAllReduce(Workbench& bench, const Group& group) {
  const int64_t count = LoadFor(group).num_floats;
  const Tensor values = bench.Zeros(kFloat, count);
  const auto reduce = [&] {
    Must(group.AllReduce(values.data<float>(), count, {bench.call.stream}));
  };
  return {static_cast<float>(count * sizeof(float)), SecondsPerCall(bench, group, reduce)};
}

// The routing is balanced, so that each rank receives about as much as it sends.
ExpertTimings TimeExperts(Workbench& bench, const Group& group, Engine engine) {
  constexpr int kHidden = 7168;
  constexpr int kTopK = 8;
  const int num_tokens = LoadFor(group).num_tokens;
  ExpertParallelOptions options = {.num_experts = kExpertsPerRank * group.size(), .engine = engine};
  if (engine == Engine::kNcclEp) options.max_tokens = num_tokens;
  options.shape = {kHidden, kTopK, DType::kBFloat16};

  std::mt19937 random(group.rank());
  Floats choices(options.num_experts);
  std::iota(choices.begin(), choices.end(), 0.0F);
  Floats ids;
  int64_t num_sent = 0;
  for (int token = 0; token < num_tokens; ++token) {
    std::ranges::sample(choices, std::back_inserter(ids), kTopK, random);
    std::set<int> ranks = {group.rank()};
    for (const float id : std::span(ids).last(kTopK)) {
      ranks.insert(static_cast<int>(id) / kExpertsPerRank);
    }
    num_sent += std::ssize(ranks) - 1;
  }
  const Tensor tokens = bench.Zeros(DType::kBFloat16, num_tokens, kHidden);
  const Tensor routes = bench.Upload(ids, DType::kInt32, kTopK);
  const Tensor weights = bench.Zeros(kFloat, num_tokens, kTopK);
  const ExpertParallel experts = Must(ExpertParallel::Create(group, options));
  const CallOptions call = {bench.call.stream};

  const Dispatched sent = Must(experts.Dispatch(tokens, routes, weights, call));
  const auto dispatch = [&] { Must(experts.Dispatch(tokens, routes, weights, call)); };
  const auto combine = [&] { Must(experts.Combine(sent.rows, sent.plan, sent.weights, call)); };
  // Over the group, combine returns just what dispatch sent.
  const auto bytes = static_cast<float>(num_sent * kHidden * SizeOf(DType::kBFloat16));
  return {{bytes, SecondsPerCall(bench, group, dispatch)},
          {bytes, SecondsPerCall(bench, group, combine)}};
}

}  // namespace muster::selftest
