"""A plan: what goes where, and what that takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ntx.blocks.network import Network
from ntx.blocks.operations import KvShape
from ntx.blocks.weights import EVERY_PASS, Use
from ntx.gguf.tensor import TensorInfo
from ntx.plan.budgets import Budgets
from ntx.plan.experts import ExpertPlan
from ntx.plan.host import HostProfile
from ntx.plan.placement import (
    PADDING_A,
    PADDING_B,
    Placement,
    all_vectors,
    as_used,
    bytes_by_tier,
    held_bytes,
    total_bytes,
)

_KV_VALUE_BYTES = {False: 2, True: 34 / 32}  # by whether they are quantised


@dataclass(frozen=True)
class Limits:
    context: int
    max_rows: int
    max_logit_rows: int
    helper_threads: int = 0  # that compute a share of tier B in place
    kv_quantized: bool = False
    spilled_tokens: int = 0  # the part of the KV cache that has no VRAM of its own
    extra_tokens: int = 0  # room in the KV cache beyond one context, for further sequences
    sequences: int | None = None  # the most at once. With None, a layer with a window keeps every token
    staged_tokens: int = 0  # spilled ones that a long pass can copy to VRAM, a layer at a time
    # Recurrent states: first those of the sequences, as far as VRAM goes, then those of checkpoints.
    device_states: int = 1
    host_states: int = 0
    guesses: int = 0  # that recurrent layers can hold until they are checked
    idle_tokens: int = 0  # further room in RAM, where prefixes wait that no answer is using
    exact: bool = False  # a sequence's logits may depend on nothing but its tokens
    own_rows: int = 0  # a longer pass borrows VRAM from the weights for its activations. With 0, none does
    slice_rows: int = 0  # a longer pass takes each layer in slices of so many. With 0, none does
    # The spilled tokens have no RAM either. The weights that make room for them go to the drive.
    drops_for_context: bool = False
    spills_window: bool = False  # its frames lie in RAM, apart from those that one answer needs
    shared_rows: int = 256  # of the longest pass in which the helper threads take experts

    @property
    def rows_at_once(self) -> int:
        return self.slice_rows or self.max_rows


@dataclass(frozen=True)
class Footprint:
    """What the native engine allocates beside weights and rings."""

    kv_cache: int
    kv_spilled: int
    workspace: int
    host: int
    recurrent: int = 0
    recurrent_host: int = 0
    kv_idle: int = 0
    borrowed: int = 0  # by the longest pass, beyond the workspace
    kv_unplaced: int = 0  # in place of `kv_spilled`, where that gets no RAM
    window_spilled: int = 0
    window_borrowed: int = 0  # the most of that which a pass needs in VRAM


class Loan(NamedTuple):
    """A matrix's rows in tier A, or some slots of a pool of experts."""

    nbytes: int
    matrix: TensorInfo | None = None
    pool: int = 0
    slots: int = 0


@dataclass(frozen=True)
class Rings:
    slot_bytes: int
    copy_slots: int  # in VRAM
    read_slots: int  # in pinned RAM, or in VRAM when the drive writes there


@dataclass(frozen=True)
class Plan:
    network: Network
    host: HostProfile
    budgets: Budgets
    limits: Limits
    rings: Rings
    placement: Placement
    kv_bytes: int  # beside the compute unit; any more has spilled to RAM
    vram_overhead: Mapping[str, int]  # all that is not a matrix, by name
    ram_overhead: Mapping[str, int]
    experts: ExpertPlan | None = None  # a mixture's; they are not in `placement`
    never_lent: frozenset[TensorInfo] = frozenset()
    chunk_loans: tuple[Loan, ...] = ()  # that the longest pass takes, in their order
    unplaced_kv_bytes: int = 0  # of the spilled tokens, if they have no RAM
    state_loans: tuple[Loan, ...] = ()  # each brings a further sequence's recurrent state into VRAM
    window_loans: tuple[Loan, ...] = ()  # for the frames of a long pass, or of further answers

    @property
    def device(self) -> str:
        return "cuda" if self.host.gpu else "cpu"

    @property
    def has_tier_a(self) -> bool:
        return self.budgets.vram > 0

    @property
    def spilled_bytes(self) -> int:
        return self.ram_overhead.get("spilled KV cache", 0) if self.limits.spilled_tokens else 0

    @property
    def growth_bytes(self) -> int:
        """What the context would borrow when full."""
        return self.spilled_bytes + self.unplaced_kv_bytes

    @property
    def drops_chunk_loans(self) -> bool:
        """Where the drive is read anyway, RAM keeps no place for the weights that a long pass displaces."""
        on_drive = self.experts.tier_bytes["C"] if self.experts else self.fixed_bytes["C"]
        return bool((on_drive or self.limits.drops_for_context) and self.chunk_loans)

    @property
    def reads_drive(self) -> bool:
        """Whether passes do, at some depth."""
        return self.pass_bytes["C"] > 0 or self.limits.drops_for_context

    @property
    def resident_tokens(self) -> int:
        return self.limits.context + self.limits.extra_tokens - self.limits.spilled_tokens

    @property
    def token_state_bytes(self) -> dict[KvShape, float]:
        """What a token stores in all the layers of each shape."""
        value_bytes = _KV_VALUE_BYTES[self.limits.kv_quantized]
        return {
            state: layers * state.token_values * value_bytes for state, layers in self.network.states.items()
        }

    @property
    def tier_bytes(self) -> dict[str, int]:
        totals = bytes_by_tier(self.placement, self.placement)
        totals["A" if self.has_tier_a else "B"] += total_bytes(all_vectors(self.network))
        return _added(totals, self.experts.tier_bytes) if self.experts else totals

    @property
    def table_bytes(self) -> dict[str, int]:
        """The part of `tier_bytes` that is only looked up, and loses little on the drive."""
        return bytes_by_tier(self.placement, self.network.tensors(Use.TABLE))

    @property
    def pass_bytes(self) -> dict[str, int]:
        """What a pass of one row reads from each tier; of a mixture's experts, on average."""
        return self.bytes_for(1)

    def bytes_for(self, rows: int) -> dict[str, int]:
        """The same for a pass of so many rows, which touch more experts."""
        return _added(self.fixed_bytes, self.experts.bytes_for(rows)) if self.experts else self.fixed_bytes

    @property
    def fixed_bytes(self) -> dict[str, int]:
        """What every pass reads from each tier."""
        return bytes_by_tier(self.placement, as_used(self.network, *EVERY_PASS))

    @property
    def streams(self) -> bool:
        return self.rings.copy_slots + self.rings.read_slots > 0

    @property
    def pinned_bytes(self) -> int:
        """What goes on reserved hugepages, if there are some."""
        return self._held(1, PADDING_B) + self.rings.read_slots * self.rings.slot_bytes

    @property
    def vram_bytes(self) -> int:
        return self._held(0, PADDING_A) + sum(self.vram_overhead.values())

    @property
    def ram_bytes(self) -> int:
        return self._held(1, PADDING_B) + sum(self.ram_overhead.values())

    def is_resident(self, matrix: TensorInfo) -> bool:
        """Whether all its rows are computed where they lie."""
        split = self.placement[matrix]
        return split.c == 0 and (split.b == 0 or not self.has_tier_a)

    def _held(self, tier: int, padding: int) -> int:
        experts = self.experts.held(tier) if self.experts else 0
        return sum(held_bytes(self.placement, tier, padding).values()) + experts


def _added(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return {tier: size + second[tier] for tier, size in first.items()}
