#include "kernels/cpu/rows.h"

#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rows.cc"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace muster::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;  // For the tail of a row.

// Highway's own conversions truncate bf16, and mishandle fp16's infinities and NaNs where the
// instruction set has no conversion. So they are used only for fp16, and only where it has.
constexpr bool kNativeFloat16 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &from->bits);
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const Float16* from) {
  if constexpr (kNativeFloat16) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), halves));
  } else {
    float lanes[hn::MaxLanes(D())];
    for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = static_cast<float>(from[i]);
    return hn::LoadU(d, lanes);
  }
}

template <class D>
HWY_INLINE void StoreFloats(D d, hn::Vec<D> values, float* to) {
  hn::StoreU(values, d, to);
}

template <class D>
HWY_INLINE void StoreFloats(D /*d*/, hn::Vec<D> values, BFloat16* to) {
  const hn::RebindToUnsigned<D> du;
  const hn::Rebind<uint16_t, D> d16;
  const auto wide = hn::BitCast(du, values);
  const auto odd = hn::And(hn::ShiftRight<16>(wide), hn::Set(du, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(wide, hn::Add(odd, hn::Set(du, 0x7FFF))));
  const auto bits =
      hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(values)), hn::Set(du, 0x7FFF), rounded);
  hn::StoreU(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), bits)), d16, &to->bits);
}

template <class D>
HWY_INLINE void StoreFloats(D d, hn::Vec<D> values, Float16* to) {
  if constexpr (kNativeFloat16) {
    const hn::Rebind<hwy::float16_t, D> d16;
    hn::StoreU(hn::DemoteTo(d16, values), d16, reinterpret_cast<hwy::float16_t*>(to));
  } else {
    float lanes[hn::MaxLanes(D())];
    hn::StoreU(values, d, lanes);
    for (size_t i = 0; i < hn::Lanes(d); ++i) to[i] = Float16::From(lanes[i]);
  }
}

// The rows that add up to one token.
template <typename T>
struct Terms {
  std::vector<const T*> from_lower_ranks;
  std::vector<std::pair<const T*, float>> local;
  std::vector<const T*> from_higher_ranks;
};

// Sums whole vectors from column `i` on, and returns the first column that is left.
template <typename T, class D>
HWY_INLINE size_t SumColumns(D d, const Terms<T>& terms, size_t i, size_t hidden, T* out) {
  for (; i + hn::Lanes(d) <= hidden; i += hn::Lanes(d)) {
    auto local = hn::Zero(d);
    for (const auto& [row, weight] : terms.local) {
      local = hn::Add(local, hn::Mul(hn::Set(d, weight), LoadFloats(d, row + i)));
    }
    StoreFloats(d, local, out + i);  // Also rounds it.
    if (terms.from_lower_ranks.empty() && terms.from_higher_ranks.empty()) continue;

    auto sum = hn::Zero(d);
    for (const T* row : terms.from_lower_ranks) sum = hn::Add(sum, LoadFloats(d, row + i));
    sum = hn::Add(sum, LoadFloats(d, out + i));
    for (const T* row : terms.from_higher_ranks) sum = hn::Add(sum, LoadFloats(d, row + i));
    StoreFloats(d, sum, out + i);
  }
  return i;
}

template <typename T>
void ReduceRowsOf(const ReduceRowsArgs& args) {
  const auto& [links, num_tokens, top_k, hidden, dtype] = args.linked;
  Terms<T> terms;
  for (int64_t token = 0; token < num_tokens; ++token) {
    terms.from_lower_ranks.clear();
    terms.local.clear();
    terms.from_higher_ranks.clear();
    for (const Link link : std::span(links + token * top_k, top_k)) {
      if (link.is_row()) {
        terms.local.emplace_back(static_cast<const T*>(args.rows) + link.index() * hidden,
                                 args.weights != nullptr ? args.weights[link.index()] : 1.0F);
      } else if (link.is_wire()) {
        auto& side = terms.local.empty() ? terms.from_lower_ranks : terms.from_higher_ranks;
        side.push_back(static_cast<const T*>(args.wire) + link.index() * hidden);
      }
    }
    T* out = static_cast<T*>(args.tokens) + token * hidden;
    SumColumns(Single(), terms, SumColumns(Wide(), terms, 0, hidden, out), hidden, out);
  }
}

// From column `i` on, which it advances: out = weight x gradient. Returns dot(row, gradient).
template <typename T, class D>
HWY_INLINE float ScaleAndDot(D d, const T* gradient, const T* row, float weight, size_t& i,
                             size_t hidden, T* out) {
  auto dot = hn::Zero(d);
  for (; i + hn::Lanes(d) <= hidden; i += hn::Lanes(d)) {
    const auto values = LoadFloats(d, gradient + i);
    dot = hn::Add(dot, hn::Mul(values, LoadFloats(d, row + i)));
    StoreFloats(d, hn::Mul(hn::Set(d, weight), values), out + i);
  }
  return hn::GetLane(hn::SumOfLanes(d, dot));
}

template <typename T>
void ExpandWeightedOf(const ExpandWeightedArgs& args) {
  const auto& [links, num_tokens, top_k, hidden, dtype] = args.gradients.linked;
  for (int64_t token = 0; token < num_tokens; ++token) {
    const T* gradient = static_cast<const T*>(args.gradients.tokens) + token * hidden;
    for (const Link link : std::span(links + token * top_k, top_k)) {
      if (link.is_none()) break;
      const int64_t offset = link.index() * hidden;
      if (link.is_wire()) {
        std::memcpy(static_cast<T*>(args.gradients.wire) + offset, gradient, hidden * sizeof(T));
        continue;
      }
      const T* row = static_cast<const T*>(args.rows) + offset;
      T* out = static_cast<T*>(args.gradients.rows) + offset;
      const float weight = args.weights[link.index()];
      size_t i = 0;
      const float body = ScaleAndDot(Wide(), gradient, row, weight, i, hidden, out);
      const float tail = ScaleAndDot(Single(), gradient, row, weight, i, hidden, out);
      args.weight_gradients[link.index()] = body + tail;
    }
  }
}

void Reduce(const ReduceRowsArgs& args) {
  if (args.linked.dtype == DType::kBFloat16) ReduceRowsOf<BFloat16>(args);
  if (args.linked.dtype == DType::kFloat16) ReduceRowsOf<Float16>(args);
  if (args.linked.dtype == DType::kFloat32) ReduceRowsOf<float>(args);
}

void Expand(const ExpandWeightedArgs& args) {
  const DType dtype = args.gradients.linked.dtype;
  if (dtype == DType::kBFloat16) ExpandWeightedOf<BFloat16>(args);
  if (dtype == DType::kFloat16) ExpandWeightedOf<Float16>(args);
  if (dtype == DType::kFloat32) ExpandWeightedOf<float>(args);
}

}  // namespace muster::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster::kernels::cpu {

HWY_EXPORT(Reduce);
HWY_EXPORT(Expand);

void ReduceRows(const ReduceRowsArgs& args) { HWY_DYNAMIC_DISPATCH(Reduce)(args); }
void ExpandWeighted(const ExpandWeightedArgs& args) { HWY_DYNAMIC_DISPATCH(Expand)(args); }

}  // namespace muster::kernels::cpu
#endif
