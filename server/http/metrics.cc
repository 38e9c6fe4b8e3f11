#include "server/http/metrics.h"

#include <cmath>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "common/text.h"
#include "control/describe.h"

namespace muster::server {
namespace {

class Exposition {
 public:
  using Labels = std::initializer_list<std::pair<const char*, std::string>>;

  // Begins a family, to which Add then adds. A name that ends in _total is a counter's.
  Exposition& Family(const std::string& name, const char* help) {
    name_ = "muster_" + name;
    absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_,
                    name.ends_with("_total") ? " counter\n" : " gauge\n");
    return *this;
  }

  template <typename Number>
  void Add(Number value, Labels labels = {}) {
    text_ += name_;
    for (const char* before = "{"; const auto& [name, text] : labels) {
      absl::StrAppend(&text_, std::exchange(before, ","), name, "=\"");
      for (const char c : text) {
        if (c == '\\' || c == '"' || c == '\n') text_ += '\\';
        text_ += c == '\n' ? 'n' : c;
      }
      text_ += '"';
    }
    absl::StrAppend(&text_, labels.size() > 0 ? "} " : " ", Format(value), "\n");
  }

  std::string Finish() && { return std::move(text_); }

 private:
  template <typename Number>
  static std::string Format(Number value) {
    if constexpr (std::is_integral_v<Number>) {
      return std::to_string(value);
    } else {
      if (std::isnan(value)) return "NaN";
      if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
      return absl::StrFormat("%.*g", std::numeric_limits<Number>::digits10 + 1, value);
    }
  }

  std::string name_;
  std::string text_;
};

double InSeconds(const google::protobuf::Duration& duration) {
  return absl::ToDoubleSeconds(FromProto(duration));
}

// A series for each value of an enum, so that none comes and goes.
template <typename Enum, typename Count>
void AddEach(Exposition& out, const char* label, Count count) {
  const auto& type = *google::protobuf::GetEnumDescriptor<Enum>();
  for (int i = 1; i < type.value_count(); ++i) {
    const auto value = static_cast<Enum>(type.value(i)->number());
    out.Add(count(value), {{label, WordFor(value)}});
  }
}

std::string HostNameAt(const RankMap& rank_map, size_t rank) {
  const int index = rank < rank_map.host_indices.size() ? rank_map.host_indices[rank] : -1;
  return index >= 0 ? rank_map.hosts[index] : "";
}

void ExposeStatus(const Health& health, Exposition& out) {
  const v1::GetStatusResponse& status = health.status;
  out.Family("job_info", "The job's id.").Add(1, {{"job_id", status.job_id()}});
  AddEach<v1::JobState>(out.Family("job_state", "1 for the state that the job is in."), "state",
                        [&](v1::JobState state) { return state == status.state(); });
  out.Family("generation", "The lifetimes of the job's processes.").Add(status.generation());
  out.Family("hosts", "Hosts that have joined.").Add(status.num_hosts());
  out.Family("spares", "Agents that stand by for a lost or suspect host.").Add(status.num_spares());
  AddEach<v1::RankState>(
      out.Family("ranks", "Ranks in each state."), "state",
      [&](v1::RankState state) { return std::ranges::count(health.states, state); });
  out.Family("step", "Completed steps: the least over the ranks.").Add(status.step());
  if (status.has_loss()) out.Family("loss", "The latest loss.").Add(status.loss());
}

// No label holds a message, or anything of an exception's.
void ExposeDiagnosis(const v1::GetDiagnosisResponse& answer, const RankMap& rank_map,
                     Exposition& out) {
  const v1::Diagnosis& diagnosis = answer.diagnosis();
  AddEach<v1::Verdict>(out.Family("verdict", "1 for the verdict of `muster why`."), "verdict",
                       [&](v1::Verdict verdict) { return verdict == diagnosis.verdict(); });
  out.Family("stalled_seconds", "The longest that any rank has gone without progress.")
      .Add(InSeconds(diagnosis.stalled_for()));
  AddEach<v1::CauseKind>(out.Family("cause", "1 for the kind of the cause, if it is known."),
                         "kind",
                         [&](v1::CauseKind kind) { return kind == diagnosis.cause().kind(); });
  out.Family("culprits", "Ranks that the verdict blames.").Add(diagnosis.culprits_size());
  out.Family("culprit_info", "The first of those ranks, and where they run.");
  for (const int rank : absl::MakeConstSpan(diagnosis.culprits()).subspan(0, kMaxShownRanks)) {
    out.Add(1, {{"rank", std::to_string(rank)}, {"host", HostNameAt(rank_map, rank)}});
  }
  out.Family("suspect_hosts", "Hosts to avoid, as `muster why --hosts` prints them.")
      .Add(diagnosis.hosts_size());
  out.Family("suspect_host_info", "The first of those hosts.");
  for (int i = 0; i < std::min(diagnosis.hosts_size(), kMaxShownHosts); ++i) {
    out.Add(1, {{"host", diagnosis.hosts(i)}});
  }
  out.Family("unobserved_ranks", "Ranks that the verdict leaves out, since they cannot be seen.")
      .Add(diagnosis.unobserved_size());
  out.Family("warnings", "The warnings of `muster why`.").Add(answer.warnings_size());
  // The latest is always held, though earlier ones may be gone.
  out.Family("incidents_total", "Stalls, failures and runs of NaN losses.")
      .Add(answer.incidents().empty() ? 0 : answer.incidents().rbegin()->number());
}

void ExposeStepTime(const v1::ListStepsResponse& answer, Exposition& out) {
  // The very latest steps lack the hosts that have yet to report them.
  const v1::Step* latest = nullptr;
  for (const v1::Step& step : answer.steps()) {
    if (latest == nullptr || step.generation() != latest->generation() ||
        step.num_ranks() >= latest->num_ranks()) {
      latest = &step;
    }
  }
  if (latest == nullptr) return;
  out.Family("step_median_seconds", "The latest step's time, on the median rank.")
      .Add(InSeconds(latest->p50()));
  out.Family("step_max_seconds", "The latest step's time, on the slowest rank.")
      .Add(InSeconds(latest->max()));
  out.Family("step_pause_seconds", "The longest that a rank paused in the latest step.");
  out.Add(InSeconds(latest->data()), {{"part", "data"}});
  out.Add(InSeconds(latest->gc()), {{"part", "gc"}});
}

// Not counters, since the last seconds may yet move from one part to another.
void ExposeGoodput(const v1::GetGoodputResponse& answer, Exposition& out) {
  if (!answer.has_parts()) return;
  out.Family("goodput_ratio", "The share of the job's time that has gone into training.")
      .Add(answer.goodput());
  out.Family("time_spent_seconds", "The job's time so far, by what it has gone into.");
  for (const auto& [name, time] : ListParts(answer.parts())) {
    out.Add(InSeconds(*time), {{"part", name}});
  }
}

void ExposeTimings(const v1::GetTimingsResponse& answer, Exposition& out) {
  const auto family = [&](const char* name, const char* help, auto value_of) {
    out.Family(name, help);
    for (const v1::Timing& row : answer.timings()) {
      out.Add(value_of(row),
              {{"op", row.op()}, {"group", row.group()}, {"clock", WordFor(row.clock())}});
    }
  };
  family("op_calls_total", "Profiled calls, over all ranks.",
         [](const v1::Timing& row) { return row.count(); });
  family("op_bytes_total", "Their bytes.", [](const v1::Timing& row) { return row.bytes(); });
  family("op_seconds_total", "Their time.",
         [](const v1::Timing& row) { return InSeconds(row.total()); });
  out.Family("timings_dropped_total", "Selected ops that have no timing.").Add(answer.dropped());
}

void ExposeLateness(const v1::GetStragglersResponse& answer, Exposition& out) {
  if (answer.measured_steps() == 0) return;
  out.Family("lateness_step", "The last step in which lateness was measured.")
      .Add(answer.last_step());
  out.Family("straggler_delay_seconds", "How long the worst stragglers kept their peers waiting.");
  for (const v1::Straggler& late : answer.stragglers()) {
    out.Add(InSeconds(late.delay()),
            {{"rank", std::to_string(late.rank())}, {"host", late.host()}});
  }
}

void ExposeBreakdown(const v1::GetBreakdownResponse& answer, Exposition& out) {
  if (!answer.has_slowdown()) return;
  const v1::Parts& parts = answer.parts();
  out.Family("breakdown_step", "The last step that was broken down.").Add(answer.last_step());
  out.Family("step_part_seconds", "The parts of a mean step, on a mean rank.");
  for (auto name = breakdown::kPartNames.begin();
       const double ms : {parts.data_ms(), parts.compute_ms(), parts.communication_ms(),
                          parts.waiting_ms(), parts.gc_ms(), parts.other_ms()}) {
    out.Add(ms / 1e3, {{"part", std::string(*name++)}});
  }
  out.Family("slowdown_ratio", "That step over one in which every rank computed for the mean time.")
      .Add(answer.slowdown());
  AddEach<v1::FindingKind>(
      out.Family("finding_gain_ratio", "The share of that step that mending one thing would save."),
      "kind", [&](v1::FindingKind kind) {
        const auto found = std::ranges::find(answer.findings(), kind, &v1::Finding::kind);
        return found != answer.findings().end() ? found->gain() : 0;
      });
}

void ExposeExperts(const v1::GetExpertsResponse& answer, Exposition& out) {
  using Layer = v1::GetExpertsResponse::Layer;
  // `value_of` takes a layer, or the Balancing of those that have one.
  const auto family = [&]<typename Message, typename Value>(const char* name, const char* help,
                                                            Value (Message::*value_of)() const) {
    out.Family(name, help);
    for (const Layer& layer : answer.layers()) {
      // Layers of different shapes may share a name.
      const Exposition::Labels labels = {
          {"layer", layer.name()},
          {"shape", StrCat(layer.rows_per_expert_size(), "/", layer.rows_per_rank_size())}};
      if constexpr (std::is_same_v<Message, Layer>) {
        out.Add((layer.*value_of)(), labels);
      } else if (layer.has_balancing()) {
        out.Add((layer.balancing().*value_of)(), labels);
      }
    }
  };
  family("expert_imbalance_ratio", "The rows of a layer's busiest rank over the mean, so far.",
         &Layer::imbalance);
  family("expert_rows_total", "Rows that were routed in a layer.", &Layer::rows);
  family("expert_dropped_total", "Rows that it has dropped.", &Layer::dropped);

  using Balancing = v1::GetExpertsResponse::Balancing;
  family("expert_loans_total", "Copies of experts that it has lent.", &Balancing::loans);
  family("expert_imbalance_before_lending_ratio",
         "The rows of each dispatch's busiest rank over the mean, so far.",
         &Balancing::imbalance_before);
  family("expert_imbalance_after_lending_ratio", "The same, once experts are lent.",
         &Balancing::imbalance_after);
}

void ExposeRanks(const RankMap& rank_map, Exposition& out) {
  out.Family("rank_info", "A rank's GPU, as dcgm-exporter names it, and its coordinates.");
  for (int rank = 0; rank < std::ssize(rank_map.host_indices); ++rank) {
    if (rank_map.host_indices[rank] < 0) continue;
    const auto on = [&](Axis axis) {
      return std::to_string(rank_map.layout.Coordinate(rank, axis));
    };
    const std::optional<uint32_t>& instance = rank_map.gpu_instance_ids[rank];
    out.Add(1, {{"UUID", rank_map.gpu_uuids[rank]},
                {"GPU_I_ID", instance ? std::to_string(*instance) : ""},
                {"rank", std::to_string(rank)},
                {"host", HostNameAt(rank_map, rank)},
                {"tp", on(Axis::kTp)},
                {"cp", on(Axis::kCp)},
                {"dp", on(Axis::kDp)},
                {"pp", on(Axis::kPp)},
                {"ep", on(Axis::kEp)}});
  }
}

}  // namespace

std::string RenderMetrics(Views& views) {
  Exposition out;
  const auto rank_map = views.rank_map.Get();
  const auto health = views.health.Get();
  ExposeStatus(health->answer, out);
  ExposeDiagnosis(health->answer.diagnoses, rank_map->answer, out);
  ExposeStepTime(views.steps.Get()->answer, out);
  ExposeGoodput(views.goodput.Get()->answer, out);
  out.Family("profiling_enabled", "1 while the selection is on.")
      .Add(views.profiling.Get()->answer.selection().enabled());
  ExposeTimings(views.timings.Get()->answer, out);
  ExposeLateness(views.lateness.Get()->answer, out);
  ExposeBreakdown(views.breakdown.Get()->answer, out);
  ExposeExperts(views.experts.Get()->answer, out);
  ExposeRanks(rank_map->answer, out);
  return std::move(out).Finish();
}

}  // namespace muster::server
