#include "control/breakdown/analysis.h"

#include <random>

#include <gmock/gmock.h>

#include "common/text.h"
#include "control/convert.h"
#include "control/describe.h"
#include "tests/control/breakdown/scripts.h"

namespace muster::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Eight ranks, on two hosts.
class Breakdowns : public ::testing::Test {
 protected:
  void Analyze(const v1::ListRecordsResponse& records) {
    layout_.world = 8;
    analysis_ = std::make_unique<breakdown::Analysis>(breakdown::Analysis::Of(
        ScriptedJob::Read(records),
        {*Layout::Create(layout_), {"n1", "n2"}, {0, 0, 0, 0, 1, 1, 1, 1}}));
  }
  // Returns the mean step.
  double Run(const StepScript& script, const Work& work, int num_steps = 20) {
    ScriptedJob job(8);
    Play(job, script, work, num_steps);
    Analyze(job.Records());
    return job.mean_step_ms();
  }

  const breakdown::Analysis& analysis() const { return *analysis_; }
  const v1::GetBreakdownResponse& summary() const { return analysis().summary; }
  std::vector<std::string> Findings() const {
    std::vector<std::string> lines;
    for (const v1::Finding& each : summary().findings()) {
      lines.emplace_back(Trim(WordFor(each.kind()) + " " + each.where()));
    }
    return lines;
  }
  std::vector<std::string> Late() const {
    std::vector<std::string> lines;
    for (const v1::Straggler& each : analysis().stragglers.stragglers()) {
      lines.push_back(StrCat(each.rank(), ": ", FromProto(each.delay())));
    }
    return lines;
  }
  double gain() const { return summary().findings().at(0).gain(); }

  static Work Slow(std::vector<int> ranks, double ms = 20) {
    return [=](int rank, int /*step*/) { return std::ranges::count(ranks, rank) > 0 ? ms : 10; };
  }

  LayoutSpec layout_;
  std::unique_ptr<breakdown::Analysis> analysis_;
};

TEST_F(Breakdowns, AHealthyJobOfAnyShapeHasNoFinding) {
  for (const auto script :
       {PlainStep, TensorStep, DdpStep, PrefetchingStep, RingStep, PipelineStep}) {
    const double step_ms = Run(script, EvenWork);
    EXPECT_NEAR(summary().step_ms(), step_ms, 1e-3);
    EXPECT_NEAR(summary().slowdown(), 1, 1e-6);
    EXPECT_THAT(Findings(), IsEmpty());
    EXPECT_THAT(Late(), IsEmpty());
    EXPECT_THAT(summary().notes(), IsEmpty());
  }
}

TEST_F(Breakdowns, ASlowRankInAnyShapeIsNamedAloneWithTheGainOfMendingIt) {
  for (const auto script :
       {PlainStep, TensorStep, DdpStep, PrefetchingStep, RingStep, PipelineStep}) {
    const double mended_ms = Run(script, EvenWork);
    const double slow_ms = Run(script, Slow({3}));
    ASSERT_THAT(Findings(), ElementsAre("rank rank=3"));
    EXPECT_NEAR(gain(), 1 - mended_ms / slow_ms, 1e-3);
    EXPECT_THAT(Late(), ElementsAre(::testing::StartsWith("3: ")));
  }
}

TEST_F(Breakdowns, PartsAreMeansOverTheRanksOfARow) {
  Run(PlainStep, Slow({3}, 50));
  const v1::Parts& parts = summary().parts();
  EXPECT_NEAR(parts.compute_ms(), 15, 1e-6);
  EXPECT_NEAR(parts.waiting_ms(), 35, 1e-6);
  EXPECT_NEAR(parts.communication_ms(), 1, 1e-6);
  EXPECT_NEAR(summary().slowdown(), 51.0 / 16, 1e-6);
  const v1::GetBreakdownResponse by_host = analysis().Breakdown("host");
  ASSERT_EQ(by_host.rows_size(), 2);
  EXPECT_EQ(by_host.rows(0).where(), "host=n1");
  EXPECT_NEAR(by_host.rows(0).parts().compute_ms(), 20, 1e-6);
  EXPECT_NEAR(analysis().Breakdown("DP").rows(3).parts().waiting_ms(), 0, 1e-6);
  EXPECT_THAT(analysis().Breakdown("pp").notes(), ElementsAre(HasSubstr("all ranks have pp=0")));
}

TEST_F(Breakdowns, SlowRanksAreMendedTogetherAndAWholeHostIsNamed) {
  Run(PlainStep, Slow({4, 5, 6, 7}));
  ASSERT_THAT(Findings(), ElementsAre("rank host=n2"));
  EXPECT_NEAR(gain(), 10.0 / 21, 1e-6);
}

TEST_F(Breakdowns, PausesCountByTheirMeanAndOneAloneBlamesNobody) {
  Run(PlainStep, [](int rank, int step) { return rank == 2 && step % 5 == 0 ? 310 : 10; });
  EXPECT_THAT(Late(), ElementsAre("2: 60ms"));
  EXPECT_THAT(summary().findings(0).message(),
              HasSubstr("300 ms longer than its peers in 4 of 20"));

  Run(PlainStep, [](int rank, int step) { return rank == 2 && step == 7 ? 2010 : 10; });
  EXPECT_THAT(Findings(), IsEmpty());
  EXPECT_THAT(Late(), IsEmpty());
  EXPECT_THAT(summary().notes(), ElementsAre(HasSubstr("Rank 2 was 2000 ms late in step 7")));
}

TEST_F(Breakdowns, ChanceMakesWorkUnevenAndNoRankSlow) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    std::lognormal_distribution<double> ms(3, 0.5);
    Run(PlainStep, [&](int /*rank*/, int /*step*/) { return ms(random); }, 16);
    EXPECT_THAT(Findings(), ElementsAre("uneven")) << seed;
    EXPECT_THAT(Late(), IsEmpty()) << seed;
  }
}

TEST_F(Breakdowns, AHeavyStageIsNoStragglerWhetherOrNotTheLayoutNamesIt) {
  const double even_ms = Run(PipelineStep, [](int /*rank*/, int /*step*/) { return 12.5; });
  const double heavy_ms = Run(PipelineStep, Slow({6, 7}));
  EXPECT_THAT(Findings(), ElementsAre("stage rank=6-7"));
  layout_.pp = 4;
  Run(PipelineStep, Slow({6, 7}));
  ASSERT_THAT(Findings(), ElementsAre("stage pp=3"));
  EXPECT_NEAR(gain(), 1 - even_ms / heavy_ms, 1e-3);
  EXPECT_THAT(summary().findings(0).message(), HasSubstr("pp=3 computes 2.0x as long"));
  EXPECT_THAT(Late(), IsEmpty());
  EXPECT_THAT(analysis().stragglers.notes(), ElementsAre(HasSubstr("pp=3")));
}

TEST_F(Breakdowns, AHeavyStageThatASlowerRankHidesGetsANote) {
  layout_.pp = 4;
  Run(PipelineStep, [](int rank, int /*step*/) { return rank == 0 ? 40 : rank >= 6 ? 20 : 10; });
  EXPECT_THAT(Findings(), ElementsAre("rank rank=0"));
  EXPECT_THAT(summary().notes(), ElementsAre(HasSubstr("pp=3 computes 2.0x as long")));
}

TEST_F(Breakdowns, APauseIsPutDownToItsKindAndToARankOnlyIfThatHasItAlone) {
  const auto with = [](v1::SpanKind kind, const Work& pause) {
    return [=](ScriptedJob& job, const Work& work) {
      for (const int rank : Everyone(job)) job.Pause(rank, kind, pause(rank, job.step()));
      PlainStep(job, work);
    };
  };
  Run(with(v1::SPAN_KIND_DATA, [](int rank, int /*step*/) { return 25 + rank * 2; }), EvenWork);
  ASSERT_THAT(Findings(), ElementsAre("data"));
  EXPECT_NEAR(gain(), 39.0 / 50, 1e-6);
  EXPECT_THAT(Late(), IsEmpty());

  Run(with(v1::SPAN_KIND_DATA, [](int rank, int /*step*/) { return rank == 5 ? 30 : 0; }),
      EvenWork);
  EXPECT_THAT(Findings(), ElementsAre("data rank=5"));
  EXPECT_THAT(Late(), ElementsAre("5: 30ms"));

  Run(with(v1::SPAN_KIND_GC, [](int rank, int step) { return step % 8 == rank ? 99 : 0; }),
      EvenWork, 32);
  ASSERT_THAT(Findings(), ElementsAre("gc"));
  EXPECT_NEAR(gain(), 0.9, 1e-6);
  EXPECT_THAT(Late(), IsEmpty());

  Run(with(v1::SPAN_KIND_PHASE, [](int rank, int /*step*/) { return rank == 0 ? 80 : 0; }),
      EvenWork);
  EXPECT_THAT(Findings(), IsEmpty());
  EXPECT_NEAR(summary().parts().other_ms(), 10, 1e-6);
  EXPECT_THAT(summary().notes(), ElementsAre(HasSubstr("pauses on rank 0 (host n1) cost 88%")));
}

TEST_F(Breakdowns, ALinkIsSlowOnlyBesideLikeGroups) {
  const auto with = [](int slow_pair) {
    return [=](ScriptedJob& job, const Work& work) {
      ComputeAll(job, work);
      for (const int rank : {0, 2, 4, 6}) {
        job.Meet({.ranks = {rank, rank + 1}, .transfer_ms = rank == slow_pair ? 12.0 : 2});
      }
      for (const int rank : {0, 1, 2, 3}) job.Meet({.ranks = {rank, rank + 4}, .transfer_ms = 8});
    };
  };
  Run(with(-1), EvenWork);
  EXPECT_THAT(Findings(), IsEmpty());
  Run(with(4), EvenWork);
  ASSERT_THAT(Findings(), ElementsAre("link rank=4-5"));
  EXPECT_NEAR(gain(), 1.0 / 3, 0.02);
  EXPECT_THAT(Late(), IsEmpty());
}

TEST_F(Breakdowns, ARankThatHasMoreRowsIsNotSlowButOneThatHasNotIs) {
  const auto with = [](uint64_t rows_of_3) {
    return [=](ScriptedJob& job, const Work& work) {
      job.Meet({.name = "ep_dispatch", .ranks = Everyone(job)});
      ComputeAll(job, work);
      job.Meet({.name = "ep_combine", .ranks = Everyone(job), .bytes = {{3, rows_of_3}}});
    };
  };
  Run(with(5 * 1024), Slow({3}, 50));
  ASSERT_THAT(Findings(), ElementsAre("experts"));
  EXPECT_NEAR(gain(), 35.0 / 52, 1e-6);
  EXPECT_THAT(summary().findings(0).message(), HasSubstr("or spare_experts"));
  EXPECT_THAT(analysis().stragglers.notes(), ElementsAre(HasSubstr("the most rows")));
  Run(with(1024), Slow({3}, 50));
  EXPECT_THAT(Findings(), ElementsAre("rank rank=3"));
}

TEST_F(Breakdowns, LoansBetweenTheExpertsAndTheirRowsWayHomeHideNothing) {
  const auto with = [](uint64_t rows_of_3, int lends_every) {
    return [=](ScriptedJob& job, const Work& work) {
      const bool lends = job.step() % lends_every == 0;
      job.Meet({.name = "ep_dispatch", .ranks = Everyone(job)});
      if (lends) job.Meet({.name = "ep_borrow", .ranks = Everyone(job)});
      ComputeAll(job, work);
      job.Meet({.name = "ep_combine", .ranks = Everyone(job), .bytes = {{3, rows_of_3}}});
      job.Meet({.name = "ep_combine_backward", .ranks = Everyone(job)});
      ComputeAll(job, work);
      if (lends) job.Meet({.name = "ep_borrow_backward", .ranks = Everyone(job)});
      job.Meet({.name = "ep_dispatch_backward", .ranks = Everyone(job), .bytes = {{3, rows_of_3}}});
    };
  };
  // A dispatch with no loans may leave both ops out.
  for (const int lends_every : {1, 2, 5}) {
    const double step_ms = Run(with(5 * 1024, lends_every), Slow({3}, 50));
    ASSERT_THAT(Findings(), ElementsAre("experts")) << lends_every;
    EXPECT_NEAR(gain(), 70 / step_ms, 1e-6) << lends_every;
    EXPECT_THAT(summary().findings(0).message(), HasSubstr("or spare_experts"));
    Run(with(1024, lends_every), Slow({3}, 50));
    EXPECT_THAT(Findings(), ElementsAre("rank rank=3")) << lends_every;
    Run(with(1024, lends_every), EvenWork);
    EXPECT_THAT(Findings(), IsEmpty()) << lends_every;
  }
}

TEST_F(Breakdowns, SayWhatTheyCannotTell) {
  Run(
      [](ScriptedJob& job, const Work& work) {
        ComputeAll(job, work);
        const auto gather =
            job.Plan({.name = "all_gather", .ranks = Everyone(job), .transfer_ms = 10});
        for (const int rank : Everyone(job)) job.Start(gather, rank);
        for (const int rank : Everyone(job)) job.Wait(gather, rank, /*is_seen=*/false);
      },
      EvenWork);
  EXPECT_THAT(analysis().stragglers.notes(), ElementsAre(HasSubstr("For 50% of the step")));

  Run(
      [](ScriptedJob& job, const Work& work) {
        PlainStep(job, work);
        for (const int rank : Everyone(job)) job.Pause(rank, v1::SPAN_KIND_CUT, 0);
        ComputeAll(job, work);
      },
      EvenWork);
  EXPECT_NEAR(summary().parts().other_ms(), 10, 1e-6);
  EXPECT_THAT(summary().notes(), ElementsAre(HasSubstr("more ops than a sample has room for")));

  ScriptedJob job(8);
  Play(job, PlainStep, Slow({3}));
  v1::ListRecordsResponse records = job.Records();
  records.mutable_spans()->DeleteSubrange(1, 7);
  Analyze(records);
  EXPECT_NEAR(summary().parts().other_ms(), 11, 1e-6);
  EXPECT_THAT(summary().notes(), Contains(HasSubstr("Only 1 of the 8 ranks")));
  EXPECT_EQ(analysis().stragglers.measured_steps(), 0);
}

TEST_F(Breakdowns, OpsAloneAsInSchema2StillShowALateRank) {
  ScriptedJob job(8);
  Play(job, TensorStep, Slow({3}));
  v1::ListRecordsResponse records = job.Records();
  records.clear_spans();
  Analyze(records);
  EXPECT_THAT(Late(), ElementsAre(::testing::StartsWith("3: 19.")));
  EXPECT_THAT(summary().notes(), Contains(HasSubstr("only ops")));
}

TEST_F(Breakdowns, AnyNumbersAtAllGiveAFiniteAnswer) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    ScriptedJob job(8, seed % 2 == 0 ? v1::TIME_SOURCE_HOST : v1::TIME_SOURCE_CUDA_EVENTS);
    Play(job, seed % 3 == 0 ? DdpStep : TensorStep, Slow({1}), 3);
    v1::ListRecordsResponse records = job.Records();
    const auto spoil = [&](auto& list) {
      if (random() % 4 == 0) list[random() % list.size()] = random() >> random() % 64;
    };
    for (v1::Spans& spans : *records.mutable_spans()) {
      spoil(*spans.mutable_begins_ns());
      spoil(*spans.mutable_durations_ns());
      spoil(*spans.mutable_sequences());
    }
    for (v1::TimingSeries& series : *records.mutable_series()) {
      spoil(*series.mutable_begins_ns());
      spoil(*series.mutable_durations_ns());
      spoil(*series.mutable_bytes());
    }
    Analyze(records);
    EXPECT_TRUE(std::isfinite(summary().step_ms() + summary().slowdown())) << seed;
    for (const v1::Finding& finding : summary().findings()) {
      EXPECT_LE(finding.gain(), 1 + 1e-9) << seed;
    }
  }
}

}  // namespace
}  // namespace muster::test
