"""The ranks' side of test_package.py. A check may return figures to report.

Each compares only after its last collective, so that a failure leaves no rank waiting.
"""

import copy
import statistics
import time
from contextlib import contextmanager

import muster
import pytest
import torch
import torch.distributed as dist
from problem import EXPERTS, HIDDEN, STATIC, Problem, assert_near, token_losses
from rank import DEVICE, RANK, order, synchronize
from torch.testing import assert_close

HOLD_CYCLES = 1_500_000_000  # Most of a second.


def new_layer(group="ep", static=False, **options):
    return muster.ExpertParallel(EXPERTS, group, **(STATIC if static else {}), **options)


def hold_stream(cycles):
    """Keeps the current stream busy. Returns an event that happens when that is over."""
    torch.cuda._sleep(cycles)
    return torch.cuda.current_stream().record_event()


def autograd(dtype, static, group="ep"):
    group = dist.group.WORLD if group == "pytorchs" else group
    problem = Problem(dtype=getattr(torch, dtype))
    results = problem.step(new_layer(group, static), group)
    problem.check(results, {"float32": 1e-4, "bfloat16": 3e-2}[dtype])


def no_tokens(static):
    problem = Problem(counts=(0, 50))
    output = problem.layer(new_layer(static=static), problem.tokens)
    valid = token_losses(output)[problem.mask]
    results = problem.results(output, muster.aggregate_loss(valid.mean(), len(valid), "ep", "sum"))
    assert valid.mean().isnan().item() == (RANK == 0)
    problem.check(results)


def no_rows():
    problem, experts = Problem(used=EXPERTS // 2), new_layer()
    rows, *_ = experts.dispatch(*problem.inputs())
    results = problem.step(experts, "ep")
    assert (len(rows) == 0) == (RANK == 1), rows.shape
    problem.check(results)


def fp8():
    problem, experts = Problem(dtype=torch.bfloat16), new_layer(fp8=True)
    exact, *_ = new_layer().dispatch(*problem.inputs())
    rows, *_ = experts.dispatch(*problem.inputs())
    results = problem.step(experts, "ep")
    blocks = exact.detach().cpu().float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2) / 448
    assert rows.values.dtype == torch.float8_e4m3fn, rows.values.dtype
    assert_close(rows.scales.cpu(), scales)
    # Half a unit in the last place of e4m3, for normal and for subnormal numbers.
    wanted = (blocks / scales[..., None]).flatten(1)
    assert_close(rows.values.cpu().float(), wanted, rtol=2**-4, atol=2**-10)
    problem.check(results, 0.1)


def overlap(static):
    """Each of two micro-batches is on the wire while the other is with its experts."""
    problems, experts = [Problem(seed=1), Problem(seed=2)], new_layer(static=static)
    sending = [experts.start_dispatch(*problem.inputs()) for problem in problems]
    returning = []
    for problem, pending in zip(problems, sending, strict=True):
        rows, row_weights, plan = pending.wait()
        returning.append(experts.start_combine(problem.run_experts(rows, plan), plan, row_weights))
    outputs = [pending.wait() for pending in returning]
    results = [each.finish(output, "ep") for each, output in zip(problems, outputs, strict=True)]
    for problem, result in zip(problems, results, strict=True):
        problem.check(result)


def graph(group="ep", is_expandable=False):
    """A whole step is captured on a side stream, and replayed with other tokens and routes."""
    shape = {"counts": (37,), "member": 0} if group == "alone" else {}
    if group != "ep":
        group = dist.new_subgroups(1)[0] if group == "alone" else dist.group.WORLD
    problem, experts = Problem(**shape), new_layer(group, static=True)
    others = [Problem(seed=seed, **shape) for seed in (1, 2)]
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    synchronize()
    with torch.cuda.stream(stream):
        results = [problem.step(experts, group)]
        with torch.cuda.graph(captured, stream=stream):
            outputs = problem.step(experts, group)
        for other in others:
            for name in ("tokens", "weights", "gains", "ids", "mask"):
                getattr(problem, name).detach().copy_(getattr(other, name).detach())
            captured.replay()
            results.append([output.clone() for output in outputs])
    synchronize()
    experts.check()
    for each, result in zip([problem, *others], results, strict=True):
        each.check(result)
    kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
    assert (True in kinds) == is_expandable, kinds


def plan_dropped_early(static):
    """PyTorch frees a plan's arrays to the first stream, while the second has yet to read them."""
    problem, experts = Problem(), new_layer(static=static)
    wanted = problem.plain_layer(*problem.whole.values())[problem.own]
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for cycles in (1, HOLD_CYCLES):  # The first round loads the kernels and reserves the memory.
        synchronize()
        with torch.no_grad(), torch.cuda.stream(first):
            rows, row_weights, plan = experts.dispatch(*problem.inputs())
            rows = problem.run_experts(rows, plan)
        synchronize()
        with torch.no_grad(), torch.cuda.stream(second):
            released = hold_stream(cycles)
            output = experts.combine(rows, plan, row_weights)
        del plan
        with torch.cuda.stream(first):
            _overwrite_free_memory(first)
        was_held = not released.query()
        synchronize()
    assert_near(output, wanted, "the output")
    assert was_held, "the second stream was done before the memory was overwritten"


def _overwrite_free_memory(stream):
    """Of that stream's pool for small blocks, which come in multiples of 512 bytes."""
    free = sum(
        segment["total_size"] - segment["active_size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["stream"], segment["segment_type"]) == (stream.cuda_stream, "small")
    )
    assert free > 0
    torch._foreach_zero_([torch.empty(128, device=DEVICE) for _ in range(free // 512)])


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = torch.nn.Linear(HIDDEN, HIDDEN), torch.nn.Linear(HIDDEN, HIDDEN)

    def forward(self, tokens, layer):
        return token_losses(self.after(layer(self.before(tokens))))


def beside_ddp():
    """From the second step on, the last layer's all-reduce runs beside the combine's backward."""
    torch.manual_seed(0)
    plain, problem, experts = _Model(), Problem(), new_layer()
    model = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(plain).to(DEVICE), bucket_cap_mb=0.1
    )
    for _ in range(4):
        model.zero_grad()
        losses = model(problem.tokens, lambda tokens: problem.layer(experts, tokens))
        (loss := muster.aggregate_token_losses(losses, problem.mask, "ep")).backward()
    tokens, *others = problem.whole.values()
    wanted = plain(tokens, lambda tokens: problem.plain_layer(tokens, *others))
    (wanted := wanted[problem.all_mask].mean()).backward()
    assert_near(loss, wanted, "the loss")
    for (name, theirs), ours in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, f"the gradient of {name}")


def _losses(per_token, mask, count):
    """Each form of the loss, with its gradient."""
    on_device = mask.sum()
    mean = (per_token * mask).sum() / on_device
    accumulator = muster.LossAccumulator(on_device, "ep", "sum")
    halves = zip(per_token.chunk(2), mask.chunk(2), strict=True)
    shares = sum(accumulator.add(*half) for half in halves)
    forms = [
        muster.aggregate_loss(mean, count, "ep", "sum"),
        muster.aggregate_loss(mean, on_device, "ep", "sum"),
        muster.aggregate_token_losses(per_token, mask, "ep", "sum"),
    ]
    gradients = [
        torch.autograd.grad(loss, per_token, retain_graph=True)[0] for loss in (*forms, shares)
    ]
    return [*forms, accumulator.value()], gradients


def _loss_case():
    """Returns a function that makes the calls, and one that checks its result."""
    problem = Problem()
    per_token = token_losses(problem.tokens).detach().requires_grad_()
    count = problem.mask.sum().item()

    def check(result):
        wanted = token_losses(problem.whole["tokens"])[problem.all_mask].mean()
        for form, (loss, gradient) in enumerate(zip(*result, strict=True)):
            assert_near(loss, wanted, f"loss {form}")
            shares = problem.all_mask[problem.own] / problem.all_mask.sum()
            assert_near(gradient, shares, f"gradient {form}")

    return lambda: _losses(per_token, problem.mask, count), check


def _static_step_case():
    problem, experts = Problem(), new_layer(static=True)
    return lambda: problem.step(experts, "ep"), problem.check


_CASES = {"loss": _loss_case, "static_step": _static_step_case}


def losses():
    call, check = _loss_case()
    check(call())


@contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def under_sync_debug_mode(case):
    call, check = _CASES[case]()
    with syncs_forbidden():
        result = call()
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(1, device=DEVICE).item()
    check(result)


def while_the_gpu_is_held(case):
    call, check = _CASES[case]()
    for cycles in (1, HOLD_CYCLES):  # The first round loads PyTorch's kernels, which does wait.
        synchronize()
        released, start = hold_stream(cycles), time.perf_counter()
        result = call()
        was_held, returned = not released.query(), time.perf_counter()
    synchronize()
    figures = {
        "returned after, ms": round(1e3 * (returned - start), 2),
        "the GPU was done after, ms": round(1e3 * (time.perf_counter() - start)),
    }
    assert was_held, f"the calls waited for the GPU: {figures}"
    check(result)
    return figures


def snapshots():
    """On a GPU, the later snapshots overlap the next step, and none may wait for the device."""
    session = muster.init()
    torch.manual_seed(RANK)
    width = 4096 if DEVICE == "cuda" else 64
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters())
    inputs = torch.randn(8, width, device=DEVICE)

    def train():
        model(inputs).square().mean().backward()
        optimizer.step()

    for step in range(5):
        synchronize()
        released = hold_stream(HOLD_CYCLES) if step == 4 and DEVICE == "cuda" else None
        train()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        wanted, start = copy.deepcopy(state), time.perf_counter()
        session.snapshot(state)
        host_ms = 1e3 * (time.perf_counter() - start)
    train()
    has_waited = released is not None and released.query()
    restored = session.restore()
    assert not has_waited, "the snapshot, or the step after it, waited for the GPU"
    assert_close(restored["model"], wanted["model"], rtol=0, atol=0)
    assert_close(restored["optimizer"]["state"], wanted["optimizer"]["state"], rtol=0, atol=0)
    return {"a snapshot, host ms": round(host_ms, 2)}


def _median_us(call):
    """Returns that, and the last call's result. The GPU is idle at the start of each."""
    seconds = []
    for _ in range(40):
        synchronize()
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return round(1e6 * statistics.median(seconds), 1), result


def host_times():
    problem, experts = Problem(), new_layer(static=True)
    per_token = token_losses(problem.tokens)

    def there_and_back():
        rows, row_weights, plan = experts.dispatch(*problem.inputs())
        return experts.combine(rows, plan, row_weights)

    pair_us, output = _median_us(there_and_back)
    loss_us, loss = _median_us(lambda: muster.aggregate_token_losses(per_token, problem.mask, "ep"))
    weights = (problem.weights * (problem.ids >= 0)).sum(1, keepdim=True)
    assert_near(output, problem.tokens * weights, "the output")
    assert_near(loss, token_losses(problem.whole["tokens"])[problem.all_mask].mean(), "the loss")
    return {"static dispatch and combine, host us": pair_us, "the loss, host us": loss_us}


def train_until_told():
    """Each step has two losses: its own, and one by which the ranks agree to stop."""
    problem, experts, session = Problem(), new_layer(name="layer0"), muster.init()
    while True:
        results = problem.step(experts, "ep")
        told = torch.full((), float(order("enough") is not None), device=DEVICE)
        is_enough = muster.aggregate_loss(told, 1, "ep", report=False).item() > 0
        session.step()
        if is_enough:
            return problem.check(results)
