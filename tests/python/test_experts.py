import copy
import gc
import weakref

import muster
import pytest
import torch
from moe import EXPERTS, HIDDEN, Problem
from ranks import on_ranks, world
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

# In the last two, rank 1 has no rows, and in the last, no tokens either.
SCENES = [{}, {"counts": (0, 7)}, {"owners": 1}, {"counts": (6, 0), "owners": 1}]
STATIC = {"max_tokens": 16, "capacity": 48}


def layer(**options):
    return muster.ExpertParallel(EXPERTS, world(), **options)


@pytest.mark.parametrize("options", [{}, {"alignment": 4}, STATIC], ids=str)
@pytest.mark.parametrize("weighted", [True, False])
@on_ranks(2)
def test_outputs_and_gradients_match_one_process(rank, options, weighted):
    experts = layer(**options)
    assert (experts.first_local_expert, experts.num_local_experts) == (2 * rank, 2)
    for scene in SCENES:
        p = Problem(rank, **scene)
        p.check(p.layer(experts, p.tokens, p.weights, weighted=weighted))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(2)
def test_rows_are_exact_copies_in_order(rank, dtype):
    tokens = torch.tensor([[1.0], [2.0]], dtype=dtype) + 10 * rank
    ids = torch.tensor([[3, 2], [2, -1]], dtype=torch.int32)
    rows, weights, plan = layer().dispatch(tokens, ids, torch.tensor([[0.5, 0.25], [1, 9]]))
    assert rows.dtype == dtype
    assert rows.flatten().tolist() == [[], [1, 2, 11, 12, 1, 11]][rank]
    assert weights.tolist() == [[], [0.25, 1, 0.25, 1, 0.5, 0.5]][rank]
    assert_close(plan.rows_per_expert, torch.tensor([[0, 0], [4, 2]][rank]))


@on_ranks(2)
def test_backward_runs_on_a_rank_where_nothing_requires_grad(rank):
    p = Problem(rank, counts=(6, 0), owners=1)
    inputs = (p.tokens, p.weights) if rank == 0 else (torch.empty(0, HIDDEN), torch.empty(0, 2))
    p.check(p.layer(layer(), *inputs, weighted=False))


@on_ranks(2)
def test_inputs_and_gradients_may_be_strided_and_outputs_changed_in_place(rank):
    p, experts = Problem(rank), layer()
    p.ids = p.ids.t().contiguous().t()
    wide = torch.stack([p.tokens, p.tokens], dim=2)[..., 1]
    rows, row_weights, plan = experts.dispatch(wide, p.ids, p.weights.t().contiguous().t())
    results = p.experts(rows.mul_(2) / 2, plan).t().contiguous().t()
    p.check(experts.combine(results, plan, row_weights).add_(0).t().contiguous().t())


@on_ranks(1)
def test_outputs_come_from_pytorchs_allocator_and_are_freed_without_the_collector(rank):
    gc.disable()
    p, experts = Problem(0, counts=(5,)), layer()
    with torch.profiler.profile(profile_memory=True) as profile:
        rows, row_weights, plan = experts.dispatch(p.tokens, p.ids, p.weights)
    assert rows.nbytes in [event.cpu_memory_usage for event in profile.events()]
    output = experts.combine(rows, plan, row_weights)
    alive = [weakref.ref(each) for each in (rows.untyped_storage(), plan, output)]
    del rows, row_weights, plan, output
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(2)
def test_without_grad_there_is_no_graph_and_the_plan_still_serves(rank, mode):
    p, experts = Problem(rank), layer()
    with mode():
        rows, row_weights, plan = experts.dispatch(p.tokens, p.ids, p.weights)
        plain = experts.combine(p.experts(rows, plan), plan, row_weights)
    assert not plain.requires_grad
    replayed = p.layer(experts, p.tokens, p.weights, plan=plan)
    assert torch.equal(replayed, plain)
    p.check(replayed)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("replay", [None, torch.no_grad, torch.enable_grad])
@on_ranks(2)
def test_checkpointing_changes_nothing(rank, reentrant, replay):
    experts = layer()
    for scene in SCENES:
        for weighted in (True, False):
            p, plan = Problem(rank, **scene), None
            if replay:
                with replay():
                    *_, plan = experts.dispatch(p.tokens * 1, p.ids, p.weights)

            def block(tokens, weights, p=p, plan=plan, weighted=weighted):
                return p.layer(experts, tokens, weights, plan=plan, weighted=weighted)

            p.check(checkpoint(block, p.tokens * 1, p.weights, use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpoint_may_hold_the_combine_without_its_dispatch(rank, reentrant):
    experts = layer()
    for scene in SCENES:
        p = Problem(rank, **scene)
        rows, row_weights, plan = experts.dispatch(p.tokens, p.ids, p.weights)

        def block(rows, weights, p=p, plan=plan):
            return experts.combine(p.experts(rows, plan), plan, weights)

        p.check(checkpoint(block, rows, row_weights, use_reentrant=reentrant))


@on_ranks(2)
def test_a_plan_may_serve_many_calls_though_a_rank_ignores_its_rows(rank):
    experts, p = layer(), Problem(rank, owners=1)

    def through_experts(rows, weights, plan):
        results = p.experts(rows, plan)
        return experts.combine(results * weights[:, None] if len(rows) else results, plan)

    # Two dispatches and one combine, with one under no_grad before it.
    rows, _, plan = experts.dispatch(p.tokens, p.ids, p.weights.detach())
    _, weights, _ = experts.dispatch(p.tokens.detach(), None, p.weights, plan=plan)
    with torch.no_grad():
        through_experts(rows, weights, plan)
    p.check(through_experts(rows, weights, plan))

    # Two replays under way, each with a backward of its own.
    replays = [experts.dispatch(p.tokens * 1, None, p.weights, plan=plan) for _ in range(2)]
    for output in [through_experts(*replay) for replay in replays]:
        p.check(output)

    # A replay whose combine is given the first plan, after a step that never went backward.
    through_experts(*experts.dispatch(p.tokens, None, p.weights, plan=plan)[:2], plan)
    p.check(through_experts(*experts.dispatch(p.tokens, None, p.weights, plan=plan)[:2], plan))


@on_ranks(1)
def test_a_gradient_that_has_no_memory_is_zero(rank):
    experts, p = layer(), Problem(0)
    rows, _, plan = experts.dispatch(p.tokens, p.ids, p.weights)
    experts.combine(rows, plan).sgn().sum().backward()
    assert not p.tokens.grad.any()


@on_ranks(2)
def test_autocast_may_change_the_experts_type(rank):
    p = Problem(rank)
    with torch.autocast("cpu", torch.bfloat16):
        output = p.layer(layer(), p.tokens, p.weights.bfloat16())
    assert output.dtype == torch.float32
    p.check(output, rtol=0.05, atol=0.15)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(2)
def test_a_compiled_model_gives_the_same_results(rank, backend):
    experts = layer()
    torch._inductor.config.compile_threads = 1

    @torch.compile(backend=backend)
    def model(p):
        return p.layer(experts, p.tokens * 2 / 2, p.weights + 0) * 3 / 3

    for scene in SCENES if backend == "aot_eager" else SCENES[:1]:
        p = Problem(rank, **scene)
        p.check(model(p))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2


@on_ranks(2)
def test_started_calls_have_the_same_results_and_gradients(rank):
    experts = layer()
    problems = [Problem(rank, **scene) for scene in SCENES]
    # The inputs are temporaries, which the started call has to keep.
    sending = [experts.start_dispatch(p.tokens * 1, p.ids.clone(), p.weights * 1) for p in problems]
    for p, pending in reversed(list(zip(problems, sending, strict=True))):
        rows, row_weights, plan = pending.wait()
        p.check(experts.start_combine(p.experts(rows, plan), plan, row_weights).wait())
    with pytest.raises(muster.StateError, match="already"):
        sending[0].wait()
    experts.start_dispatch(p.tokens, p.ids, p.weights)  # Dropping it waits.
    p.check(p.layer(experts, p.tokens, p.weights))


@on_ranks(2)
def test_fp8_rows_are_close_and_their_gradients_are_not_rounded(rank):
    experts = layer(fp8=True)
    tokens = torch.randn(3, 200, dtype=torch.bfloat16, requires_grad=True)
    rows, _, plan = experts.dispatch(tokens, torch.full((3, 1), 2 - 2 * rank), torch.ones(3, 1))
    assert (rows.values.dtype, rows.scales.shape) == (torch.float8_e4m3fn, (3, 2))
    output = experts.combine(rows.dequantize(), plan)
    assert_close(output, tokens, rtol=0.07, atol=0.01)
    assert not torch.equal(output, tokens)
    output.backward(upstream := torch.randn_like(tokens))
    assert torch.equal(tokens.grad, upstream)


@on_ranks(2)
def test_with_no_session_the_next_static_dispatch_raises_an_overflow(rank):
    arguments = torch.ones(3, 2), torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    dropping = layer(max_tokens=3, capacity=4, overflow="drop")
    for _ in range(2):
        *_, plan = dropping.dispatch(*arguments)
    assert plan.num_dropped.tolist() == [[2, 0], [0, 0]][rank]
    raising = layer(max_tokens=3, capacity=4)
    raising.dispatch(*arguments)
    with pytest.raises(muster.ResourceError, match="6 rows.*capacity is 4"):
        raising.dispatch(*arguments)


@on_ranks(2)
def test_a_copied_model_shares_its_layer_and_an_engine_is_never_swapped(rank):
    experts = layer()
    assert copy.deepcopy({"experts": experts})["experts"] is experts
    with pytest.raises(muster.StateError, match="nccl_ep"):
        layer(engine="nccl_ep", max_tokens=8, shape=muster.TokenShape(64, 2))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpointed_replay_may_combine_with_the_plan_that_it_replays(rank, reentrant):
    experts, p = layer(), Problem(rank, owners=1)
    tokens = (p.tokens * 2).mul(torch.tensor(0.5))  # Its graph can be gone through only once.
    *_, plan = experts.dispatch(tokens, p.ids, p.weights)

    def block(tokens, weights):
        rows, row_weights, _ = experts.dispatch(tokens, None, weights, plan=plan)
        return experts.combine(p.experts(rows, plan), plan, row_weights)

    p.check(checkpoint(block, tokens, p.weights, use_reentrant=reentrant))
