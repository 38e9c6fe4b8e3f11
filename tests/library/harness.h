// Runs a test's ranks as threads, on the CPU or on a GPU for each, through the public API.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tests/library/fake_agent.h"
#include "tests/matchers.h"

namespace muster::test {

// What one rank of a test has.
class Rank {
 public:
  Rank(Session opened, Page& page);
  Rank(const Rank&) = delete;
  ~Rank();

  // `values` converted to `dtype`, starting `offset` elements into an aligned buffer.
  Tensor Upload(const std::vector<float>& values, DType dtype, int64_t cols = 1, int offset = 0);
  Tensor UploadBytes(std::span<const char> bytes, DType dtype, int64_t cols = 1);
  // These wait for the device.
  std::vector<float> Read(const TensorView& tensor) const;
  void ReadBytes(const void* from, std::span<char> to) const;
  float ReadOne(const TensorView& tensor) const { return Read(tensor).at(0); }

  // Keeps the rank's stream busy for a time.
  void Sleep(std::chrono::milliseconds duration) const;
  ExpertParallel Experts(const ExpertParallelOptions& options) const {
    return Must(ExpertParallel::Create(world, options));
  }

  std::unique_ptr<Session> session;
  Group world;
  const int rank;
  Page& page;
  // A stream of the rank's own, and an allocator whose memory starts out as NaNs.
  CallOptions call;

 private:
  std::unique_ptr<Allocator> allocator_;
};

// The devices that this build and this machine have.
std::vector<DeviceKind> AvailableDevices();
std::string NameOfDevice(const ::testing::TestParamInfo<DeviceKind>& info);

// Skips the test if a machine has too few real GPUs.
void RunRanks(DeviceKind device, const LayoutSpec& layout, const std::function<void(Rank&)>& body);
// Calls `body` with each number below `count`, all at once.
void InThreads(int count, const std::function<void(int)>& body);

class OnEachDevice : public ::testing::TestWithParam<DeviceKind> {
 protected:
  static void Run(int num_ranks, const std::function<void(Rank&)>& body) {
    RunRanks(GetParam(), {.world = num_ranks}, body);
  }
};

#define RUN_ON_EACH_DEVICE(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(AvailableDevices()), NameOfDevice)

// Waits for another thread, and ends the test if that takes absurdly long.
void Await(const std::function<bool()>& condition);

// Sets a variable for as long as it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace muster::test
