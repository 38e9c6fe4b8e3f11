#include "worker/agent/reporting/load_reader.h"

#include "common/text.h"

namespace muster::agent {

void LoadReader::Read(Page& page, Batcher& batcher) {
  if (const uint64_t lost = page.num_lost_loads; lost != std::exchange(num_lost_loads_, lost)) {
    batcher.NoteLostExpertLoad();
  }
  LearnLayers(page);
  size_t next = 0;
  for (size_t index = 0; auto& [load, last] : layers_) {
    bool has_grown = false;
    const auto growth = [&](uint64_t total, uint64_t& last_total) {
      const uint64_t before = std::exchange(last_total, total);
      has_grown |= total > before;
      return total > before ? total - before : 0;
    };
    const auto growth_of_next = [&] {
      const size_t at = next++;
      return growth(std::atomic_ref(page.expert_counters[at]), expert_counters_[at]);
    };
    load.set_dropped(growth_of_next());
    for (uint64_t& rows : *load.mutable_rows()) rows = growth_of_next();

    const auto& now = page.dispatch_counters[index++];
    for (uint64_t& rows : *load.mutable_rows_after_lending()) {
      rows = growth(now.rows_after_lending, last.rows_after_lending);
    }
    v1::DispatchSums& sums = *load.mutable_dispatches();
    sums.set_count(growth(now.count, last.count));
    sums.set_loans(growth(now.loans, last.loans));
    sums.set_rows(growth(now.rows, last.rows));
    sums.set_busiest_rows_before(growth(now.busiest_rows_before, last.busiest_rows_before));
    sums.set_busiest_rows_after(growth(now.busiest_rows_after, last.busiest_rows_after));
    sums.set_tried_rows(growth(now.tried_rows, last.tried_rows));
    sums.clear_tried_busiest_rows();
    for (size_t i = 0; i < kTriedSpareExperts.size(); ++i) {
      sums.add_tried_busiest_rows(growth(now.tried_busiest_rows[i], last.tried_busiest_rows[i]));
    }
    if (has_grown) batcher.AddExpertLoad(load);
  }
}

void LoadReader::LearnLayers(const Page& page) {
  const size_t count = std::min<size_t>(page.num_expert_layers.load(), kMaxExpertLayers);
  while (layers_.size() < count) {
    const ExpertLayer layer = page.expert_layers[layers_.size()];
    if (layer.num_counted < 1 || layer.num_counted > kMaxExpertsPerLayer) return;
    v1::ExpertLoad load;
    load.set_layer(Printable(layer.name.view()));
    load.set_num_experts(layer.num_experts);
    load.set_num_ranks(layer.num_ranks);
    load.set_first_expert(layer.first_expert);
    load.mutable_rows()->Resize(layer.num_counted, 0);
    load.mutable_dispatches()->set_spare_experts(layer.spare_experts);
    if (layer.num_ranks > 0) {
      load.set_first_rank(layer.first_expert / layer.num_counted);
      load.add_rows_after_lending(0);
    }
    const size_t end = expert_counters_.size() + layer.num_counters();
    if (!IsWellFormed(load) || end > kMaxExpertCounters) return;
    expert_counters_.resize(end);
    layers_.push_back({std::move(load)});
  }
}

}  // namespace muster::agent
