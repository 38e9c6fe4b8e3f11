#include <numeric>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/analysis/expert_placement.h"
#include "client/analysis/spare_experts.h"
#include "client/cli/command.h"

namespace muster::cli {
namespace {

constexpr char kLoadIsMissing[] = "there was no room for every layer, so some load is missing";
constexpr char kFromTotals[] =
    "A line from totals takes loans to be free and the load never to shift. Only Muster's own\n"
    "dispatch can lend, and only in eager mode.\n";

using client::LendingOutlook;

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

Json JsonOfPlacement(const JudgedLayer& layer) {
  if (!layer.has_ranks()) return nullptr;
  Json json;
  json["experts_per_rank"] = layer.better.experts;
  json["rows_per_rank"] = layer.better.rows;
  json["imbalance"] =
      IfKnown(layer.load.rows() > 0, layer.OverMean(layer.better.most_rows, layer.num_ranks()));
  json["gain"] = layer.gain();
  json["moved"] = layer.better.num_moved;
  return json;
}

// Which of them has the most rows, and how many times the mean that is.
std::string Busiest(const google::protobuf::RepeatedField<uint64_t>& rows, double imbalance) {
  if (imbalance == 0) return "";
  return StrCat(std::max_element(rows.begin(), rows.end()) - rows.begin(), " at ",
                AsMultiple(imbalance));
}

std::string TableOfLayers(const std::vector<JudgedLayer>& layers) {
  Table table({{"LAYER", kLeft},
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
    columns.insert(columns.end(), {{"NEW ROWS"}, {"OF MEAN"}, {"NEW EXPERTS", kLeft}});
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
                " would take ", AsPercent(layer.gain()), " of the rows off the busiest rank",
                layer.load.balancing().loans() > 0 ? ", before lending.\n" : ".\n");
}

std::string TableOfLending(const v1::GetExpertsResponse& answer, const LendingOutlook& outlook) {
  if (!outlook.gain) return "";
  Table table({{"LAYER", kLeft},
               {"SPARE EXPERTS"},
               {"DISPATCHES"},
               {"LOANS"},
               {"BEFORE"},
               {"AFTER"},
               {"GAIN"}});
  for (int i = 0; i < answer.layers_size(); ++i) {
    if (!outlook.layers[i].lends) continue;
    const Balancing& it = answer.layers(i).balancing();
    table.AddRow({answer.layers(i).name(), StrCat(it.spare_experts()), StrCat(it.dispatches()),
                  StrCat(it.loans()), AsMultiple(it.imbalance_before()),
                  AsMultiple(it.imbalance_after()), AsPercent(it.gain())});
  }
  return StrCat("\n", table.ToString(), "Lending has taken ", AsPercent(*outlook.gain),
                " of the rows off the busiest ranks, over all layers.\n");
}

std::string TableOfWhatIf(const v1::GetExpertsResponse& answer, const LendingOutlook& outlook) {
  const auto has_what_if = [](const LendingOutlook::Layer& it) { return !it.what_if.empty(); };
  const auto first = std::ranges::find_if(outlook.layers, has_what_if);
  if (first == outlook.layers.end()) return "";
  std::vector<Table::Column> columns = {{"LAYER", kLeft}, {"FROM", kLeft}, {"NOW"}};
  for (const WhatIf& it : first->what_if) {
    columns.insert(columns.end(), {{StrCat(it.spare_experts(), " SPARE")}, {"GAIN"}});
  }
  Table table(columns);
  for (int i = 0; i < answer.layers_size(); ++i) {
    const LendingOutlook::Layer& layer = outlook.layers[i];
    if (!has_what_if(layer)) continue;
    std::vector<std::string> cells = {answer.layers(i).name(),
                                      layer.is_from_totals ? "totals" : "dispatches",
                                      AsMultiple(layer.what_if[0].imbalance_before())};
    for (const WhatIf& it : layer.what_if) {
      cells.insert(cells.end(), {AsMultiple(it.imbalance_after()), AsPercent(it.gain())});
    }
    table.AddRow(cells);
  }
  std::string text = "\n" + table.ToString();
  if (const auto& all = outlook.what_if; !all.empty()) {
    // The fewest spare experts that come within a point of the most.
    const auto enough = std::ranges::find_if(
        all, [&](const LendingOutlook::Gain& it) { return it.gain >= all.back().gain - 0.01; });
    text += enough->gain > 0
                ? StrCat("spare_experts=", enough->spare_experts, " would take ",
                         AsPercent(enough->gain),
                         " of the rows off the busiest ranks, over all layers.\n")
                : "Spare experts would gain little or nothing, at what a loan costs.\n";
  }
  const bool has_totals =
      std::ranges::any_of(outlook.layers, &LendingOutlook::Layer::is_from_totals);
  return has_totals ? text + kFromTotals : text;
}

std::string TableOfRanksAfterLending(const Balancing& balancing) {
  const auto& all = balancing.rows_per_rank();
  const uint64_t total = std::reduce(all.begin(), all.end());
  Table table({{"EP RANK"}, {"ROWS AFTER LENDING"}, {"OF MEAN"}});
  for (int rank = 0; const uint64_t rows : all) {
    table.AddRow({StrCat(rank++), StrCat(rows), AsMultiple(Fraction(rows, total) * all.size())});
  }
  return table.ToString();
}

Json JsonOfExperts(const v1::GetExpertsResponse& answer, const std::vector<JudgedLayer>& layers,
                   const LendingOutlook& outlook) {
  Json json = ToJson(answer);
  json["gain"] = GainOverAll(layers);
  json["lending_gain"] = IfKnown(outlook.gain.has_value(), outlook.gain.value_or(0));
  json["what_if"] = Json::array();
  for (const auto& [spare_experts, gain] : outlook.what_if) {
    json["what_if"].push_back({{"spare_experts", spare_experts}, {"gain", gain}});
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const LendingOutlook::Layer& lending = outlook.layers[i];
    Json& layer = json["layers"][i];
    layer["what_if"] = Json::array();
    for (const WhatIf& it : lending.what_if) layer["what_if"].push_back(ToJson(it));
    layer["what_if_from"] =
        IfKnown(!lending.what_if.empty(), lending.is_from_totals ? "totals" : "dispatches");
    layer["placement"] = JsonOfPlacement(layers[i]);
  }
  return json;
}

std::string FormatExperts(const v1::GetExpertsResponse& answer, bool as_json, bool in_detail) {
  const std::vector<JudgedLayer> layers(answer.layers().begin(), answer.layers().end());
  const LendingOutlook outlook = LendingOutlook::Of(answer);
  if (as_json) return Line(JsonOfExperts(answer, layers, outlook));
  if (layers.empty()) {
    return "No load has been counted. It comes from Muster's dispatch, or from report_experts.\n";
  }
  std::string text = TableOfLayers(layers);
  if (const double gain = GainOverAll(layers); outlook.gain) {
    text += "These are totals, before lending.\n";
  } else if (gain > 0 && !in_detail) {
    text += StrCat("A better placement would take ", AsPercent(gain),
                   " of the rows off the busiest ranks. --layer NAME prints it.\n");
  }
  text += TableOfLending(answer, outlook) + TableOfWhatIf(answer, outlook);
  for (size_t i = 0; in_detail && i < layers.size(); ++i) {
    text += StrCat("\n", TableOfExperts(layers[i]), "\n", TableOfPlacement(layers[i]));
    if (!outlook.layers[i].lends) continue;
    text += "\n" + TableOfRanksAfterLending(layers[i].load.balancing());
  }
  return text;
}

class ExpertsCommand final : public Question {
 public:
  explicit ExpertsCommand(const Context& context) : Question(context, Output::kWatchable) {
    app_.add_option("--layer", layer_, "Show each expert of this layer")->type_name("NAME");
  }

 private:
  absl::Status Answer() override {
    v1::GetExpertsRequest request;
    request.set_layer(Printable(layer_));  // As the agents have made the names.
    bool has_warned = false;
    return Show([&]() -> absl::StatusOr<std::string> {
      MUSTER_ASSIGN_OR_RETURN(const v1::GetExpertsResponse answer, client().GetExperts(request));
      if (answer.incomplete() && !std::exchange(has_warned, true)) Warn(kLoadIsMissing);
      return FormatExperts(answer, as_json_, /*in_detail=*/!layer_.empty());
    });
  }

  std::string layer_;
};

const bool kExpertsIsListed = List<ExpertsCommand>(
    {"experts", Section::kDiagnose, "Show the load on the experts, and what would even it out",
     "muster experts --layer layer12"});

}  // namespace
}  // namespace muster::cli
