"""Chooses the size of each round's trees, from what passes cost here and what trees have yielded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ntx.decode.draft.costs import CostCurve, rung
from ntx.decode.draft.drafter import Order
from ntx.decode.draft.tree import Tree

_FIRST_SIZE = 16
_BOLDEST_STEP = 4  # a pass is at most this many times the largest so far
_FIRST_GAIN = 0.7  # tokens from each doubling of a tree, until trees show better
_GAIN_UPDATE = 0.15
# The best of several noisy estimates is too good, so running a drafting model must promise this much more.
_CLEAR_GAIN = 1.2
_TRUST_MEMORY = 0.98
_TRIAL_SHARE = 0.015  # of the time may be lost on trying other sizes
_CHEAPEST_TRIAL = 0.05  # of a round


class Round(NamedTuple):
    drafted: Sequence[Tree]
    checked: Sequence[Tree]
    accepted: int
    catch_up_seconds: float
    draft_seconds: float
    pass_seconds: float  # with drawing and compacting


class Pacing(Protocol):
    def order(self, generations: int, room: int) -> Order:
        """What to draft for each generation, at most `room` nodes. A size of 1 is no drafting."""

    def cut(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        """The part of the drafted trees that is worth checking."""

    def record(self, done: Round) -> None: ...


class FixedSize(NamedTuple):
    """For measuring: every tree is as large as there is room for."""

    size: int

    def order(self, generations: int, room: int) -> Order:
        return Order(min(self.size, room))

    def cut(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        return trees

    def record(self, done: Round) -> None:
        """There is nothing to learn."""


class Pacer:
    """Takes the size that promises most tokens per second, and now and then tries one beside it."""

    def __init__(
        self, budget: int, runs_a_model: bool, pass_work: Callable[[int], float] = lambda _: 1.0
    ) -> None:
        """`pass_work` is what a pass of so many rows reads, where that grows with them."""
        self._budget = budget
        self._runs_a_model = runs_a_model
        self._passes = CostCurve(pass_work)  # by rows
        self._drafting = CostCurve()  # by the size asked of one tree
        self._drafting.record(1, 0.0)
        self._gains = [0.0] + [_FIRST_GAIN] * rung(budget)  # the chances that each rung's nodes add up to
        self._accepted = self._promised = 0.0  # fading sums
        self._rate = 0.0  # tokens per second at the best size
        self._size = 1
        self._credit = 0.0  # seconds that trials may lose
        self._trials = 0
        self._trial_loss: float | None = None  # expected, if this round is a trial
        self._resting = (0, 0.0)  # for so many generations, drafting is off until there is this much credit

    @property
    def _trust(self) -> float:
        """Tokens accepted for each that the drafters promise. Without news it drifts back to 1."""
        return (self._accepted + 1) / (self._promised + 1)

    def order(self, generations: int, room: int) -> Order:
        self._size, self._trial_loss = 1, None
        if self._resting[0] == generations and self._credit < self._resting[1]:
            return Order(1)
        if not self._passes.has_tried(generations):
            return Order(1)
        boldest = max(_FIRST_SIZE, _BOLDEST_STEP * self._passes.largest // generations)
        sizes = _sizes_up_to(min(self._budget, room, 1 << rung(boldest)))
        outlooks = [self._outlook(generations, size) for size in sizes]
        rates = [tokens / seconds for tokens, seconds in outlooks]
        best = max(range(len(sizes)), key=rates.__getitem__)
        if self._runs_a_model and rates[best] < _CLEAR_GAIN * rates[0]:
            best = 0
        self._rate = rates[best]
        self._size = sizes[best if self._runs_a_model else -1]
        self._resting = (0, 0.0)

        others = sorted({0, max(best - 1, 0), min(best + 1, len(sizes) - 1)} - {best})
        if others:
            other = others[self._trials % len(others)]
            tokens, seconds = outlooks[other]
            loss = max(seconds - tokens / self._rate, _CHEAPEST_TRIAL * seconds)
            if self._credit >= loss:
                self._size, self._trial_loss = sizes[other], loss
                self._trials += 1
            elif self._size == 1:
                self._resting = (generations, loss)
        return Order(self._size, self._rate / self._trust)

    def cut(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        largest = max(map(len, trees))
        if self._trial_loss is not None or largest == 1:
            return trees
        trust = self._trust

        def profit(size: int) -> float:
            rows = sum(min(size, len(tree)) for tree in trees)
            promised = sum(sum(tree.chances[1:size]) for tree in trees)
            return trust * promised - self._rate * self._passes.seconds(rows)

        size = max(_sizes_up_to(largest), key=profit)
        return [tree.cut(size) for tree in trees]

    def record(self, done: Round) -> None:
        generations = len(done.checked)
        self._passes.record(sum(map(len, done.checked)), done.pass_seconds)
        self._credit += _TRIAL_SHARE * (done.draft_seconds + done.pass_seconds)
        if self._size > 1:
            self._learn(done)
        if self._trial_loss is not None:
            # The cost of a size that was never tried is only known now.
            expected_tokens = self._outlook(generations, self._size)[0]
            lost = done.draft_seconds + done.pass_seconds - expected_tokens / self._rate
            self._credit -= max(lost, self._trial_loss) + done.catch_up_seconds

    def _learn(self, done: Round) -> None:
        generations = len(done.drafted)
        self._drafting.record(self._size, done.draft_seconds / generations)
        for step in range(1, self._size.bit_length()):
            gain = sum(sum(tree.chances[1 << step - 1 : 1 << step]) for tree in done.drafted) / generations
            self._gains[step] += _GAIN_UPDATE * (gain - self._gains[step])
        # No doubling gives much more than the one before it, so those not tried follow these down.
        for step in range(self._size.bit_length(), len(self._gains)):
            if not self._drafting.has_tried(1 << step):
                self._gains[step] = min(self._gains[step], self._gains[step - 1])
        self._accepted = _TRUST_MEMORY * self._accepted + done.accepted
        self._promised = _TRUST_MEMORY * self._promised + sum(sum(tree.chances[1:]) for tree in done.checked)

    def _outlook(self, generations: int, size: int) -> tuple[float, float]:
        """The tokens and seconds of a round."""
        whole = size.bit_length()
        gain = sum(self._gains[:whole])
        if part := size / (1 << whole - 1) - 1:
            gain += part * self._gains[whole]
        seconds = generations * self._drafting.seconds(size) + self._passes.seconds(generations * size)
        return generations * (1 + self._trust * gain), max(seconds, 1e-9)


def _sizes_up_to(largest: int) -> list[int]:
    return [*(1 << step for step in range(rung(largest))), largest]
