#include "client/cli/text.h"

#include <map>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/cli/table.h"
#include "client/client.h"
#include "control/describe.h"

namespace muster::cli {
namespace {

constexpr Table::Align kLeft = Table::Align::kLeft;
// A drawing leaves out what is past these. --json has everything.
constexpr int kMaxDrawnRanks = 64;
constexpr int kMaxDrawnGroups = 8;

std::string FormatIf(bool known, double value, int decimals) {
  return known ? absl::StrFormat("%.*f", decimals, value) : "-";
}

std::string Spaced(std::string coordinates) {
  std::ranges::replace(coordinates, ',', ' ');
  return coordinates;
}

std::string DescribeDevice(const v1::Device& device) {
  return std::string(
      Trim(StrCat(device.name(), "  ", device.gpu_uuid(), "  ", device.pci_bus_id())));
}

std::string DrawHosts(const v1::GetTopologyResponse& topology, const Layout& layout) {
  std::string text;
  int drawn = 0;
  for (int index = 0; index < topology.hosts_size(); ++index) {
    if (drawn >= kMaxDrawnRanks) {
      return StrCat(text, "and ", Plural(topology.hosts_size() - index, "more host"), "\n");
    }
    const v1::Host& host = topology.hosts(index);
    text += StrCat(Printable(host.name()), " (", Printable(host.address()),
                   host.location().empty() ? "" : ", in " + Printable(host.location()), ")\n");
    for (int i = 0; i < host.devices_size(); ++i, ++drawn) {
      const int rank = i < host.ranks_size() ? host.ranks(i) : host.first_rank() + i;
      const std::string who =
          host.has_first_rank()
              ? absl::StrFormat("rank %-3d %s", rank, Spaced(layout.FormatCoordinates(rank)))
              : "no rank yet";
      text += StrCat(i + 1 < host.devices_size() ? "├─ " : "└─ ", who, "  ",
                     Printable(DescribeDevice(host.devices(i))), "\n");
    }
  }
  return text;
}

std::string DrawCoordinates(const Layout& layout) {
  std::vector<Table::Column> columns = {{"RANK"}};
  for (const Axis axis : kAxes) {
    columns.push_back({absl::AsciiStrToUpper(std::string(muster::NameOf(axis)))});
  }
  Table table(columns);
  for (int rank = 0; rank < std::min(layout.world(), kMaxDrawnRanks); ++rank) {
    std::vector<std::string> cells = {StrCat(rank)};
    for (const Axis axis : kAxes) cells.push_back(StrCat(layout.Coordinate(rank, axis)));
    table.AddRow(cells);
  }
  const int more = layout.world() - kMaxDrawnRanks;
  return table.ToString() + (more > 0 ? StrCat("and ", Plural(more, "more rank"), "\n") : "");
}

std::string DrawGroups(const google::protobuf::RepeatedPtrField<v1::Group>& groups,
                       const std::string& heading) {
  Table table({{heading, kLeft}, {"SIZE"}, {"RANKS", kLeft}});
  for (auto first = groups.begin(); first != groups.end();) {
    const auto last = std::find_if(first, groups.end(), [&](const v1::Group& group) {
      return group.name() != first->name() || group.ranks_size() != first->ranks_size();
    });
    std::string members;
    for (auto group = first; group != last && group - first < kMaxDrawnGroups; ++group) {
      members += StrCat("[", FormatRanks(group->ranks()), "] ");
    }
    if (last - first > kMaxDrawnGroups) {
      members += StrCat("and ", last - first - kMaxDrawnGroups, " more");
    }
    table.AddRow({first->name().empty() ? "(no axis)" : first->name(), StrCat(first->ranks_size()),
                  members});
    first = last;
  }
  return table.ToString();
}

}  // namespace

std::string Field(std::string_view name, const std::string& value) {
  return absl::StrFormat("%-12s%s\n", std::string(name), Printable(value));
}

std::string FormatBytes(uint64_t bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const auto power = static_cast<int>(std::bit_width(bytes | 1) - 1) / 10;
  return absl::StrFormat("%.*f %s", power == 0 ? 0 : 1,
                         std::ldexp(static_cast<double>(bytes), -10 * power), kUnits[power]);
}

std::string FormatTime(const google::protobuf::Duration& duration) {
  const double us = Microseconds(duration);
  if (us < 1e3) return absl::StrFormat("%.1f us", us);
  return us < 1e6 ? absl::StrFormat("%.2f ms", us / 1e3) : absl::StrFormat("%.2f s", us / 1e6);
}

std::string ToText(const v1::GetStatusResponse& status) {
  std::string state = NameOf(status.state());
  if (status.stop_requested()) state += " (stopped on request)";
  if (status.read_only() && !client::HasEnded(status.state())) {
    state += " when last seen; its daemon is not running";
  }
  const absl::StatusOr<Layout> layout = FromProto(status.layout());

  std::string text = Field("state", state) + Field("generation", StrCat(status.generation()));
  if (layout.ok()) text += Field("layout", layout->ToString());
  const std::string workers = status.has_layout()
                                  ? StrCat(status.num_joined(), " of ", status.layout().world())
                                  : "none seen yet";
  text += Field("workers", StrCat(workers, ", on ", Plural(status.num_hosts(), "host")));
  if (status.has_layout() && (status.has_guests() || status.num_observed() > 0)) {
    text += Field("observed",
                  StrCat(status.num_observed(), " of ", Plural(status.layout().world(), "rank")));
  }
  if (status.num_spares() > 0) text += Field("spares", Plural(status.num_spares(), "host"));
  text += Field("step", StrCat(status.step())) +
          Field("loss", FormatIf(status.has_loss(), status.loss(), 4));
  if (status.num_joined() < status.layout().world() && !status.has_guests()) {
    text += Field("missing", Plural(status.layout().world() - status.num_joined(), "worker"));
  } else if (!status.missing().empty()) {
    text += Field("missing", DescribeRanks(status.missing()));
  }
  if (status.has_failure()) text += Field("failure", status.failure().message());
  for (const std::string& warning : status.warnings()) text += Field("warning", warning);
  return text;
}

std::string ToText(const v1::ListRanksResponse& ranks) {
  const bool gpus = !ranks.ranks().empty() && !ranks.ranks(0).device().gpu_uuid().empty();
  std::vector<Table::Column> columns = {{"RANK"},          {"HOST", kLeft},  {"LOCAL"}, {"PID"},
                                        {"DEVICE", kLeft}, {"STATE", kLeft}, {"STEP"}};
  for (const Axis axis : kAxes) {
    columns.push_back({absl::AsciiStrToUpper(std::string(muster::NameOf(axis)))});
  }
  if (gpus) columns.push_back({"GPU UUID", kLeft});
  Table table(columns);
  for (const v1::Rank& rank : ranks.ranks()) {
    std::vector<std::string> cells = {StrCat(rank.rank()),
                                      rank.host(),
                                      rank.has_local_rank() ? StrCat(rank.local_rank()) : "",
                                      rank.has_pid() ? StrCat(rank.pid()) : "",
                                      rank.device().name(),
                                      NameOf(rank.state()),
                                      StrCat(rank.step())};
    for (const int value : ValuesOf(rank.coords())) cells.push_back(StrCat(value));
    if (gpus) cells.push_back(rank.device().gpu_uuid());
    table.AddRow(cells);
  }
  return table.ToString();
}

std::string ToText(const v1::GetRankResponse& rank) {
  const v1::Rank& row = rank.rank();
  std::string text = Field("rank", StrCat(row.rank()));
  text += Field("state",
                StrCat(NameOf(row.state()), row.ending().empty() ? "" : ": it ", row.ending()));
  if (row.has_host()) {
    text += Field("host", StrCat(row.host(), ", local rank ", row.local_rank(),
                                 row.has_pid() ? StrCat(", pid ", row.pid()) : ""));
    text += Field("device", DescribeDevice(row.device())) + Field("step", StrCat(row.step()));
  }
  if (const v1::IssuedOp& last = row.last_op(); row.has_last_op()) {
    text += Field("last op", StrCat(last.op().name(),
                                    last.sequence() == 0 ? ""
                                                         : StrCat(", #", last.sequence(),
                                                                  " of group ", last.op().group()),
                                    ", in step ", last.step()));
  }
  Table groups({{"GROUP", kLeft}, {"INDEX"}, {"SIZE"}, {"RANKS", kLeft}});
  for (const v1::Group& group : rank.groups()) {
    const auto index = std::ranges::find(group.ranks(), row.rank()) - group.ranks().begin();
    groups.AddRow(
        {group.name(), StrCat(index), StrCat(group.ranks_size()), FormatRanks(group.ranks())});
  }
  return text + "\n" + groups.ToString();
}

std::string ToText(const v1::GetTopologyResponse& topology) {
  const absl::StatusOr<Layout> layout = FromProto(topology.layout());
  std::string groups = DrawGroups(topology.groups(), "GROUP");
  if (!topology.made_groups().empty()) {
    groups += "\n" + DrawGroups(topology.made_groups(), "MADE BY THE JOB");
  }
  if (!layout.ok()) return groups;
  return StrCat(layout->ToString(), "\n\n",
                topology.hosts().empty() ? DrawCoordinates(*layout) : DrawHosts(topology, *layout),
                "\n", groups);
}

std::string ToText(const ProfileReport& report) {
  const v1::GetProfilingResponse& state = report.state;
  std::string text = Field("profiling", DescribeSelection(state.selection()));
  if (state.revision() == 0) return text;
  text +=
      Field("from", state.target_step() > 0 ? StrCat("step ", state.target_step()) : "the start");

  std::map<int64_t, std::vector<int>> by_step;
  std::vector<int> selected;
  std::vector<int> done;
  for (const v1::AppliedSelection& applied : state.ranks()) {
    by_step[applied.applied_step()].push_back(applied.rank());
    if (applied.selected()) selected.push_back(applied.rank());
    if (applied.selected() && applied.window_over()) done.push_back(applied.rank());
  }
  for (const auto& [step, ranks] : by_step) {
    text += Field("applied", StrCat("at step ", step, " by ", DescribeRanks(ranks)));
  }
  if (!selected.empty()) text += Field("selected", DescribeRanks(selected));
  if (!done.empty()) text += Field("window", StrCat("is over on ", DescribeRanks(done)));
  if (!state.missing().empty()) text += Field("not yet", DescribeRanks(state.missing()));
  return text;
}

std::string ToText(const v1::GetTimingsResponse& timings) {
  if (timings.timings().empty()) return "No timings. `muster profile on` starts recording them.\n";
  std::optional<Table> table;
  for (const v1::Timing& timing : timings.timings()) {
    std::vector<Table::Column> columns;
    std::vector<std::string> cells;
    const auto add = [&](Table::Column column, std::string cell) {
      columns.push_back(std::move(column));
      cells.push_back(std::move(cell));
    };
    add({"OP", kLeft}, timing.op());
    if (timing.has_label()) add({"LABEL", kLeft}, timing.label());
    if (timing.has_group()) add({"GROUP", kLeft}, timing.group());
    if (timing.has_size()) add({"UP TO"}, FormatBytes(timing.size()));
    if (timing.has_host()) add({"HOST", kLeft}, timing.host());
    if (timing.has_rank()) add({"RANK"}, StrCat(timing.rank()));
    add({"COUNT"}, StrCat(timing.count()));
    add({"BYTES"}, FormatBytes(timing.bytes()));
    add({"TOTAL"}, FormatTime(timing.total()));
    add({"P50"}, FormatTime(timing.p50()));
    add({"P99"}, FormatTime(timing.p99()));
    add({"ALGBW GB/s"}, FormatIf(timing.has_algbw_gbytes_per_s(), timing.algbw_gbytes_per_s(), 3));
    add({"BUSBW GB/s"}, FormatIf(timing.has_busbw_gbytes_per_s(), timing.busbw_gbytes_per_s(), 3));
    add({"CLOCK", kLeft}, NameOf(timing.clock()));
    if (!table) table.emplace(std::move(columns));
    table->AddRow(cells);
  }
  return table ? table->ToString() : "";
}

std::string ToText(const v1::ListStepsResponse& steps) {
  if (steps.steps().empty()) return "No steps have been reported.\n";
  Table table({{"GENERATION"}, {"STEP"}, {"P50"}, {"MAX"}, {"RANKS"}, {"LOSS"}});
  for (const v1::Step& step : steps.steps()) {
    table.AddRow({StrCat(step.generation()), StrCat(step.step()), FormatTime(step.p50()),
                  FormatTime(step.max()), StrCat(step.num_ranks()),
                  FormatIf(step.has_loss(), step.loss(), 4)});
  }
  return table.ToString();
}

std::string ToText(const v1::ListEventsResponse& events) {
  if (events.events().empty()) return "No events have been recorded.\n";
  Table table({{"TIME", kLeft}, {"GENERATION"}, {"KIND", kLeft}, {"EVENT", kLeft}});
  for (const v1::Event& event : events.events()) {
    const v1::Caller& caller = event.caller();
    table.AddRow({absl::FormatTime("%F %T", TimeOf(event), absl::LocalTimeZone()),
                  StrCat(event.generation()), NameOf(event.kind()),
                  StrCat(event.message(), caller.user().empty() ? "" : ", by " + caller.user(),
                         caller.address().empty() ? "" : ", from " + caller.address())});
  }
  return table.ToString();
}

std::string ToText(const v1::StopResponse& stopped) {
  return StrCat("The job has ", NameOf(stopped.state()), ".\n");
}

}  // namespace muster::cli
