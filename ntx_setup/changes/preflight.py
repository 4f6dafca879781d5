"""Refusals that should come before the first change, not halfway through."""

from collections.abc import Sequence

from ntx_setup.changes import vfio
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.planning import PlanRequest


def apply(
    changes: Changes, *, model: str = "", drives: Sequence[str] = (), confirmed_serials: Sequence[str] = ()
) -> None:
    """The distribution and the privileges are checked before every step, this one included."""
    if model:
        PlanRequest(model, {}).fingerprint(changes.system)
    for name in vfio.listed(drives):
        vfio.judge(changes, name, confirmed_serials)
