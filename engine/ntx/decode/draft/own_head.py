"""Guesses with the head that the model was trained to draft with."""

import time
from collections.abc import Sequence
from typing import Protocol

from ntx.decode.draft.drafter import Order
from ntx.decode.draft.growth import Guesser, guessing_temperature
from ntx.decode.draft.tree import ROOT, Guesses
from ntx.decode.generation import Generation
from ntx.runtime.passes import NO_PARENT, Row

_CHILDREN = 3
_LEAST_CHANCE = 0.05
_LIKELY_CHILD = 0.8
# Most of a guess's cost is the output matrix. A vocabulary begins with its commonest tokens, and so many of
# Qwen's cover 97 to 99% of English and code.
COMMON_TOKENS = 65536
_RECENT_TOKENS, _MOST_RARE_SHARE = 128, 0.06


class HeadRunner(Guesser, Protocol):
    def forward_draft(
        self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]], vocabulary: int
    ) -> None: ...


def guessed_vocabulary(tokens: Sequence[int]) -> int:
    """0, for all of it, while the text has many other tokens, as one in another script does."""
    recent = tokens[-_RECENT_TOKENS:]
    rare = sum(token >= COMMON_TOKENS for token in recent)
    return COMMON_TOKENS if rare <= _MOST_RARE_SHARE * len(recent) else 0


class HeadDrafter:
    """Follows its likeliest guess, and leaves the runners-up as leaves."""

    runs_a_model = True

    def __init__(self, runner: HeadRunner) -> None:
        self._runner = runner

    def catch_up(self, generation: Generation) -> None:
        """The model's passes have filled the head's part of the cache."""

    def guess(self, generation: Generation, guesses: Guesses, order: Order) -> None:
        root, node, chance = generation.table.filled, ROOT, 1.0
        temperature = guessing_temperature(generation.sampler.temperature)
        vocabulary = guessed_vocabulary(generation.tokens)
        for slot in range(root, root + min(guesses.max_depth, order.size - 1)):
            started = time.perf_counter()
            row = Row(guesses.tokens[node], 0, slot, slot, NO_PARENT, True, range(root, slot))
            self._runner.forward_draft([row], [generation.table.pages], vocabulary)
            (children,) = self._runner.likeliest(_CHILDREN, temperature, _LEAST_CHANCE / chance)
            if not children:
                return
            node, *_ = [guesses.add(node, *child) for child in children]
            chance *= children[0][1]
            if chance * _LIKELY_CHILD <= order.tokens_per_second * (time.perf_counter() - started):
                return
