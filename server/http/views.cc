#include "server/http/views.h"

#include <absl/strings/str_join.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include "control/describe.h"
#include "server/state/queries.h"

namespace muster::server {
namespace {

constexpr int kShownSteps = 1000;
constexpr int kShownEvents = 12;
constexpr int kShownWaits = 6;

template <typename List>
void KeepFirst(List& list, int count) {
  if (list.size() > count) list.erase(list.begin() + count, list.end());
}

// No request here can be refused.
template <typename Request, typename Answer>
Answer AskJob(Coordinator& coordinator,
              absl::StatusOr<Answer> (*query)(const Job&, const Request&, absl::Time),
              const Request& request) {
  return coordinator.Read([&](const Job& job, absl::Time now) { return query(job, request, now); })
      .value_or(Answer());
}

template <typename Answer>
View<Answer> WithJson(Answer answer) {
  std::string json = JsonOf(answer);
  return {std::move(answer), std::move(json)};
}

std::string JsonOfTexts(const std::vector<std::string>& texts) {
  google::protobuf::ListValue list;
  for (const std::string& text : texts) list.add_values()->set_string_value(text);
  return JsonOf(list);
}

// A character for each rank: its state, counted from 'A' for a culprit, from 'a' for one that waits
// for a culprit, and else from '0'.
std::string LettersOf(const Health& health) {
  std::string letters;
  for (const v1::RankState state : health.states) letters += static_cast<char>('0' + state);
  const auto mark = [&](const auto& ranks, char first) {
    for (const size_t rank : ranks) {
      if (rank < letters.size()) letters[rank] = static_cast<char>(first + health.states[rank]);
    }
  };
  for (const v1::Wait& wait : health.diagnoses.diagnosis().chain()) mark(wait.ranks(), 'a');
  mark(health.diagnoses.diagnosis().culprits(), 'A');
  return letters;
}

View<Health> HealthOf(Coordinator& coordinator) {
  Health health = coordinator.Read([](const Job& job, absl::Time now) {
    Health read = {GetStatus(job, {}, now).value_or(v1::GetStatusResponse()),
                   GetDiagnosis(job, {}, now).value_or(v1::GetDiagnosisResponse())};
    for (int rank = 0; rank < job.roster().world(); ++rank) {
      read.states.push_back(job.roster().StateOf(rank, now));
    }
    return read;
  });
  health.status.set_read_only(coordinator.read_only());
  health.status.clear_missing();
  const std::string letters = LettersOf(health);
  v1::Diagnosis& diagnosis = *health.diagnoses.mutable_diagnosis();
  KeepFirst(*diagnosis.mutable_chain(), kShownWaits);
  std::vector<std::string> chain;
  for (const v1::Wait& wait : diagnosis.chain()) chain.push_back(DescribeWait(wait));
  for (v1::Diagnosis* each : {&diagnosis, health.diagnoses.mutable_saved()}) {
    each->clear_chain();
    KeepFirst(*each->mutable_culprits(), kMaxShownRanks);
    KeepFirst(*each->mutable_hosts(), kMaxShownRanks);
  }
  std::string json =
      StrCat(R"({"status":)", JsonOf(health.status), R"(,"diagnoses":)", JsonOf(health.diagnoses),
             R"(,"chain":)", JsonOfTexts(chain), R"(,"letters":")", letters, R"("})");
  return {std::move(health), std::move(json)};
}

// A rank's coordinate is rank / stride % size.
std::string JsonOfAxes(const Layout& layout) {
  std::vector<std::string> axes;
  for (const Axis axis : kAxes) {
    int stride = 1;
    while (layout.size(axis) > 1 && layout.Coordinate(stride, axis) == 0) ++stride;
    axes.push_back(StrCat(R"({"name":")", NameOf(axis), R"(","size":)", layout.size(axis),
                          R"(,"stride":)", stride, "}"));
  }
  return StrCat("[", absl::StrJoin(axes, ","), "]");
}

Placement ReadPlacement(const Job& job, absl::Time /*now*/) {
  const Roster& roster = job.roster();
  Placement placement = {job.lifecycle().record().generation(), roster.num_joined(),
                         roster.layout()};
  placement.host_indices.resize(roster.world(), -1);
  placement.gpu_uuids.resize(roster.world());
  for (const Host* host : roster.HostsInOrder()) {
    if (!roster.HasRanks(*host)) continue;
    for (int i = 0; i < host->num_workers(); ++i) {
      const int rank = host->RankAt(i);
      if (rank < 0 || rank >= roster.world()) continue;
      placement.host_indices[rank] = static_cast<int>(placement.hosts.size());
      placement.gpu_uuids[rank] = host->saved.info().devices(i).gpu_uuid();
    }
    placement.hosts.push_back(host->name());
  }
  return placement;
}

View<Placement> PlacementOf(Coordinator& coordinator) {
  Placement placement = coordinator.Read(ReadPlacement);
  std::string json = StrCat(R"({"generation":)", placement.generation, R"(,"num_joined":)",
                            placement.num_joined, R"(,"axes":)", JsonOfAxes(placement.layout),
                            R"(,"hosts":)", JsonOfTexts(placement.hosts), R"(,"host_indices":[)",
                            absl::StrJoin(placement.host_indices, ","), "]}");
  return {std::move(placement), std::move(json)};
}

View<v1::GetTimingsResponse> TimingsOf(Coordinator& coordinator) {
  v1::GetTimingsRequest request;
  request.add_by(v1::TIMING_KEY_GROUP);
  v1::GetTimingsResponse answer = AskJob(coordinator, GetTimings, request);
  auto& rows = *answer.mutable_timings();
  std::sort(rows.pointer_begin(), rows.pointer_end(), [](const v1::Timing* a, const v1::Timing* b) {
    return FromProto(a->total()) > FromProto(b->total());
  });
  KeepFirst(rows, kMaxShownTimings);
  answer.clear_missing();
  return WithJson(std::move(answer));
}

View<v1::GetStragglersResponse> LatenessOf(Coordinator& coordinator) {
  v1::GetStragglersRequest request;
  request.set_every_rank(true);
  v1::GetStragglersResponse answer = AskJob(coordinator, GetStragglers, request);
  KeepFirst(*answer.mutable_stragglers(), kMaxShownRanks);
  return WithJson(std::move(answer));
}

View<v1::GetExpertsResponse> ExpertsOf(Coordinator& coordinator) {
  v1::GetExpertsResponse answer = AskJob(coordinator, GetExperts, v1::GetExpertsRequest());
  KeepFirst(*answer.mutable_layers(), kMaxShownLayers);
  return WithJson(std::move(answer));
}

template <typename Request>
Request ForLast(int count) {
  Request request;
  request.set_last(count);
  return request;
}

}  // namespace

Views::Views(Coordinator& coordinator)
    : health([&] { return HealthOf(coordinator); }),
      placement([&] { return PlacementOf(coordinator); }),
      steps([&] {
        return WithJson(AskJob(coordinator, ListSteps, ForLast<v1::ListStepsRequest>(kShownSteps)));
      }),
      timings([&] { return TimingsOf(coordinator); }),
      lateness([&] { return LatenessOf(coordinator); }),
      experts([&] { return ExpertsOf(coordinator); }),
      profiling([&] {
        v1::GetProfilingRequest request;
        request.set_brief(true);
        View view = WithJson(AskJob(coordinator, GetProfiling, request));
        view.json = StrCat(R"({"profiling":)", view.json, R"(,"words":)",
                           JsonOfTexts({DescribeSelection(view.answer.selection())}), "}");
        return view;
      }),
      events([&] {
        return WithJson(
            AskJob(coordinator, ListEvents, ForLast<v1::ListEventsRequest>(kShownEvents)));
      }) {}

std::string JsonOf(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string json;
  return google::protobuf::util::MessageToJsonString(message, &json, options).ok() ? json : "null";
}

}  // namespace muster::server
