"""How long work takes by its size, learnt from doing it."""

import bisect
from collections import deque
from collections.abc import Callable

_SAMPLES = 5
# Sizes not yet tried are taken to cost less than the trend says, so that they get their try.
_HOPE = 0.5


def rung(size: int) -> int:
    """Sizes are told apart by the power of two that they round up to."""
    return (size - 1).bit_length()


class CostCurve:
    """Straight lines between the medians of each rung's last samples, which one slow pass does not move."""

    def __init__(self, work: Callable[[int], float] = lambda _: 1.0) -> None:
        """`work` is how the weights that are read grow with the size, as a mixture's do."""
        self._work = work
        self._samples: dict[int, deque[tuple[float, int]]] = {}
        self._points: list[tuple[int, float]] | None = []

    @property
    def largest(self) -> int:
        """The largest size tried, or 0."""
        points = self._medians()
        return points[-1][0] if points else 0

    def has_tried(self, size: int) -> bool:
        return rung(size) in self._samples

    def record(self, size: int, seconds: float) -> None:
        self._samples.setdefault(rung(size), deque(maxlen=_SAMPLES)).append((seconds, size))
        self._points = None

    def seconds(self, size: int) -> float:
        points = self._medians()
        if not points:
            return 0.0
        above = bisect.bisect_left(points, (size,))
        if above == 0:
            return points[0][1]
        # Beyond what has been tried, it costs at least some of the work that it adds.
        largest, longest = points[-1]
        least = longest * (1 + _HOPE * (self._work(size) / self._work(largest) - 1)) if size > largest else 0
        if len(points) == 1:
            return least
        above = min(above, len(points) - 1)
        (small, quick), (large, slow) = points[above - 1 : above + 1]
        slope = (slow - quick) / (large - small)
        return max(least, slow + (size - large) * (slope if size <= large else _HOPE * max(slope, 0)))

    def _medians(self) -> list[tuple[int, float]]:
        if self._points is None:
            middles = (sorted(samples)[(len(samples) - 1) // 2] for samples in self._samples.values())
            self._points = sorted((size, seconds) for seconds, size in middles)
        return self._points
