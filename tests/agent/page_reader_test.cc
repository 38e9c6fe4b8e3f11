#include "worker/agent/page_reader.h"

#include "tests/matchers.h"

namespace muster::test {
namespace {

// The step time that is reported after each of these steps, in microseconds.
std::vector<uint64_t> PacesAfter(const std::vector<uint64_t>& durations_us) {
  const auto page = std::make_unique<Page>();
  agent::PageReader reader(*page, 0);
  agent::Batcher batcher;
  v1::WorkerStatus status;
  std::vector<uint64_t> paces;
  for (const uint64_t duration : durations_us) {
    page->steps.Push({.step = std::ssize(paces), .duration_ns = duration * 1000});
    reader.Read({}, status, batcher);
    paces.push_back(status.step_ns() / 1000);
  }
  return paces;
}

// A selection would otherwise be aimed at a step that is hours away.
TEST(StepPace, AnEmptyFirstStepDoesNotSetIt) {
  EXPECT_THAT(PacesAfter({6, 900'000, 800'000}), testing::ElementsAre(50'000, 900'000, 800'000));
}

TEST(StepPace, ASlowFirstStepAndALaterOutlierAreForgotten) {
  EXPECT_THAT(PacesAfter({9'000'000, 20, 21, 5000}), testing::ElementsAre(9'000'000, 20, 20, 21));
}

}  // namespace
}  // namespace muster::test
