"""Where a running mixture has found its experts."""

import operator
from typing import NamedTuple


class ExpertCounts(NamedTuple):
    """An expert is used once in a pass, however many rows choose it."""

    rows: int = 0
    uses_a: int = 0
    uses_b: int = 0
    uses_c: int = 0
    predicted_uses: int = 0  # of `uses_c`, those that were being read already
    cpu_bytes: int = 0
    link_bytes: int = 0
    drive_bytes: int = 0

    def since(self, earlier: "ExpertCounts") -> "ExpertCounts":
        return ExpertCounts(*map(operator.sub, self, earlier))

    @property
    def uses(self) -> dict[str, int]:
        return {"A": self.uses_a, "B": self.uses_b, "C": self.uses_c}

    @property
    def hit_rates(self) -> dict[str, float]:
        return {tier: count / max(1, sum(self.uses.values())) for tier, count in self.uses.items()}

    @property
    def bytes_per_token(self) -> dict[str, int]:
        """What the CPU computed beside the GPU, what the link moved either way, and what was read."""
        totals = {"cpu": self.cpu_bytes, "link": self.link_bytes, "drive": self.drive_bytes}
        return {path: total // max(1, self.rows) for path, total in totals.items()}
