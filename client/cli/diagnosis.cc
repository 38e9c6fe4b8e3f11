// `muster why`, `stacks` and `stragglers`.
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/json_line.h"
#include "client/cli/table.h"
#include "control/describe.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kCulpritStackPatience = absl::Seconds(2);
constexpr int kCulpritFrames = 6;

Json JsonOf(const v1::Diagnosis& diagnosis) {
  Json chain = Json::array();
  for (const v1::Wait& wait : diagnosis.chain()) {
    chain.push_back({{"ranks", wait.ranks()},
                     {"waiting_for", wait.waiting_for()},
                     {"op", UnlessEmpty(wait.op())},
                     {"group", wait.group()},
                     {"seq", wait.sequence()}});
  }
  return {{"verdict", NameOf(diagnosis.verdict())},
          {"culprits", diagnosis.culprits()},
          {"hosts", diagnosis.hosts()},
          {"op", UnlessEmpty(diagnosis.op())},
          {"group", UnlessEmpty(diagnosis.group())},
          {"seq", IfKnown(diagnosis.sequence() > 0, diagnosis.sequence())},
          {"chain", chain},
          {"message", diagnosis.message()},
          {"basis", IfKnown(diagnosis.basis() != v1::BASIS_UNSPECIFIED,
                            LastWord(v1::Basis_Name(diagnosis.basis())))},
          {"stalled_ms", Milliseconds(diagnosis.stalled_for())},
          {"generation", diagnosis.generation()},
          {"step", diagnosis.step()}};
}

std::string TextOf(const v1::Diagnosis& diagnosis) {
  std::string text = Field(NameOf(diagnosis.verdict()), diagnosis.message());
  for (const v1::Wait& wait : diagnosis.chain()) {
    text += Field(&wait == &diagnosis.chain(0) ? "waiting" : "", DescribeWait(wait));
  }
  if (diagnosis.basis() == v1::BASIS_UNSPECIFIED) return text;
  return text + Field("stalled", StrCat("for ", FormatTime(diagnosis.stalled_for()), " at step ",
                                        diagnosis.step(), ", judging by ",
                                        LastWord(v1::Basis_Name(diagnosis.basis())), " work"));
}

bool IsInLibrary(const std::string& frame) {
  return frame.starts_with('<') || frame.find("/lib/python") != std::string::npos;
}

// The first culprit's innermost frames, and that of its own code, if it answers soon.
std::string WhereItIs(client::Client& client, const v1::Diagnosis& diagnosis) {
  if (diagnosis.verdict() != v1::VERDICT_ABSENT && diagnosis.verdict() != v1::VERDICT_MISMATCH) {
    return "";
  }
  const auto answer =
      client.TakeStacks(StrCat("rank=", diagnosis.culprits(0)), kCulpritStackPatience);
  if (!answer.ok() || answer->stacks().empty()) return "";
  std::string text;
  const auto& frames = answer->stacks(0).frames();
  for (int i = 0; i < std::min(frames.size(), kCulpritFrames); ++i) {
    text += Field(i == 0 ? "it is at" : "", frames[i]);
  }
  const auto own = std::ranges::find_if_not(frames, IsInLibrary);
  if (own != frames.end() && own - frames.begin() >= kCulpritFrames) text += Field("from", *own);
  return text;
}

std::string FormatWhy(client::Client& client, const v1::GetDiagnosisResponse& answer,
                      const Arguments& arguments) {
  const v1::Diagnosis& now = answer.diagnosis();
  // A watchdog ends a hang by killing one of those that waited, so the stall is the real cause.
  const bool stall_came_first = now.verdict() == v1::VERDICT_DEAD &&
                                answer.saved().generation() == now.generation() &&
                                !answer.saved_has_passed();
  if (arguments.hosts_only) {
    std::string text;
    for (const std::string& host : (stall_came_first ? answer.saved() : now).hosts()) {
      text += Printable(host) + "\n";
    }
    return text;
  }
  if (arguments.output.json) {
    Json json = JsonOf(now);
    json["saved"] = answer.has_saved() ? JsonOf(answer.saved()) : Json();
    if (answer.has_saved()) json["saved"]["passed"] = answer.saved_has_passed();
    return Line(json);
  }
  const std::string text = TextOf(now) + WhereItIs(client, now);
  if (!answer.has_saved() || now.verdict() > v1::VERDICT_DEAD) return text;
  return StrCat(text, "\n",
                stall_came_first
                    ? "Before that, it had stalled."
                    : StrCat("It last stalled in generation ", answer.saved().generation(),
                             answer.saved_has_passed() ? ", and then went on." : "."),
                " `muster stacks --saved` shows where.\n", TextOf(answer.saved()));
}

std::string FormatStacks(const v1::GetStacksResponse& answer, bool as_json) {
  if (as_json) {
    Json json = {{"stacks", Json::array()}, {"missing", answer.missing()}};
    for (const v1::Stack& stack : answer.stacks()) {
      json["stacks"].push_back({{"ranks", stack.ranks()},
                                {"main_thread", stack.is_main_thread()},
                                {"frames", stack.frames()}});
    }
    return Line(json);
  }
  std::vector<std::string> blocks;
  for (const v1::Stack& stack : answer.stacks()) {
    std::string& block = blocks.emplace_back(DescribeRanks(stack.ranks()));
    block += stack.is_main_thread() ? "\n" : ", another thread\n";
    for (const std::string& frame : stack.frames()) block += StrCat("  ", Printable(frame), "\n");
  }
  return absl::StrJoin(blocks, "\n");
}

std::string FormatStragglers(const v1::GetStragglersResponse& answer, bool as_json) {
  if (as_json) {
    Json json = {{"stragglers", Json::array()},
                 {"measured_steps", answer.measured_steps()},
                 {"threshold_ms", Milliseconds(answer.threshold())}};
    for (const v1::Straggler& each : answer.stragglers()) {
      json["stragglers"].push_back(
          {{"rank", each.rank()}, {"host", each.host()}, {"delay_ms", Milliseconds(each.delay())}});
    }
    return Line(json);
  }
  if (answer.measured_steps() == 0) {
    return "No step was measured in which ranks of one pipeline stage share a collective.\n";
  }
  const std::string method =
      StrCat(FormatTime(answer.threshold()), " a step, over ",
             Plural(answer.measured_steps(), "step"), " up to step ", answer.last_step(), ".\n");
  if (answer.stragglers().empty()) return "No rank is late by more than " + method;
  Table table(
      {{"RANK"}, {"HOST", Table::Align::kLeft}, {"COORDINATES", Table::Align::kLeft}, {"DELAY"}});
  for (const v1::Straggler& each : answer.stragglers()) {
    table.AddRow({StrCat(each.rank()), each.host(), each.coordinates(), FormatTime(each.delay())});
  }
  return table.ToString() + "These are late by more than " + method;
}

}  // namespace

absl::Status Why(client::Client& client, const Arguments& arguments) {
  v1::Verdict verdict = v1::VERDICT_HEALTHY;
  MUSTER_RETURN_IF_ERROR(Show(client, arguments.output, [&]() -> absl::StatusOr<std::string> {
    MUSTER_ASSIGN_OR_RETURN(const v1::GetDiagnosisResponse answer, client.GetDiagnosis());
    verdict = answer.diagnosis().verdict();
    return FormatWhy(client, answer, arguments);
  }));
  return arguments.check && verdict != v1::VERDICT_HEALTHY ? Unhealthy() : absl::OkStatus();
}

absl::Status Stacks(client::Client& client, const Arguments& arguments) {
  const std::string where = Joined(arguments.where);
  MUSTER_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.GetStatus());
  const bool is_over = status.read_only() || client::HasEnded(status.state());
  if (is_over && !arguments.saved) {
    Warn("no daemon can ask the ranks, so only stacks that were saved at a stall are left");
  }
  MUSTER_ASSIGN_OR_RETURN(
      const v1::GetStacksResponse answer,
      is_over || arguments.saved
          ? client.GetSavedStacks(where)
          : client.TakeStacks(where, absl::Seconds(arguments.job.timeout_seconds)));
  MUSTER_RETURN_IF_ERROR(Print(FormatStacks(answer, arguments.output.json)));
  if (answer.missing().empty()) return absl::OkStatus();
  const std::string gap = StrCat("no stack from ", DescribeRanks(answer.missing()),
                                 ": not observed, exited, frozen or unreachable");
  if (!answer.settled()) return absl::DeadlineExceededError(gap);
  Warn(gap);
  return absl::OkStatus();
}

absl::Status Stragglers(client::Client& client, const Arguments& arguments) {
  return Show(client, arguments.output, [&]() -> absl::StatusOr<std::string> {
    MUSTER_ASSIGN_OR_RETURN(const v1::GetStragglersResponse answer, client.FindStragglers());
    return FormatStragglers(answer, arguments.output.json);
  });
}

}  // namespace muster::cli
