#include <unistd.h>

#include <algorithm>
#include <array>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <muster/expert_parallel.h>

#include "python/binding/tensors.h"

namespace muster::python {
namespace {

using MaybeInput = std::optional<Input>;
using Inputs = std::vector<Input>;
using Route = std::variant<Plan, Input>;  // A plan to replay, or expert ids.

nb::object ToPython(const Tensor& tensor) { return StorageOf(tensor); }
nb::object ToPython(const std::vector<Tensor>& tensors) {
  nb::list storages;
  for (const Tensor& tensor : tensors) storages.append(StorageOf(tensor));
  return storages;
}
nb::object ToPython(const Dispatched& sent) {
  return nb::make_tuple(StorageOf(sent.rows), StorageOf(sent.weights), StorageOf(sent.scales),
                        ToPython(sent.borrowed), sent.plan);
}

nb::object ToPython(const DispatchGradients& gradients) {
  return nb::make_tuple(StorageOf(gradients.tokens), StorageOf(gradients.weights));
}
nb::object ToPython(const CombineGradients& gradients) {
  return nb::make_tuple(StorageOf(gradients.rows), StorageOf(gradients.weights));
}

ExpertWeights ViewsOf(const Inputs& inputs) {
  ExpertWeights views(inputs.size());
  std::ranges::transform(inputs, views.begin(), [](const Input& each) { return ViewOf(each); });
  return views;
}

// A started call, with all that it goes on using.
template <typename T>
class Started {
 public:
  Started(Pending<T> pending, Call& call, std::vector<Input> inputs)
      : call_(nb::find(call)),
        inputs_(std::move(inputs)),
        pending_(std::make_unique<Pending<T>>(std::move(pending))) {}
  Started(Started&&) noexcept = default;

  // Dropping it waits, and its thread needs the GIL to allocate. A forked child has no such thread.
  ~Started() {
    if (pending_ == nullptr || getpid() != owner_) {
      std::ignore = pending_.release();
      return;
    }
    const nb::error_scope under_way;
    HeldException interrupt;
    {
      const ReleasedGil released;
      pending_.reset();
    }
    if (interrupt.is_held()) PyErr_SetInterrupt();  // A destructor cannot raise it.
  }

  nb::object Wait() {
    return ToPython(WithoutGil([&] { return pending_->Wait(); }));
  }

 private:
  nb::object call_;
  std::vector<Input> inputs_;
  std::unique_ptr<Pending<T>> pending_;
  pid_t owner_ = getpid();
};

ExpertParallel NewExperts(const Group& group, int num_experts, int alignment, std::string name,
                          int64_t max_tokens, int64_t capacity, bool drop, bool fp8, bool nccl_ep,
                          const std::optional<std::tuple<Input, int64_t, int>>& shape,
                          bool handles_etp, int64_t pair_capacity, const std::string& transport,
                          int overlap_sms, int spare_experts,
                          const std::optional<std::pair<int64_t, int64_t>>& loan_cost, Call& call) {
  ExpertParallelOptions options = {num_experts,
                                   alignment,
                                   std::move(name),
                                   max_tokens,
                                   capacity,
                                   drop ? Overflow::kDrop : Overflow::kRaise,
                                   fp8,
                                   nccl_ep ? Engine::kNcclEp : Engine::kMuster};
  if (shape) {
    const auto& [of_its_type, hidden, top_k] = *shape;
    options.shape = {hidden, top_k, ViewOf(of_its_type).dtype};
  }
  options.handles_etp = handles_etp;
  options.pair_capacity = pair_capacity;
  for (const Transport kind : {Transport::kPeer, Transport::kNetwork}) {
    if (transport == NameOf(kind)) options.transport = kind;
  }
  options.overlap_sms = overlap_sms;
  options.spare_experts = spare_experts;
  if (loan_cost) options.loan_cost = {loan_cost->first, loan_cost->second};
  call.NoteMade();
  return WithoutGil([&] { return ExpertParallel::Create(group, options); });
}

// Calls `work` with the plan or the ids' view, and the other two views.
template <typename Work>
auto WithRoute(const Input& tokens, const Route& route, const Input& weights, Work work) {
  const std::array views = {ViewOf(tokens), ViewOf(weights)};
  if (const Plan* plan = std::get_if<Plan>(&route)) {
    return WithoutGil([&] { return work(views[0], *plan, views[1]); });
  }
  const TensorView ids = ViewOf(std::get<Input>(route));
  return WithoutGil([&] { return work(views[0], ids, views[1]); });
}

nb::object Dispatch(const ExpertParallel& experts, const Input& tokens, const Route& route,
                    const Input& weights, const Inputs& lend, Call& call) {
  const ExpertWeights own = ViewsOf(lend);
  return ToPython(WithRoute(tokens, route, weights, [&](const auto&... arguments) {
    return experts.Dispatch(arguments..., call.options(), own);
  }));
}

Started<Dispatched> StartDispatch(const ExpertParallel& experts, const Input& tokens,
                                  const Route& route, const Input& weights, Inputs lend,
                                  Call& call) {
  const auto start = [&, own = ViewsOf(lend)](const auto&... arguments) {
    return Result(experts.StartDispatch(arguments..., call.options(), own));
  };
  const Input* ids = std::get_if<Input>(&route);
  lend.insert(lend.end(), {tokens, weights, ids ? *ids : Input()});
  return {WithRoute(tokens, route, weights, start), call, std::move(lend)};
}

// A borrow and its backward pass have the same form.
template <auto kMethod>
nb::object MoveWeights(const ExpertParallel& experts, const Inputs& weights, const Plan& plan,
                       Call& call) {
  return ToPython(WithoutGil(
      [&, views = ViewsOf(weights)] { return (experts.*kMethod)(views, plan, call.options()); }));
}

template <auto kMethod>
Started<std::vector<Tensor>> StartMovingWeights(const ExpertParallel& experts,
                                                const Inputs& weights, const Plan& plan,
                                                Call& call) {
  const auto start = [&, views = ViewsOf(weights)] {
    return Result((experts.*kMethod)(views, plan, call.options()));
  };
  return {WithoutGil(start), call, weights};
}

nb::object Combine(const ExpertParallel& experts, const Input& rows, const Plan& plan,
                   const MaybeInput& weights, Call& call) {
  return ToPython(WithoutGil([&, rows = ViewOf(rows), weights = ViewOf(weights)] {
    return experts.Combine(rows, plan, weights, call.options());
  }));
}

Started<Tensor> StartCombine(const ExpertParallel& experts, const Input& rows, const Plan& plan,
                             const MaybeInput& weights, Call& call) {
  const auto start = [&, rows = ViewOf(rows), weights = ViewOf(weights)] {
    return Result(experts.StartCombine(rows, plan, weights, call.options()));
  };
  return {WithoutGil(start), call, {rows, weights.value_or(Input())}};
}

nb::object DispatchBackward(const ExpertParallel& experts, const Input& of_rows, const Plan& plan,
                            const MaybeInput& of_weights, Call& call) {
  return ToPython(WithoutGil([&, rows = ViewOf(of_rows), weights = ViewOf(of_weights)] {
    return experts.DispatchBackward(rows, plan, weights, call.options());
  }));
}

Started<DispatchGradients> StartDispatchBackward(const ExpertParallel& experts,
                                                 const Input& of_rows, const Plan& plan,
                                                 const MaybeInput& of_weights, Call& call) {
  const auto start = [&, rows = ViewOf(of_rows), weights = ViewOf(of_weights)] {
    return Result(experts.StartDispatchBackward(rows, plan, weights, call.options()));
  };
  return {WithoutGil(start), call, {of_rows, of_weights.value_or(Input())}};
}

nb::object CombineBackward(const ExpertParallel& experts, const Input& of_tokens,
                           const MaybeInput& rows, const Plan& plan, const MaybeInput& weights,
                           Call& call) {
  return ToPython(
      WithoutGil([&, tokens = ViewOf(of_tokens), rows = ViewOf(rows), weights = ViewOf(weights)] {
        return experts.CombineBackward(tokens, rows.value_or(TensorView()), plan, weights,
                                       call.options());
      }));
}

Started<CombineGradients> StartCombineBackward(const ExpertParallel& experts,
                                               const Input& of_tokens, const MaybeInput& rows,
                                               const Plan& plan, const MaybeInput& weights,
                                               Call& call) {
  const auto start = [&, tokens = ViewOf(of_tokens), rows = ViewOf(rows),
                      weights = ViewOf(weights)] {
    return Result(experts.StartCombineBackward(tokens, rows.value_or(TensorView()), plan, weights,
                                               call.options()));
  };
  return {WithoutGil(start), call, {of_tokens, rows.value_or(Input()), weights.value_or(Input())}};
}

template <typename T>
void BindStarted(nb::module_& module, const char* name) {
  nb::class_<Started<T>>(module, name).def("wait", &Started<T>::Wait);
}

}  // namespace

void BindExperts(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("num_rows", &Plan::num_rows)
      .def_prop_ro("rows_per_expert", &Plan::rows_per_expert)
      .def_prop_ro("device_rows_per_expert",
                   [](const Plan& plan) { return StorageOf(plan.device_rows_per_expert()); })
      .def_prop_ro("experts", &Plan::experts)
      .def_prop_ro("lent", &Plan::lent)
      .def_prop_ro("num_loans", &Plan::num_loans)
      .def_prop_ro("num_dropped", [](const Plan& plan) { return StorageOf(plan.num_dropped()); });

  BindStarted<Dispatched>(module, "StartedDispatch");
  BindStarted<Tensor>(module, "StartedCombine");
  BindStarted<DispatchGradients>(module, "StartedDispatchBackward");
  BindStarted<CombineGradients>(module, "StartedCombineBackward");
  BindStarted<std::vector<Tensor>>(module, "StartedBorrow");

  nb::class_<ExpertParallel>(module, "ExpertParallel")
      .def(nb::new_(&NewExperts))
      .def_prop_ro("num_local_experts", &ExpertParallel::num_local_experts)
      .def_prop_ro("first_local_expert", &ExpertParallel::first_local_expert)
      .def_prop_ro("spare_experts", &ExpertParallel::spare_experts)
      .def_prop_ro(
          "transport",
          [](const ExpertParallel& experts) { return std::string(NameOf(experts.transport())); })
      .def("dispatch", Dispatch)
      .def("start_dispatch", StartDispatch)
      .def("refuse_dispatch",
           [](const ExpertParallel& experts, const std::string& problem, Call& call) {
             WithoutGil([&] { return experts.RefuseDispatch(problem, call.options()); });
           })
      .def("combine", Combine)
      .def("start_combine", StartCombine)
      .def("dispatch_backward", DispatchBackward)
      .def("start_dispatch_backward", StartDispatchBackward)
      .def("combine_backward", CombineBackward)
      .def("start_combine_backward", StartCombineBackward)
      .def("borrow", MoveWeights<&ExpertParallel::Borrow>)
      .def("start_borrow", StartMovingWeights<&ExpertParallel::StartBorrow>)
      .def("borrow_backward", MoveWeights<&ExpertParallel::BorrowBackward>)
      .def("start_borrow_backward", StartMovingWeights<&ExpertParallel::StartBorrowBackward>);
}

}  // namespace muster::python
