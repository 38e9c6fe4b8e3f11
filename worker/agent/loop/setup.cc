#include "worker/agent/loop/setup.h"

#include <sched.h>
#include <unistd.h>

#include "common/errors.h"
#include "control/connection/git_ignore.h"
#include "control/convert.h"
#include "control/launch/observer_variables.h"
#include "control/os/gpus.h"
#include "control/os/network.h"
#include "control/os/process.h"
#include "worker/agent/health/driver_check.h"

namespace muster::agent {
namespace {

namespace fs = std::filesystem;

constexpr char kNprocVariable[] = "PET_NPROC_PER_NODE";  // torchrun's, which Kubeflow sets.

absl::Status CheckData(const std::string& path) {
  const auto refuse = [&](std::string_view why) {
    return absl::InvalidArgumentError(StrCat("the data file '", path, "' ", why));
  };
  std::error_code error;
  if (access(path.c_str(), R_OK) != 0) return refuse(SystemError("cannot be read").message());
  if (!fs::is_regular_file(path, error)) return refuse("is not a regular file");
  return fs::file_size(path, error) == 0 ? refuse("is empty") : absl::OkStatus();
}

// Those that were given, each followed by its value.
std::vector<std::string> TrainerFlags(const AgentOptions& options) {
  std::vector<std::string> flags;
  if (options.data) flags.insert(flags.end(), {"--data", *options.data});
  if (options.steps) flags.insert(flags.end(), {"--steps", std::to_string(*options.steps)});
  if (options.spare_experts) {
    flags.insert(flags.end(), {"--spare-experts", std::to_string(*options.spare_experts)});
  }
  return flags;
}

absl::StatusOr<std::vector<std::string>> ChooseCommand(const AgentOptions& options) {
  std::vector<std::string> command = options.command;
  const std::vector<std::string> flags = TrainerFlags(options);
  if (command.empty()) {
    if (options.data) MUSTER_RETURN_IF_ERROR(CheckData(*options.data));
    command = {ShippedProgram("libexec/muster-trainer")};
    command.insert(command.end(), flags.begin(), flags.end());
  } else if (!flags.empty()) {
    return absl::InvalidArgumentError(
        StrCat(flags[0], " is for the built-in trainer, not for a COMMAND"));
  }
  MUSTER_RETURN_IF_ERROR(FindCommand(command[0]).status());
  return command;
}

int CountCpus() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed)
                                                              : kMaxWorkersPerHost;
}

// `wanted` is kNprocVariable's value, and means what it does to torchrun.
absl::StatusOr<int> CountWorkers(const std::string& wanted, int num_gpus) {
  if (wanted.empty()) return std::max(num_gpus, 1);
  if ((wanted == "auto" || wanted == "gpu") && num_gpus > 0) return num_gpus;
  if (wanted == "auto" || wanted == "cpu") return CountCpus();
  if (wanted == "gpu") {
    return absl::InvalidArgumentError(
        StrCat(kNprocVariable, " is gpu, but there is no GPU to use"));
  }
  const int64_t number = ParseInt(wanted).value_or(0);
  if (number >= 1 && number <= kMaxWorkersPerHost) return static_cast<int>(number);
  return absl::InvalidArgumentError(StrCat(kNprocVariable, " is '", wanted,
                                           "', not auto, gpu, cpu or a number from 1 to ",
                                           kMaxWorkersPerHost));
}

// Deals the workers round the GPUs. Each will see only its own.
void ShareGpus(const std::vector<v1::Device>& gpus, int num_workers, Setup& setup) {
  setup.num_shared_gpus = static_cast<int>(gpus.size());
  for (int i = 0; i < num_workers; ++i) {
    v1::Device& device = *setup.host.add_devices() = gpus[i % setup.num_shared_gpus];
    device.set_name("cuda:0");
  }
}

absl::Status ChooseDevices(const AgentOptions& options, Setup& setup) {
  const std::string wanted =
      options.nproc ? std::to_string(*options.nproc) : Variable(kNprocVariable);
  setup.is_cpu_wanted = options.device == "cpu" || (options.device == "auto" && wanted == "cpu");
  std::vector<v1::Device> gpus;
  if (!setup.is_cpu_wanted) {
    MUSTER_ASSIGN_OR_RETURN(gpus, VisibleGpus());
  }
  MUSTER_ASSIGN_OR_RETURN(const int num_workers,
                          CountWorkers(wanted, static_cast<int>(gpus.size())));
  if (gpus.empty() && options.device != "cuda") {
    for (int i = 0; i < num_workers; ++i) setup.host.add_devices()->set_name("cpu");
    return absl::OkStatus();
  }
  setup.device = DeviceKind::kCuda;
  if (num_workers <= std::ssize(gpus)) {
    setup.host.mutable_devices()->Assign(gpus.begin(), gpus.begin() + num_workers);
  } else if (options.may_share_gpus && !gpus.empty()) {
    ShareGpus(gpus, num_workers, setup);
  } else {
    return absl::InvalidArgumentError(
        StrCat("this host has ", Plural(std::ssize(gpus), "visible GPU"), " for ",
               Plural(num_workers, "worker"), "; ",
               gpus.empty() ? StrCat(WhyNoGpuIsVisible(), ", so mend that or pass --device cpu")
                            : "lower --nproc, or pass --share-gpus or --device cpu"));
  }
  return absl::OkStatus();
}

// Logs may hold secrets. A folder that was there before may have the user's own files.
absl::Status MakeLogFolder(const std::string& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) IgnoreWholeFolder(folder);
  if (!error) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StrCat("cannot make the log folder '", folder, "': ", error.message()));
}

}  // namespace

absl::Status Setup::Observe(const std::string& step_on) {
  if (std::exchange(observes, true)) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(variables, ObserverVariables(step_on));
  return absl::OkStatus();
}

absl::StatusOr<v1::HostInfo> DescribeHost(const AgentOptions& options) {
  for (const std::string& text : {HostNameOf(options), options.location}) {
    MUSTER_RETURN_IF_ERROR(CheckLabel(text));
  }
  v1::HostInfo host;
  host.set_name(HostNameOf(options));
  host.set_location(options.location);
  if (!options.address.empty()) {
    MUSTER_ASSIGN_OR_RETURN(const auto addresses, Resolve(options.address));
    host.set_address(addresses.front());
  }
  return host;
}

absl::StatusOr<Setup> Prepare(const AgentOptions& options) {
  Setup setup;
  MUSTER_ASSIGN_OR_RETURN(setup.host, DescribeHost(options));
  setup.is_built_in = options.command.empty();
  if (options.observe) {
    if (setup.is_built_in) return absl::InvalidArgumentError("--observe needs a COMMAND");
    MUSTER_RETURN_IF_ERROR(setup.Observe(options.step_on));
  } else if (options.step_on != "auto") {
    return absl::InvalidArgumentError("--step-on needs --observe");
  }
  MUSTER_ASSIGN_OR_RETURN(setup.command, ChooseCommand(options));
  MUSTER_RETURN_IF_ERROR(ChooseDevices(options, setup));
  if (setup.device == DeviceKind::kCuda) MUSTER_RETURN_IF_ERROR(CheckDriverFor(setup.command[0]));

  if (options.grace_seconds) setup.grace = absl::Seconds(*options.grace_seconds);
  setup.log_dir = options.log_dir;
  if (!options.log_dir.empty()) MUSTER_RETURN_IF_ERROR(MakeLogFolder(options.log_dir));
  return setup;
}

}  // namespace muster::agent
