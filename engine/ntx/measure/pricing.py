"""Measures what lossy options cost in quality and gain in speed."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ntx.families.description import read_network
from ntx.figures import format_figure
from ntx.files import atomic_write, require_space, write_error
from ntx.gguf.file import GgufFile
from ntx.lossy.calibration import Price
from ntx.measure.divergence import BYTES_PER_LOGPROB, Divergence, Reference
from ntx.measure.perplexity import Perplexity, measure_perplexity, print_progress
from ntx.measure.sequence import feed
from ntx.plan.options import RuntimeOptions
from ntx.runtime.runner import Runner, load_runner
from ntx.runtime.setup import Setup
from ntx.store.shelf import store_root

LOGIT_ROWS = 256
_TIMED_TOKENS = 6


@dataclass(frozen=True)
class Trial:
    setup: Setup
    result: Perplexity
    price: Price
    decode_tok_s: float


def price_options(
    gguf: GgufFile, choices: Sequence[RuntimeOptions], windows: Sequence[Sequence[int]]
) -> Iterator[Trial]:
    """Runs the plain model, and then each choice. Yields the plain model's trial first."""
    # The store is on a disk, where the temporary folder may be RAM.
    folder = store_root()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require_space(
            folder / "scratch",
            sum(map(len, windows)) // 2 * read_network(gguf).vocab_size * BYTES_PER_LOGPROB,
        )
        with tempfile.TemporaryFile(dir=folder) as file:
            yield from _trials(gguf, choices, windows, file)
    except OSError as error:
        raise write_error(folder, error) from error


def _trials(
    gguf: GgufFile, choices: Sequence[RuntimeOptions], windows: Sequence[Sequence[int]], file: BinaryIO
) -> Iterator[Trial]:
    def trial(runner: Runner, result: Perplexity, kl: float, top1: float) -> Trial:
        price = Price(runner.setup.loss, result.perplexity, plain.perplexity, kl, top1, result.scored_tokens)
        return Trial(runner.setup, result, price, _decode_rate(runner, windows[-1]))

    reference = Reference(file)
    with load_runner(
        gguf, replace(choices[0], skip_threshold=None, requant=None), logit_rows=LOGIT_ROWS
    ) as runner:
        plain = measure_perplexity(runner, windows, print_progress(windows), reference.add)
        done = trial(runner, plain, 0, 1)
    yield done
    for options in choices:
        divergence = Divergence(reference)
        with load_runner(gguf, options, logit_rows=LOGIT_ROWS, shows_price=False) as runner:
            result = measure_perplexity(runner, windows, print_progress(windows), divergence.add)
            done = trial(runner, result, divergence.kl, divergence.top1)
        yield done


def _decode_rate(runner: Runner, window: Sequence[int]) -> float:
    """The window is still in the KV cache."""
    steps = []
    for at in range(len(window) // 2, len(window))[:_TIMED_TOKENS]:
        started = time.perf_counter()
        feed(runner, [window[at]], at)
        steps.append(time.perf_counter() - started)
    return 1 / statistics.median(steps)


def plot_trials(trials: Sequence[Trial], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    ordered = sorted(trials, key=lambda trial: trial.price.kl)
    points = [(trial.decode_tok_s / trials[0].decode_tok_s, 100 * trial.price.top1) for trial in ordered]
    axes.plot(*zip(*points, strict=True), marker="o")
    for trial, point in zip(ordered, points, strict=True):
        price = trial.price
        label = f"{len(price.loss.skipped_layers)} skipped, perplexity {format_figure(price.perplexity)}"
        axes.annotate(label if price.loss else "plain", point, (6, 4), textcoords="offset points", fontsize=8)
    axes.margins(x=0.05, y=0.1)
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + (right - left) / 2)  # room for the last label
    axes.set_title(trials[0].setup.plan.network.name, parse_math=False)
    axes.set_xlabel("decode speed over the plain model's")
    axes.set_ylabel("same likeliest token, %")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix.lower().removeprefix("."), dpi=110)
