"""From a model, a host and budgets to a plan that is sure to fit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ntx.errors import BudgetError, UsageError
from ntx.model.spec import ModelSpec
from ntx.plan.budgets import Budgets, settle_budgets
from ntx.plan.experts import least_room, place_mixture
from ntx.plan.host import HostProfile
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import (
    PADDING_A,
    READ_BLOCK,
    Groups,
    all_matrices,
    all_vectors,
    expert_tensors,
    multiplied_matrices,
    place,
    total_bytes,
)
from ntx.plan.plan import Footprint, Limits, Plan, Rings
from ntx.sizes import KIB, MIB, format_size, round_up

DEFAULT_CONTEXT = 4096
RING_SLOTS = 4
LOAD_BUFFERS = 4
_LOAD_BUFFER_BYTES = 16 * MIB
_KV_GROUP = 32
_LARGEST_SLOT = 64 * MIB
# A drive is kept busy by far less, and each byte of a ring is one more that it has to bring in every pass.
_LARGEST_READ_SLOT = 16 * MIB
_SMALLEST_SLOT = 64 * KIB
_CHUNK_ROWS = (2048, 1024, 512, 256, 128, 64, 32)
_SMALLEST_SHARED_TIER = 512 * MIB
_LINK_TO_DRIVE = 8  # about how much faster a link is than a drive
# For what no formula gives: allocator rounding, CUDA graphs, thread stacks, requests in Python.
_VRAM_MARGIN = 48 * MIB
_RAM_MARGIN_CPU = 24 * MIB
_RAM_MARGIN_GPU = 96 * MIB
_TEMPLATE_WORKER = 24 * MIB  # the process that renders them
_PAGE_TABLE_SHARE = 256  # pinned memory costs up to this fraction again in page tables, on either side


def make_plan(
    spec: ModelSpec,
    host: HostProfile,
    options: RuntimeOptions,
    footprint: Callable[[Limits], Footprint],
    *,
    logit_rows: int = 1,
    drive_writes_vram: bool = False,
    longest_chunk: int = _CHUNK_ROWS[0],
    keep_whole: Groups = (),
    draft: Plan | None = None,
    may_stream: bool = True,
) -> Plan:
    """Prefers a plan that streams nothing, then one with long prefill chunks. Raises BudgetError.

    `draft` is the plan of a second model, which comes out of the same budgets.
    """
    context = options.ctx or min(spec.trained_context, DEFAULT_CONTEXT)
    if context > spec.trained_context:
        raise UsageError(
            f"{spec.name} has a context of {spec.trained_context} tokens, so --ctx cannot be {context}."
        )
    budgets = settle_budgets(host, options)
    planner = _Planner(spec, host, budgets, footprint, drive_writes_vram, keep_whole, draft)
    chunks = dict.fromkeys(min(rows, context, longest_chunk) for rows in _CHUNK_ROWS)
    quantized = options.kv_type == "q8_0"
    if quantized and spec.head_size % _KV_GROUP:
        raise UsageError(f"--kv-type q8_0 needs a head size that is a multiple of {_KV_GROUP}. Use f16.")
    extra = max(0, (options.kv_tokens or 0) - context)
    choices = [
        Limits(context, rows, min(rows, logit_rows), kv_quantized=quantized, extra_tokens=extra)
        for rows in chunks
    ]

    for limits in planner.chunks_without_streaming(choices):
        if (plan := planner.attempt(limits, copies=False, reads=False)) and planner.fits_without_rings(plan):
            return plan
    for limits in planner.chunks_for_streaming(choices) if may_stream else ():
        plan = planner.streaming(limits)
        # A context that is seldom full should not keep weights out of VRAM, unless RAM is short too.
        spilling = planner.spilling(limits)
        spilled = planner.streaming(spilling) if spilling != limits else None
        if spilled and not (plan and spilled.pass_bytes["C"]):
            plan = spilled
        if plan and _shares_tier_b(plan, options.cpu_share):
            # In a mixture, the thread that drives the GPU has no time to sleep.
            threads = max(1, host.threads - bool(spec.experts))
            return planner.streaming(replace(plan.limits, helper_threads=threads)) or plan
        if plan:
            return plan
    raise planner.refusal(planner.spilling(choices[-1]))


def _shares_tier_b(plan: Plan, asked_percent: int | None) -> bool:
    """Unasked, only where the link is the bottleneck, and a pass is long enough to repay the hand-overs."""
    tiers = plan.pass_bytes
    if not (plan.experts.transit_bytes if plan.experts else plan.rings.copy_slots) or not tiers["B"]:
        return False
    if asked_percent is not None:
        return asked_percent > 0
    if plan.experts:
        return bool(plan.host.gpu)
    return bool(plan.host.gpu) and tiers["B"] >= max(_SMALLEST_SHARED_TIER, _LINK_TO_DRIVE * tiers["C"])


def _shared(ram_overhead: Mapping[str, int]) -> int:
    """What a process needs once, however many models it holds."""
    return ram_overhead["the program"] + ram_overhead["chat templates"]


@dataclass(frozen=True)
class _Planner:
    spec: ModelSpec
    host: HostProfile
    budgets: Budgets
    footprint: Callable[[Limits], Footprint]
    drive_writes_vram: bool
    keep_whole: Groups
    draft: Plan | None

    def chunks_without_streaming(self, choices: list[Limits]) -> list[Limits]:
        # A CPU gains nothing from longer chunks, whose activations fall out of its caches.
        longest = (
            _CHUNK_ROWS[0] if self.host.gpu else max(256, 1 << (choices[0].max_logit_rows - 1).bit_length())
        )
        return [each for each in choices if 128 <= each.max_rows <= longest] or choices[:1]

    def chunks_for_streaming(self, choices: list[Limits]) -> Iterator[Limits]:
        """A longer chunk streams the weights fewer times, but its activations push weights out."""
        budget = self.budgets.vram if self.host.gpu else self.budgets.ram
        for limits in choices:
            footprint = self.footprint(limits)
            if footprint.workspace <= budget // 12 and footprint.host <= self.budgets.ram // 12:
                yield limits
        yield choices[-1]

    def fits_without_rings(self, plan: Plan) -> bool:
        return plan.pass_bytes["C"] == 0 and (plan.pass_bytes["B"] == 0 or not plan.has_tier_a)

    def spilling(self, limits: Limits) -> Limits:
        spills = self.host.gpu and limits.context >= 2 * DEFAULT_CONTEXT and not limits.extra_tokens
        return replace(limits, spilled_tokens=limits.context - DEFAULT_CONTEXT) if spills else limits

    def streaming(self, limits: Limits) -> Plan | None:
        copies = self.budgets.vram > 0
        # Experts need no rings.
        plan = self.attempt(limits, copies=False, reads=False) if self.spec.experts else None
        if plan and all(map(plan.is_resident, multiplied_matrices(self.spec))):
            return plan
        if copies and (plan := self.attempt(limits, copies, reads=False)) and not plan.fixed_bytes["C"]:
            return plan
        return self.attempt(limits, copies, reads=True)

    def attempt(self, limits: Limits, copies: bool, reads: bool) -> Plan | None:
        """The plan with such rings, if there is room for it."""
        footprint = self.footprint(limits)
        # Rings get a small part of whatever they would leave to the weights.
        spare = self._room(*self._overheads(footprint, self._rings(0, copies, reads)))
        shared = [room for room, used in zip(spare, (copies, reads), strict=True) if used] or [spare[1]]
        rings = self._rings(min(shared) // (8 * RING_SLOTS), copies, reads)
        vram, ram = self._overheads(footprint, rings)
        room_a, room_b = self._room(vram, ram)
        if min(room_a, room_b) < 0 or sum(ram.values()) > self.budgets.ordinary_ram:
            return None
        experts = None
        if not self.spec.experts:
            placement = place(self.spec, room_a, room_b, self.keep_whole)
        elif placed := place_mixture(self.spec, room_a, room_b, self.budgets.vram > 0):
            placement, experts = placed
        else:
            return None
        return Plan(
            self.spec,
            self.host,
            self.budgets,
            limits,
            rings,
            placement,
            footprint.kv_cache,
            vram,
            ram,
            experts,
        )

    def refusal(self, limits: Limits) -> BudgetError:
        vram, ram = self._overheads(self.footprint(limits), self._rings(0, self.budgets.vram > 0, True))
        vram["experts"], ram["experts"] = least_room(self.spec, self.budgets.vram > 0)
        short_of_vram = sum(vram.values()) > self.budgets.vram
        name, needs, budget = (
            ("VRAM", vram, self.budgets.vram) if short_of_vram else ("RAM", ram, self.budgets.ordinary_ram)
        )
        parts = ", ".join(f"{part} {format_size(size)}" for part, size in needs.items() if size)
        flag = "--kv-tokens" if limits.extra_tokens else "--ctx"
        return BudgetError(
            f"{self.spec.name} needs {format_size(sum(needs.values()))} of {name} with every weight streamed "
            f"({parts}), and has {format_size(budget)}. Raise --{name.lower()}, free some {name}, "
            f"or lower {flag} from {limits.context + limits.extra_tokens}."
        )

    def _rings(self, wanted_slot: int, copies: bool, reads: bool) -> Rings:
        matrices = all_matrices(self.spec)
        # Eight rows at least, so that pieces start 16-byte aligned.
        smallest = max(_SMALLEST_SLOT, 8 * max(matrix.row_bytes for matrix in matrices))
        useful = min(
            _LARGEST_READ_SLOT if reads else _LARGEST_SLOT, max(matrix.nbytes for matrix in matrices)
        )
        slot = round_up(max(smallest, min(wanted_slot, useful)), READ_BLOCK) + 2 * READ_BLOCK
        return Rings(slot, RING_SLOTS if copies else 0, RING_SLOTS if reads else 0)

    def _overheads(self, footprint: Footprint, rings: Rings) -> tuple[dict[str, int], dict[str, int]]:
        vectors = sum(4 * vector.width * vector.rows + PADDING_A for vector in all_vectors(self.spec))
        working = {"KV cache": footprint.kv_cache, "workspace": footprint.workspace + vectors}
        copy_ring, read_ring = rings.copy_slots * rings.slot_bytes, rings.read_slots * rings.slot_bytes
        if self.drive_writes_vram:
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
        if not self.host.gpu:
            return {"ring": copy_ring}, {**ram, **working, "margin": _RAM_MARGIN_CPU}
        vram = {"CUDA itself": self.host.gpu.held, **working, "ring": copy_ring, "margin": _VRAM_MARGIN}
        if self.draft:
            vram["draft model"] = self.draft.vram_bytes - self.host.gpu.held
        weights = total_bytes([*all_matrices(self.spec), *expert_tensors(self.spec)])
        streamed = weights - max(0, self.budgets.vram - sum(vram.values()))
        page_tables = max(0, min(self.budgets.ram, streamed + footprint.kv_spilled)) // _PAGE_TABLE_SHARE
        vram["margin"] += page_tables // 2
        return vram, {**ram, "margin": _RAM_MARGIN_GPU + page_tables}

    def _room(self, vram: Mapping[str, int], ram: Mapping[str, int]) -> tuple[int, int]:
        return self.budgets.vram - sum(vram.values()), self.budgets.ram - sum(ram.values())
