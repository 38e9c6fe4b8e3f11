// What each command that starts no job does, once its flags have been read.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/answer.h"
#include "control/options.h"

namespace muster::cli {

// The flags of all commands. Each reads its own.
struct Arguments {
  JobOptions job;
  OutputOptions output;
  LayoutSpec layout;
  bool wait = false;
  int rank = 0;
  int64_t last = 0;
  std::vector<std::string> groups;
  std::vector<std::string> where;
  std::vector<std::string> by;
  std::vector<std::string> ops;
  std::optional<std::string> step_range;
  int64_t window_steps = 0;
  double window_seconds = 0;
  int64_t every = 0;
  std::optional<std::string> config;
  bool nvtx = false;
  bool cuda_profiler = false;
  bool check = false;
  bool hosts_only = false;
  std::array<std::string, 2> compared_jobs;
  std::string trace_file;
  bool saved = false;
  std::string layer;
};

// A flag may be repeated, and each may hold a list. Protobuf takes only valid UTF-8.
std::string Joined(const std::vector<std::string>& values);
absl::StatusOr<v1::StepRange> ParseStepRange(std::string_view text);

// For --check, once the answer has been printed.
inline absl::Status Unhealthy() { return absl::OutOfRangeError("the job is not healthy"); }

using Command = absl::Status (*)(client::Client&, const Arguments&);

absl::Status Plan(client::Client& client, const Arguments& arguments);
absl::Status Status(client::Client& client, const Arguments& arguments);
absl::Status Ranks(client::Client& client, const Arguments& arguments);
absl::Status Rank(client::Client& client, const Arguments& arguments);
absl::Status Topology(client::Client& client, const Arguments& arguments);
absl::Status ProfileOn(client::Client& client, const Arguments& arguments);
absl::Status ProfileOff(client::Client& client, const Arguments& arguments);
absl::Status ProfileShow(client::Client& client, const Arguments& arguments);
absl::Status ProfileReset(client::Client& client, const Arguments& arguments);
absl::Status Timings(client::Client& client, const Arguments& arguments);
absl::Status Steps(client::Client& client, const Arguments& arguments);
absl::Status Events(client::Client& client, const Arguments& arguments);
absl::Status Why(client::Client& client, const Arguments& arguments);
absl::Status Stacks(client::Client& client, const Arguments& arguments);
absl::Status Stragglers(client::Client& client, const Arguments& arguments);
absl::Status Experts(client::Client& client, const Arguments& arguments);
absl::Status Diff(client::Client& client, const Arguments& arguments);
absl::Status Trace(client::Client& client, const Arguments& arguments);
absl::Status Stop(client::Client& client, const Arguments& arguments);

}  // namespace muster::cli
