"""Settles the CPU's share of tier B, by measurement unless the options fix it."""

from ntx.plan.sharing import SHARED_ROW_COUNTS, Sharing, balanced_sharing, fixed_sharing
from ntx.runtime.rates import measure_contention
from ntx.runtime.setup import Setup


def choose_sharing(setup: Setup) -> Sharing:
    if not setup.plan.limits.helper_threads:
        return Sharing({})
    if setup.options.cpu_share is not None and not setup.plan.experts:
        return fixed_sharing(setup.options.cpu_share)
    return balanced_sharing(setup.plan, measure_contention(setup, SHARED_ROW_COUNTS))
