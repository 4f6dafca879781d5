"""How tier B is shared between the CPU, which computes its rows in place, and the link to the GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ntx.plan.host import Contention
from ntx.plan.loans import when_full
from ntx.plan.plan import Plan

# The sizes of pass at which the CPU's rate is measured. A longer pass is all streamed.
SHARED_ROW_COUNTS = (1, 2, 4, 8, 16)
_SMALLEST_SHARE = 0.05  # less does not repay the hand-overs
_STEPS = 64
_ROWS_LIKE_KEYS = 4
# In each layer the CPU waits for the GPU, while the link fetches ahead. Its own caches make up for half.
_IDLE_SECONDS = 100e-6


@dataclass(frozen=True)
class _Balance:
    """The shares at which the CPU and the link finish together, if the link has so many seconds more."""

    contention: Mapping[int, Contention]
    head_start: float
    in_ram: int
    on_drive: int

    def shares(self, lent: int) -> dict[int, float]:
        in_ram, shares = self.in_ram + lent, {}
        for rows, rates in sorted(self.contention.items()) if in_ram else ():
            both = in_ram + self.on_drive - self.head_start * rates.link
            share = round(min(1.0, both * rates.cpu / (rates.cpu + rates.link) / in_ram) * _STEPS) / _STEPS
            shares[rows] = share if share >= _SMALLEST_SHARE else 0.0
        return shares


@dataclass(frozen=True)
class Sharing:
    by_rows: Mapping[int, float]  # the CPU's part of tier B, in passes of up to so many rows
    # In its place for a mixture, whose engine divides each layer's experts by these rates.
    rates: Mapping[int, Contention] = field(default_factory=dict)
    spilled_kv: float = 0.0  # the CPU's part of the keys and values that a short pass finds in RAM
    balance: _Balance | None = None  # by which the shares follow the loans

    def share(self, rows: int, lent: int = 0) -> float:
        """While so many bytes of matrices have left VRAM for RAM."""
        by_rows = self.balance.shares(lent) if lent and self.balance else self.by_rows
        return next((share for most, share in by_rows.items() if rows <= most), 0.0)


def sharing_for(
    plan: Plan, percent: int | None, contention: Callable[[], Mapping[int, Contention]]
) -> Sharing:
    """`percent` fixes the share, except for a mixture. Otherwise it follows from the rates."""
    if not plan.limits.helper_threads:
        return Sharing({})
    if percent is not None and not plan.experts:
        return fixed_sharing(percent)
    return balanced_sharing(plan, contention(), len(plan.network.layers) * _IDLE_SECONDS)


def fixed_sharing(percent: int) -> Sharing:
    return Sharing({SHARED_ROW_COUNTS[-1]: percent / 100}, spilled_kv=percent / 100)


def balanced_sharing(plan: Plan, contention: Mapping[int, Contention], head_start: float = 0.0) -> Sharing:
    # Several heads read each key, which makes it as much work as a weight in a pass of several rows.
    like_keys = contention.get(_ROWS_LIKE_KEYS)
    spilled_kv = like_keys.cpu / (like_keys.cpu + like_keys.link) if like_keys else 0.0
    if plan.experts:
        return Sharing({}, contention, spilled_kv)
    tiers = plan.pass_bytes
    balance = _Balance(contention, head_start, tiers["B"], tiers["C"])
    usual_loans = 0 if tiers["B"] else when_full(plan).pass_bytes["B"]
    return Sharing(balance.shares(usual_loans), spilled_kv=spilled_kv, balance=balance)
