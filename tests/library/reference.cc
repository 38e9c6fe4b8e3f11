#include "tests/library/reference.h"

#include <cmath>

#include "kernels/scalar.h"

namespace muster::test {

Reference::Reference(const Problem& problem)
    : problem_(problem), rows_(problem.num_ranks()), rows_per_expert_(problem.num_ranks()) {
  for (int expert = 0; expert < problem.num_experts; ++expert) {
    const int owner = expert / (problem.num_experts / problem.num_ranks());
    std::vector<Origin>& rows = rows_[owner];
    const size_t first = rows.size();
    for (int source = 0; source < problem.num_ranks(); ++source) {
      for (size_t slot = 0; slot < problem.ids[source].size(); ++slot) {
        if (problem.ids[source][slot] == static_cast<float>(expert)) rows.push_back({source, slot});
      }
    }
    while ((rows.size() - first) % problem.alignment != 0) rows.emplace_back();
    rows_per_expert_[owner].push_back(static_cast<int64_t>(rows.size() - first));
  }
}

template <typename Visit>
void Reference::ForEachRow(Visit visit) const {
  for (int rank = 0; rank < problem_.num_ranks(); ++rank) {
    for (size_t row = 0; row < rows_[rank].size(); ++row) {
      if (rows_[rank][row].rank >= 0) visit(rank, row, rows_[rank][row]);
    }
  }
}

PerRank Reference::ZeroRows(int cols) const {
  PerRank zeros;
  for (const auto& rows : rows_) zeros.emplace_back(rows.size() * cols);
  return zeros;
}

PerRank Reference::Expand(const PerRank& tokens, const PerRank* scales) const {
  const size_t hidden = problem_.hidden;
  PerRank out = ZeroRows(problem_.hidden);
  ForEachRow([&](int rank, size_t row, Origin from) {
    const float scale = scales != nullptr ? (*scales)[rank][row] : 1;
    for (size_t h = 0; h < hidden; ++h) {
      const float value = tokens[from.rank][from.slot / problem_.top_k * hidden + h];
      out[rank][row * hidden + h] = RoundTo(problem_.dtype, scale * value);
    }
  });
  return out;
}

PerRank Reference::Reduce(const PerRank& rows, const PerRank* scales) const {
  const size_t hidden = problem_.hidden;
  PerRank zeros;
  for (const Floats& tokens : problem_.tokens) zeros.emplace_back(tokens.size());
  std::vector<PerRank> partial(problem_.num_ranks(), zeros);  // By the rank that has the rows.
  ForEachRow([&](int rank, size_t row, Origin to) {
    const float scale = scales != nullptr ? (*scales)[rank][row] : 1;
    for (size_t h = 0; h < hidden; ++h) {
      partial[rank][to.rank][to.slot / problem_.top_k * hidden + h] +=
          scale * rows[rank][row * hidden + h];
    }
  });
  PerRank out = zeros;
  for (size_t source = 0; source < out.size(); ++source) {
    for (size_t i = 0; i < out[source].size(); ++i) {
      for (const PerRank& part : partial) {
        out[source][i] += RoundTo(problem_.dtype, part[source][i]);
      }
      out[source][i] = RoundTo(problem_.dtype, out[source][i]);
    }
  }
  return out;
}

PerRank Reference::SlotsToRows(const PerRank& slots) const {
  PerRank out = ZeroRows(1);
  ForEachRow(
      [&](int rank, size_t row, Origin from) { out[rank][row] = slots[from.rank][from.slot]; });
  return out;
}

PerRank Reference::RowsToSlots(const PerRank& rows) const {
  PerRank out;
  for (const Floats& ids : problem_.ids) out.emplace_back(ids.size());
  ForEachRow([&](int rank, size_t row, Origin to) { out[to.rank][to.slot] = rows[rank][row]; });
  return out;
}

PerRank Reference::Dot(const PerRank& rows, const PerRank& tokens) const {
  const size_t hidden = problem_.hidden;
  PerRank out = ZeroRows(1);
  ForEachRow([&](int rank, size_t row, Origin from) {
    double sum = 0;
    for (size_t h = 0; h < hidden; ++h) {
      sum +=
          rows[rank][row * hidden + h] * tokens[from.rank][from.slot / problem_.top_k * hidden + h];
    }
    out[rank][row] = static_cast<float>(sum);
  });
  return out;
}

float RoundTo(DType dtype, float value) {
  if (dtype == DType::kBFloat16) return static_cast<float>(kernels::BFloat16::From(value));
  return dtype == DType::kFloat16 ? static_cast<float>(kernels::Float16::From(value)) : value;
}

Floats RandomValues(std::mt19937& random, size_t count, DType dtype) {
  Floats values(count);
  for (float& value : values) {
    const auto bits = static_cast<int>(random() >> 1);
    value =
        RoundTo(dtype, std::ldexp(static_cast<float>(bits % 8191 - 4095), -12 - (bits >> 16) % 12));
  }
  return values;
}

Floats RandomWeights(std::mt19937& random, size_t count) {
  Floats weights(count);
  for (float& weight : weights) weight = static_cast<float>(random() % 256) / 256;
  return weights;
}

}  // namespace muster::test
