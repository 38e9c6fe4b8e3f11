"""The checks of test_package.py on layers with spare experts. They keep checks.py's rules."""

import bisect
import statistics
import time

import muster
import torch
from checks import HOLD_CYCLES, hold_stream, new_layer, syncs_forbidden
from problem import EXPERTS, Problem, assert_near
from rank import DEVICE, ON_GPU, RANK, synchronize

LEAVES = "tokens", "weights", "gains"
RESULTS = "the output", "the loss", *(f"the gradient of the {leaf}" for leaf in LEAVES)


class Skewed(Problem):
    """Every row is for rank 0, which must lend. `form` says how the gains get to rank 1."""

    def __init__(self, form, **options):
        super().__init__(used=EXPERTS // 2, **options)
        self.form = form
        self.replayed = None  # A plan to route by, in place of the ids.
        self.plan = None

    def layer(self, experts, tokens):
        route = self.ids if self.replayed is None else None
        lend = {"lend": (self.gains,)} if self.form == "lend" else {}
        rows, row_weights, plan = experts.dispatch(
            tokens, route, self.weights, self.replayed, **lend
        )
        if lend:
            [lent] = plan.borrowed
        elif self.form == "borrow":
            lent = experts.borrow(self.gains, plan)
        else:
            lent = experts.start_borrow(self.gains, plan).wait()
        self.plan = plan
        outputs = self.run_experts(rows, plan, torch.cat([self.gains, lent]))
        return experts.combine(outputs, plan, row_weights)

    def check(self, results, tolerance=1e-4):
        assert self.plan.num_loans > 0, "nothing was lent"
        super().check(results, tolerance)


def new_balanced_layer(**options):
    return new_layer(spare_experts=2, loan_cost=1, **options)


def autograd(form, dtype):
    """It must match both plain PyTorch and a layer with no spare experts, and repeat exactly."""
    options = {"dtype": getattr(torch, dtype)}
    problem, experts = Skewed(form, **options), new_balanced_layer()
    results, again = problem.step(experts, "ep"), problem.step(experts, "ep")
    unbalanced = Problem(used=EXPERTS // 2, **options).step(new_layer(), "ep")
    tolerance = {"float32": 1e-4, "bfloat16": 3e-2}[dtype]
    problem.check(results, tolerance)
    for name, got, repeated, wanted in zip(RESULTS, results, again, unbalanced, strict=True):
        assert_near(got, wanted, f"{name}, beside the unbalanced layer's", tolerance)
        assert torch.equal(got, repeated), f"{name} does not repeat"


def under_sync_debug_mode(form):
    """PyTorch cannot see the dispatch's own wait. So any that it sees is one too many."""
    problem, experts = Skewed(form), new_balanced_layer()
    with syncs_forbidden():
        results = problem.step(experts, "ep")
    problem.check(results)


def while_the_gpu_is_held(form):
    """A step on a replayed plan has no counts to wait for, and so may wait for nothing."""
    problem, experts = Skewed(form), new_balanced_layer()
    with torch.no_grad():
        *_, problem.replayed = experts.dispatch(*problem.inputs())
    for cycles in (1, HOLD_CYCLES):  # The first round loads PyTorch's kernels, which does wait.
        synchronize()
        released = hold_stream(cycles)
        results = problem.step(experts, "ep")
        was_held = not released.query()
    synchronize()
    assert was_held, "the step waited for the GPU"
    problem.check(results)


def _median_seconds(call):
    seconds = []
    for _ in range(7):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _flood(experts, count):
    """Each rank sends `count` tokens to expert 0. A loan would take that many rows off rank 0."""
    zeros = torch.zeros(count, 1, device=DEVICE)
    return experts.dispatch(zeros, zeros.long(), zeros)[2]


def cost_of_a_loan():
    """Times a gated expert of OLMoE's size, and its loan, both forward and backward."""
    hidden, inner, num_rows = (2048, 1024, 8192) if ON_GPU else (64, 32, 256)
    experts = muster.ExpertParallel(2, "ep", spare_experts=1)
    default = bisect.bisect(range(1 << 14), 0, key=lambda count: _flood(experts, count).num_loans)

    def random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)

    rows = random(num_rows, hidden)
    weights = random(1, hidden, inner), random(1, hidden, inner), random(1, inner, hidden)

    def compute():
        gate, up, down = weights
        outputs = (torch.nn.functional.silu(rows @ gate) * (rows @ up)) @ down
        torch.autograd.grad(outputs, (rows, *weights), outputs)

    plan = _flood(experts, default)

    def lend():
        lent = experts.borrow(weights, plan)
        torch.autograd.grad(lent, weights, lent, allow_unused=True)

    loan_seconds = _median_seconds(lend)
    assert plan.num_loans == 1, f"the default lends nothing even for {default} rows"
    if RANK > 0:
        return None  # It leaves the GPU to the rank that reports.
    row_seconds = _median_seconds(compute) / num_rows
    return {
        "a loan between ranks that share a GPU, us": round(1e6 * loan_seconds),
        "a row, us": round(1e6 * row_seconds, 3),
        "that loan, in rows": round(loan_seconds / row_seconds),
        "the fewest rows for which the default lends": default,
    }
