"""What a model needs beside its matrices under given limits, and the plan that fills the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ntx.blocks.network import Network
from ntx.blocks.weights import Use
from ntx.errors import BudgetError
from ntx.gguf.tensor import TensorInfo
from ntx.plan.budgets import Budgets
from ntx.plan.experts import ExpertPlan, landing_room, least_room, place_mixture
from ntx.plan.host import HostProfile
from ntx.plan.loans import can_drop_for_context, with_chunk_loans, with_state_loans, with_window_loans
from ntx.plan.placement import (
    PADDING_A,
    READ_BLOCK,
    Groups,
    Placement,
    all_matrices,
    all_vectors,
    expert_tensors,
    place,
    place_tables,
    total_bytes,
)
from ntx.plan.plan import Footprint, Limits, Plan, Rings
from ntx.sizes import KIB, MIB, format_size, round_up

RING_SLOTS = 4
LOAD_BUFFERS = 4
PREFIX_BUFFERS, PREFIX_BUFFER_BYTES = 12, 4 * MIB
_LOAD_BUFFER_BYTES = 16 * MIB
_LARGEST_SLOT = 64 * MIB
# A drive is kept busy by far less, and each byte of a ring is one more that it has to bring in every pass.
_LARGEST_READ_SLOT = 16 * MIB
_SMALLEST_SLOT = 64 * KIB
# For what no formula gives: allocator rounding, CUDA graphs, thread stacks, requests in Python.
_VRAM_MARGIN = 48 * MIB
_RAM_MARGIN_CPU = 24 * MIB
_RAM_MARGIN_GPU = 96 * MIB
_TEMPLATE_WORKER = 24 * MIB  # the process that renders them
_PAGE_TABLE_SHARE = 256  # pinned memory costs up to this fraction again in page tables, on either side


def _shared(ram_overhead: Mapping[str, int]) -> int:
    """What a process needs once, however many models it holds."""
    return ram_overhead["the program"] + ram_overhead["chat templates"]


@dataclass(frozen=True)
class Fitter:
    network: Network
    host: HostProfile
    budgets: Budgets
    footprint: Callable[[Limits], Footprint]
    keep_whole: Groups
    draft: Plan | None
    stores_prefixes: bool = False

    def attempt(self, limits: Limits, copies: bool, reads: bool, *, lends: bool = False) -> Plan | None:
        """The plan with such rings, if there is room for it. With `lends`, experts can leave VRAM later."""
        footprint = self.footprint(limits)
        lends = lends or footprint.borrowed + footprint.window_borrowed > 0
        # Rings get a small part of whatever they would leave to the weights.
        spare = self._room(*self._overheads(footprint, self._rings(0, copies, reads)))
        shared = [room for room, used in zip(spare, (copies, reads), strict=True) if used] or [spare[1]]
        rings = self._rings(min(shared) // (8 * RING_SLOTS), copies, reads)
        vram, ram = self._overheads(footprint, rings)
        room_a, room_b = self._room(vram, ram)
        if min(room_a, room_b) < 0 or sum(ram.values()) > self.budgets.ordinary_ram:
            return None
        experts = None
        if not self.network.experts:
            placement = place(self.network, room_a, room_b, self.keep_whole)
        elif placed := self._place_mixture(room_a, room_b, lends, limits.drops_for_context):
            placement, experts = placed
        else:
            return None
        plan = Plan(
            self.network,
            self.host,
            self.budgets,
            limits,
            rings,
            placement,
            footprint.kv_cache,
            vram,
            ram,
            experts,
            unplaced_kv_bytes=footprint.kv_unplaced,
        )
        lending = self._lending(plan, footprint.borrowed) if footprint.borrowed else plan
        if lending and footprint.window_spilled:
            lending = with_window_loans(lending, footprint, self._kept)
        if (
            lending
            and limits.drops_for_context
            and not can_drop_for_context(replace(lending, never_lent=self._kept))
        ):
            return None
        if lending and footprint.recurrent_host:
            with_states = with_state_loans(lending, footprint.recurrent_host // limits.host_states)
            lending = with_states if self._fits_ram(with_states) else lending
        return lending and self._with_tables(lending)

    def refusal(self, limits: Limits) -> BudgetError:
        vram, ram = self._overheads(self.footprint(limits), self._rings(0, self.budgets.vram > 0, True))
        vram["experts"], ram["experts"] = least_room(self.network, self.budgets.vram > 0)
        short_of_vram = sum(vram.values()) > self.budgets.vram
        name, needs, budget = (
            ("VRAM", vram, self.budgets.vram) if short_of_vram else ("RAM", ram, self.budgets.ordinary_ram)
        )
        parts = ", ".join(f"{part} {format_size(size)}" for part, size in needs.items() if size)
        flag = "--kv-tokens" if limits.extra_tokens else "--ctx"
        tokens = limits.context + limits.extra_tokens
        return BudgetError(
            f"{self.network.name} needs {format_size(sum(needs.values()))} of {name} "
            f"with every weight streamed ({parts}), and has {format_size(budget)}. "
            f"Raise --{name.lower()}, free some {name}, or lower {flag} from {tokens}."
        )

    @property
    def _kept(self) -> frozenset[TensorInfo]:
        return frozenset(at for group in self.keep_whole for at in group)

    def _lending(self, plan: Plan, borrowed: int) -> Plan | None:
        lending = with_chunk_loans(plan, borrowed, self._kept)
        if not lending:
            return None
        overhead = dict(lending.ram_overhead)
        overhead["margin"] += (lending.ram_bytes - plan.ram_bytes) // _PAGE_TABLE_SHARE
        lending = replace(lending, ram_overhead=overhead)
        return lending if self._fits_ram(lending) else None

    def _fits_ram(self, plan: Plan) -> bool:
        return (
            plan.ram_bytes <= self.budgets.ram
            and sum(plan.ram_overhead.values()) <= self.budgets.ordinary_ram
        )

    def _with_tables(self, plan: Plan) -> Plan:
        if not self.network.tensors(Use.TABLE):
            return plan
        # Half of what is to spare, since pinning costs page tables too.
        tables = place_tables(self.network, (self.budgets.ram - plan.ram_bytes) // 2)
        return replace(plan, placement={**plan.placement, **tables})

    def _place_mixture(
        self, room_a: int, room_b: int, lends: bool, drops: bool
    ) -> tuple[Placement, ExpertPlan] | None:
        placed = place_mixture(self.network, room_a, room_b, self.budgets.vram > 0, lends=lends, drops=drops)
        if not (
            placed and self.host.drive_writes_vram and placed[1].transit_bytes and placed[1].tier_bytes["C"]
        ):
            return placed
        landing = landing_room(placed[1])
        rest = place_mixture(self.network, room_a - landing, room_b, True, lends=lends, drops=drops)
        return (rest[0], replace(rest[1], landing_bytes=landing)) if rest else placed

    def _rings(self, wanted_slot: int, copies: bool, reads: bool) -> Rings:
        matrices = all_matrices(self.network)
        # Eight rows at least, so that pieces start 16-byte aligned.
        smallest = max(_SMALLEST_SLOT, 8 * max(matrix.row_bytes for matrix in matrices))
        useful = min(
            _LARGEST_READ_SLOT if reads else _LARGEST_SLOT, max(matrix.nbytes for matrix in matrices)
        )
        slot = round_up(max(smallest, min(wanted_slot, useful)), READ_BLOCK) + 2 * READ_BLOCK
        return Rings(slot, RING_SLOTS if copies else 0, RING_SLOTS if reads else 0)

    def _overheads(self, footprint: Footprint, rings: Rings) -> tuple[dict[str, int], dict[str, int]]:
        vectors = sum(4 * vector.width * vector.rows + PADDING_A for vector in all_vectors(self.network))
        working = {"KV cache": footprint.kv_cache, "workspace": footprint.workspace + vectors}
        if footprint.recurrent:
            working["recurrent state"] = footprint.recurrent
        copy_ring, read_ring = rings.copy_slots * rings.slot_bytes, rings.read_slots * rings.slot_bytes
        if self.host.drive_writes_vram:
            copy_ring, read_ring = copy_ring + read_ring, 0
        # The load buffers are gone before the ring is made.
        load_buffers = LOAD_BUFFERS * min(rings.slot_bytes, _LOAD_BUFFER_BYTES) if self.budgets.vram else 0
        ram = {
            "the program": self.host.ram_held,
            "chat templates": _TEMPLATE_WORKER,
            "draft model": self.draft.ram_bytes - _shared(self.draft.ram_overhead) if self.draft else 0,
            "spilled KV cache": footprint.kv_spilled,
            "buffers": max(read_ring, load_buffers) + footprint.host + 3 * vectors,
        }
        if footprint.recurrent_host:
            ram["checkpoints"] = footprint.recurrent_host
        if footprint.window_spilled:
            ram["spilled window"] = footprint.window_spilled
        if footprint.kv_idle:
            ram["idle prefixes"] = footprint.kv_idle
        if self.stores_prefixes:
            ram["buffers"] += PREFIX_BUFFERS * PREFIX_BUFFER_BYTES
        if not self.host.gpu:
            return {"ring": copy_ring}, {**ram, **working, "margin": _RAM_MARGIN_CPU}
        vram = {"CUDA itself": self.host.gpu.held, **working, "ring": copy_ring, "margin": _VRAM_MARGIN}
        if self.draft:
            vram["draft model"] = self.draft.vram_bytes - self.host.gpu.held
        weights = total_bytes([*all_matrices(self.network), *expert_tensors(self.network)])
        streamed = weights - max(0, self.budgets.vram - sum(vram.values()))
        pinned = streamed + footprint.kv_spilled + footprint.kv_idle + footprint.recurrent_host
        pinned += footprint.window_spilled
        if footprint.kv_unplaced:
            pinned = self.budgets.ram
        page_tables = max(0, min(self.budgets.ram, pinned)) // _PAGE_TABLE_SHARE
        vram["margin"] += (page_tables + footprint.borrowed // _PAGE_TABLE_SHARE) // 2
        return vram, {**ram, "margin": _RAM_MARGIN_GPU + page_tables}

    def _room(self, vram: Mapping[str, int], ram: Mapping[str, int]) -> tuple[int, int]:
        return self.budgets.vram - sum(vram.values()), self.budgets.ram - sum(ram.values())
