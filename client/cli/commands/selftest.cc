#include <absl/cleanup/cleanup.h>

#include "client/cli/launch_command.h"
#include "control/connection/folder_claim.h"
#include "control/os/gpus.h"
#include "control/os/process.h"

namespace muster::cli {
namespace {

namespace fs = std::filesystem;

// One worker alone would exchange nothing.
constexpr int kFewestWorkers = 2;

absl::StatusOr<int> RunAlone(launch::RunRequest& run) {
  unsetenv(kCredentialsVariable);  // They are for a job with other hosts.
  const std::string temporary = Variable("TMPDIR");
  run.job.folder = StrCat(temporary.empty() ? "/tmp" : temporary, "/muster-selftest-XXXXXX");
  if (mkdtemp(run.job.folder.data()) == nullptr) return ErrnoError("cannot make " + run.job.folder);
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    fs::remove_all(run.job.folder, ignored);
  };
  return launch::Run(run);
}

// Every host runs the same command, and the first to get here also runs the daemon.
absl::StatusOr<int> RunWithOtherHosts(launch::RunRequest& run) {
  const fs::path folder = JobFolder(run.job.folder).path() / "selftest";
  run.job.folder = folder;
  MUSTER_RETURN_IF_ERROR(JobFolder(folder).Make());
  const auto first = FolderClaim::Take(JobFolder(folder / "starter"));
  if (!first.ok() && !absl::IsAlreadyExists(first.status())) return first.status();
  run.with_daemon = first.ok();
  return launch::Run(run);
}

// This host's part in a job of its own, which leaves the user's job alone.
class SelftestCommand final : public LaunchCommand {
 public:
  explicit SelftestCommand(const Context& context)
      : LaunchCommand(context, "--world is -n unless it is given",
                      "-n is the visible GPUs. With none, or with --share-gpus, it is --world, or "
                      "at least 2") {
    app_.footer("With no layout, all ranks are one ep group. For several hosts, run it on each.");
    Remove(daemon_flags_,
           {"--max-restarts", "--stall-after", "--fresh", "--profile-config", "--profile"});
    Remove(agent_flags_,
           {"--data", "--steps", "--spare-experts", "--log-dir", "--observe", "--step-on"});
    app_.add_option("--engine", engine_, "The engine of dispatch and combine [muster]")
        ->transform(CLI::IsMember({"muster", "nccl_ep"}, CLI::ignore_case));
    app_.add_option("--transport", transport_, "How the ranks of a host reach each other [auto]")
        ->transform(CLI::IsMember({"auto", "peer", "network"}, CLI::ignore_case));
    app_.add_flag("--json", as_json_, "Print one line of JSON");
  }

 private:
  absl::StatusOr<int> Launch() override {
    launch::RunRequest run = Request();
    MUSTER_ASSIGN_OR_RETURN(run.num_workers, CountWorkers());
    if (!has_world()) run.layout.world = run.num_workers;
    const auto is_given = [&](const char* flag) { return daemon_flags_->count(flag) > 0; };
    if (std::ranges::none_of(std::array{"--tp", "--cp", "--pp", "--ep", "--etp"}, is_given)) {
      run.layout.ep = run.layout.world;
      run.daemon_flags.insert(run.daemon_flags.end(), {"--ep", std::to_string(run.layout.ep)});
    }
    run.fresh = true;
    run.agent_flags.insert(run.agent_flags.end(),
                           {"--", ShippedProgram("libexec/muster-selftest")});
    if (engine_ == "nccl_ep") run.agent_flags.emplace_back("--nccl-ep");
    if (!transport_.empty()) setenv("MUSTER_TRANSPORT", transport_.c_str(), /*overwrite=*/1);
    if (as_json_) run.agent_flags.emplace_back("--json");
    return run.layout.world > run.num_workers ? RunWithOtherHosts(run) : RunAlone(run);
  }

  absl::StatusOr<int> CountWorkers() const {
    if (agent_.nproc) return *agent_.nproc;
    std::vector<v1::Device> gpus;
    if (agent_.device != "cpu") {
      MUSTER_ASSIGN_OR_RETURN(gpus, VisibleGpus());
    }
    const int num_gpus = static_cast<int>(gpus.size());
    const int world = daemon_.layout.world;
    if (num_gpus == 0 || agent_.may_share_gpus) {
      return has_world() ? world : std::max(num_gpus, kFewestWorkers);
    }
    return has_world() ? std::min(num_gpus, world) : num_gpus;
  }

  std::string engine_;
  std::string transport_;
  bool as_json_ = false;
};

const bool kSelftestIsListed = List<SelftestCommand>(
    {"selftest", Section::kPrepare, "Check dispatch, combine and loss, and measure bandwidth",
     "muster selftest\n"
     "srun -N 4 muster selftest --world 32 --tp 2 --ep 16 --listen 0.0.0.0:0"});

}  // namespace
}  // namespace muster::cli
