// What users can tell musterd and muster-worker. flags.h binds these to the command line.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/layout.h"
#include "common/limits.h"
#include "control/connection/certificate.h"
#include "control/os/network.h"

namespace muster {

// How long workers have to save after a stop, unless --grace says otherwise.
inline constexpr std::chrono::minutes kDefaultGrace(10);
inline constexpr double kMaxGraceSeconds = 1e9;

// With an --on-stall that acts, unless other flags say otherwise. PyTorch's watchdog takes 600 s.
inline constexpr int kDefaultStallAfterSeconds = 300;
inline constexpr int kDefaultRestartsOnStall = 10;

// The built-in trainer's model has no more experts to lend.
inline constexpr int kMaxTrainerSpareExperts = 8;

// How every program finds its job.
struct JobOptions {
  std::string folder;
  double timeout_seconds = 60;
};

struct DaemonOptions {
  bool acts_on_stalls() const { return on_stall.value_or("report") != "report"; }
  int MaxRestarts() const {
    return max_restarts.value_or(on_stall == "restart" ? kDefaultRestartsOnStall : 0);
  }
  // 0 for never.
  double StallAfterSeconds() const {
    return stall_after_seconds.value_or(acts_on_stalls() ? kDefaultStallAfterSeconds : 0);
  }

  LayoutSpec layout;
  std::string listen = "127.0.0.1:0";
  std::string advertise;
  std::string http;            // Empty for none.
  std::string prometheus_dir;  // The same.
  std::optional<int> max_restarts;
  std::optional<double> stall_after_seconds;
  std::optional<std::string> on_stall;
  std::optional<double> host_timeout_seconds;
  bool fresh = false;
  // SIGTERM is taken to have gone to the whole job, whose end is still to be recorded.
  bool outlasts_sigterm = false;
  bool declares_layout = false;  // If not, an observed trainer's own takes its place.
  bool is_external = false;      // Another launcher starts the workers, and tells their number.
  // The selection from the first step: a list of ops or "all", or else a DeepSpeed configuration.
  std::optional<std::string> profile;
  std::optional<std::string> profile_config;
  TlsFiles tls;
};

struct AgentOptions {
  std::optional<int> nproc;
  std::string host;
  std::string location;
  std::string address;
  std::string device = "auto";
  bool may_share_gpus = false;
  std::string log_dir;
  std::optional<std::string> data;
  std::optional<int64_t> steps;
  std::optional<int> spare_experts;
  std::optional<double> grace_seconds;
  std::optional<uint64_t> snapshot_bytes;
  bool is_spare = false;
  bool observe = false;
  std::string step_on = "auto";
  std::vector<std::string> command;  // Empty for the built-in trainer.
};

inline std::string HostNameOf(const AgentOptions& options) {
  return options.host.empty() ? LocalHostName() : options.host;
}

}  // namespace muster
