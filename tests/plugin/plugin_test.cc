// The NCCL plugin against a replay of NCCL's callbacks, under ThreadSanitizer.
#include "worker/observer/nccl/plugin.h"

#include <dlfcn.h>

#include <gmock/gmock.h>

#include "common/must.h"
#include "tests/plugin/nccl_replay.h"
#include "tests/support/fake_agent.h"
#include "worker/observer/observer.h"

namespace muster::test {
namespace {

using internal::DeviceTimes;
using internal::Observer;
using internal::Stopwatch;
using testing::ElementsAre;
using testing::IsEmpty;
namespace nccl = internal::nccl;

constexpr nccl::Profiler kPlugin = {
    "", nccl::Init, nccl::StartEvent, nccl::StopEvent, nccl::RecordState, nccl::Finalize};
constexpr int kOnTheGpu = nccl::kKernelCh | nccl::kKernelLaunch;

int Mask() { return std::atomic_ref(nccl_mask).load(); }

template <typename Condition>
void WaitFor(Condition holds) {
  for (int waited_ms = 0; !holds(); ++waited_ms) {
    ASSERT_LT(waited_ms, 60'000);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

class Plugin : public testing::Test {
 protected:
  void SetUp() override {
    if (Observer::has_tried()) {
      GTEST_SKIP() << "each test needs a process of its own, as ctest gives";
    }
    ASSERT_NE(dlopen(FAKE_DRIVER, RTLD_NOW), nullptr);
    setenv("FAKE_GPUS", "3", 1);
    setenv("MUSTER_AGENT", agent_.ContactFor(0).socket.c_str(), 1);
    setenv("MUSTER_GENERATION", "1", 1);
    setenv("LOCAL_RANK", "0", 1);
  }

  // Returns once the plugin follows it.
  void Select(bool enabled, const char* op = nullptr) {
    page_.selection.Write({.revision = ++revision_,
                           .enabled = enabled,
                           .all = op == nullptr,
                           .num_ops = 1,
                           .ops = {Name::From(op != nullptr ? op : "")}});
    WaitFor([&] {
      return page_.applied.Read().value_or(AppliedSelection()).revision == revision_ &&
             (!Observer::Current()->mask().is_alone() || ((Mask() & kOnTheGpu) != 0) == enabled);
    });
  }

  // Waits until each selected op is accounted for.
  std::vector<TimingRecord> Records() {
    std::vector<TimingRecord> records;
    WaitFor([&] {
      page_.timings.Drain([&](const TimingRecord& record) { records.push_back(record); });
      return num_taken_ + records.size() + page_.num_dropped == page_.num_selected;
    });
    num_taken_ += records.size();
    return records;
  }

  // As "op group bytes clock nanoseconds", the last only for NCCL's own timers.
  std::vector<std::string> Described() {
    std::vector<std::string> lines;
    for (const TimingRecord& record : Records()) {
      const auto [identity, bytes, duration_ns, clock] =
          std::tie(record.identity, record.bytes, record.duration_ns, record.clock);
      const std::string time = clock == TimeSource::kNcclKernel ? StrCat(duration_ns, "ns")
                               : clock == TimeSource::kIssue    ? "issue"
                               : duration_ns >= 200'000         ? "events"
                                                                : "short";
      lines.push_back(StrCat(page_.names[identity.op].view(), " ",
                             page_.names[identity.group].view(), " ", bytes, " ", time));
    }
    return lines;
  }

  // As PyTorch's hooks do round a selected call.
  static void Hooked(Stopwatch stopwatch, const std::function<void()>& call) {
    Observer& observer = *Observer::Current();
    const OpIdentity identity = {internal::Recorder::IdOf(Op::kAllToAll), 0,
                                 observer.recorder().Intern("ep"), 4};
    const auto record = observer.recorder().Note(identity, nullptr, 77, false);
    ASSERT_TRUE(record);
    nccl::op_in_hand = observer.device_times().Begin(record.value_or(TimingRecord{}), stopwatch);
    observer.mask().Raise(stopwatch);
    call();
    observer.mask().Lower(stopwatch);
    observer.device_times().EndCall(std::exchange(nccl::op_in_hand, 0), true);
  }

  FakeAgent agent_{{.world = 4}, DeviceKind::kCuda};
  Page& page_ = agent_.page(0);
  uint64_t revision_ = 0;
  size_t num_taken_ = 0;
};

TEST_F(Plugin, AloneItNotesEveryOpAndTimesWhatIsSelected) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  EXPECT_EQ(page_.observed, 1);
  EXPECT_EQ(page_.gpu.Read().value_or(GpuRecord()).pci_bus_id.view(), "00000000:3D:00.0");
  EXPECT_EQ(Mask() & kOnTheGpu, 0);
  world.Issue({{}});
  EXPECT_EQ(page_.num_notes, 1);
  EXPECT_EQ(page_.num_selected, 0);

  Select(true, "all_reduce");
  ReplayedCommunicator pair(kPlugin, 0, 2, "pair");  // Its init leaves the mask as it is.
  world.Issue({{}});
  pair.Issue({{.func = "Broadcast"}});
  EXPECT_THAT(Described(), ElementsAre("all_reduce world 1024 5000ns"));

  // Each of these stops the first's CollApi handle again.
  Select(false);
  for (int i = 0; i < 3; ++i) world.Issue({{}});
  world.Drain();
  EXPECT_THAT(Described(), IsEmpty());
  EXPECT_EQ(page_.num_notes, 6);
}

TEST_F(Plugin, SizesAreThoseOfNcclTests) {
  ReplayedCommunicator pair(kPlugin, 0, 2);
  Select(true);
  pair.Issue({{"AllGather", 100, "ncclInt8"},
              {"ReduceScatter", 100, "ncclBfloat16"},
              {"Reduce", 100, "Unknown"},
              {"Send", 100, "ncclInt64", 1},
              {"Recv", 100, "ncclFloat8e4m3", 1}});
  EXPECT_THAT(Described(), testing::UnorderedElementsAre(
                               "all_gather nccl-abc 200 5000ns",
                               "reduce_scatter nccl-abc 400 5000ns", "reduce nccl-abc 100 5000ns",
                               "send nccl-abc 800 5000ns", "recv nccl-abc 100 5000ns"));
}

TEST_F(Plugin, BadSamplesAreDroppedAndALostChannelIsGivenUp) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  Select(true);
  constexpr uint64_t kDay = 86'400'000'000'000;
  for (const auto& times :
       {std::pair<uint64_t, uint64_t>{0, 9}, {9, 0}, {9, 9}, {9, 5}, {9, kDay}}) {
    world.Issue({{.channels = {times}}});
  }
  world.Issue({{.num_silent_channels = 1}});
  world.Issue({{.channels = {}}});
  EXPECT_THAT(Described(), testing::UnorderedElementsAre("all_reduce world 1024 5000ns",
                                                         "all_reduce world 1024 issue"));
  EXPECT_EQ(page_.num_dropped, 5);
}

TEST_F(Plugin, ASendToOneselfEndsTheUseOfChannelTimersEvenWhileOff) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  world.Issue({{.func = "Send", .peer = 0}, {.func = "Recv", .peer = 0}});
  world.Drain();
  Select(true);
  EXPECT_EQ(Mask() & kOnTheGpu, nccl::kKernelLaunch);
  world.Issue({{.func = "Send", .peer = 1}, {.func = "Recv", .peer = 0}});
  EXPECT_THAT(Described(),
              testing::UnorderedElementsAre("send world 1024 events", "recv world 1024 events"));
}

TEST_F(Plugin, CapturedOpsAndMustersOwnAreNeitherNotedNorTimed) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  ReplayedCommunicator own(kPlugin, 0, 4, "muster:ep");
  Select(true);
  own.Issue({{}});
  world.Issue({{.is_captured = true}});
  own.Drain();
  world.Drain();
  EXPECT_EQ(page_.num_notes, 0);
  EXPECT_EQ(Mask() & kOnTheGpu, nccl::kKernelLaunch);
}

TEST_F(Plugin, AProcessWithSeveralGpusCountsEachOpOnce) {
  ReplayedCommunicator first(kPlugin, 0, 4, nullptr, /*id=*/1);
  ReplayedCommunicator second(kPlugin, 1, 4, nullptr, /*id=*/1);
  Select(true);
  first.Issue({{}});
  second.Issue({{}});
  EXPECT_THAT(Described(), ElementsAre("all_reduce world 1024 5000ns"));
}

TEST_F(Plugin, BesideTheHooksItOnlyAddsTimesToTheirOps) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  Observer::Current()->mask().HandToHooks();
  Select(true);
  EXPECT_EQ(Mask(), 0);
  world.Issue({{}});
  Hooked(Stopwatch::kChannelTimers, [&] { world.Issue({{}, {.channels = {{6000, 9000}}}}); });
  EXPECT_EQ(Mask(), 0);
  world.Issue({{}});  // Its Coll would have the stale handle for a parent.
  EXPECT_THAT(Described(), ElementsAre("all_to_all ep 77 8000ns"));

  Hooked(Stopwatch::kLaunchEvents,
         [&] { world.Issue({{.func = "Send", .peer = 0}, {.func = "Send", .peer = 1}}); });
  EXPECT_THAT(Described(), ElementsAre("all_to_all ep 77 events"));
  Hooked(Stopwatch::kChannelTimers, [] {});  // As in a group of one.
  EXPECT_THAT(Described(), ElementsAre("all_to_all ep 77 issue"));
  EXPECT_EQ(page_.num_notes, 3);
}

TEST_F(Plugin, WithTheGpuStalledItNeitherBlocksNorGrows) {
  ReplayedCommunicator world(kPlugin, 0, 4);
  Select(true);
  {
    const auto stall = world.Stall();
    for (size_t i = 0; i < DeviceTimes::kMaxOps + 100; ++i) world.Issue({{}});
    EXPECT_EQ(page_.num_dropped, 100);
  }
  EXPECT_EQ(Records().size(), DeviceTimes::kMaxOps);
}

TEST_F(Plugin, ThreadsAndTogglesLoseNothing) {
  const ReplayedCommunicator first(kPlugin, 0, 4);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        ReplayedCommunicator world(kPlugin, 0, 4);
        for (int op = 0; op < 20; ++op) world.Issue({{}, {.func = "Send", .peer = 1}});
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    });
  }
  for (int i = 0; i < 10; ++i) {
    const uint64_t before = page_.num_selected;
    Select(true);
    WaitFor([&] { return page_.num_selected > before + 100; });
    if (i == 7) Observer::Current()->mask().DistrustChannelTimers();
    page_.selection.Write({.revision = ++revision_});
    WaitFor([] { return !Observer::Current()->recorder().is_timing(); });
  }
  threads.clear();
  const std::vector<TimingRecord> records = Records();
  EXPECT_GT(records.size(), 1000);
  EXPECT_EQ(page_.num_dropped, 0);
  for (const TimingRecord& record : records) {
    ASSERT_TRUE(record.clock != TimeSource::kNcclKernel || record.duration_ns == 5000);
  }
}

TEST_F(Plugin, WithNoAgentItStaysOutOfTheWay) {
  unsetenv("MUSTER_AGENT");
  nccl_mask = -1;
  ReplayedCommunicator world(kPlugin, 0, 4);
  EXPECT_EQ(Mask(), 0);
  nccl_mask = -1;  // As NCCL's own override may set it.
  world.Issue({{}});
  world.Drain();
  EXPECT_EQ(page_.num_notes, 0);
}

}  // namespace
}  // namespace muster::test
