#include "client/cli/json.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "client/cli/json_line.h"

namespace muster::cli {
namespace {

Json Row(const v1::Layout& layout) {
  return {{"world", layout.world()}, {"tp", layout.tp()},   {"cp", layout.cp()},
          {"pp", layout.pp()},       {"dp", layout.dp()},   {"ep", layout.ep()},
          {"etp", layout.etp()},     {"edp", layout.edp()}, {"order", layout.order()}};
}

Json Row(const v1::Rank& rank) {
  Json row = {{"rank", rank.rank()},
              {"host", IfKnown(rank.has_host(), rank.host())},
              {"local_rank", IfKnown(rank.has_local_rank(), rank.local_rank())},
              {"pid", IfKnown(rank.has_pid(), rank.pid())},
              {"device", UnlessEmpty(rank.device().name())},
              {"gpu_uuid", UnlessEmpty(rank.device().gpu_uuid())},
              {"pci_bus_id", UnlessEmpty(rank.device().pci_bus_id())},
              {"state", NameOf(rank.state())},
              {"step", rank.step()},
              {"ending", UnlessEmpty(rank.ending())}};
  for (size_t i = 0; const int value : ValuesOf(rank.coords())) {
    row["coords"][muster::NameOf(kAxes[i++])] = value;
  }
  return row;
}

Json Row(const v1::Host& host) {
  Json row = {{"name", host.name()},
              {"location", UnlessEmpty(host.location())},
              {"address", host.address()},
              {"first_rank", IfKnown(host.has_first_rank(), host.first_rank())},
              {"ranks", host.ranks()},
              {"devices", Json::array()}};
  for (const v1::Device& device : host.devices()) {
    row["devices"].push_back({{"device", device.name()},
                              {"gpu_uuid", UnlessEmpty(device.gpu_uuid())},
                              {"pci_bus_id", UnlessEmpty(device.pci_bus_id())}});
  }
  return row;
}

Json Row(const v1::AppliedSelection& applied) {
  return {{"rank", applied.rank()},
          {"applied_step", applied.applied_step()},
          {"selected", applied.selected()},
          {"window_over", applied.window_over()}};
}

Json Row(const v1::Timing& timing) {
  Json row = {{"op", timing.op()}};
  if (timing.has_label()) row["label"] = UnlessEmpty(timing.label());
  if (timing.has_group()) row["group"] = UnlessEmpty(timing.group());
  if (timing.has_size()) row["size"] = timing.size();
  if (timing.has_host()) row["host"] = timing.host();
  if (timing.has_rank()) row["rank"] = timing.rank();
  row.update({{"count", timing.count()},
              {"bytes", timing.bytes()},
              {"total_us", Microseconds(timing.total())},
              {"p50_us", Microseconds(timing.p50())},
              {"p99_us", Microseconds(timing.p99())},
              {"algbw_gbytes_per_s",
               IfKnown(timing.has_algbw_gbytes_per_s(), timing.algbw_gbytes_per_s())},
              {"busbw_gbytes_per_s",
               IfKnown(timing.has_busbw_gbytes_per_s(), timing.busbw_gbytes_per_s())},
              {"clock", UnlessEmpty(NameOf(timing.clock()))}});
  return row;
}

Json Row(const v1::Step& step) {
  return {{"step", step.step()},
          {"p50_ms", Milliseconds(step.p50())},
          {"max_ms", Milliseconds(step.max())},
          {"loss", IfKnown(step.has_loss(), step.loss())},
          {"num_ranks", step.num_ranks()},
          {"generation", step.generation()}};
}

Json Row(const v1::Event& event) {
  return {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", TimeOf(event), absl::UTCTimeZone())},
          {"generation", event.generation()},
          {"kind", NameOf(event.kind())},
          {"message", event.message()},
          {"user", UnlessEmpty(event.caller().user())},
          {"address", UnlessEmpty(event.caller().address())}};
}

template <typename Message>
Json Rows(const google::protobuf::RepeatedPtrField<Message>& messages) {
  Json rows = Json::array();
  for (const Message& message : messages) rows.push_back(Row(message));
  return rows;
}

std::string CsvCell(const Json& value) {
  if (!value.is_string()) return value.dump() == "null" ? "" : value.dump();
  std::string text = Printable(value.get<std::string>());
  if (Trim(text).find_first_of("=+-@") == 0) text.insert(0, "'");  // A spreadsheet would run it.
  if (text.find_first_of(",\"") == text.npos) return text;
  return "\"" + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + "\"";
}

// The fields of a nested object become columns of their own.
template <typename Message>
std::string Csv(const google::protobuf::RepeatedPtrField<Message>& messages) {
  const auto line = [](const Message& message, bool heading) {
    std::vector<std::string> cells;
    const Json row = Row(message);
    for (const auto& [name, value] : row.items()) {
      const Json fields = value.is_object() ? value : Json{{name, value}};
      for (const auto& [column, cell] : fields.items()) {
        cells.push_back(heading ? column : CsvCell(cell));
      }
    }
    return absl::StrJoin(cells, ",") + "\n";
  };
  std::string text = line(messages.empty() ? Message() : messages[0], /*heading=*/true);
  for (const Message& message : messages) text += line(message, /*heading=*/false);
  return text;
}

}  // namespace

std::string ToJson(const v1::GetStatusResponse& status) {
  const v1::Failure& failure = status.failure();
  const Json failure_row = {{"rank", IfKnown(failure.has_rank(), failure.rank())},
                            {"host", failure.host()},
                            {"message", failure.message()}};
  return Line({{"state", NameOf(status.state())},
               {"generation", status.generation()},
               {"step", status.step()},
               {"loss", IfKnown(status.has_loss(), status.loss())},
               {"failure", IfKnown(status.has_failure(), failure_row)},
               {"missing", status.missing()},
               {"num_hosts", status.num_hosts()},
               {"num_joined", status.num_joined()},
               {"num_spares", status.num_spares()},
               {"num_observed", status.num_observed()},
               {"layout", IfKnown(status.has_layout(), Row(status.layout()))},
               {"job_id", status.job_id()},
               {"stop_requested", status.stop_requested()},
               {"daemon_running", !status.read_only()},
               {"warnings", status.warnings()}});
}

std::string ToJson(const v1::ListRanksResponse& ranks) {
  return Line({{"generation", ranks.generation()}, {"ranks", Rows(ranks.ranks())}});
}

std::string ToJson(const v1::GetRankResponse& rank) {
  Json row = Row(rank.rank());
  for (const v1::Group& group : rank.groups()) row["groups"][group.name()] = group.ranks();
  const v1::IssuedOp& last = rank.rank().last_op();
  row["last_op"] =
      IfKnown(rank.rank().has_last_op(), Json{{"op", last.op().name()},
                                              {"group", UnlessEmpty(last.op().group())},
                                              {"seq", last.sequence()},
                                              {"step", last.step()}});
  return Line(row);
}

std::string ToJson(const v1::GetTopologyResponse& topology) {
  Json json = Row(topology.layout());
  for (const v1::Group& group : topology.groups()) {
    json["groups"][group.name()].push_back(group.ranks());
  }
  if (!topology.hosts().empty()) json["hosts"] = Rows(topology.hosts());
  for (const v1::Group& group : topology.made_groups()) {
    json["made_groups"].push_back({{"name", UnlessEmpty(group.name())}, {"ranks", group.ranks()}});
  }
  return Line(json);
}

std::string ToJson(const ProfileReport& report) {
  const v1::Selection& selection = report.state.selection();
  const double seconds = absl::ToDoubleSeconds(FromProto(selection.duration()));
  return Line({{"enabled", selection.enabled()},
               {"ops", selection.ops()},
               {"where", selection.where()},
               {"steps", IfKnown(selection.steps() > 0, selection.steps())},
               {"seconds", IfKnown(seconds > 0, seconds)},
               {"every", std::max<int64_t>(selection.every(), 1)},
               {"only_listed", selection.only_listed() || !selection.ops().empty()},
               {"nvtx", selection.nvtx()},
               {"cuda_profiler", selection.cuda_profiler()},
               {"revision", report.state.revision()},
               {"target_step", report.state.target_step()},
               {"ranks", Rows(report.state.ranks())},
               {"missing", report.state.missing()},
               {"warnings", report.warnings}});
}

std::string ToJson(const v1::GetTimingsResponse& timings) {
  return Line({{"timings", Rows(timings.timings())},
               {"dropped", timings.dropped()},
               {"missing", timings.missing()},
               {"complete_from_step",
                IfKnown(timings.has_complete_from_step(), timings.complete_from_step())}});
}

std::string ToJson(const v1::ListStepsResponse& steps) {
  return Line({{"steps", Rows(steps.steps())}});
}

std::string ToJson(const v1::ListEventsResponse& events) {
  return Line({{"events", Rows(events.events())}});
}

std::string ToJson(const v1::StopResponse& stopped) {
  return Line({{"state", NameOf(stopped.state())}, {"unconfirmed", stopped.unconfirmed()}});
}

std::string ToCsv(const v1::ListRanksResponse& ranks) { return Csv(ranks.ranks()); }
std::string ToCsv(const v1::GetTimingsResponse& timings) { return Csv(timings.timings()); }
std::string ToCsv(const v1::ListStepsResponse& steps) { return Csv(steps.steps()); }
std::string ToCsv(const v1::ListEventsResponse& events) { return Csv(events.events()); }

}  // namespace muster::cli
