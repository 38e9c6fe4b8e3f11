// What the profiler adds to an op on the CPU, beside the two clock readings that any timer takes.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "common/must.h"
#include "tests/support/fake_agent.h"

namespace muster::bench {
namespace {

constexpr int64_t kOps = 10'000'000;

double ResidentBytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

void TwoClockReadings(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(std::chrono::steady_clock::now());
    benchmark::DoNotOptimize(std::chrono::steady_clock::now());
  }
}

// `listed` is the op that the selection names, or null for profiling that is off. The time includes
// taking the records off the page, which is the agent's work.
void TimedRegion(benchmark::State& state, const char* listed, bool by_name) {
  const test::FakeAgent agent({}, DeviceKind::kCpu);
  Page& page = agent.page(0);
  if (listed != nullptr) {
    page.selection.Write({.revision = 1, .enabled = 1, .num_ops = 1, .ops = {Name::From(listed)}});
  }
  Session session = Must(Session::Init({.agent = agent.ContactFor(0)}));

  const RegionKind kind = session.Describe("all_reduce");
  constexpr int kBatch = 1000;
  int64_t num_recorded = 0;
  const auto run_batch = [&] {
    for (int i = 0; i < kBatch; ++i) {
      const Region region =
          by_name ? session.Timed("all_reduce", {.bytes = 1024}) : session.Timed(kind, 1024);
    }
    page.timings.Drain([&](const TimingRecord&) { ++num_recorded; });
  };
  for (int i = 0; i < 100; ++i) run_batch();  // Touches the whole page once.
  num_recorded = 0;

  ResidentBytes();
  const double resident = ResidentBytes();
  while (state.KeepRunningBatch(kBatch)) run_batch();
  state.counters["bytes_grown"] = ResidentBytes() - resident;
  state.counters["recorded"] = static_cast<double>(num_recorded);
  state.counters["dropped"] = static_cast<double>(page.num_dropped);
}

// So short a time swings with whatever shares the core, so the least is shown beside the median.
void Repeat(benchmark::internal::Benchmark* runs) {
  runs->Iterations(kOps)->Repetitions(15)->DisplayAggregatesOnly()->ComputeStatistics(
      "least", [](const std::vector<double>& times) { return std::ranges::min(times); });
}

BENCHMARK(TwoClockReadings)->Apply(Repeat);
// Muster's own ops take the same path as a region that was described in advance.
BENCHMARK_CAPTURE(TimedRegion, profiling_off, nullptr, false)->Apply(Repeat);
BENCHMARK_CAPTURE(TimedRegion, not_listed, "ep_dispatch", false)->Apply(Repeat);
BENCHMARK_CAPTURE(TimedRegion, not_listed_by_name, "ep_dispatch", true)->Apply(Repeat);
BENCHMARK_CAPTURE(TimedRegion, selected, "all_reduce", false)->Apply(Repeat);

}  // namespace
}  // namespace muster::bench

BENCHMARK_MAIN();
