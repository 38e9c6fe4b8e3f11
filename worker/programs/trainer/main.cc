// What muster-worker runs when it is given no COMMAND.
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "worker/programs/trainer/trainer.h"

namespace muster::trainer {
namespace {

// Only a job that may restart needs one. It has the job's id, so that no later job takes it up.
std::filesystem::path CheckpointFile() {
  const char* restarts = std::getenv("TORCHELASTIC_MAX_RESTARTS");
  const char* folder = std::getenv("MUSTER_JOB");
  const char* job = std::getenv("TORCHELASTIC_RUN_ID");
  if (restarts == nullptr || std::atoi(restarts) == 0 || folder == nullptr || job == nullptr) {
    return {};
  }
  return std::filesystem::path(folder) / (std::string("trainer-") + job + ".checkpoint");
}

template <typename Int>
Result<Int> ReadCount(std::string_view flag, std::string_view text, Int most) {
  Int count = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, count);
  if (error == std::errc() && stop == end && count >= 0 && count <= most) return count;
  return Status(StatusCode::kInvalidArgument, std::string(flag) + " is '" + std::string(text) +
                                                  "', not a number from 0 to " +
                                                  std::to_string(most));
}

Status Run(std::span<char*> arguments, std::optional<Session>& session) {
  Corpus corpus;
  TrainOptions options = {.checkpoint = CheckpointFile()};
  for (; !arguments.empty(); arguments = arguments.subspan(2)) {
    const std::string_view flag = arguments.size() >= 2 ? arguments[0] : "";
    if (flag == "--steps") {
      MUSTER_ASSIGN_OR_RETURN(options.steps, ReadCount(flag, arguments[1], INT64_MAX));
    } else if (flag == "--spare-experts") {
      MUSTER_ASSIGN_OR_RETURN(options.spare_experts, ReadCount<int>(flag, arguments[1], kExperts));
    } else if (flag == "--data") {
      MUSTER_ASSIGN_OR_RETURN(corpus, Corpus::Open(arguments[1]));
    } else {
      return {StatusCode::kInvalidArgument,
              "usage: muster-trainer [--steps N] [--data FILE] [--spare-experts N]"};
    }
  }

  MUSTER_ASSIGN_OR_RETURN(
      session, Session::Init({.groups = {Model::kGroups.begin(), Model::kGroups.end()}}));
  if (session->rank() == 0) {
    options.log = [](int64_t step, float loss) {
      std::printf("step %" PRId64 "  loss %.4f\n", step, loss);
      std::fflush(stdout);
    };
  }
  return Train(*session, corpus, options);
}

}  // namespace
}  // namespace muster::trainer

int main(int argc, char** argv) {
  // It closes only after the error is printed. On a GPU that can last until the agent's SIGTERM.
  std::optional<muster::Session> session;
  const muster::Status status = muster::trainer::Run({argv + 1, argv + argc}, session);
  if (status.ok()) return EXIT_SUCCESS;
  const char* rank = std::getenv("RANK");
  std::fprintf(stderr, "muster-trainer, rank %s: %s\n", rank != nullptr ? rank : "unknown",
               status.message().c_str());
  return EXIT_FAILURE;
}
