#include "control/flags/flags.h"

#include <cmath>
#include <iostream>

#include <CLI/CLI.hpp>
#include <absl/strings/numbers.h>

#include "common/text.h"
#include "control/connection/job_folder.h"
#include "control/flags/completion.h"
#include "control/flags/slips.h"
#include "control/log.h"
#include "control/os/slurm.h"
#include "control/version.h"

namespace muster {
namespace {

// CLI11 would read "010" as octal.
CLI::Validator Decimal() {
  return {[](std::string& text) {
            const std::optional<int64_t> number = ParseInt(Trim(text));
            if (!number) return StrCat("'", text, "' is not a whole number");
            text = std::to_string(*number);
            return std::string();
          },
          ""};
}

// A NaN would pass every range check.
CLI::Validator Finite() {
  return {[](const std::string& text) {
            double number = 0;
            const bool valid = absl::SimpleAtod(text, &number) && std::isfinite(number);
            return valid ? "" : StrCat("'", text, "' is not a number");
          },
          ""};
}

void ReadNumbersStrictly(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_type_name().starts_with("INT") && option->get_expected_min() > 0) {
      option->transform(Decimal());
    } else if (option->get_type_name().starts_with("SECONDS")) {
      option->transform(Finite());
    }
  }
  for (CLI::App* inner : app.get_subcommands({})) ReadNumbersStrictly(*inner);
}

}  // namespace

void AddJobFlag(CLI::App& app, JobOptions& options) {
  app.add_option("--job", options.folder,
                 "The job's folder [$MUSTER_JOB, or ./.muster, or ./.muster/$SLURM_JOB_ID]")
      ->type_name("DIR");
  // As a variable, it also reaches the programs that this one starts.
  const auto pass_on = [](const std::string& folder) {
    setenv(kCredentialsVariable, std::filesystem::absolute(folder).c_str(), /*overwrite=*/1);
  };
  app.add_option_function<std::string>("--credentials", pass_on,
                                       "A folder from `muster credentials` [$MUSTER_CREDENTIALS]")
      ->type_name("DIR")
      ->check(ExistingFolder());
}

void AddTimeoutFlag(CLI::App& app, JobOptions& options) {
  app.add_option("--timeout", options.timeout_seconds, "How long to wait for the daemon [60]")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""));
}

void AddGraceFlag(CLI::App& app, std::optional<double>& seconds, const std::string& by_default) {
  app.add_option("--grace", seconds, StrCat("The time from a signal to SIGKILL [", by_default, "]"))
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, kMaxGraceSeconds).description(""));
}

void AddLayoutFlags(CLI::App& app, LayoutSpec& layout) {
  app.add_option("--world", layout.world, "The number of ranks");
  app.add_option("--tp", layout.tp, "Tensor-parallel size [1]");
  app.add_option("--cp,--sp", layout.cp, "Context- or sequence-parallel size [1]");
  app.add_option("--pp", layout.pp, "Pipeline-parallel size [1]");
  app.add_option("--ep", layout.ep, "Expert-parallel size [1]");
  app.add_option("--etp", layout.etp, "Tensor-parallel size of the experts [tp]");
  app.add_option("--order", layout.order,
                 StrCat("The axes, fastest-varying first [", kDefaultOrder, "]"));
}

bool HasLayoutFlags(const CLI::App& app) {
  return std::ranges::any_of(std::array{"--tp", "--cp", "--pp", "--ep", "--etp", "--order"},
                             [&](const char* flag) { return app.count(flag) > 0; });
}

void AddTlsFlags(CLI::App& app, TlsFiles& files) {
  CLI::Option* certificate =
      app.add_option("--tls-cert", files.certificate, "Your own certificate [one made for the job]")
          ->type_name("FILE");
  certificate->needs(
      app.add_option("--tls-key", files.key, "Its key")->type_name("FILE")->needs(certificate));
  app.add_option("--tls-ca", files.authority, "Its authority [in the certificate's file]")
      ->type_name("FILE")
      ->needs(certificate);
}

void AddDaemonFlags(CLI::App& app, DaemonOptions& options) {
  AddLayoutFlags(app, options.layout);
  app.add_option("--listen", options.listen,
                 "Where to listen. Any address but loopback uses TLS [a free port on loopback]")
      ->type_name("HOST:PORT")
      ->check(ListeningAddress());
  app.add_option("--advertise", options.advertise,
                 "The address for connect.json [the one listened on, or this machine's]")
      ->type_name("HOST:PORT")
      ->check(ReachableEndpoint());
  app.add_option("--http", options.http,
                 "Where to serve the live page and /metrics. Port 0 is a free one [nowhere]")
      ->type_name("[HOST:]PORT")
      ->transform(WebAddress());
  app.add_option("--prometheus-dir", options.prometheus_dir,
                 "Where to leave what another user's Prometheus needs, for all who may enter DIR")
      ->type_name("DIR")
      ->needs("--http");
  AddTlsFlags(app, options.tls);
  app.add_option("--max-restarts", options.max_restarts,
                 "How many times to start all workers again [0, or 10 with --on-stall restart]")
      ->check(CLI::Range(0, 1'000'000).description(""));
  app.add_option("--stall-after", options.stall_after_seconds,
                 "Report a stall, or act on it, after this long [never, or 300 to act]")
      ->type_name("SECONDS")
      ->check(CLI::Range(1e-3, 1e9).description(""));
  app.add_option("--on-stall", options.on_stall, "What follows a stall of --stall-after [report]")
      ->transform(CLI::IsMember({"report", "restart", "fail"}, CLI::ignore_case))
      ->take_last();  // A batch script has one, and passes its user's flags on.
  app.add_option("--host-timeout", options.host_timeout_seconds,
                 "Fail if a restart has waited this long for a host [no limit]")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e9).description(""))
      ->take_last();
  app.add_flag("--fresh", options.fresh, "Set an unfinished job aside instead of resuming it");
  app.add_option("--profile", options.profile, "Time these ops from the first step [all]")
      ->type_name("[OPS]")
      ->expected(0, 1)
      ->default_str("all");
  app.add_option("--profile-config", options.profile_config,
                 "The same, from the comms_logger of a DeepSpeed configuration")
      ->type_name("FILE")
      ->excludes("--profile");
}

void AddAgentFlags(CLI::App& app, AgentOptions& options) {
  app.add_option("-n,--nproc", options.nproc,
                 "Workers on this host [$PET_NPROC_PER_NODE, or the visible GPUs, or 1]")
      ->check(CLI::Range(1, kMaxWorkersPerHost).description(""));
  options.host = SlurmNodeName();
  options.location = SlurmLocation();
  app.add_option("--host", options.host, "This host's name in the job [Slurm's, or its host name]")
      ->type_name("NAME");
  app.add_option("--location", options.location,
                 "Hosts with one location get adjacent ranks [Slurm's switches]")
      ->type_name("RACK");
  app.add_option("--address", options.address,
                 "Where other workers reach this host [its address towards the daemon]")
      ->type_name("HOST")
      ->check(HostAlone());
  app.add_option("--device", options.device, "auto takes the CPU only if no GPU is visible [auto]")
      ->transform(CLI::IsMember({"auto", "cuda", "cpu"}, CLI::ignore_case));
  app.add_flag("--share-gpus", options.may_share_gpus,
               "Allow more workers than GPUs, to try a layout. They take turns, so it is slow");
  app.add_option("--log-dir", options.log_dir, "Append each worker's output to DIR/rank-N.log")
      ->type_name("DIR");
  app.add_option("--data", options.data, "Any file, for the built-in trainer [a text of its own]")
      ->type_name("FILE");
  app.add_option("--steps", options.steps, "For the built-in trainer. 0 is until stopped [0]")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
  app.add_option("--spare-experts", options.spare_experts,
                 "Balance the built-in trainer: how many experts each rank may borrow [0]")
      ->check(CLI::Range(0, kMaxTrainerSpareExperts).description(""));
  AddGraceFlag(app, options.grace_seconds, "600 after a stop, and no limit after a signal");
  app.add_option("--snapshot-memory", options.snapshot_bytes,
                 "The most for this host's snapshots, such as 200G [half of its memory]")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->type_name("SIZE");
  app.add_flag("--observe", options.observe, "Load the observer and the NCCL plugin into COMMAND");
  app.add_option("--step-on", options.step_on, "What ends an observed job's steps [auto]")
      ->transform(CLI::IsMember({"auto", "lightning", "torchtitan", "transformers", "deepspeed",
                                 "megatron", "optimizer", "none"},
                                CLI::ignore_case));
}

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv,
                              std::vector<std::string>* command) {
  char** end = argv + argc;
  char** dashes = command != nullptr ? std::find(argv, end, std::string_view("--")) : end;
  if (dashes != end) command->assign(dashes + 1, end);
  app.set_version_flag("--version", StrCat(app.get_name(), " ", Version()));
  if (argc > 1 && argv[1] == std::string_view("--complete")) {
    const std::vector<std::string> words(argv + 2, end);
    for (const std::string& answer : Completions(app, words)) std::cout << answer << '\n';
    return kExitDone;
  }
  ReadNumbersStrictly(app);
  try {
    if (dashes != end && command->empty()) throw CLI::ValidationError("no COMMAND follows --");
    const std::string slip = command != nullptr ? FindUnmarkedCommand(app, {argv, end}) : "";
    if (!slip.empty()) return ReportOutcome(app.get_name(), absl::InvalidArgumentError(slip));
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return ReportOutcome(app.get_name(),
                         absl::InvalidArgumentError(StrCat(error.what(), " (see --help)")));
  }
  return std::nullopt;
}

int ReportOutcome(std::string_view program, const absl::Status& status) {
  FinishLogging();
  if (status.ok()) return kExitDone;
  if (!status.message().empty()) {
    std::cerr << StrCat(program, ": ", Printable(std::string(status.message())), "\n");
  }
  return absl::IsInvalidArgument(status) ? kExitUsage : kExitFailed;
}

}  // namespace muster
