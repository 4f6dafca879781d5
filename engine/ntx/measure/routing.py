"""Where a mixture's experts were found during a benchmark, and how evenly they were chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntx.runtime.expert_counts import ExpertCounts
from ntx.sizes import format_size


@dataclass(frozen=True)
class Routing:
    hit_rates: dict[str, float]
    bytes_per_token: dict[str, int]
    touched: float  # of all experts, by the prompt and the decoding
    touched_decoding: float
    busiest_quarter: float  # of the prompt's choices went to the busiest quarter of each layer's experts

    def lines(self) -> list[str]:
        hits = ", ".join(f"{tier} {rate:.0%}" for tier, rate in self.hit_rates.items())
        moved = ", ".join(f"{path} {format_size(size)}" for path, size in self.bytes_per_token.items())
        return [
            f"Experts were found in {hits}. For each token: {moved}.",
            f"The run touched {self.touched:.0%} of them, and decoding {self.touched_decoding:.0%}. "
            f"The busiest quarter had {self.busiest_quarter:.0%} of the prompt's choices.",
        ]


def count_choices(routes: NDArray[np.int32], experts: int) -> NDArray[np.int64]:
    """By layer and expert, from `Runner.routes()`."""
    return np.array([np.bincount(layer.ravel(), minlength=experts) for layer in routes])


def busiest_quarter(choices: NDArray[np.int64]) -> float:
    """A quarter if all are chosen alike."""
    return float(np.sort(choices)[:, -max(1, choices.shape[1] // 4) :].sum() / choices.sum())


def summarise(
    counts: ExpertCounts, experts: int, prompt: NDArray[np.int32], steps: Sequence[NDArray[np.int32]]
) -> Routing:
    in_prompt, in_steps = (count_choices(each, experts) for each in (prompt, np.concatenate(steps, axis=1)))
    touched = (float(np.mean(choices > 0)) for choices in (in_prompt + in_steps, in_steps))
    return Routing(
        counts.hit_rates, counts.bytes_per_token, next(touched), next(touched), busiest_quarter(in_prompt)
    )
