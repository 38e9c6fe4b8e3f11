#include "worker/programs/trainer/trainer.h"

#include <fstream>
#include <numeric>

#include "tests/support/ranks/harness.h"
#include "tests/support/ranks/selections.h"

namespace muster::test {
namespace {

using trainer::Corpus;
using trainer::Model;

// Mostly one byte, so that even an untrained router has favourites.
Corpus Lopsided() {
  const TemporaryFolder folder;
  {
    std::ofstream text(folder.path() / "text");
    for (char letter = 'a'; letter <= 'z'; ++letter) text << letter << std::string(19, '.');
  }
  return Must(Corpus::Open(folder.path() / "text"));
}

// Only rank 0 hears them.
std::vector<float> LossesOf(Rank& r, const Corpus& corpus, int spare_experts = 0) {
  std::vector<float> losses;
  trainer::TrainOptions options = {.steps = 3, .spare_experts = spare_experts};
  if (r.rank == 0) options.log = [&](int64_t /*step*/, float loss) { losses.push_back(loss); };
  Must(trainer::Train(*r.session, corpus, options));
  EXPECT_EQ(r.session->step(), 3);
  return losses;
}

// Runs `work`, and closes the session. Gradients come home only in a step that has lent an expert.
bool Lends(Rank& r, const std::function<void()>& work) {
  Select(r, Listing({"ep_borrow_backward"}));
  work();
  return !Finish(r).empty();
}

class Trainer : public OnEachDevice {
 protected:
  // That rank is on the CPU, if the build has that back end.
  static void ExpectTheLossesOfOneRank(const LayoutSpec& layout, const Corpus& corpus = {},
                                       int spare_experts = 0) {
    std::vector<float> wanted;
    RunRanks(AvailableDevices()[0], {}, [&](Rank& r) { wanted = LossesOf(r, corpus); });
    if (IsSkipped()) return;
    ASSERT_EQ(wanted.size(), 2);
    EXPECT_LT(wanted[1], wanted[0]);
    RunRanks(GetParam(), layout, [&](Rank& r) {
      std::vector<float> got;
      EXPECT_EQ(Lends(r, [&] { got = LossesOf(r, corpus, spare_experts); }), spare_experts > 0);
      if (r.rank != 0) return;
      EXPECT_THAT(got, ::testing::Pointwise(::testing::FloatNear(1e-4F), wanted));
    });
  }
};

TEST_P(Trainer, ContextAndExpertParallelismChangeNoLoss) {
  ExpectTheLossesOfOneRank({.world = 4, .cp = 2, .ep = 2});
}

TEST_P(Trainer, ItGoesOnFromACheckpointAsIfItHadNotStopped) {
  if (std::getenv("MUSTER_TEST_PROCESSES") != nullptr) {
    GTEST_SKIP() << "needs ranks that share a folder";
  }
  const TemporaryFolder folder;
  std::vector<std::pair<int64_t, float>> logged;
  for (int run = 0; run < 2 && !IsSkipped(); ++run) {
    RunRanks(GetParam(), {.world = 2, .ep = 2}, [&](Rank& r) {
      trainer::TrainOptions options = {
          .steps = 2, .checkpoint = folder.path() / "file", .checkpoint_every = 1};
      if (r.rank == 0) {
        options.log = [&](int64_t step, float loss) { logged.emplace_back(step, loss); };
      }
      Must(trainer::Train(*r.session, Corpus(), options));
    });
  }
  if (IsSkipped()) return;
  ASSERT_EQ(logged.size(), 3);  // The second run has only step 1.
  EXPECT_EQ(logged[2], logged[1]);
}

TEST_P(Trainer, ReplicasAndUnevenSharesChangeNoLoss) {
  ExpectTheLossesOfOneRank({.world = 6, .tp = 2, .ep = 3, .etp = 1});
}

TEST_P(Trainer, BalancingChangesNoLoss) {
  ExpectTheLossesOfOneRank({.world = 4, .tp = 2, .cp = 2, .ep = 4, .etp = 1}, Lopsided(),
                           /*spare_experts=*/1);
}

// Adam hides a gradient of the wrong size from the loss. The two replicas get different plans.
TEST_P(Trainer, BalancingChangesNoGradientAndRepeatsExactly) {
  RunRanks(GetParam(), {.world = 6, .cp = 2, .ep = 3}, [](Rank& r) {
    const trainer::Share positions = {r.session->GetSequenceParallelRank(), 2};
    const auto batch = r.rank == 5 ? trainer::Batch() : Lopsided().Sample(r.rank, {}, positions);
    const auto engine = Must(trainer::Engine::Create(r.session->device()));
    const auto gradients_with = [&](int spare_experts) {
      Model model = Must(Model::Create(*r.session, *engine, spare_experts));
      Must(model.ComputeGradients(batch));
      std::vector<float> all;
      for (const Tensor& part : {model.dense().gradients, model.experts().gradients}) {
        all.resize(all.size() + part.size());
        Must(engine->CopyAndWait(&all.end()[-part.size()], part.data(),
                                 part.size() * sizeof(float)));
      }
      return all;
    };
    const bool has_lent = Lends(r, [&] {
      const std::vector<float> balanced = gradients_with(2);
      EXPECT_THAT(balanced, ::testing::Pointwise(::testing::FloatNear(1e-6F), gradients_with(0)));
      EXPECT_EQ(balanced, gradients_with(2));
    });
    EXPECT_TRUE(has_lent);
  });
}

TEST_P(Trainer, ACheckpointLoadsWithOrWithoutBalancing) {
  if (std::getenv("MUSTER_TEST_PROCESSES") != nullptr) {
    GTEST_SKIP() << "needs ranks that share a folder";
  }
  for (const bool is_written_balanced : {true, false}) {
    const TemporaryFolder folder;
    std::vector<float> losses;
    for (const bool is_balanced : {is_written_balanced, !is_written_balanced}) {
      RunRanks(GetParam(), {.world = 3, .ep = 3}, [&](Rank& r) {
        trainer::TrainOptions options = {.steps = 2,
                                         .spare_experts = is_balanced ? 1 : 0,
                                         .checkpoint = folder.path() / "file",
                                         .checkpoint_every = 1};
        if (r.rank == 0) {
          options.log = [&](int64_t /*step*/, float loss) { losses.push_back(loss); };
        }
        EXPECT_EQ(Lends(r, [&] { Must(trainer::Train(*r.session, Lopsided(), options)); }),
                  is_balanced);
      });
      if (IsSkipped()) return;
    }
    ASSERT_EQ(losses.size(), 3);  // The second run has only step 1.
    EXPECT_NEAR(losses[2], losses[1], 1e-5);
  }
}

TEST_P(Trainer, BalancingOneRankIsRefused) {
  Run(1, [](Rank& r) {
    EXPECT_THAT(trainer::Train(*r.session, Corpus(), {.steps = 1, .spare_experts = 1}).message(),
                ::testing::HasSubstr("--spare-experts needs an --ep of 2"));
  });
}

RUN_ON_EACH_DEVICE(Trainer);

TEST(TrainerGradients, MatchFiniteDifferences) {
  if (AvailableDevices()[0] != DeviceKind::kCpu) GTEST_SKIP() << "needs the CPU back end";
  RunRanks(DeviceKind::kCpu, {}, [](Rank& r) {
    const auto engine = Must(trainer::Engine::Create(DeviceKind::kCpu));
    Model model = Must(Model::Create(*r.session, *engine));
    const trainer::Batch batch = Corpus().Sample(0, {0, 16}, {0, 2});
    const auto loss = [&] { return r.ReadOne(Must(model.ComputeGradients(batch))); };
    const int64_t dense = model.dense().weights.size();
    const int64_t output = dense - trainer::kHidden * trainer::kVocabulary;
    const int64_t router = output - trainer::kHidden * trainer::kExperts;
    const std::tuple<const char*, const Model::Parameters&, int64_t, int64_t> parts[] = {
        {"embedding", model.dense(), 0, router},
        {"router", model.dense(), router, output},
        {"output", model.dense(), output, dense},
        {"experts", model.experts(), 0, model.experts().weights.size()}};

    // Along a part's own gradient, the loss must change by that gradient's length.
    for (const auto& [name, parameters, begin, end] : parts) {
      loss();
      const std::vector<float> gradient = r.Read(parameters.gradients);
      const double length = std::sqrt(
          std::inner_product(&gradient[begin], gradient.data() + end, &gradient[begin], 0.0));
      const auto move = [&, &parameters = parameters, begin = begin, end = end](double distance) {
        for (int64_t i = begin; i < end; ++i) {
          parameters.weights.data<float>()[i] +=
              static_cast<float>(distance * gradient[i] / length);
        }
      };
      constexpr double kStep = 0.005;
      move(kStep);
      const float above = loss();
      move(-2 * kStep);
      const float below = loss();
      move(kStep);
      EXPECT_GT(length, 1e-3) << name;
      EXPECT_NEAR((above - below) / (2 * kStep), length, 0.02 * length) << name;
    }
  });
}

TEST(Corpus, PadsSomeSequencesAndSplitsTheBatchWithoutChangingIt) {
  const trainer::Batch whole = Corpus().Sample(5, {}, {});
  EXPECT_THAT(whole.mask, ::testing::IsSupersetOf({0, 1}));
  std::vector<int32_t> joined;
  for (int index = 0; index < 3; ++index) {
    const trainer::Batch part = Corpus().Sample(5, {index, 3}, {});
    joined.insert(joined.end(), part.targets.begin(), part.targets.end());
  }
  EXPECT_EQ(joined, whole.targets);
}

}  // namespace
}  // namespace muster::test
