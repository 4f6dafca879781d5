"""How far a batch is, on stderr: a bar on a terminal, and now and then a line in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

from ntx.serve.service import log

_LOG_SECONDS = 30


@dataclass
class Tally:
    """Of this run, except for `earlier`."""

    total: int  # requests to answer
    earlier: int = 0
    expected_tokens: float = 1  # of a request's answers, before any is known
    answered: int = 0
    failed: int = 0
    answered_tokens: int = 0
    tokens: int = 0  # with those of answers under way
    seconds: float = 0

    @property
    def done(self) -> int:
        return self.answered + self.failed

    def seconds_left(self) -> float | None:
        """By tokens, since the requests of a pass tend to end together."""
        if not self.tokens:
            return None
        # The first answers to end are the short ones, so the expectation counts as several.
        weight = min(16, self.total - self.done) or 1
        mean = (self.answered_tokens + weight * self.expected_tokens) / (self.answered + weight)
        left = mean * (self.total - self.done) - (self.tokens - self.answered_tokens)
        return max(left, self.total - self.done) * self.seconds / self.tokens

    def describe(self) -> str:
        parts = [f"{self.earlier + self.done} of {self.earlier + self.total}"]
        parts += [f"{self.failed} failed"] if self.failed else []
        if (left := self.seconds_left()) is not None:
            parts += [f"{self.tokens / self.seconds:.1f} tokens/s", f"{timedelta(seconds=round(left))} left"]
        return ", ".join(parts)


@contextlib.contextmanager
def shown(tally: Tally) -> Iterator[Callable[[], None]]:
    """Yields a function to call when the tally has changed."""
    if not sys.stderr.isatty():
        yield _Log(tally).update
        return
    from rich import console, progress

    columns = progress.BarColumn(None), progress.TextColumn("{task.description}")
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, expand=True
    ) as bar:
        task = bar.add_task("", total=tally.earlier + tally.total)
        yield lambda: bar.update(task, completed=tally.earlier + tally.done, description=tally.describe())


class _Log:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._tenth = 0
        self._shown = time.monotonic()

    def update(self) -> None:
        tenth = 10 * self._tally.done // self._tally.total
        if tenth > self._tenth or time.monotonic() - self._shown >= _LOG_SECONDS:
            self._tenth, self._shown = tenth, time.monotonic()
            log(self._tally.describe())
