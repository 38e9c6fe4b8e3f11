// What the CUDA back end asks of the device, by the simulator's counters.
#include <barrier>
#include <cmath>
#include <map>
#include <optional>

#include "tests/support/ranks/loads.h"
#include "tests/support/ranks/selections.h"
#include "tests/support/sim/simulator.h"

namespace muster::test {
namespace {

using GpuCost = OnGpus;

sim::Counters CostOf(const std::function<void()>& work) {
  const sim::Counters before = sim::ThreadCounters();
  work();
  return sim::ThreadCounters() - before;
}

// One of each op. Rank 2 has no tokens, and rank 0 gets no rows.
class Layer {
 public:
  explicit Layer(Rank& r, const ExpertParallelOptions& options = {.num_experts = 6, .alignment = 4})
      : r_(r),
        experts_(r.Experts(options)),
        tokens_(r.Upload(std::vector<float>(r.rank == 2 ? 0 : 16, 1), kFloat, 8)),
        ids_(r.Upload(r.rank == 2 ? std::vector<float>() : std::vector<float>{2, 3, 3, 4},
                      DType::kInt32, 2)),
        weights_(r.Upload(std::vector<float>(ids_.size(), 1), kFloat, 2)),
        outputs_(r.Zeros(kFloat, 8, 8)),
        sum_(r.Upload({1}, kFloat)) {}

  std::map<std::string, sim::Counters> Costs() {
    const CallOptions& call = r_.call;
    Dispatched sent;
    const auto outputs = [&] { return TensorView{outputs_.data(), kFloat, sent.rows.rows, 8}; };
    return {
        {"ep_dispatch",
         CostOf([&] { sent = Must(experts_.Dispatch(tokens_, ids_, weights_, call)); })},
        {"replay", CostOf([&] { Must(experts_.Dispatch(tokens_, sent.plan, weights_, call)); })},
        {"ep_combine",
         CostOf([&] { Must(experts_.Combine(outputs(), sent.plan, sent.weights, call)); })},
        {"ep_combine_backward", CostOf([&] {
           Must(experts_.CombineBackward(tokens_, outputs(), sent.plan, sent.weights, call));
         })},
        {"ep_dispatch_backward", CostOf([&] {
           Must(experts_.DispatchBackward(outputs(), sent.plan, sent.weights, call));
         })},
        {"started",
         CostOf([&] { Must(experts_.StartDispatch(tokens_, sent.plan, weights_, call).Wait()); })},
        {"loss_aggregate",
         CostOf([&] { Must(AggregateTokenLosses(r_.world, weights_, weights_, {}, call)); })},
        {"all_reduce", CostOf([&] { Must(r_.world.AllReduce(sum_.data<float>(), 1, call)); })},
        {"region", CostOf([&] {
           const Region region = r_.session->Timed("region", {.stream = call.stream});
         })}};
  }

 private:
  Rank& r_;
  ExpertParallel experts_;
  Tensor tokens_;
  Tensor ids_;
  Tensor weights_;
  Tensor outputs_;
  Tensor sum_;
};

TEST_F(GpuCost, LossesAndStepsReturnWhileTheDeviceIsPaused) {
  std::barrier all(3);
  Run(3, [&](Rank& r) {
    Select(r, Listing({}));
    const Tensor value = r.Upload({r.rank == 1 ? NAN : 2.0F}, kFloat);
    const Tensor count = r.Upload({r.rank == 1 ? 0.0F : 1.0F}, DType::kInt64);
    const TokenCount on_device = TokenCount::OnDevice(count.data<int64_t>());
    all.arrive_and_wait();
    sim::SetPaused(r.rank, true);

    std::vector<Tensor> results;
    const auto backward = [&](const Loss& loss) {
      Must(loss.Backward(nullptr, r.call));
      return loss.value();
    };
    const sim::Counters cost = CostOf([&] {
      results.push_back(backward(Must(AggregateLoss(r.world, value, on_device, {}, r.call))));
      results.push_back(backward(Must(AggregateTokenLosses(r.world, value, count, {}, r.call))));
      LossAccumulator step = Must(LossAccumulator::Create(r.world, on_device, {}, r.call));
      backward(Must(step.Add(value, count, r.call)));
      results.push_back(Must(step.Value(r.call)));
      Must(r.session->Step(r.call.stream));
    });
    EXPECT_EQ(cost.host_syncs, 0);

    sim::SetPaused(r.rank, false);
    for (const Tensor& result : results) EXPECT_EQ(r.ReadOne(result), 2);
  });
}

TEST_F(GpuCost, OnlyAnEagerDispatchWaitsAndItWaitsOnce) {
  Run(3, [](Rank& r) {
    auto costs = Layer(r).Costs();
    for (const auto& [op, cost] : costs) {
      EXPECT_EQ(cost.host_syncs, op == "ep_dispatch" ? 1 : 0) << op;
      EXPECT_EQ(cost.collectives, op == "ep_dispatch" ? 2 : op == "region" ? 0 : 1) << op;
    }
    EXPECT_EQ(costs["loss_aggregate"].kernels, 2);
  });
}

// Every token is for rank 0's expert, which it lends to both of the others.
std::map<std::string, sim::Counters> CostsOfBalancing(Rank& r, const ExpertParallel& experts) {
  const Tensor tokens = r.Zeros(kFloat, 6, 8);
  const Tensor ids = r.Zeros(DType::kInt32, 6);
  const Tensor weights = r.Zeros(kFloat, 6);
  const Tensor first = r.Zeros(kFloat, 1, 1024);
  const Tensor second = r.Zeros(DType::kBFloat16, 1, 2048);
  const ExpertWeights both = {first, second};
  const CallOptions& call = r.call;
  Plan plan;
  std::map<std::string, sim::Counters> costs = {
      {"dispatch", CostOf([&] { plan = Must(experts.Dispatch(tokens, ids, weights, call)).plan; })},
      {"dispatch and lend",
       CostOf([&] { Must(experts.Dispatch(tokens, ids, weights, call, both)); })},
      {"replay", CostOf([&] { Must(experts.Dispatch(tokens, plan, weights, call)); })},
      {"replay and lend",
       CostOf([&] { Must(experts.Dispatch(tokens, plan, weights, call, both)); })},
      {"combine", CostOf([&] { Must(experts.Combine(tokens, plan, weights, call)); })},
      {"of combine",
       CostOf([&] { Must(experts.CombineBackward(tokens, tokens, plan, weights, call)); })},
      {"of dispatch", CostOf([&] { Must(experts.DispatchBackward(tokens, plan, weights, call)); })},
      {"borrow", CostOf([&] { Must(experts.Borrow(both, plan, call)); })},
      {"of borrow", CostOf([&] { Must(experts.BorrowBackward(both, plan, call)); })},
      {"started", CostOf([&] { Must(experts.StartBorrow(both, plan, call).Wait()); })},
      {"of started", CostOf([&] { Must(experts.StartBorrowBackward(both, plan, call).Wait()); })}};
  EXPECT_EQ(plan.num_loans(), 2);
  return costs;
}

TEST_F(GpuCost, ABalancedDispatchWaitsOnceAndBorrowingNever) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 1}}) {
    const ScopedHosts placed(hosts);
    Run(3, [](Rank& r) {
      for (const Transport transport : {Transport::kNetwork, Transport::kPeer}) {
        const ExpertParallel experts = r.Experts(
            {.num_experts = 3, .transport = transport, .spare_experts = 1, .loan_cost = {{1, 1}}});
        if (transport == Transport::kPeer) CostsOfBalancing(r, experts);  // It makes the slabs.
        const int64_t connections = sim::NumConnections(r.rank);
        for (const auto& [op, cost] : CostsOfBalancing(r, experts)) {
          EXPECT_EQ(cost.host_syncs, op.starts_with("dispatch") ? 1 : 0) << op;
        }
        EXPECT_EQ(sim::NumConnections(r.rank), connections);
      }
    });
  }
}

TEST_F(GpuCost, AnExpertsWeightsCrossOnceForEachLoanAndInOneExchange) {
  Run(3, [](Rank& r) {
    auto costs = CostsOfBalancing(
        r, r.Experts({.num_experts = 3, .spare_experts = 1, .loan_cost = {{1, 1}}}));
    for (const char* op : {"borrow", "of borrow"}) EXPECT_EQ(costs[op].collectives, 1) << op;
    EXPECT_EQ(costs["borrow"].bytes_sent / 8192, r.rank == 0 ? 2 : 0);
    EXPECT_EQ(costs["of borrow"].bytes_sent / 8192, r.rank == 0 ? 0 : 1);
  });
}

TEST_F(GpuCost, AStaticLayerReturnsWhileTheDeviceIsPaused) {
  std::barrier all(3);
  Run(3, [&](Rank& r) {
    Layer layer(r, {.num_experts = 6, .alignment = 4, .max_tokens = 2, .capacity = 8, .fp8 = true});
    all.arrive_and_wait();
    sim::SetPaused(r.rank, true);
    for (const auto& [op, cost] : layer.Costs()) EXPECT_EQ(cost.host_syncs, 0) << op;
    EXPECT_EQ(CostOf([&] { Must(r.session->Step(r.call.stream)); }).host_syncs, 0);
    sim::SetPaused(r.rank, false);
  });
}

TEST_F(GpuCost, AReportOfExpertsIsOneKernelAndArrivesUnasked) {
  Run(1, [](Rank& r) {
    const Tensor counts = r.Upload({3, 4}, DType::kInt64);
    sim::SetPaused(r.rank, true);
    const sim::Counters cost = CostOf([&] {
      Must(r.session->ReportExperts("layer", counts, {}, r.call.stream));
      Must(r.session->ReportExperts("layer", std::vector<int64_t>{10, 10}));
    });
    EXPECT_EQ(cost.host_syncs + cost.allocations + cost.events_recorded, 0);
    EXPECT_EQ(cost.kernels, 1);
    sim::SetPaused(r.rank, false);
    r.Finish();
    Await([&] { return std::atomic_ref(r.page.expert_counters[2]) == 14; });
    EXPECT_THAT(LoadOnPage(r, "layer"), ::testing::ElementsAre(0, 13, 14));
  });
}

TEST_F(GpuCost, ProfilingAddsNoWaitToAnyOpAndNothingToAnUnselectedOne) {
  Run(3, [](Rank& r) {
    Layer layer(r);
    auto off = layer.Costs();
    EXPECT_EQ(off["region"].events_recorded + off["ep_combine"].events_recorded, 0);
    for (const std::vector<std::string_view>& listed :
         {std::vector<std::string_view>{"ep_combine"}, {}}) {
      Select(r, Listing(listed));
      for (const auto& [op, cost] : layer.Costs()) {
        SCOPED_TRACE(op);
        const bool selected = listed.empty() || op == listed[0];
        const sim::Counters added = cost - off[op];
        EXPECT_EQ(added.host_syncs, 0);
        EXPECT_EQ(added.allocations, 0);
        EXPECT_EQ(added.events_recorded, selected ? 2 : 0);
        EXPECT_LE(added.events_created, selected ? 2 : 0);
      }
    }
  });
}

TEST_F(GpuCost, DroppingAnExpertLayerWaitsForNothing) {
  Run(2, [](Rank& r) {
    std::optional<ExpertParallel> experts = r.Experts({.num_experts = 2});
    EXPECT_EQ(CostOf([&] { experts.reset(); }).host_syncs, 0);
  });
}

TEST_F(GpuCost, EventsAreUsedAgainOnceRead) {
  Run(1, [](Rank& r) {
    Select(r, Listing({}));
    const sim::Counters cost = CostOf([&] {
      for (int i = 0; i < 20; ++i) {
        {
          const Region region = r.session->Timed("op");
        }
        bool read = false;
        Await([&] {
          r.page.timings.Drain([&](const TimingRecord&) { read = true; });
          return read;
        });
      }
    });
    EXPECT_EQ(cost.events_created, 2);
  });
}

TEST_F(GpuCost, AnEagerDispatchInsideAHostIsSevenKernelsAndFiveAllocations) {
  Run(3, [](Rank& r) {
    const sim::Counters over_nccl = Layer(r, {.num_experts = 6}).Costs()["ep_dispatch"];
    EXPECT_LE(over_nccl.kernels, 7);
    EXPECT_LE(over_nccl.allocations, 5);

    // Two meetings take the place of NCCL's two kernels. The first call makes the slabs.
    Layer mapped(r, {.num_experts = 6, .transport = Transport::kPeer});
    mapped.Costs();
    auto costs = mapped.Costs();
    EXPECT_LE(costs["ep_dispatch"].kernels, 7 + 2);
    EXPECT_LE(costs["ep_dispatch"].allocations, 4);
    for (const auto& [op, cost] : costs) {
      EXPECT_EQ(cost.host_syncs, op == "ep_dispatch" ? 1 : 0) << op;
      EXPECT_EQ(cost.collectives, op == "loss_aggregate" || op == "all_reduce" ? 1 : 0) << op;
    }
  });
}

TEST_F(GpuCost, InPeerMemoryAStaticLayerAndTheLossReturnWhileTheDeviceIsPaused) {
  const ScopedVariable transport("MUSTER_TRANSPORT", "peer");
  std::barrier all(3);
  Run(3, [&](Rank& r) {
    const ExpertParallelOptions shapeless = {
        .num_experts = 6, .max_tokens = 2, .capacity = 8, .transport = Transport::kPeer};
    EXPECT_THAT(ErrorOf(ExpertParallel::Create(r.world, shapeless)), Mentions("needs shape"));
    Layer layer(r, {.num_experts = 6, .max_tokens = 2, .capacity = 8, .shape = {{8, 2, kFloat}}});
    all.arrive_and_wait();
    sim::SetPaused(r.rank, true);
    for (const auto& [op, cost] : layer.Costs()) {
      EXPECT_EQ(cost.host_syncs, 0) << op;
      EXPECT_EQ(cost.collectives, op == "all_reduce" ? 1 : 0) << op;
    }
    sim::SetPaused(r.rank, false);
  });
}

TEST_F(GpuCost, ATokenCrossesTheWireOnceForEachOtherRank) {
  Run(3, [](Rank& r) {
    // The first token has two experts on rank 1, and the second one on rank 1 and one on rank 2.
    const int64_t crossings[] = {3, 1, 0};
    const int64_t headers[] = {2 * 64, 64, 0};  // Each rank that gets a token gets one message.
    // A record has 32 bytes of row and its weights, and as FP8 three parts of 16 bytes.
    for (const bool fp8 : {false, true}) {
      EXPECT_EQ(Layer(r, {.num_experts = 6, .fp8 = fp8}).Costs()["replay"].bytes_sent,
                crossings[r.rank] * 48 + headers[r.rank]);
    }
  });
}

TEST_F(GpuCost, ATokenAndItsSumCrossOnceBetweenTwoHosts) {
  const ScopedHosts placed({0, 0, 0, 1, 1, 1});
  Run(6, [](Rank& r) {
    // Its experts are on all six ranks. Only what leaves the host goes through NCCL.
    const ExpertParallel experts = r.Experts({.num_experts = 6, .transport = Transport::kPeer});
    const Tensor token = r.Zeros(kFloat, 1, 1024);
    const Tensor weights = r.Zeros(kFloat, 1, 6);
    const Tensor ids = r.Upload({0, 1, 2, 3, 4, 5}, DType::kInt32, 6);
    Dispatched sent;
    const std::function<void()> calls[] = {
        [&] { sent = Must(experts.Dispatch(token, ids, weights, r.call)); },
        [&] { Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call)); },
        [&] { Must(experts.CombineBackward(token, sent.rows, sent.plan, sent.weights, r.call)); },
        [&] { Must(experts.DispatchBackward(sent.rows, sent.plan, sent.weights, r.call)); }};
    for (const auto& call : calls) EXPECT_EQ(CostOf(call).bytes_sent / 4096, 1);
  });
}

TEST_F(GpuCost, OnlyAStartedCallIsHeldToItsSms) {
  Run(1, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 2, .alignment = 64, .overlap_sms = 2});
    const Floats values(size_t{150} * 256, 3);
    const Tensor tokens = r.Upload(values, kFloat, 256);
    const Tensor ids = r.Zeros(DType::kInt32, 150);
    const Tensor weights = r.Upload(Floats(150, 1), kFloat);
    const auto most_blocks = [] {
      const std::vector<sim::Grid> grids = std::exchange(sim::ThreadGrids(), {});
      return std::ranges::max(grids, {}, &sim::Grid::num_blocks).num_blocks;
    };
    Must(experts.Dispatch(tokens, ids, weights, r.call));
    EXPECT_GT(most_blocks(), 2);
    const Dispatched sent = Must(experts.StartDispatch(tokens, ids, weights, r.call).Wait());
    const Tensor back = Must(experts.StartCombine(sent.rows, sent.plan, {}, r.call).Wait());
    const CombineGradients gradients = Must(
        experts.StartCombineBackward(tokens, sent.rows, sent.plan, sent.weights, r.call).Wait());
    EXPECT_EQ(most_blocks(), 2);
    EXPECT_TRUE(r.Read(back) == values);
    EXPECT_TRUE(r.Read(gradients.rows) == r.Read(sent.rows));
  });
}

TEST_F(GpuCost, SnapshotsNeverWaitForTheDevice) {
  Run(1, [](Rank& r) {
    const Tensor weights = r.Upload({1}, kFloat);
    float step = 0;
    const SnapshotPart parts[] = {{weights.data(), sizeof(float), SnapshotPart::Kind::kSteady},
                                  {weights.data(), sizeof(float), SnapshotPart::Kind::kDevice},
                                  {&step, sizeof(step), SnapshotPart::Kind::kHost}};
    Must(r.session->Snapshot(parts, r.call.stream));  // It pins the memory.
    sim::SetPaused(0, true);
    for (int i = 1; i <= 5; ++i) {
      step = static_cast<float>(i);
      const sim::Counters cost = CostOf([&] {
        Must(r.session->BeforeUpdate(r.call.stream));
        Must(r.session->Snapshot(parts, r.call.stream));
      });
      EXPECT_EQ(cost.host_syncs + cost.allocations + cost.events_created, 0);
    }
    sim::SetPaused(0, false);
    const Restored restored = Must(r.session->Restore()).value_or(Restored());
    EXPECT_EQ(*reinterpret_cast<const float*>(restored.parts.at(2).data()), 5);
  });
}

TEST_F(GpuCost, NoOpOfTheFirstStepConnectsAnythingOrStartsAThread) {
  Run(3, [](Rank& r) {
    Layer layer(r);
    const Tensor large = r.Zeros(kFloat, 1 << 12);
    const int64_t connections = sim::NumConnections(r.rank);
    for (const auto& [op, cost] : layer.Costs()) EXPECT_EQ(cost.threads_started, 0) << op;
    Must(r.world.AllReduce(large.data<float>(), large.rows, r.call));
    EXPECT_EQ(sim::NumConnections(r.rank), connections);
  });
}

}  // namespace
}  // namespace muster::test
