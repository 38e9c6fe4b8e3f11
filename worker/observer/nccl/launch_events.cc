#include "worker/observer/nccl/launch_events.h"

#include <cmath>
#include <set>
#include <vector>

#include "common/cuda_driver.h"

namespace muster::internal {
namespace {

// The driver's functions, looked up once. NCCL has loaded it by the time that it launches.
struct EventCalls {
  static const EventCalls* Get() {
    static const std::optional<EventCalls> kCalls =
        CudaDriver::Find() != nullptr ? std::optional(EventCalls{*CudaDriver::Find()})
                                      : std::nullopt;
    return kCalls && kCalls->record != nullptr ? &*kCalls : nullptr;
  }

  const CudaDriver& driver;
  int (*current_context)(void**) = driver.Function<void**>("cuCtxGetCurrent");
  int (*record)(void*, void*) = driver.Function<void*, void*>("cuEventRecord");
  int (*query)(void*) = driver.Function<void*>("cuEventQuery");
  int (*elapsed)(float*, void*,
                 void*) = driver.Function<float*, void*, void*>("cuEventElapsedTime");
};

constexpr int kNotReady = 600;
constexpr int kRelaxedCapture = 2;

}  // namespace

std::optional<size_t> LaunchEvents::Begin(uint64_t batch, void* stream) {
  const size_t index = next_++ % launches_.size();
  Launch& launch = launches_[index];
  if (State free = State::kFree; !launch.state.compare_exchange_strong(free, State::kClaimed)) {
    return std::nullopt;
  }
  ++num_busy_;
  launch.batch = batch;
  launch.stream = stream;
  launch.state = State::kLaunching;
  launch.is_recorded = Prepare(launch) && EventCalls::Get()->record(launch.start, stream) == 0;
  return index;
}

void LaunchEvents::End(size_t launch) {
  Launch& ended = launches_[launch % launches_.size()];
  if (ended.state != State::kLaunching) return;
  ended.is_recorded = ended.is_recorded && EventCalls::Get()->record(ended.end, ended.stream) == 0;
  ended.state = State::kLaunched;
}

bool LaunchEvents::Prepare(Launch& launch) {
  const EventCalls* calls = EventCalls::Get();
  void* context = nullptr;
  if (calls == nullptr || calls->current_context(&context) != 0) return false;
  if (context == launch.context && launch.end != nullptr) return true;
  launch.context = context;
  for (void** event : {&launch.start, &launch.end}) {
    if (*event != nullptr) calls->driver.Try("cuEventDestroy_v2", *event);
    *event = nullptr;
  }
  return calls->driver.Try("cuEventCreate", &launch.start, 0U) == 0 &&
         calls->driver.Try("cuEventCreate", &launch.end, 0U) == 0;
}

std::optional<uint64_t> LaunchEvents::Read(const Launch& launch) {
  if (!launch.is_recorded) return 0;
  const EventCalls& calls = *EventCalls::Get();
  if (calls.query(launch.end) == kNotReady) return std::nullopt;
  float milliseconds = 0;
  if (calls.elapsed(&milliseconds, launch.start, launch.end) != 0 || milliseconds < 0) return 0;
  return static_cast<uint64_t>(std::llround(milliseconds * 1e6));
}

std::map<uint64_t, uint64_t> LaunchEvents::TakeFinished() {
  std::map<uint64_t, uint64_t> finished;
  if (num_busy_ == 0) return finished;
  // Or a query would end a capture on another thread with an error.
  if (int mode = kRelaxedCapture; EventCalls::Get() != nullptr) {
    EventCalls::Get()->driver.Try("cuThreadExchangeStreamCaptureMode", &mode);
  }
  std::set<uint64_t> running;
  std::vector<std::pair<Launch*, uint64_t>> done;
  for (Launch& launch : launches_) {
    const State state = launch.state;
    if (state < State::kLaunching) continue;
    if (const auto nanoseconds = state == State::kLaunched ? Read(launch) : std::nullopt) {
      done.emplace_back(&launch, *nanoseconds);
    } else {
      running.insert(launch.batch);
    }
  }
  for (const auto& [launch, nanoseconds] : done) {
    if (running.contains(launch->batch)) continue;
    finished[launch->batch] += nanoseconds;
    launch->state = State::kFree;
    --num_busy_;
  }
  return finished;
}

}  // namespace muster::internal
