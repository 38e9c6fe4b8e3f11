// The commands of `muster`, and their flags.
#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "client/cli/run.h"
#include "control/flags.h"
#include "control/log.h"

namespace muster::cli {
namespace {

constexpr char kProgram[] = "muster";

class Cli {
 public:
  Cli() {
    app_.footer(
        "Example:\n  muster run -n 4 --ep 4 &\n  muster profile on --wait && muster timings");
    app_.require_subcommand(0, 1);
    AddJobFlag(app_, arguments_.job);
    AddRun();
    AddQueries();
    AddProfile();
    Add(app_, "stop", "End the job", Stop);
  }

  int Main(int argc, char** argv) {
    if (const std::optional<int> status = ParseFlags(app_, argc, argv, &agent_.command)) {
      return *status;
    }
    InitLogging(kProgram);
    if (run_->parsed()) return StartJob();
    if (!agent_.command.empty()) return Refuse("only `muster run` takes a COMMAND after --");
    if (command_ == nullptr) {
      std::cerr << app_.help();
      return kExitUsage;
    }
    client::Client client(JobFolder(arguments_.job.folder),
                          absl::Seconds(arguments_.job.timeout_seconds));
    return ReportOutcome(kProgram, command_(client, arguments_));
  }

 private:
  enum class Output { kOnce, kWatchable, kRows };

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
                      const std::string& description) {
    app.add_option(name, values, description)->type_name("LIST");
  }

  void AddWhere(CLI::App& app) {
    AddList(app, "--where", arguments_.where, "Only these ranks: pp=1,tp=0, rank=0-3 or host=n2");
  }

  void AddRun() {
    run_ =
        app_.add_subcommand("run", "Start a daemon and this host's workers, and wait for the job");
    run_->footer(
        "Examples:\n  muster run -n 4 --ep 4 --data book.txt --steps 100\n"
        "  muster run -n 8 --tp 2 -- python train.py");
    AddJobFlag(*run_, arguments_.job);
    daemon_flags_ = run_->add_option_group("musterd", "--world is -n unless it is given");
    agent_flags_ = run_->add_option_group("muster-worker", "-n is --world unless it is given");
    AddDaemonFlags(*daemon_flags_, daemon_);
    AddAgentFlags(*agent_flags_, agent_);
    AddTimeoutFlag(*agent_flags_, arguments_.job);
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
    AddList(timings, "--by", arguments_.by, "Split each op's row: rank, host, group, size, label");
    AddWhere(timings);
    timings.add_option("--steps", arguments_.step_range, "Only steps from A up to but not B")
        ->type_name("A:B");

    Add(app_, "steps", "Show step times and losses", Steps, Output::kRows)
        .add_option("--last", arguments_.last, "Only the latest N [20 in a table, else all]")
        ->check(Positive());
  }

  void AddProfile() {
    CLI::App& profile = *app_.add_subcommand("profile", "Switch the timing of ops on and off");
    profile.require_subcommand(0, 1);
    AddJobFlag(profile, arguments_.job);
    const std::string wait_help = "Wait until every rank has applied the change";

    CLI::App& on = Add(profile, "on", "Replace the selection", ProfileOn);
    on.footer("Example:\n  muster profile on --ops ep_dispatch,ep_combine --where pp=1 --steps 20");
    AddList(on, "--ops", arguments_.ops, "Names or labels of the ops to time [all]");
    AddWhere(on);
    on.add_option("--steps", arguments_.window_steps, "Stop after N steps")->check(Positive());
    on.add_option("--seconds", arguments_.window_seconds, "Stop after this long")
        ->type_name("SECONDS")
        ->check(CLI::Range(1e-3, 1e9).description(""));
    on.add_option("--every", arguments_.every, "Time one step in N")->check(Positive());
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
      for (const std::string& value : option->results()) flags.insert(flags.end(), {name, value});
    }
    return flags;
  }

  int StartJob() {
    const bool has_world = daemon_flags_->count("--world") > 0;
    if (!has_world && !agent_.nproc) return Refuse("`muster run` needs -n, the number of workers");
    RunRequest request = {
        arguments_.job,           daemon_.layout, agent_.nproc.value_or(daemon_.layout.world),
        HostNameOf(agent_),       daemon_.fresh,  GivenFlags(*daemon_flags_),
        GivenFlags(*agent_flags_)};
    if (!has_world) request.layout.world = request.num_workers;
    if (!agent_.command.empty()) request.agent_flags.emplace_back("--");
    std::ranges::copy(agent_.command, std::back_inserter(request.agent_flags));
    return Run(request);
  }

  CLI::App app_{"Starts, inspects and steers a distributed training job.", kProgram};
  Arguments arguments_;
  Command command_ = nullptr;

  CLI::App* run_ = nullptr;
  CLI::App* daemon_flags_ = nullptr;
  CLI::App* agent_flags_ = nullptr;
  DaemonOptions daemon_;
  AgentOptions agent_;
};

}  // namespace
}  // namespace muster::cli

int main(int argc, char** argv) { return muster::cli::Cli().Main(argc, argv); }
