#include "client/cli/demo.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "client/cli/answer.h"
#include "control/flags.h"
#include "control/process.h"

namespace muster::cli {
namespace {

constexpr int64_t kHealthySteps = 10;

struct DemoFault {
  std::string_view name;
  std::string_view planted;  // As worker/demo/main.cc reads it.
  std::string_view story;
  std::string_view command;
};

constexpr DemoFault kDemoFaults[] = {
    {"hang", "absent 2 0 0", "Rank 2 has stopped short of an all_reduce, and the job hangs.",
     "why"},
    {"slow", "late 2 0 60", "Rank 2 now takes 60 ms longer in each step, and so do all the others.",
     "stragglers"},
    {"crash", "killed 2 0 0", "Rank 2 was killed, and the job has failed. Its record remains.",
     "why"}};

std::string ForShell(const std::string& word) {
  const bool is_plain = std::ranges::all_of(word, [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("/._-").find(c) != std::string_view::npos;
  });
  return is_plain ? word : StrCat("'", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

// It works from any directory, in a terminal that has the same PATH.
std::string CommandLine(std::string_view command, const JobFolder& folder) {
  const std::filesystem::path self = ShippedProgram("bin/muster");
  const std::filesystem::path found = FindCommand("muster").value_or("");
  std::error_code ignored;
  const bool is_on_path = found.is_absolute() && std::filesystem::equivalent(found, self, ignored);
  return StrCat(is_on_path ? "muster" : ForShell(self), " ", command, " --job ",
                ForShell(folder.path()));
}

class Demonstration {
 public:
  Demonstration(const JobOptions& job, const DemoFault& fault)
      : folder_(job.folder), timeout_(absl::Seconds(job.timeout_seconds)), fault_(fault) {}

  absl::StatusOr<int> Run() {
    SignalQueue signals({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM});
    if (!folder_.credentials().empty()) {
      return absl::InvalidArgumentError(StrCat("the demo is a job of its own, so it takes neither ",
                                               kCredentialsVariable, " nor --credentials"));
    }
    if (folder_.IsLocked()) MUSTER_RETURN_IF_ERROR(folder_.Lock().status());
    unlink(fault_file().c_str());
    const absl::Cleanup remove = [this] { unlink(fault_file().c_str()); };
    MUSTER_ASSIGN_OR_RETURN(
        Process job,
        Process::Spawn(
            {.argv = {ShippedProgram("bin/muster"), "run", "--job", folder_.path(), "-n", "4",
                      "--tp", "2", "--device", "cpu", "--", ShippedProgram("libexec/muster-demo"),
                      "tp", "dp"},
             .environment = {{"MUSTER_DEMO_FAULT", fault_file()}, {"MUSTER_OP_TIMEOUT", "86400"}},
             .signal_when_orphaned = SIGTERM}));
    while (true) {
      if (const std::optional<int> ending = job.Poll()) return Conclude(ExitCodeOf(*ending));
      MUSTER_RETURN_IF_ERROR(Advance());
      const int signal = signals.Take(absl::Milliseconds(100)).value_or(SIGCHLD);
      // A signal would be the job's failure, which is what `muster why` would then tell of.
      if (signal != SIGCHLD && (client_ == nullptr || !client_->Stop().ok())) job.Signal(signal);
    }
  }

 private:
  std::filesystem::path fault_file() const { return folder_.path() / "demo-fault"; }

  absl::Status Advance() {
    // Without the lock, an earlier job's record would answer.
    if (has_invited_ || !folder_.IsLocked()) return absl::OkStatus();
    if (client_ == nullptr) client_ = std::make_unique<client::Client>(folder_, timeout_);
    const absl::StatusOr<v1::GetDiagnosisResponse> answer = client_->GetDiagnosis();
    if (!answer.ok()) {
      client_.reset();
    } else if (!is_planted_) {
      if (answer->diagnosis().step() < kHealthySteps) return absl::OkStatus();
      is_planted_ = true;
      return WritePrivateFile(fault_file(), fault_.planted);
    } else if (fault_.name == "slow" ||
               (fault_.name == "hang" && answer->diagnosis().verdict() == v1::VERDICT_ABSENT)) {
      has_invited_ = true;
      return Print(StrCat(Invitation("In another terminal, ask"), "End the demo with Ctrl-C, or ",
                          CommandLine("stop", folder_), "\n"));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Conclude(int status) const {
    if (fault_.name != "crash" || !is_planted_ || status != kExitFailed) return status;
    MUSTER_RETURN_IF_ERROR(Print(Invitation("Ask")));
    return kExitDone;
  }

  std::string Invitation(std::string_view ask) const {
    return StrCat("\n", fault_.story, "\n", ask, " Muster, which has not been told:\n\n    ",
                  CommandLine(fault_.command, folder_), "\n\n");
  }

  const JobFolder folder_;
  const absl::Duration timeout_;
  const DemoFault& fault_;
  std::unique_ptr<client::Client> client_;  // Once the demo's own daemon has answered.
  bool is_planted_ = false;
  bool has_invited_ = false;
};

}  // namespace

int Demo(const JobOptions& job, const std::string& fault) {
  absl::StatusOr<int> status =
      absl::InvalidArgumentError(StrCat("--fault '", fault, "' is none of hang, slow and crash"));
  for (const DemoFault& known : kDemoFaults) {
    if (known.name == ToLower(fault)) status = Demonstration(job, known).Run();
  }
  return status.ok() ? *status : ReportOutcome("muster", status.status());
}

}  // namespace muster::cli
