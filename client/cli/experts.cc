// `muster experts`.
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/json_line.h"
#include "client/cli/table.h"
#include "client/expert_placement.h"

namespace muster::cli {
namespace {

constexpr char kLoadIsMissing[] = "there was no room for every layer, so some load is missing";

double Fraction(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

std::string AsPercent(double fraction) { return absl::StrFormat("%.1f%%", 100 * fraction); }
std::string AsMultiple(double ratio) { return absl::StrFormat("%.2fx", ratio); }

// A layer's load, and what a better placement would make of it.
struct JudgedLayer {
  explicit JudgedLayer(const v1::GetExpertsResponse::Layer& layer) : load(layer) {
    if (num_ranks() == 0 || num_experts() % num_ranks() != 0) return;
    most_rows = *std::max_element(load.rows_per_rank().begin(), load.rows_per_rank().end());
    better = client::PlaceExperts(
        {load.rows_per_expert().data(), static_cast<size_t>(num_experts())}, num_ranks());
  }

  int num_experts() const { return load.rows_per_expert_size(); }
  int num_ranks() const { return load.rows_per_rank_size(); }
  bool has_ranks() const { return !better.rows.empty(); }
  double gain() const { return Fraction(most_rows - better.most_rows, most_rows); }
  // Of one of `count` ranks or experts.
  double OverMean(uint64_t rows, int count) const { return Fraction(rows, load.rows()) * count; }

  const v1::GetExpertsResponse::Layer& load;
  uint64_t most_rows = 0;  // Of a rank.
  client::ExpertPlacement better;
};

// Each layer waits for its own busiest rank.
double GainOverAll(const std::vector<JudgedLayer>& layers) {
  uint64_t now = 0;
  uint64_t then = 0;
  for (const JudgedLayer& layer : layers) {
    now += layer.most_rows;
    then += layer.better.most_rows;
  }
  return Fraction(now - then, now);
}

Json JsonOfLayer(const JudgedLayer& layer) {
  const auto& load = layer.load;
  const Json placement = {
      {"experts_per_rank", layer.better.experts},
      {"rows_per_rank", layer.better.rows},
      {"imbalance",
       IfKnown(load.rows() > 0, layer.OverMean(layer.better.most_rows, layer.num_ranks()))},
      {"gain", layer.gain()},
      {"moved", layer.better.num_moved}};
  return {{"name", load.name()},
          {"rows", load.rows()},
          {"dropped", load.dropped()},
          {"imbalance", IfKnown(load.imbalance() > 0, load.imbalance())},
          {"expert_imbalance", IfKnown(load.rows() > 0, load.expert_imbalance())},
          {"rows_per_expert", load.rows_per_expert()},
          {"rows_per_rank", load.rows_per_rank()},
          {"placement", IfKnown(layer.has_ranks(), placement)}};
}

// Which of them has the most rows, and how many times the mean that is.
std::string Busiest(const google::protobuf::RepeatedField<uint64_t>& rows, double imbalance) {
  if (imbalance == 0) return "";
  return StrCat(std::max_element(rows.begin(), rows.end()) - rows.begin(), " at ",
                AsMultiple(imbalance));
}

std::string TableOfLayers(const std::vector<JudgedLayer>& layers) {
  Table table({{"LAYER", Table::Align::kLeft},
               {"EXPERTS"},
               {"RANKS"},
               {"ROWS"},
               {"DROPPED"},
               {"BUSIEST EXPERT"},
               {"BUSIEST RANK"},
               {"GAIN"}});
  for (const JudgedLayer& layer : layers) {
    const auto& load = layer.load;
    table.AddRow({load.name(), StrCat(layer.num_experts()),
                  layer.has_ranks() ? StrCat(layer.num_ranks()) : "", StrCat(load.rows()),
                  StrCat(load.dropped()), Busiest(load.rows_per_expert(), load.expert_imbalance()),
                  Busiest(load.rows_per_rank(), load.imbalance()),
                  layer.has_ranks() ? AsPercent(layer.gain()) : ""});
  }
  return table.ToString();
}

std::string TableOfExperts(const JudgedLayer& layer) {
  Table table({{"EXPERT"}, {"EP RANK"}, {"ROWS"}, {"SHARE"}, {"OF MEAN"}});
  for (int expert = 0; const uint64_t rows : layer.load.rows_per_expert()) {
    table.AddRow({StrCat(expert),
                  layer.has_ranks() ? StrCat(expert * layer.num_ranks() / layer.num_experts()) : "",
                  StrCat(rows), AsPercent(Fraction(rows, layer.load.rows())),
                  AsMultiple(layer.OverMean(rows, layer.num_experts()))});
    ++expert;
  }
  return table.ToString();
}

std::string TableOfPlacement(const JudgedLayer& layer) {
  if (!layer.has_ranks()) {
    return "The job's ep does not divide these experts, so their ranks are unknown.\n";
  }
  const bool is_better = layer.better.num_moved > 0;
  std::vector<Table::Column> columns = {{"EP RANK"}, {"ROWS"}, {"OF MEAN"}};
  if (is_better) {
    columns.insert(columns.end(),
                   {{"NEW ROWS"}, {"OF MEAN"}, {"NEW EXPERTS", Table::Align::kLeft}});
  }
  Table table(columns);
  for (int rank = 0; rank < layer.num_ranks(); ++rank) {
    const uint64_t now = layer.load.rows_per_rank(rank);
    const uint64_t then = layer.better.rows[rank];
    std::vector<std::string> cells = {StrCat(rank),
                                      StrCat(now),
                                      AsMultiple(layer.OverMean(now, layer.num_ranks())),
                                      StrCat(then),
                                      AsMultiple(layer.OverMean(then, layer.num_ranks())),
                                      absl::StrJoin(layer.better.experts[rank], " ")};
    cells.resize(columns.size());
    table.AddRow(cells);
  }
  if (!is_better) return table.ToString() + "No better placement was found.\n";
  return StrCat(table.ToString(), "Moving ", Plural(layer.better.num_moved, "expert"),
                " would take ", AsPercent(layer.gain()), " of the rows off the busiest rank.\n");
}

std::string FormatExperts(const v1::GetExpertsResponse& answer, const Arguments& arguments) {
  const std::vector<JudgedLayer> layers(answer.layers().begin(), answer.layers().end());
  const double gain = GainOverAll(layers);
  if (arguments.output.json) {
    Json json = {{"layers", Json::array()}, {"gain", gain}, {"incomplete", answer.incomplete()}};
    for (const JudgedLayer& layer : layers) json["layers"].push_back(JsonOfLayer(layer));
    return Line(json);
  }
  if (layers.empty()) {
    return "No load has been counted. It comes from Muster's dispatch, or from report_experts.\n";
  }
  std::string text = TableOfLayers(layers);
  if (!arguments.layer.empty()) {
    for (const JudgedLayer& layer : layers) {
      text += StrCat("\n", TableOfExperts(layer), "\n", TableOfPlacement(layer));
    }
  } else if (gain > 0) {
    text += StrCat("A better placement would take ", AsPercent(gain),
                   " of the rows off the busiest ranks. --layer NAME prints it.\n");
  }
  return text;
}

}  // namespace

absl::Status Experts(client::Client& client, const Arguments& arguments) {
  v1::GetExpertsRequest request;
  request.set_layer(Printable(arguments.layer));  // As the agents have made the names.
  bool has_warned = false;
  return Show(client, arguments.output, [&]() -> absl::StatusOr<std::string> {
    MUSTER_ASSIGN_OR_RETURN(const v1::GetExpertsResponse answer, client.GetExperts(request));
    if (answer.incomplete() && !std::exchange(has_warned, true)) Warn(kLoadIsMissing);
    return FormatExperts(answer, arguments);
  });
}

}  // namespace muster::cli
