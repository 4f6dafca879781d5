"""Settles the CPU's share of tier B, by measurement unless the options fix it."""

from ntx.plan.sharing import SHARED_ROW_COUNTS, Sharing, sharing_for
from ntx.runtime.rates import measure_contention
from ntx.runtime.setup import Setup


def choose_sharing(setup: Setup) -> Sharing:
    return sharing_for(
        setup.plan, setup.options.cpu_share, lambda: measure_contention(setup, SHARED_ROW_COUNTS)
    )
