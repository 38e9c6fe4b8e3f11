// What users can tell musterd and muster-worker. flags.h binds these to the command line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/layout.h"
#include "control/limits.h"
#include "control/network.h"

namespace muster {

// How every program finds its job.
struct JobOptions {
  std::string folder;
  double timeout_seconds = 60;
};

// A certificate of the user's own.
struct TlsFiles {
  std::string certificate;
  std::string key;
  std::string authority;  // Empty if the certificate's file has it.
};

struct DaemonOptions {
  LayoutSpec layout;
  std::string listen = "127.0.0.1:0";
  std::string advertise;
  std::string http;  // Empty for none.
  int max_restarts = 0;
  double stall_after_seconds = 0;  // 0 for never.
  bool fresh = false;
  bool declares_layout = false;  // If not, an observed trainer's own takes its place.
  bool has_guests = false;       // Another launcher starts the workers, and tells their number.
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
  bool is_spare = false;
  bool observe = false;
  std::string step_on = "auto";
  std::vector<std::string> command;  // Empty for the built-in trainer.
};

inline std::string HostNameOf(const AgentOptions& options) {
  return options.host.empty() ? LocalHostName() : options.host;
}

}  // namespace muster
