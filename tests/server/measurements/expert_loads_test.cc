#include <absl/strings/str_cat.h>

#include "common/limits.h"
#include "tests/support/test_cluster.h"
#include "worker/agent/reporting/page_reader.h"
#include "worker/ipc/shared_page.h"

namespace muster::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

v1::ExpertLoad LoadOf(const std::string& layer, int num_experts, int num_ranks, int first_expert,
                      const std::vector<uint64_t>& rows, uint64_t dropped = 0) {
  v1::ExpertLoad load;
  load.set_layer(layer);
  load.set_num_experts(num_experts);
  load.set_num_ranks(num_ranks);
  load.set_first_expert(first_expert);
  load.mutable_rows()->Assign(rows.begin(), rows.end());
  load.set_dropped(dropped);
  return load;
}

// Two hosts, whose loads go through the agent's own batching.
class ExpertLoads : public ::testing::Test {
 protected:
  ExpertLoads() { cluster_.Start(2); }

  // Each batch is sent again to a restarted daemon, as after a lost acknowledgement.
  v1::GetExpertsResponse Ask() {
    for (int i = 0; i < 2; ++i) {
      const std::string host = StrCat("n", i);
      while (const std::optional<v1::Batch> batch = batchers_[i].Next()) {
        v1::Report report = cluster_.ReportOf(host);
        *report.mutable_batch() = *batch;
        EXPECT_LT(report.ByteSizeLong(), kMaxMessageBytes / 2);
        Must(cluster_.Send(host, report));
        cluster_.RestartDaemon();
        Must(cluster_.Send(host, report));
        batchers_[i].OnStored(cluster_.stored_batches[host]);
      }
    }
    return Must(AskFor(""));
  }

  absl::StatusOr<v1::GetExpertsResponse> AskFor(const std::string& layer) const {
    v1::GetExpertsRequest request;
    request.set_layer(layer);
    return server::GetExperts(*cluster_.job, request, cluster_.now);
  }

  void ReadPage() {
    v1::WorkerStatus status;
    reader_.Read({}, status, batchers_[0]);
  }

  TestCluster cluster_{{.world = 4, .ep = 2}};
  agent::Batcher batchers_[2];
  ipc::SharedPage page_ = Must(ipc::SharedPage::Create());
  agent::PageReader reader_{*page_, 0};
};

TEST_F(ExpertLoads, RanksAndReplicasAddUpOnceThoughTheDaemonRestarts) {
  for (agent::Batcher& batcher : batchers_) {
    batcher.AddExpertLoad(LoadOf("layer10", 4, 2, 0, {0, 10}, 1));
    batcher.AddExpertLoad(LoadOf("layer10", 4, 2, 2, {25, 5}, 2));
  }
  EXPECT_EQ(Ask().layers(0).rows(), 80);
  batchers_[1].AddExpertLoad(LoadOf("layer2", 4, 4, 3, {7}));

  const v1::GetExpertsResponse answer = Ask();
  ASSERT_EQ(answer.layers_size(), 2);
  EXPECT_THAT(answer.layers(0).rows_per_rank(), ElementsAre(0, 0, 0, 7));
  const auto& layer = answer.layers(1);
  EXPECT_THAT(layer.rows_per_expert(), ElementsAre(0, 20, 50, 10));
  EXPECT_THAT(layer.rows_per_rank(), ElementsAre(20, 60));
  EXPECT_EQ(layer.dropped(), 6);
  EXPECT_EQ(layer.imbalance(), 1.5);
  EXPECT_EQ(layer.expert_imbalance(), 2.5);
  EXPECT_FALSE(answer.incomplete());
  EXPECT_EQ(Must(AskFor("layer2")).layers_size(), 1);
  EXPECT_THAT(ErrorOf(AskFor("layer3")), Mentions("no layer named 'layer3'"));
}

TEST_F(ExpertLoads, AReportedLayerIsSpreadOverTheJobsEpIfThatDividesIt) {
  batchers_[0].AddExpertLoad(LoadOf("a", 4, 0, 0, {1, 2, 3, 4}));
  batchers_[0].AddExpertLoad(LoadOf("a", 3, 0, 0, {1, 2, 3}));
  const v1::GetExpertsResponse answer = Ask();
  EXPECT_THAT(answer.layers(0).rows_per_rank(), IsEmpty());
  EXPECT_EQ(answer.layers(0).imbalance(), 0);
  EXPECT_THAT(answer.layers(1).rows_per_rank(), ElementsAre(3, 7));
  EXPECT_FALSE(answer.layers(1).has_balancing());
  EXPECT_THAT(answer.layers(1).what_if(), IsEmpty());
}

TEST_F(ExpertLoads, TooManyLayersAreNotedUntilAResetClearsAll) {
  for (size_t i = 0; i < kMaxLoadLayers; ++i) {
    batchers_[0].AddExpertLoad(LoadOf(StrCat("layer", i), 2, 2, 0, {1}));
  }
  EXPECT_FALSE(Ask().incomplete());
  batchers_[1].AddExpertLoad(LoadOf("one more", 2, 2, 0, {1}));
  EXPECT_TRUE(Ask().incomplete());
  EXPECT_EQ(Ask().layers_size(), kMaxLoadLayers);

  Must(cluster_.job->ResetTimings({}));
  cluster_.Advance();
  cluster_.RestartDaemon();
  EXPECT_EQ(Ask().ByteSizeLong(), 0);
}

TEST_F(ExpertLoads, TheWidestLayersFitInABatchAndNoSumWrapsRound) {
  const std::vector<uint64_t> huge(kMaxExpertsPerLayer, UINT64_MAX);
  for (int i = 0; i < 80; ++i) {
    batchers_[0].AddExpertLoad(LoadOf(StrCat(i / 2), kMaxExpertsPerLayer, 2, 0, huge));
  }
  const v1::GetExpertsResponse answer = Ask();
  EXPECT_TRUE(answer.incomplete());
  EXPECT_EQ(answer.layers_size(), kMaxLoadExperts / kMaxExpertsPerLayer);
  EXPECT_EQ(answer.layers(0).imbalance(), 1);
}

TEST_F(ExpertLoads, AMalformedLoadIsRefused) {
  for (const v1::ExpertLoad& load :
       {LoadOf(std::string(65, 'x'), 2, 2, 0, {1}), LoadOf("a", 0, 0, 0, {}),
        LoadOf("a", 4097, 1, 0, {1}), LoadOf("a", 4, 3, 0, {1}), LoadOf("a", 4, -2, 0, {1}),
        LoadOf("a", 4, 2, -1, {1}), LoadOf("a", 4, 2, 3, {1, 1}),
        LoadOf("a", 4, 2, INT32_MAX, {1})}) {
    v1::Report report = cluster_.ReportOf("n0");
    report.mutable_batch()->set_sequence(1);
    *report.mutable_batch()->add_expert_loads() = load;
    EXPECT_THAT(ErrorOf(cluster_.Send("n0", report)), Mentions("experts is malformed"));
  }
}

TEST_F(ExpertLoads, AnAgentSendsWhatAPageHasGainedAndNothingWhileItRests) {
  page_->expert_layers[0] = {Name::From("a\x1b"), 4, 2, 2, 2};
  page_->expert_layers[1] = {Name::From("b"), 1, 0, 0, 1};
  page_->num_expert_layers = 2;
  std::ranges::copy(std::array{1, 5, 6, 0, 7}, page_->expert_counters.begin());
  ReadPage();
  page_->expert_counters[2] += 10;
  ReadPage();
  const v1::GetExpertsResponse answer = Ask();
  EXPECT_EQ(answer.layers(0).name(), "a?");
  EXPECT_THAT(answer.layers(0).rows_per_expert(), ElementsAre(0, 0, 5, 16));
  EXPECT_EQ(answer.layers(0).dropped(), 1);
  EXPECT_EQ(answer.layers(1).rows(), 7);

  ReadPage();
  EXPECT_FALSE(batchers_[0].can_send());
  page_->num_lost_loads = 1;
  ReadPage();
  EXPECT_TRUE(Ask().incomplete());
}

TEST_F(ExpertLoads, LendingAddsUpOverHostsAndRestartsOfTheDaemon) {
  page_->expert_layers[0] = {Name::From("a"), 4, 2, 0, 2, /*spare_experts=*/2};
  page_->num_expert_layers = 1;
  for (int i = 0; i < 2; ++i) {
    auto& counters = page_->dispatch_counters[0];
    counters.count += 3;
    counters.loans += 2;
    counters.rows += 100;
    counters.busiest_rows_before += 80;
    counters.busiest_rows_after += 60;
    counters.rows_after_lending += 55;
    ReadPage();
    v1::ExpertLoad second = LoadOf("a", 4, 2, 2, {});
    second.set_first_rank(1);
    second.add_rows_after_lending(45);
    batchers_[1].AddExpertLoad(second);
    Ask();
  }
  const v1::GetExpertsResponse answer = Ask();
  const auto& it = answer.layers(0).balancing();
  EXPECT_EQ(std::tuple(it.spare_experts(), it.dispatches(), it.loans()), std::tuple(2, 6U, 4U));
  EXPECT_EQ(std::pair(it.busiest_rows_before(), it.busiest_rows_after()), std::pair(160UL, 120UL));
  EXPECT_EQ(std::tuple(it.imbalance_before(), it.imbalance_after(), it.gain()),
            std::tuple(1.6, 1.2, 0.25));
  EXPECT_THAT(it.rows_per_rank(), ElementsAre(110, 90));
}

TEST_F(ExpertLoads, ALayerHasAWhatIfUntilItGetsSpareExperts) {
  page_->expert_layers[0] = {Name::From("a"), 4, 2, 0, 2};
  page_->expert_layers[1] = {Name::From("a"), 4, 2, 0, 2, /*spare_experts=*/1};
  page_->num_expert_layers = 2;
  auto& counters = page_->dispatch_counters[0];
  counters.count = 1;
  counters.tried_rows = 128;
  std::ranges::copy(std::array{128, 96, 80, 64}, counters.tried_busiest_rows.begin());
  ReadPage();
  const v1::GetExpertsResponse answer = Ask();
  std::vector<std::string> lines;
  for (const auto& it : answer.layers(0).what_if()) {
    lines.push_back(absl::StrCat(it.spare_experts(), ": ", it.imbalance_before(), " to ",
                                 it.imbalance_after(), ", ", it.gain()));
  }
  EXPECT_THAT(lines, ElementsAre("1: 2 to 1.5, 0.25", "2: 2 to 1.25, 0.375", "4: 2 to 1, 0.5"));

  page_->dispatch_counters[1].count = 1;
  ReadPage();
  EXPECT_THAT(Ask().layers(0).what_if(), IsEmpty());
}

TEST_F(ExpertLoads, MalformedLendingIsRefused) {
  std::vector loads(4, LoadOf("a", 4, 2, 0, {1}));
  loads[0].set_first_rank(-1);
  loads[1].mutable_rows_after_lending()->Resize(3, 1);
  loads[2].mutable_dispatches()->mutable_tried_busiest_rows()->Resize(5, 1);
  loads[3].mutable_dispatches()->set_spare_experts(-1);
  for (const v1::ExpertLoad& load : loads) EXPECT_FALSE(IsWellFormed(load)) << load.DebugString();
}

TEST_F(ExpertLoads, AnAgentReadsNoLayerThatIsMalformedOrPastThePage) {
  page_->expert_counters.fill(1);
  page_->num_expert_layers = UINT32_MAX;
  for (const int32_t num_counted : {-1, 0, 5, INT32_MAX}) {
    page_->expert_layers[0] = {Name::From("a"), 4, 2, 0, num_counted};
    ReadPage();
    EXPECT_THAT(Ask().layers(), IsEmpty());
  }
  page_->expert_layers.fill({Name::From("a"), kMaxExpertsPerLayer, 1, 0, kMaxExpertsPerLayer});
  ReadPage();
  EXPECT_EQ(Ask().layers(0).dropped(), kMaxExpertCounters / (kMaxExpertsPerLayer + 1));
}

}  // namespace
}  // namespace muster::test
