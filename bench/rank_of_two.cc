#include "bench/rank_of_two.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "common/must.h"

namespace muster::bench {

using kernels::Link;

std::string Shape::Name() const {
  return StrCat(num_tokens, "x", hidden, "/", num_experts, "x", top_k);
}

RankOfTwo::RankOfTwo(internal::Device& device, const Shape& shape)
    : row_bytes(int64_t{2} * shape.hidden), device_(device) {
  // Rank 0's tokens, and then rank 1's. Each token's ids are ascending.
  std::mt19937 random(1);
  std::vector<int32_t> experts(shape.num_experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<int32_t> ids;
  for (int token = 0; token < 2 * shape.num_tokens; ++token) {
    std::ranges::sample(experts, std::back_inserter(ids), shape.top_k, random);
  }
  std::vector<int32_t> next_row(shape.num_experts);
  const int32_t num_local = shape.num_experts / 2;
  for (int32_t expert = 0; expert < num_local; ++expert) {
    next_row[expert] =
        static_cast<int32_t>(std::exchange(num_rows, num_rows + std::ranges::count(ids, expert)));
  }

  const int32_t* id = ids.data();
  for (Side* side : {&own, &arrivals}) {
    std::vector<Link> links;
    for (int token = 0; token < shape.num_tokens; ++token, id += shape.top_k) {
      if (side == &arrivals && id[0] >= num_local) continue;
      const size_t end = links.size() + shape.top_k;
      for (int k = 0; k < shape.top_k && id[k] < num_local; ++k, ++side->num_rows) {
        links.push_back(Link::ToRow(next_row[id[k]]++));
      }
      if (side == &own && links.size() < end) {
        links.push_back(Link::ToWire(static_cast<int32_t>(side->num_wired++)));
      }
      links.resize(end, Link::None());
    }
    side->linked = {Upload(links), std::ssize(links) / shape.top_k, shape.top_k, shape.hidden,
                    DType::kBFloat16};
  }
  routes = {
      {shape.num_experts, 2, 0, 1}, {Upload(ids), DType::kInt32}, shape.num_tokens, shape.top_k};
}

void* RankOfTwo::Allocate(size_t bytes) {
  void* memory =
      buffers_.emplace_back(Must(device_.Allocate(std::max<size_t>(bytes, 1), nullptr))).get();
  Must(device_.Fill(memory, 0x3C, bytes, nullptr));
  return memory;
}

template <typename T>
const T* RankOfTwo::Upload(const std::vector<T>& values) {
  void* memory = Allocate(values.size() * sizeof(T));
  Must(device_.Copy(memory, values.data(), values.size() * sizeof(T), nullptr));
  return static_cast<const T*>(memory);
}

}  // namespace muster::bench
