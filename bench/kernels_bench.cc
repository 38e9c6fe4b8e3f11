// The row kernels, each beside a plain copy that moves as many bytes on the same device.
//
//   kernels_bench [--cuda] [--tiny] [Google Benchmark's flags]
//
// Bytes are those read plus those written, and of_copy is the kernel's bandwidth over the copy's.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <functional>
#include <iostream>

#include "bench/rank_of_two.h"
#include "common/must.h"

namespace muster::bench {
namespace {

using internal::Device;

struct Work {
  std::function<Status()> launch;
  int64_t bytes;  // 0 for a kernel that is bound by latency.
};

Work Pack(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const RankOfTwo::Side& own = rank.own;
  const kernels::ExpandRowsArgs args = {own.linked, rank.Rows(own.linked.num_tokens),
                                        rank.Rows(rank.num_rows), rank.Rows(own.num_wired)};
  return {[&kernels, args] { return kernels.ExpandRows(args, nullptr); },
          (own.linked.num_tokens + own.num_rows + own.num_wired) * rank.row_bytes};
}

Work PackFp8(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const RankOfTwo::Side& own = rank.own;
  const int64_t hidden = own.linked.hidden;
  const int64_t scale_bytes = kernels::ScalesPerRow(hidden) * 4;
  const kernels::QuantizeRowsArgs args = {
      {own.linked, rank.Rows(own.linked.num_tokens), rank.Allocate(rank.num_rows * hidden),
       rank.Allocate(own.num_wired * hidden)},
      static_cast<float*>(rank.Allocate(rank.num_rows * scale_bytes)),
      static_cast<float*>(rank.Allocate(own.num_wired * scale_bytes))};
  return {[&kernels, args] { return kernels.QuantizeRows(args, nullptr); },
          own.linked.num_tokens * rank.row_bytes +
              (own.num_rows + own.num_wired) * (hidden + scale_bytes)};
}

Work Expand(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const RankOfTwo::Side& arrivals = rank.arrivals;
  const kernels::ExpandRowsArgs args = {arrivals.linked, rank.Rows(arrivals.linked.num_tokens),
                                        rank.Rows(rank.num_rows)};
  return {[&kernels, args] { return kernels.ExpandRows(args, nullptr); },
          (arrivals.linked.num_tokens + arrivals.num_rows) * rank.row_bytes};
}

Work Reduce(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const RankOfTwo::Side& own = rank.own;
  const kernels::ReduceRowsArgs args = {own.linked, rank.Rows(rank.num_rows),
                                        static_cast<float*>(rank.Allocate(rank.num_rows * 4)),
                                        rank.Rows(own.num_wired), rank.Rows(own.linked.num_tokens)};
  return {[&kernels, args] { return kernels.ReduceRows(args, nullptr); },
          (own.linked.num_tokens + own.num_rows + own.num_wired) * rank.row_bytes};
}

Work ReduceBackward(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const RankOfTwo::Side& own = rank.own;
  const kernels::ExpandWeightedArgs args = {{own.linked, rank.Rows(own.linked.num_tokens),
                                             rank.Rows(rank.num_rows), rank.Rows(own.num_wired)},
                                            rank.Rows(rank.num_rows),
                                            static_cast<float*>(rank.Allocate(rank.num_rows * 4)),
                                            static_cast<float*>(rank.Allocate(rank.num_rows * 4)),
                                            rank.Allocate(kernels.DotWorkspaceBytes(own.linked))};
  return {[&kernels, args] { return kernels.ExpandWeighted(args, nullptr); },
          (own.linked.num_tokens + 2 * own.num_rows + own.num_wired) * rank.row_bytes};
}

Work Count(const kernels::Kernels& kernels, RankOfTwo& rank) {
  const kernels::Routes& routes = rank.routes;
  const size_t count_bytes = kernels::CountTable::BytesPerRank(routes.placement);
  const kernels::CountRoutesArgs args = {
      routes,
      {},
      rank.Allocate(kernels.CountWorkspaceBytes(routes)),
      {rank.Allocate(count_bytes), count_bytes},
      static_cast<int32_t*>(rank.Allocate(routes.num_slots() * 4)),
      static_cast<int32_t*>(rank.Allocate(routes.num_slots() * 4))};
  return {[&kernels, args] { return kernels.CountRoutes(args, nullptr); }, 0};
}

// On a GPU, several launches run back to back between the events, which hides the first one's
// delay.
double SecondsPerLaunch(Device& device, const std::function<Status()>& launch) {
  const int count = device.is_async() ? 10 : 1;
  const auto start = Must(device.NewEvent(Device::EventKind::kTimed));
  const auto end = Must(device.NewEvent(Device::EventKind::kTimed));
  if (device.is_async()) Must(launch());
  Must(start->Record(nullptr));
  for (int i = 0; i < count; ++i) Must(launch());
  Must(end->Record(nullptr));
  while (!Must(end->IsDone())) {
  }
  return static_cast<double>(Must(end->NanosecondsSince(*start))) * 1e-9 / count;
}

using MakeWork = Work (*)(const kernels::Kernels&, RankOfTwo&);

// The kernel and the copy take turns, so that both see the same machine.
void Measure(benchmark::State& state, Device* device, const Shape& shape, MakeWork make_work) {
  RankOfTwo rank(*device, shape);
  const Work work = make_work(device->kernels(), rank);
  void* to = rank.Allocate(work.bytes / 2);
  const void* from = rank.Allocate(work.bytes / 2);
  const auto copy = [&] { return device->Copy(to, from, work.bytes / 2, nullptr); };
  std::vector<double> ratios;
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = SecondsPerLaunch(*device, work.launch);
    state.SetIterationTime(seconds);
    ratios.push_back(SecondsPerLaunch(*device, copy) / seconds);
  }
  if (work.bytes == 0) return;
  std::ranges::sort(ratios);
  state.counters["of_copy"] = ratios[ratios.size() / 2];
  state.SetBytesProcessed(state.iterations() * work.bytes);
}

int Main(std::vector<std::string_view> flags) {
  const bool cuda = std::erase(flags, "--cuda") > 0;
  const bool tiny = std::erase(flags, "--tiny") > 0;
  if (!flags.empty()) throw std::runtime_error(StrCat("unknown flag ", flags[0]));
  const auto device = Must(Device::Open(cuda ? DeviceKind::kCuda : DeviceKind::kCpu, 0));
  std::vector<Shape> shapes = {{4096, 7168, 256, 8}, {4096, 4096, 8, 2}, {128, 7168, 256, 8}};
  if (tiny) shapes = {{4, 128, 8, 2}};
  for (const Shape& shape : shapes) {
    for (const auto& [name, make_work] : {std::pair<std::string, MakeWork>("pack", Pack),
                                          {"pack_fp8", PackFp8},
                                          {"expand", Expand},
                                          {"reduce", Reduce},
                                          {"reduce_backward", ReduceBackward},
                                          {"count", Count}}) {
      benchmark::RegisterBenchmark(StrCat(name, "/", shape.Name()).c_str(), Measure, device.get(),
                                   shape, make_work)
          ->UseManualTime()
          ->Iterations(tiny ? 1 : 30)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  return benchmark::RunSpecifiedBenchmarks() > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  try {
    return muster::bench::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "kernels_bench: " << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
