"""One pass over the weights, as its callers describe it.

A single token, a prefill chunk, a draft tree and a batch of requests are all the same call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 32  # KV slots in a page
MAX_SEQUENCES = 256  # in a pass
NO_PARENT = -1
NO_FRAME = -1
NO_STATE = -1
# Where state lies, beside the arenas of window groups.
PAGE_STORE = -1
STATE_STORE = -2


class Row(NamedTuple):
    """A token to evaluate. The rows of one sequence are adjacent, in rising slot order."""

    token: int
    sequence: int  # index into the pass's page tables
    position: int  # for RoPE, or a table of learned positions
    slot: int  # where its key and value go, counted within the sequence
    # An earlier row of this pass, whose view it inherits. Without one it sees every slot up to its own.
    parent: int = NO_PARENT
    wants_logits: bool = False
    # In place of a parent, for a tree that grows over several passes: the slots from its root to its parent.
    ancestors: Sequence[int] = ()


Mask = NDArray[np.uint32] | None  # one bit for each token, or None for all
MaskSource = Mask | Callable[[], Mask]


class _LateMask:
    """A field that takes a mask or a function, and calls that when it is first read."""

    def __set__(self, draw: object, source: MaskSource) -> None:
        vars(draw)["allowed"] = source

    def __get__(self, draw: object, owner: type) -> Mask:
        source: MaskSource = None if draw is None else vars(draw)["allowed"]
        if callable(source):
            source = vars(draw)["allowed"] = source()
        return source


@dataclass(frozen=True)
class Draw:
    """How to pick a token from the logits of one row.

    The steps, in order: bias and mask, penalties, temperature, top-k, top-p, min-p.
    """

    row: int
    temperature: float = 0.0  # 0 picks the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, in [0, 1)
    repeat_penalty: float = 1.0
    repeat_history: Sequence[int] = ()  # tokens that repeat_penalty applies to
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    generated: Sequence[int] = ()  # tokens that the presence and frequency penalties count
    bias: Mapping[int, float] = field(default_factory=dict)
    # A runner reads it once the pass is queued, so a function that is given here works while the GPU does.
    allowed: _LateMask = _LateMask()

    @property
    def mask_is_pending(self) -> bool:
        return callable(vars(self)["allowed"])


@dataclass(frozen=True, eq=False)
class WindowGroup:
    """Layers with equal sliding windows. Their arena has frames for only some of the KV cache's pages."""

    size: int  # the keys that a row sees, its own included
    pages: int  # frames in the arena
    sequences: int  # how many may run at once
    # For each page, the frame that holds these layers' part of it, or NO_FRAME. Write it in place,
    # between passes.
    frames: NDArray[np.int32]
    store: int = 0  # its number among all groups


@dataclass(frozen=True, eq=False)
class RecurrentGroup:
    """Layers whose state takes in a sequence's rows in order, from slot 0 or from where it stands.

    A row with a parent or ancestors is a guess: it leaves the state as it is, until it is accepted.
    """

    sequences: int  # the first so many states are for running sequences, the fastest first
    states: int
    # For each page, the state of the sequence that writes it; and the state that is to stand
    # at that page's end, or NO_STATE. Write them in place, between passes.
    owners: NDArray[np.int32]
    checkpoints: NDArray[np.int32]
    copy: Callable[[int, int], None]  # from, to
    # Lets each state take in the guesses of the last pass that lead to a slot, and that one.
    accept: Callable[[Sequence[tuple[int, int]]], None]


class DearPages(NamedTuple):
    """Beyond the first few, each page that holds anything keeps weights on the drive."""

    free: int
    patience: int  # the passes after which an idle prefix has cost about as much as reading it again would
    empty: Callable[[int], None]  # tells the runner that a page holds nothing


class GuessLimits(NamedTuple):
    rows: int = 1 << 30  # of a pass, or of a tree that grows over several
    in_chains: bool = False


class PassRunner(Protocol):
    """A loaded model. One thread at a time may call it."""

    @property
    def context(self) -> int:
        """The most slots one sequence may hold."""

    @property
    def kv_pages(self) -> int:
        """Pages in the KV cache, shared by all sequences."""

    @property
    def windows(self) -> Sequence[WindowGroup]:
        """The groups that have fewer frames than the cache has pages. Others need no managing."""

    @property
    def max_rows(self) -> int: ...

    @property
    def max_logit_rows(self) -> int: ...

    def forward(
        self, rows: Sequence[Row], page_tables: Sequence[Sequence[int]], draws: Sequence[Draw] = ()
    ) -> list[int]:
        """Runs a pass and returns a token for each draw.

        It raises ValueError unless, in each window group, every page from the first slot of a row's window to
        the row's own has a frame. A tree row's window counts back through its ancestors, then the trunk.

        After an EngineError the slots that this pass wrote hold nothing useful; other slots are intact.
        Nor do the recurrent states of its sequences.
        """

    def draw(self, draw: Draw) -> int:
        """A further token from the logits of the last pass."""

    def logits(self, row: int) -> NDArray[np.float32]:
        """The logits of a row of the last pass that wanted them."""

    def copy_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) slots in order. Slots count through the cache: page * PAGE_SIZE + offset.

        A window group takes part in a move only where both pages have frames.
        """


def window_groups(runner: PassRunner) -> Sequence[WindowGroup]:
    """A runner without windows may leave the attribute out."""
    return getattr(runner, "windows", ())


def recurrent_group(runner: PassRunner) -> RecurrentGroup | None:
    return getattr(runner, "recurrent", None)


def guess_limits(runner: PassRunner) -> GuessLimits:
    return getattr(runner, "guess_limits", GuessLimits())


def sole_sequence(runner: PassRunner) -> list[list[int]]:
    """The page tables for a caller that feeds one sequence forward by itself, without a StateCache.

    The frames become a ring, so the caller may start again at slot 0, but not go back to any other.
    """
    for group in window_groups(runner):
        group.frames[:] = np.arange(len(group.frames)) % group.pages
    if recurrent := recurrent_group(runner):
        recurrent.owners[:], recurrent.checkpoints[:] = 0, NO_STATE
    return [list(range(runner.kv_pages))]
