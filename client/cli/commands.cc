#include "client/cli/commands.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "control/deepspeed_config.h"
#include "control/describe.h"

namespace muster::cli {
namespace {

using client::Client;

absl::StatusOr<v1::GetTimingsRequest> TimingsRequest(const Arguments& arguments) {
  v1::GetTimingsRequest request;
  request.set_where(Joined(arguments.where));
  for (const std::string& name : SplitList(Joined(arguments.by))) {
    if (ToLower(name) == "op" || ToLower(name) == "clock") continue;  // They always split rows.
    v1::TimingKey key = v1::TIMING_KEY_UNSPECIFIED;
    v1::TimingKey_Parse("TIMING_KEY_" + absl::AsciiStrToUpper(name), &key);
    if (key == v1::TIMING_KEY_UNSPECIFIED) {
      return absl::InvalidArgumentError(
          StrCat("--by '", name, "' is none of op, rank, host, group, size and label"));
    }
    request.add_by(key);
  }
  if (arguments.step_range) {
    MUSTER_ASSIGN_OR_RETURN(*request.mutable_steps(), ParseStepRange(*arguments.step_range));
  }
  return request;
}

void WarnOfGaps(const v1::GetTimingsResponse& timings) {
  if (!timings.missing().empty()) {
    Warn(StrCat("no recent timings from ", DescribeRanks(timings.missing()),
                ": dead, frozen or unreachable"));
  }
  if (timings.dropped() > 0) {
    Warn(StrCat(timings.dropped(), " of the selected ops could not be recorded"));
  }
  if (timings.has_complete_from_step()) {
    Warn(StrCat("single timings of steps before ", timings.complete_from_step(),
                " are gone; without --steps, all are counted"));
  }
}

absl::Status ChangeProfiling(Client& client, const Arguments& arguments, v1::Selection selection) {
  v1::SetProfilingRequest request;
  *request.mutable_selection() = std::move(selection);
  MUSTER_ASSIGN_OR_RETURN(const v1::SetProfilingResponse change, client.SetProfiling(request));
  ProfileReport report = {.warnings = {change.warnings().begin(), change.warnings().end()}};
  for (const std::string& warning : report.warnings) Warn(warning);
  MUSTER_ASSIGN_OR_RETURN(report.state,
                          arguments.wait ? client.WaitUntilApplied() : client.GetProfiling({}));
  MUSTER_RETURN_IF_ERROR(Print(Format<ProfileReport>(report, arguments.output)));
  if (!arguments.wait) return absl::OkStatus();
  if (report.state.revision() != change.revision()) {
    return absl::AbortedError("somebody else has changed the selection meanwhile");
  }
  if (report.state.missing().empty()) {
    if (report.state.settled()) return absl::OkStatus();
    return absl::DeadlineExceededError("the change stands, but no rank has been observed yet");
  }
  return absl::DeadlineExceededError(
      StrCat("the change stands, but ", DescribeRanks(report.state.missing()),
             report.state.settled() ? " exited before applying it" : " did not apply it in time"));
}

}  // namespace

std::string Joined(const std::vector<std::string>& values) {
  return Printable(absl::StrJoin(SplitList(absl::StrJoin(values, ","), ",\t\r\n"), ","));
}

absl::StatusOr<v1::StepRange> ParseStepRange(std::string_view text) {
  const size_t colon = text.find(':');
  const std::string_view first = Trim(text.substr(0, colon));
  const std::string_view second = colon != text.npos ? Trim(text.substr(colon + 1)) : "";
  const std::optional<int64_t> begin = first.empty() ? 0 : ParseInt(first);
  const std::optional<int64_t> end = ParseInt(second);
  if (colon == text.npos || !begin || (!end && !second.empty())) {
    return absl::InvalidArgumentError(
        StrCat("--steps '", text, "' is not A:B, such as 10:20, 10: or :20"));
  }
  v1::StepRange range;
  range.set_begin(*begin);
  if (end) range.set_end(*end);
  return range;
}

absl::Status Plan(Client& /*client*/, const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(const Layout layout, ToAbsl(Layout::Create(arguments.layout)));
  return Print(Format(TopologyOf(layout, SplitList(Joined(arguments.groups))), arguments.output));
}

absl::Status Status(Client& client, const Arguments& arguments) {
  const auto ask = [&] { return Format(client.GetStatus(), arguments.output); };
  if (!arguments.wait) return Show(client, arguments.output, ask);

  MUSTER_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.WaitUntilRunning());
  MUSTER_RETURN_IF_ERROR(arguments.output.watch
                             ? Show(client, arguments.output, ask)
                             : Print(Format<v1::GetStatusResponse>(status, arguments.output)));
  if (status.read_only() && client::HasEnded(status.state())) {
    Warn("this job has ended, and no new daemon has started in its folder");
  }
  if (status.state() == v1::JOB_STATE_FAILED) return absl::AbortedError("the job has failed");
  if (client::HasEnded(status.state()) || client::IsRunning(status)) return absl::OkStatus();
  return absl::DeadlineExceededError(
      StrCat("the job is not running after ", arguments.job.timeout_seconds, " s"));
}

absl::Status Ranks(Client& client, const Arguments& arguments) {
  v1::ListRanksRequest request;
  request.set_where(Joined(arguments.where));
  return Show(client, arguments.output,
              [&] { return Format(client.ListRanks(request), arguments.output); });
}

absl::Status Rank(Client& client, const Arguments& arguments) {
  v1::GetRankRequest request;
  request.set_rank(arguments.rank);
  return Show(client, arguments.output,
              [&] { return Format(client.GetRank(request), arguments.output); });
}

absl::Status Topology(Client& client, const Arguments& arguments) {
  v1::GetTopologyRequest request;
  for (const std::string& name : SplitList(Joined(arguments.groups))) request.add_groups(name);
  return Show(client, arguments.output,
              [&] { return Format(client.GetTopology(request), arguments.output); });
}

absl::Status ProfileOn(Client& client, const Arguments& arguments) {
  v1::Selection selection;
  selection.set_enabled(true);
  if (arguments.config) {
    MUSTER_ASSIGN_OR_RETURN(selection, ReadDeepSpeedConfig(*arguments.config));
    if (!selection.enabled()) {
      Warn(*arguments.config + " does not enable comms_logger, so profiling is off");
    }
  }
  for (const std::string& op : SplitList(Joined(arguments.ops))) selection.add_ops(op);
  if (selection.ops().empty() && !arguments.ops.empty()) {
    return absl::InvalidArgumentError("--ops lists nothing; leave it out to time every op");
  }
  selection.set_where(Joined(arguments.where));
  selection.set_steps(arguments.window_steps);
  selection.set_nvtx(arguments.nvtx);
  selection.set_cuda_profiler(arguments.cuda_profiler);
  selection.set_every(arguments.every);
  *selection.mutable_duration() = ToProto(absl::Seconds(arguments.window_seconds));
  return ChangeProfiling(client, arguments, std::move(selection));
}

absl::Status ProfileOff(Client& client, const Arguments& arguments) {
  return ChangeProfiling(client, arguments, {});
}

absl::Status ProfileShow(Client& client, const Arguments& arguments) {
  return Show(client, arguments.output, [&]() -> absl::StatusOr<std::string> {
    MUSTER_ASSIGN_OR_RETURN(v1::GetProfilingResponse state, client.GetProfiling({}));
    return Format<ProfileReport>(ProfileReport{std::move(state)}, arguments.output);
  });
}

absl::Status ProfileReset(Client& client, const Arguments& arguments) {
  MUSTER_RETURN_IF_ERROR(client.ResetTimings().status());
  if (!arguments.output.json) MUSTER_RETURN_IF_ERROR(Print("timings     cleared\n"));
  return ProfileShow(client, arguments);
}

absl::Status Timings(Client& client, const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(const v1::GetTimingsRequest request, TimingsRequest(arguments));
  return Show(client, arguments.output, [&] {
    const absl::StatusOr<v1::GetTimingsResponse> timings = client.GetTimings(request);
    if (timings.ok()) WarnOfGaps(*timings);
    return Format(timings, arguments.output);
  });
}

absl::Status Steps(Client& client, const Arguments& arguments) {
  constexpr int kRowsOnAScreen = 20;
  const bool for_people = !arguments.output.json && !arguments.output.csv;
  v1::ListStepsRequest request;
  request.set_last(arguments.last == 0 && for_people ? kRowsOnAScreen : arguments.last);
  return Show(client, arguments.output,
              [&] { return Format(client.ListSteps(request), arguments.output); });
}

absl::Status Events(Client& client, const Arguments& arguments) {
  v1::ListEventsRequest request;
  request.set_last(arguments.last);
  return Show(client, arguments.output,
              [&] { return Format(client.ListEvents(request), arguments.output); });
}

absl::Status Stop(Client& client, const Arguments& arguments) {
  const absl::StatusOr<v1::StopResponse> stopped = client.Stop();
  MUSTER_RETURN_IF_ERROR(Print(Format(stopped, arguments.output)));
  if (stopped->unconfirmed().empty()) return absl::OkStatus();
  return absl::UnavailableError(StrCat(DescribeRanks(stopped->unconfirmed()),
                                       " could not be reached, and may still be running"));
}

}  // namespace muster::cli
