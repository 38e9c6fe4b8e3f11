"""Shows a test what a framework's layers have lent."""

from contextlib import contextmanager
from unittest import mock

import muster


@contextmanager
def recorded_plans():
    """The plans of the dispatches that are made inside it."""
    plans, dispatch = [], muster.ExpertParallel.dispatch

    def record(*arguments, **options):
        dispatched = dispatch(*arguments, **options)
        plans.append(dispatched[2])
        return dispatched

    with mock.patch.object(muster.ExpertParallel, "dispatch", record):
        yield plans


def num_loans(plans):
    return sum(plan.num_loans for plan in plans)
