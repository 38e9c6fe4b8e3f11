#include "worker/programs/selftest/reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>

namespace muster::selftest {

Reference::Reference(const Problem& problem, const Loans& loans)
    : problem_(problem),
      rows_(problem.num_ranks()),
      experts_(problem.num_ranks()),
      rows_per_expert_(problem.num_ranks()),
      num_overflowed_(problem.num_ranks()) {
  const int share = problem.experts_per_rank();
  std::map<std::pair<int, int>, std::vector<Origin>> blocks;  // By rank and expert.
  for (int source = 0; source < problem.num_ranks(); ++source) {
    std::map<int, std::set<size_t>> tokens_for;  // By rank.
    for (size_t slot = 0; slot < problem.ids[source].size(); ++slot) {
      const auto id = static_cast<int>(problem.ids[source][slot]);
      if (id < 0 || id >= problem.num_experts) continue;
      const int owner = id / share;
      tokens_for[owner].insert(slot / problem.top_k);
      if (owner != source && problem.pair_capacity > 0 &&
          std::ssize(tokens_for[owner]) > problem.pair_capacity) {
        ++num_overflowed_[source];
      } else {
        const int holder = loans.holders.empty() ? owner : loans.holders[source][slot];
        blocks[{holder, id}].push_back({source, slot});
      }
    }
  }
  for (int expert = 0; expert < problem.num_experts; ++expert) {
    AddBlock(expert / share, expert, blocks[{expert / share, expert}]);
  }
  for (int rank = 0; rank < std::ssize(loans.borrowed); ++rank) {
    for (const int expert : loans.borrowed[rank]) AddBlock(rank, expert, blocks[{rank, expert}]);
    while (std::ssize(experts_[rank]) < share + problem.spare_experts) AddBlock(rank, -1, {});
    num_loans_ += std::ssize(loans.borrowed[rank]);
  }
  if (problem.capacity == 0) return;
  for (std::vector<Origin>& rows : rows_) rows.resize(problem.capacity);
}

void Reference::AddBlock(int rank, int expert, const std::vector<Origin>& origins) {
  const size_t capacity = problem_.capacity > 0 ? problem_.capacity : SIZE_MAX;
  std::vector<Origin>& rows = rows_[rank];
  const size_t first = rows.size();
  for (const Origin origin : origins) {
    if (rows.size() < capacity) {
      rows.push_back(origin);
    } else {
      ++num_overflowed_[rank];
    }
  }
  while (rows.size() % problem_.alignment != 0) rows.emplace_back();
  experts_[rank].push_back(expert);
  rows_per_expert_[rank].push_back(static_cast<int64_t>(rows.size() - first));
}

std::vector<int64_t> Reference::Lent(int rank) const {
  const int share = problem_.experts_per_rank();
  std::set<int64_t> lent;
  for (const std::vector<int64_t>& experts : experts_) {
    for (const int64_t expert : std::span(experts).subspan(share)) {
      if (expert >= 0 && expert / share == rank) lent.insert(expert % share);
    }
  }
  return {lent.begin(), lent.end()};
}

std::vector<int64_t> Reference::NumDropped(int rank) const {
  const auto is_bad = [&](float id) {
    return id < -1 || id >= static_cast<float>(problem_.num_experts);
  };
  return {num_overflowed_[rank], std::ranges::count_if(problem_.ids[rank], is_bad)};
}

template <typename Visit>
void Reference::ForEachRow(int rank, Visit visit) const {
  for (size_t row = 0; row < rows_[rank].size(); ++row) {
    if (rows_[rank][row].rank >= 0) visit(row, rows_[rank][row]);
  }
}

Floats Reference::Expand(int rank, const PerRank& tokens, int cols, const Floats* factors) const {
  Floats out(rows_[rank].size() * cols);
  ForEachRow(rank, [&](size_t row, Origin from) {
    for (int i = 0; i < cols; ++i) {
      const float value = tokens[from.rank][from.slot / problem_.top_k * cols + i];
      out[row * cols + i] =
          factors != nullptr ? RoundTo(problem_.dtype, (*factors)[row] * value) : value;
    }
  });
  return out;
}

Floats Reference::PartOf(int holder, int rank, const PerRank& rows, bool weighted) const {
  const size_t hidden = problem_.hidden;
  const DType of_products = problem_.engine == Engine::kNcclEp ? problem_.dtype : DType::kFloat32;
  Floats part(problem_.tokens[rank].size());
  ForEachRow(holder, [&](size_t row, Origin to) {
    if (to.rank != rank) return;
    const float weight = weighted ? problem_.weights[rank][to.slot] : 1;
    for (size_t h = 0; h < hidden; ++h) {
      part[to.slot / problem_.top_k * hidden + h] +=
          RoundTo(of_products, weight * rows[holder][row * hidden + h]);
    }
  });
  for (float& value : part) value = RoundTo(problem_.dtype, value);
  return part;
}

Floats Reference::Reduce(int rank, const PerRank& rows, bool weighted,
                         const std::vector<int>& hosts) const {
  const auto add = [](Floats& sum, const Floats& term) {
    sum.resize(term.size());
    std::ranges::transform(sum, term, sum.begin(), std::plus());
  };
  const auto rounded = [&](Floats sum) {
    for (float& value : sum) value = RoundTo(problem_.dtype, value);
    return sum;
  };
  std::map<int, std::vector<int>> members;
  for (int each = 0; each < problem_.num_ranks(); ++each) members[hosts[each]].push_back(each);
  const size_t index = std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]);

  std::map<int, Floats> by_sender;  // To `rank` itself.
  for (int holder = 0; holder < problem_.num_ranks(); ++holder) {
    const std::vector<int>& around = members[hosts[holder]];
    const bool is_direct = hosts[holder] == hosts[rank] || problem_.engine == Engine::kNcclEp;
    add(by_sender[is_direct ? holder : around[index % around.size()]],
        PartOf(holder, rank, rows, weighted));
  }
  Floats total;
  for (const auto& [sender, sum] : by_sender) add(total, rounded(sum));
  return rounded(total);
}

Floats Reference::SlotsToRows(int rank, const PerRank& slots) const {
  Floats out(rows_[rank].size());
  ForEachRow(rank, [&](size_t row, Origin from) { out[row] = slots[from.rank][from.slot]; });
  return out;
}

Floats Reference::RowsToSlots(int rank, const PerRank& rows) const {
  Floats out(problem_.ids[rank].size());
  for (int holder = 0; holder < problem_.num_ranks(); ++holder) {
    ForEachRow(holder, [&](size_t row, Origin to) {
      if (to.rank == rank) out[to.slot] = rows[holder][row];
    });
  }
  return out;
}

Floats Reference::Dot(int rank, const PerRank& rows, const PerRank& tokens) const {
  const size_t hidden = problem_.hidden;
  Floats out(rows_[rank].size());
  ForEachRow(rank, [&](size_t row, Origin from) {
    double sum = 0;
    for (size_t h = 0; h < hidden; ++h) {
      sum +=
          rows[rank][row * hidden + h] * tokens[from.rank][from.slot / problem_.top_k * hidden + h];
    }
    out[row] = static_cast<float>(sum);
  });
  return out;
}

Floats Reference::Borrow(int rank, const PerRank& own, int cols) const {
  const int share = problem_.experts_per_rank();
  Floats out;
  for (const int64_t expert : std::span(experts_[rank]).subspan(share)) {
    for (int i = 0; i < cols; ++i) {
      out.push_back(expert < 0 ? 0 : own[expert / share][expert % share * cols + i]);
    }
  }
  return out;
}

Floats Reference::Return(int rank, const PerRank& borrowed, WeightShape shape) const {
  const size_t share = problem_.experts_per_rank();
  const size_t cols = shape.cols;
  Floats sums;
  for (int borrower = 0; borrower < problem_.num_ranks(); ++borrower) {
    for (int slot = 0; slot < problem_.spare_experts; ++slot) {
      const int64_t expert = experts_[borrower][share + slot];
      if (expert < 0 || expert / problem_.experts_per_rank() != rank) continue;
      sums.resize(share * cols);
      for (size_t i = 0; i < cols; ++i) {
        sums[expert % share * cols + i] += borrowed[borrower][slot * cols + i];
      }
    }
  }
  for (float& sum : sums) sum = RoundTo(shape.dtype, sum);
  return sums;
}

Reference::Quantized Reference::Quantize(const PerRank& tokens) const {
  Quantized out = {tokens, PerRank(tokens.size())};
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    Floats& values = out.values[rank];
    for (size_t first = 0, size = 0; first < values.size(); first += size) {
      size = std::min<size_t>(128, problem_.hidden - first % problem_.hidden);
      const std::span block(&values[first], size);
      float largest = 0x1p-100F;
      for (const float value : block) largest = std::max(largest, std::abs(value));
      for (float& value : block) value = RoundTo(DType::kFloat8E4M3, value * (448 / largest));
      out.scales[rank].push_back(largest / 448);
    }
  }
  return out;
}

}  // namespace muster::selftest
