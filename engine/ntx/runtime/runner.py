"""A loaded model."""

import contextlib
import itertools
import operator
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ntx import _native
from ntx.blocks.operations import Route
from ntx.errors import EngineError
from ntx.gguf.file import GgufFile
from ntx.plan.experts import ExpertUsage
from ntx.plan.loans import loans_of
from ntx.plan.options import RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.progress import byte_progress
from ntx.runtime import nvml
from ntx.runtime.expert_counts import ExpertCounts
from ntx.runtime.layout import idle_pages, kv_pages, model_layout, window_frames
from ntx.runtime.passes import (
    NO_FRAME,
    NO_STATE,
    PAGE_SIZE,
    DearPages,
    Draw,
    GuessLimits,
    RecurrentGroup,
    Row,
    WindowGroup,
)
from ntx.runtime.setup import Setup, prepare
from ntx.runtime.sharing import choose_sharing
from ntx.runtime.state_archive import StateArchive

_USAGE_SAVE_SECONDS = 60
_IDLE_READINGS = 32  # of the weights that an idle prefix keeps on the drive, before it is given up


class TraceEvent(NamedTuple):
    track: str
    name: str
    size: int  # bytes of weights
    start: float  # seconds
    end: float


class Runner:
    """Implements PassRunner. It holds its memory until it is closed."""

    def __init__(
        self,
        setup: Setup,
        sharing: Sharing,
        *,
        report: bool = False,
        jitter: timedelta = timedelta(),
        keeps_usage: bool = False,
        keeps_prefixes: bool = False,
    ) -> None:
        """`jitter` holds up transfers at random, to test that their order does not rest on timing.

        With `keeps_usage`, what a mixture learns of its experts is saved for the next start.
        Only with `keeps_prefixes` is a prefix cache used, since it would falsify a measurement.
        """
        self.sharing = sharing
        self.setup = setup
        self.plan = plan = setup.plan
        self.network = plan.network
        self.device = plan.device
        self.source = setup.source.native.name
        self.tier_bytes = plan.tier_bytes
        self.pass_bytes = plan.pass_bytes
        self.link_bytes = 0  # of weights, in all passes so far
        self.expert_counts = ExpertCounts() if plan.experts else None
        self._own_routed_layers = len(plan.network.own(Route))
        self._usage_file = setup.usage_file if keeps_usage else None
        self._usage_saved = time.monotonic()
        self._fixed_bytes = plan.fixed_bytes
        self._lent_bytes = [
            [0, *itertools.accumulate(loan.nbytes * bool(loan.matrix) for loan in loans)]
            for loans in (loans_of(plan), plan.chunk_loans, plan.state_loans, plan.window_loans)
        ]
        self._lent_to_context = 0  # with its window, and moved to RAM, in the last pass
        self.context = plan.limits.context
        self.kv_pages = kv_pages(plan.limits)
        self.idle_pages = idle_pages(plan.limits)
        pages = self.kv_pages + self.idle_pages
        self.dear_pages = None
        if plan.limits.drops_for_context:
            self.dear_pages = DearPages(
                pages - plan.limits.spilled_tokens // PAGE_SIZE,
                _IDLE_READINGS * (plan.experts.experts // plan.experts.active if plan.experts else 1),
                lambda page: self._loaded().empty_page(page),
            )
        self._windows = {
            group: WindowGroup(
                state.window, frames, plan.limits.sequences or 1, np.full(pages, NO_FRAME, np.int32), group
            )
            for group, state in enumerate(plan.network.program.groups)
            if (frames := window_frames(state, plan.limits))
        }
        self.windows = tuple(self._windows.values())
        self.recurrent = None
        self.guess_limits = GuessLimits()
        if plan.network.recurrent_bytes:
            self.recurrent = RecurrentGroup(
                plan.limits.sequences or 1,
                plan.limits.device_states + plan.limits.host_states,
                np.zeros(pages, np.int32),
                np.full(pages, NO_STATE, np.int32),
                lambda source, target: self._loaded().copy_state(source, target),
                lambda guesses: self._loaded().accept(guesses),
            )
            self.guess_limits = GuessLimits(plan.limits.guesses, plan.network.guesses_in_chains)
        if plan.limits.exact:  # a tree's branches lie in other slots than they would alone, which orders sums
            self.guess_limits = self.guess_limits._replace(in_chains=True)
        self.draws_on_gpu = bool(plan.host.gpu)
        self.max_rows = plan.limits.max_rows
        self.max_logit_rows = plan.limits.max_logit_rows

        self.archive = None
        if keeps_prefixes and setup.options.prefix_cache:
            self.archive = StateArchive(setup, self._loaded)
        self.draft: Runner | None = Runner(setup.draft, Sharing({})) if setup.draft else None
        layout = model_layout(setup.gguf, plan, sharing)
        layout.stream.jitter = jitter
        total = self.tier_bytes["A"] + self.tier_bytes["B"]
        with byte_progress("Loading", total) if report else contextlib.nullcontext() as advance:
            shown = 0

            def show(done: int, of: int) -> None:
                nonlocal shown
                reached = total * done // of if of else total
                if advance:
                    advance(reached - shown)
                shown = reached

            self._model: _native.Model | None = _native.Model(
                setup.device.native, setup.source.native, layout, show
            )

    def forward(
        self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]], draws: Sequence[Draw] = ()
    ) -> list[int]:
        share = self.sharing.share(len(rows), self._lent_to_context)
        tokens = self._framed().forward(rows, page_tables, draws, share, self.sharing.spilled_kv)
        if self.plan.rings.copy_slots:
            to_context, to_pass, _, to_window = map(
                operator.getitem, self._lent_bytes, self._loaded().loans_out()
            )
            dropped = to_context if self.dear_pages else 0
            self._lent_to_context = to_context - dropped + to_window
            in_ram = self._fixed_bytes["B"] + self._lent_to_context + to_pass
            self.link_bytes += in_ram - int(share * in_ram) + self._fixed_bytes["C"] + dropped
        if (earlier := self.expert_counts) is not None:
            self.expert_counts = ExpertCounts(*self._loaded().expert_counts())
            self.link_bytes += self.expert_counts.link_bytes - earlier.link_bytes
            if time.monotonic() > self._usage_saved + _USAGE_SAVE_SECONDS:
                self._save_usage()
        return tokens

    def expert_usage(self) -> ExpertUsage:
        return ExpertUsage(*self._loaded().expert_usage())

    def routes(self) -> NDArray[np.int32]:
        """The experts that a mixture's last pass chose, by routed layer and row, best first."""
        return self._loaded().routes().reshape(self._own_routed_layers, -1, self.network.active_experts)

    def forward_layers(
        self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> None:
        """A pass through those layers alone. They and the head must be resident."""
        self._framed().forward_layers(rows, page_tables, layers)

    def forward_draft(
        self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]], vocabulary: int = 0
    ) -> None:
        """A pass through the model's drafting head. Its logits guess the token after each row's.

        With a `vocabulary`, only so many of the first tokens get logits.
        """
        self._framed().forward_draft(rows, page_tables, vocabulary)

    def chosen_blocks(self, row: int) -> NDArray[np.bool_]:
        """For each block up to the row's own, whether the last indexer of the last pass chose it."""
        words = np.array(self._loaded().chosen_blocks(row), np.uint32)
        return np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_)

    def measure_layers(self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]]) -> list[float]:
        """A pass that returns each layer's cosine between input and output, averaged over the rows."""
        return self._framed().measure_layers(rows, page_tables)

    def draw(self, draw: Draw) -> int:
        return self._loaded().draw(draw)

    def likeliest(self, count: int, temperature: float, least: float) -> list[list[tuple[int, float]]]:
        """For each row with logits, up to `count` (token, probability) of at least `least`, best first."""
        return self._loaded().likeliest(count, temperature, least)

    def logits(self, row: int) -> NDArray[np.float32]:
        return self._loaded().logits(row)

    def stream(self, first: int, count: int) -> NDArray[np.float32]:
        """What the last pass left in those rows of the residual stream."""
        return self._loaded().stream(first, count).reshape(count, -1)

    def copy_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        self._framed().copy_kv(moves)

    def watts(self) -> float | None:
        """What the GPU draws. Any thread may ask."""
        return nvml.watts(self.setup.device.native.address) if self.plan.host.gpu else None

    def trace(self, work: Callable[[], object]) -> list[TraceEvent]:
        """Runs `work`, and returns what each path did meanwhile."""
        self._loaded().start_trace()
        try:
            work()
        finally:
            events = self._loaded().stop_trace()
        return [TraceEvent(*event) for event in events]

    def close(self) -> None:
        self._save_usage()
        archive, self.archive = self.archive, None
        if archive:
            archive.close()
        self._model = None
        if self.draft:
            self.draft.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _save_usage(self) -> None:
        self._usage_saved = time.monotonic()
        if self._usage_file and self._model and self.expert_counts and self.expert_counts.rows:
            self._usage_file.save(self.expert_usage())

    def _framed(self) -> _native.Model:
        for group, window in self._windows.items():
            self._loaded().set_window_frames(group, window.frames)
        if self.recurrent:
            self._loaded().set_states(self.recurrent.owners, self.recurrent.checkpoints)
        return self._loaded()

    def _loaded(self) -> _native.Model:
        if self._model is None:
            raise EngineError("The model has been unloaded.")
        return self._model


def load_runner(
    gguf: GgufFile,
    options: RuntimeOptions,
    *,
    logit_rows: int = 1,
    report: bool = True,
    shows_price: bool = True,
) -> Runner:
    """What the process holds at this moment counts against the RAM budget, so call it last."""
    setup = prepare(gguf, options, logit_rows=logit_rows)
    setup.plan.network.require_logits()
    sharing = choose_sharing(setup)
    if report:
        shown = replace(setup, price="") if setup.loss and not shows_price else setup
        print(*shown.summary(sharing), sep="\n", file=sys.stderr)
    return Runner(setup, sharing, report=report, keeps_usage=True)
