#include "client/cli/selftest.h"

#include <cstdlib>

#include <absl/cleanup/cleanup.h>

#include "common/text.h"
#include "control/convert.h"
#include "control/flags.h"
#include "control/gpus.h"
#include "control/job_folder.h"
#include "control/process.h"

namespace muster::cli {
namespace {

namespace fs = std::filesystem;

// One worker alone would exchange nothing.
constexpr int kFewestWorkers = 2;

absl::StatusOr<int> CountWorkers(const SelftestRequest& request) {
  if (request.num_workers) return *request.num_workers;
  std::vector<v1::Device> gpus;
  if (request.may_use_gpus) {
    MUSTER_ASSIGN_OR_RETURN(gpus, VisibleGpus());
  }
  const int num_gpus = static_cast<int>(gpus.size());
  if (num_gpus == 0 || request.may_share_gpus) {
    return request.world.value_or(std::max(num_gpus, kFewestWorkers));
  }
  return std::min(num_gpus, request.world.value_or(num_gpus));
}

absl::Status FillIn(SelftestRequest& request) {
  RunRequest& run = request.run;
  MUSTER_ASSIGN_OR_RETURN(run.num_workers, CountWorkers(request));
  run.layout.world = request.world.value_or(run.num_workers);
  if (!request.has_layout) {
    run.layout.ep = run.layout.world;
    run.daemon_flags.insert(run.daemon_flags.end(), {"--ep", std::to_string(run.layout.ep)});
  }
  run.fresh = true;
  run.agent_flags.insert(run.agent_flags.end(), {"--", ShippedProgram("libexec/muster-selftest")});
  if (request.nccl_ep) run.agent_flags.emplace_back("--nccl-ep");
  if (request.json) run.agent_flags.emplace_back("--json");
  return absl::OkStatus();
}

absl::StatusOr<int> RunAlone(RunRequest& run) {
  unsetenv(kCredentialsVariable);  // They are for a job with other hosts.
  const char* temporary = std::getenv("TMPDIR");
  run.job.folder = StrCat(temporary != nullptr && *temporary != '\0' ? temporary : "/tmp",
                          "/muster-selftest-XXXXXX");
  if (mkdtemp(run.job.folder.data()) == nullptr) return ErrnoError("cannot make " + run.job.folder);
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    fs::remove_all(run.job.folder, ignored);
  };
  return Run(run);
}

// Every host runs the same command, and the first to get here also runs the daemon.
absl::StatusOr<int> RunWithOtherHosts(RunRequest& run) {
  const fs::path folder = JobFolder(run.job.folder).path() / "selftest";
  run.job.folder = folder;
  if (std::error_code error; !fs::create_directories(folder, error) && error) {
    return absl::FailedPreconditionError(
        StrCat("cannot make ", folder.string(), ": ", error.message()));
  }
  const absl::StatusOr<UniqueFd> first = LockFile(folder / "first-host");
  if (!first.ok() && !absl::IsAlreadyExists(first.status())) return first.status();
  run.with_daemon = first.ok();
  return Run(run);
}

absl::StatusOr<int> RunSelftest(SelftestRequest& request) {
  MUSTER_RETURN_IF_ERROR(FillIn(request));
  RunRequest& run = request.run;
  return run.layout.world > run.num_workers ? RunWithOtherHosts(run) : RunAlone(run);
}

}  // namespace

int Selftest(SelftestRequest request) {
  const absl::StatusOr<int> status = RunSelftest(request);
  return status.ok() ? *status : ReportOutcome("muster", status.status());
}

}  // namespace muster::cli
