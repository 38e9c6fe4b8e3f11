// The commands of `muster`, and their flags.
#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "client/cli/credentials.h"
#include "client/cli/demo.h"
#include "client/cli/examples.h"
#include "client/cli/run.h"
#include "client/cli/selftest.h"
#include "client/exec/exec.h"
#include "control/flags.h"
#include "control/init.h"
#include "control/log.h"
#include "control/slurm.h"

namespace muster::cli {
namespace {

constexpr char kProgram[] = "muster";

class Cli {
 public:
  Cli() {
    app_.require_subcommand(0, 1);
    AddJobFlag(app_, arguments_.job);
    AddRun();
    AddExec();
    AddQueries();
    AddProfile();
    AddDiagnosis();
    AddComparing();
    AddDemo();
    AddSelftest();
    AddCredentials();
    Add(app_, "stop", "End the job", Stop);
    AddExamples(app_);
  }

  int Main(int argc, char** argv) {
    if (const std::optional<int> status = ParseFlags(app_, argc, argv, &agent_.command)) {
      return *status;
    }
    InitLogging(kProgram);
    if (run_.app->parsed()) return StartJob();
    if (exec_.app->parsed()) return StartExec();
    if (!agent_.command.empty()) {
      return Refuse("only `muster run` and `exec` take a COMMAND after --");
    }
    if (selftest_.app->parsed()) return StartSelftest();
    if (app_.got_subcommand("demo")) return Demo(arguments_.job, fault_);
    if (app_.got_subcommand("credentials")) {
      return ReportOutcome(kProgram, MakeCredentials(credentials_));
    }
    if (command_ == nullptr) {
      std::cerr << app_.help();
      return kExitUsage;
    }
    client::Client client(JobFolder(arguments_.job.folder),
                          absl::Seconds(arguments_.job.timeout_seconds));
    const absl::Status outcome = command_(client, arguments_);
    return outcome == Unhealthy() ? kExitUnhealthy : ReportOutcome(kProgram, outcome);
  }

 private:
  enum class Output { kOnce, kWatchable, kRows };

  // A command that starts a daemon and an agent, and passes its flags on to them.
  struct Launcher {
    CLI::App* app = nullptr;
    CLI::App* daemon_flags = nullptr;
    CLI::App* agent_flags = nullptr;
  };

  static int Refuse(const std::string& why) {
    return ReportOutcome(kProgram, absl::InvalidArgumentError(why));
  }

  CLI::App& Add(CLI::App& parent, const std::string& name, const std::string& description,
                Command command, Output output = Output::kOnce) {
    CLI::App& app = *parent.add_subcommand(name, description);
    app.callback([this, command] { command_ = command; });
    AddJobFlag(app, arguments_.job);
    AddTimeoutFlag(app, arguments_.job);
    OutputOptions& options = arguments_.output;
    CLI::Option* json = app.add_flag("--json", options.json, "Print one line of JSON");
    if (output == Output::kRows) app.add_flag("--csv", options.csv, "Print CSV")->excludes(json);
    if (output != Output::kOnce) app.add_flag("--watch", options.watch, "Repeat every second");
    return app;
  }

  static void AddList(CLI::App& app, const std::string& name, std::vector<std::string>& values,
                      const std::string& description, const std::string& items = "LIST") {
    app.add_option(name, values, description)->type_name(items);
  }

  void AddWhere(CLI::App& app) {
    AddList(app, "--where", arguments_.where, "Only these ranks: pp=1,tp=0, rank=0-3 or host=n2");
  }

  void AddStepRange(CLI::App& app) {
    app.add_option("--steps", arguments_.step_range, "Only steps from A up to but not B")
        ->type_name("A:B");
  }

  Launcher AddLauncher(const std::string& name, const std::string& description,
                       const std::string& default_workers) {
    CLI::App* app = app_.add_subcommand(name, description);
    AddJobFlag(*app, arguments_.job);
    const Launcher launcher = {app,
                               app->add_option_group("musterd", "--world is -n unless it is given"),
                               app->add_option_group("muster-worker", default_workers)};
    AddDaemonFlags(*launcher.daemon_flags, daemon_);
    AddAgentFlags(*launcher.agent_flags, agent_);
    AddTimeoutFlag(*launcher.agent_flags, arguments_.job);
    return launcher;
  }

  void AddRun() {
    run_ = AddLauncher("run", "Start a daemon and this host's workers, and wait for the job",
                       "-n is --world unless it is given");
  }

  static void Remove(CLI::App& flags, std::initializer_list<const char*> names) {
    for (const char* name : names) flags.remove_option(flags.get_option(name));
  }

  void AddExec() {
    exec_ = AddLauncher("exec", "Run torchrun, deepspeed or an srun task as it is, and observe it",
                        "This host's agent");
    exec_.daemon_flags->description("The daemon, which runs on the first node");
    exec_.app->footer("With no layout, it takes that of Megatron-Core, DeepSpeed or a DeviceMesh.");
    Remove(*exec_.daemon_flags, {"--world", "--max-restarts"});
    Remove(*exec_.agent_flags,
           {"--nproc", "--share-gpus", "--data", "--steps", "--log-dir", "--observe"});
    exec_.app->add_flag("--require", is_required_, "Fail if Muster cannot start, and run nothing");
  }

  void AddSelftest() {
    selftest_ = AddLauncher(
        "selftest", "Check dispatch, combine and loss, and measure bandwidth",
        "-n is the visible GPUs. With none, or with --share-gpus, it is --world, or at least 2");
    selftest_.app->footer(
        "With no layout, all ranks are one ep group. For several hosts, run it on each.");
    Remove(*selftest_.daemon_flags,
           {"--max-restarts", "--stall-after", "--fresh", "--profile-config", "--profile"});
    Remove(*selftest_.agent_flags, {"--data", "--steps", "--log-dir", "--observe", "--step-on"});
    selftest_.app->add_option("--engine", engine_, "The engine of dispatch and combine [muster]")
        ->transform(CLI::IsMember({"muster", "nccl_ep"}, CLI::ignore_case));
    selftest_.app->add_flag("--json", arguments_.output.json, "Print one line of JSON");
  }

  void AddCredentials() {
    CLI::App& app =
        *app_.add_subcommand("credentials", "Make a job's tokens and certificate in advance");
    app.footer("For hosts that share no file system.");
    app.add_option("--address", credentials_.address, "Where others will reach the daemon")
        ->type_name("HOST:PORT")
        ->required();
    app.add_option("-o,--output", credentials_.folder, "The folder to write")
        ->type_name("DIR")
        ->required();
    AddTlsFlags(app, credentials_.tls);
    app.add_flag("--json", credentials_.json, "Print one line of JSON");
  }

  void AddQueries() {
    const std::string groups_help = "Kinds of group to list, such as ep,tp-cp [the usual ones]";
    CLI::App& plan = Add(app_, "plan", "Show a layout's ranks and groups, with no daemon", Plan);
    AddLayoutFlags(plan, arguments_.layout);
    plan.get_option("--world")->required();
    AddList(plan, "--groups", arguments_.groups, groups_help);

    Add(app_, "status", "Show the job's state, step and loss", Status, Output::kWatchable)
        .add_flag("--wait", arguments_.wait, "Wait until the job is running");
    AddWhere(Add(app_, "ranks", "List the ranks, with their hosts, GPUs and coordinates", Ranks,
                 Output::kRows));
    Add(app_, "rank", "Show one rank and its groups", Rank, Output::kWatchable)
        .add_option("N", arguments_.rank, "The rank")
        ->required();
    AddList(Add(app_, "topology", "Draw the hosts, GPUs and groups", Topology, Output::kWatchable),
            "--groups", arguments_.groups, groups_help);

    CLI::App& timings =
        Add(app_, "timings", "Show the profiled ops' timings", Timings, Output::kRows);
    AddList(timings, "--by", arguments_.by, "Split each op's row by these",
            "{rank,host,group,size,label}");
    AddWhere(timings);
    AddStepRange(timings);

    Add(app_, "steps", "Show step times and losses", Steps, Output::kRows)
        .add_option("--last", arguments_.last, "Only the latest N [20 in a table, else all]")
        ->check(Positive());
    Add(app_, "events", "Show joins, failures, restarts, and who changed what", Events,
        Output::kRows)
        .add_option("--last", arguments_.last, "Only the latest N [all]")
        ->check(Positive());
  }

  void AddDiagnosis() {
    CLI::App& why = Add(app_, "why", "Say why the job is not advancing, or first failed", Why,
                        Output::kWatchable);
    why.add_flag("--check", arguments_.check, "Exit with 3 unless the job is healthy");
    why.add_flag("--hosts", arguments_.hosts_only, "Print only the culprits' hosts, one to a line")
        ->excludes("--json");
    CLI::App& stacks =
        Add(app_, "stacks", "Show the ranks' Python stacks, equal ones merged", Stacks);
    AddWhere(stacks);
    stacks.add_flag("--saved", arguments_.saved, "Show those that --stall-after has saved");
    Add(app_, "stragglers", "Find the ranks that make the others wait", Stragglers,
        Output::kWatchable);
    Add(app_, "experts", "Show the load on the experts, and a better placement", Experts,
        Output::kWatchable)
        .add_option("--layer", arguments_.layer, "Show each expert of this layer")
        ->type_name("NAME");
  }

  void AddComparing() {
    CLI::App& diff =
        Add(app_, "diff", "Say what got slower between two runs, and what differs", Diff);
    diff.add_option("JOB_A", arguments_.compared_jobs[0], "The folder of the run to compare with")
        ->required();
    diff.add_option("JOB_B", arguments_.compared_jobs[1], "The folder of the run in question")
        ->required();

    CLI::App& trace = Add(app_, "trace", "Write the timed ops as a timeline for Perfetto", Trace);
    trace.add_option("-o,--output", arguments_.trace_file, "The file to write")
        ->type_name("FILE")
        ->required();
    AddWhere(trace);
    AddStepRange(trace);
  }

  void AddDemo() {
    CLI::App& demo =
        *app_.add_subcommand("demo", "Run a faulty job on this machine, to try Muster on");
    AddJobFlag(demo, arguments_.job);
    AddTimeoutFlag(demo, arguments_.job);
    demo.add_option("--fault", fault_, "What goes wrong [hang]")->type_name("{hang,slow,crash}");
  }

  void AddProfile() {
    CLI::App& profile = *app_.add_subcommand("profile", "Switch the timing of ops on and off");
    profile.require_subcommand(0, 1);
    AddJobFlag(profile, arguments_.job);
    const std::string wait_help = "Wait until every rank has applied the change";

    CLI::App& on = Add(profile, "on", "Replace the selection", ProfileOn);
    AddList(on, "--ops", arguments_.ops, "Names or labels of the ops to time [all]", "OPS");
    AddWhere(on);
    on.add_option("--steps", arguments_.window_steps, "Stop after N steps")->check(Positive());
    on.add_option("--seconds", arguments_.window_seconds, "Stop after this long")
        ->type_name("SECONDS")
        ->check(CLI::Range(1e-3, 1e9).description(""));
    on.add_option("--every", arguments_.every, "Time one step in N")->check(Positive());
    on.add_option("--config", arguments_.config, "Take the ops from DeepSpeed's comms_logger")
        ->type_name("FILE")
        ->excludes("--ops");
    on.add_flag("--nvtx", arguments_.nvtx, "Emit an NVTX range for each timed op and each step");
    on.add_flag("--cuda-profiler", arguments_.cuda_profiler,
                "Have Nsight Systems or another CUPTI tool capture these ranks and steps");
    on.add_flag("--wait", arguments_.wait, wait_help);

    Add(profile, "off", "Stop timing, and keep the timings", ProfileOff)
        .add_flag("--wait", arguments_.wait, wait_help);
    Add(profile, "show", "Show the selection, and who has applied it", ProfileShow,
        Output::kWatchable);
    Add(profile, "reset", "Clear the timings, and keep the selection", ProfileReset);
  }

  static CLI::Validator Positive() { return CLI::Range(int64_t{1}, INT64_MAX).description(""); }

  // The flags that were given, but for those that Run sets itself.
  static std::vector<std::string> GivenFlags(const CLI::App& group) {
    std::vector<std::string> flags;
    for (const CLI::Option* option : group.get_options()) {
      const std::string name = option->get_name();
      if (name == "--world" || name == "--nproc" || name == "--fresh") continue;
      if (option->get_expected_max() == 0 || (name == "--profile" && option->count() > 0)) {
        if (option->count() > 0) flags.push_back(name + "=" + option->as<std::string>());
        continue;
      }
      for (const std::string& value : option->results()) flags.insert(flags.end(), {name, value});
    }
    return flags;
  }

  RunRequest RequestFor(const Launcher& launcher) const {
    return {arguments_.job,
            daemon_.layout,
            agent_.nproc.value_or(daemon_.layout.world),
            HostNameOf(agent_),
            daemon_.fresh,
            GivenFlags(*launcher.daemon_flags),
            GivenFlags(*launcher.agent_flags)};
  }

  int StartSelftest() {
    const auto given = [&](const char* flag) { return selftest_.daemon_flags->count(flag) > 0; };
    return Selftest({.run = RequestFor(selftest_),
                     .world = given("--world") ? std::optional(daemon_.layout.world) : std::nullopt,
                     .num_workers = agent_.nproc,
                     .has_layout = std::ranges::any_of(
                         std::array{"--tp", "--cp", "--pp", "--ep", "--etp"}, given),
                     .may_use_gpus = agent_.device != "cpu",
                     .may_share_gpus = agent_.may_share_gpus,
                     .nccl_ep = engine_ == "nccl_ep",
                     .json = arguments_.output.json});
  }

  int StartExec() {
    if (agent_.command.empty()) return Refuse("`muster exec` needs a LAUNCHER after --");
    daemon_.has_guests = true;
    return Exec({arguments_.job, daemon_, agent_, GivenFlags(*exec_.daemon_flags),
                 GivenFlags(*exec_.agent_flags), is_required_});
  }

  int StartJob() {
    const bool has_world = run_.daemon_flags->count("--world") > 0;
    if (!has_world && !agent_.nproc) return Refuse("`muster run` needs -n, the number of workers");
    RunRequest request = RequestFor(run_);
    if (!has_world) request.layout.world = request.num_workers;
    // Under srun, the tasks that share a world share the first one's daemon.
    request.with_daemon = request.num_workers >= request.layout.world || SlurmTask() == 0;
    if (!agent_.command.empty()) request.agent_flags.emplace_back("--");
    std::ranges::copy(agent_.command, std::back_inserter(request.agent_flags));
    return Run(request);
  }

  CLI::App app_{"Starts, inspects and steers a distributed training job.", kProgram};
  Arguments arguments_;
  Command command_ = nullptr;

  Launcher run_;
  Launcher exec_;
  bool is_required_ = false;
  Launcher selftest_;
  std::string engine_;
  std::string fault_ = "hang";
  CredentialsRequest credentials_;
  DaemonOptions daemon_;
  AgentOptions agent_;
};

}  // namespace
}  // namespace muster::cli

int main(int argc, char** argv) {
  muster::LeaveInitBehind();
  return muster::cli::Cli().Main(argc, argv);
}
