#include <sanitizer/allocator_interface.h>

#include "common/must.h"
#include "common/text.h"
#include "control/ending.h"
#include "tests/fuzz/fuzzers.h"
#include "worker/agent/reporting/worker_page.h"

namespace muster::fuzz {
namespace {

constexpr int kRank = 3;
constexpr size_t kMaxMessageBytes = size_t{4} << 20;  // gRPC's.
// All that one Read may allocate, freed or not. It stands for time too, and is the same in every
// run.
constexpr size_t kMaxBytesPerRead = size_t{96} << 20;

thread_local size_t allocated_bytes = 0;

// Past its end come zeros.
class Script {
 public:
  explicit Script(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view Bytes(size_t count) {
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(bytes.size());
    return bytes;
  }
  template <typename T>
  T Take() {
    T value{};
    Bytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }
  template <typename T, size_t kCapacity>
  void Fill(Queue<T, kCapacity>& queue) {
    const int copies = 1 + Take<uint8_t>();
    const T item = Take<T>();
    for (int i = 0; i < copies; ++i) queue.Push(item);
  }

 private:
  std::string_view rest_;
};

// Any bytes anywhere, counted from one of the fields so that the small ones are hit.
void Scribble(Script& script, Page& page) {
  void* const fields[] = {&page.heartbeat, &page.step,      &page.applied,   &page.found_layout,
                          &page.groups,    &page.num_names, &page.num_notes, &page.timings,
                          &page.steps,     &page,           &page.mismatch};
  char* const field = static_cast<char*>(fields[script.Take<uint8_t>() % std::size(fields)]);
  const size_t room = reinterpret_cast<char*>(&page + 1) - field;
  const size_t offset = script.Take<uint16_t>() % room;
  script.Bytes(script.Take<uint8_t>()).copy(field + offset, room - offset);
}

// The daemon adds to steps, and works out others from them.
bool IsStep(int64_t step) { return step >= 0 && step <= int64_t{1} << 62; }
bool IsLabel(const std::string& text) {
  return text.size() <= kMaxNameBytes && Printable(text) == text;
}
bool IsOp(const v1::Op& op) {
  return IsLabel(op.name()) && IsLabel(op.label()) && IsLabel(op.group()) && op.group_size() >= 0 &&
         op.group_size() <= kMaxWorldSize && v1::TimeSource_IsValid(op.clock());
}

void CheckBatch(const v1::Batch& batch) {
  REQUIRE(std::ranges::all_of(batch.names(), IsLabel));
  for (const v1::TimingSum& sum : batch.sums()) {
    REQUIRE(sum.rank() == kRank && IsOp(sum.op()));
    REQUIRE(sum.size_class() == SizeClassOf(sum.size_class()));
    const Histogram durations = FromProto(sum.durations());
    REQUIRE(durations.count() > 0 && durations.min() <= durations.max());
  }
  for (const v1::TimingSeries& series : batch.series()) {
    REQUIRE(series.rank() == kRank && IsOp(series.op()));
    REQUIRE(std::ranges::all_of(series.steps(), IsStep));
    REQUIRE(series.bytes_size() == series.steps_size() &&
            series.durations_ns_size() == series.steps_size());
  }
  for (const auto& [rank, count] : batch.dropped()) REQUIRE(rank == kRank && count > 0);
  for (const v1::StepSummary& step : batch.steps()) REQUIRE(IsStep(step.step()));
  for (const v1::ExpertLoad& load : batch.expert_loads()) {
    REQUIRE(IsLabel(load.layer()) && IsWellFormed(load));
  }
  for (const v1::MadeGroup& group : batch.groups()) {
    const auto& ranks = group.ranks();
    REQUIRE(IsLabel(group.hint()) && !ranks.empty());
    REQUIRE(ranks[0] >= 0 && *ranks.rbegin() < kMaxWorldSize);
    REQUIRE(std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal()) == ranks.end());
  }
}

void CheckReport(agent::WorkerPage& worker, agent::Batcher& batcher) {
  v1::Report report;
  if (std::optional<v1::Batch> batch = batcher.Next()) *report.mutable_batch() = *std::move(batch);
  worker.AddTo(report, /*with_timings=*/true);
  const std::string bytes = report.SerializeAsString();
  REQUIRE(bytes.size() < kMaxMessageBytes && v1::Report().ParseFromString(bytes));

  const v1::WorkerStatus& status = report.workers(0);
  REQUIRE(IsStep(status.step()) && IsStep(status.applied_step()));
  REQUIRE(IsStep(status.last_op().step()) && IsOp(status.last_op().op()));
  REQUIRE(!report.has_found_layout() || FromProto(report.found_layout()).ok());
  REQUIRE(report.layout_misfit().size() <= kMaxSentenceBytes);
  CheckBatch(report.batch());
  batcher.OnStored(report.batch().sequence());
}

}  // namespace

// The input is a series of letters, each for something that the worker or the agent does, and each
// followed by the bytes that it needs.
void FuzzPage(std::string_view input) {
  [[maybe_unused]] static const int kHooks = __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void*, size_t bytes) { allocated_bytes += bytes; },
      [](const volatile void*) {});
  agent::WorkerPage worker = Must(agent::WorkerPage::Create(kRank));
  Page& page = const_cast<Page&>(*worker);
  agent::Batcher batcher;
  agent::Clock::time_point now;
  const auto read = [&] {
    allocated_bytes = 0;
    worker.Read(now += std::chrono::seconds(1), batcher);
    REQUIRE(allocated_bytes <= kMaxBytesPerRead);
  };

  constexpr int kMaxActions = 16;
  Script script(input);
  for (int i = 0; i < kMaxActions && !script.empty(); ++i) {
    const char action = script.Take<char>();
    if (action == 'W') Scribble(script, page);
    if (action == 'T') script.Fill(page.timings);
    if (action == 'S') script.Fill(page.steps);
    if (action == 'G') script.Fill(page.groups);
    if (action == 'N') {
      page.names[page.num_names++ % kMaxNames] = Name::From(script.Bytes(script.Take<uint8_t>()));
    }
    if (action == 'O') {
      page.notes[page.num_notes++ % page.notes.size()].Write(script.Take<OpNote>());
    }
    if (action == 'E') {
      page.expert_layers[page.num_expert_layers++ % kMaxExpertLayers] = script.Take<ExpertLayer>();
    }
    if (action == 'X') {
      const uint16_t index = script.Take<uint16_t>();
      page.expert_counters[index % kMaxExpertCounters] = script.Take<uint64_t>();
    }
    if (action == 'D') {
      auto& counters = page.dispatch_counters[script.Take<uint8_t>() % kMaxExpertLayers];
      counters.count = script.Take<uint64_t>();
      counters.rows_after_lending = script.Take<uint64_t>();
    }
    if (action == 'A') page.applied.Write(script.Take<AppliedSelection>());
    if (action == 'L') page.found_layout.Write(script.Take<PageLayout>());
    if (action == 'M') page.layout_misfit.Write(script.Take<FailureText>());
    if (action == 'R') read();
    if (action == 'B') CheckReport(worker, batcher);
    if (action == 'C') batcher.OnReconnected();
  }
  read();
  worker.End(/*is_dead=*/false, EndingOf(0), batcher);
  CheckReport(worker, batcher);
}

}  // namespace muster::fuzz
