"""How many of a mixture's experts each tier holds. Which ones is decided while it runs."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntx.blocks.network import Network
from ntx.blocks.weights import Use
from ntx.plan.placement import (
    PADDING_A,
    PADDING_B,
    READ_BLOCK,
    Placement,
    Split,
    held_bytes,
    multiplied_matrices,
    place,
    total_bytes,
)
from ntx.sizes import KIB, MIB, round_up

_FEWEST_RAM_SLOTS = 2  # of a pool: one to use while the other is read
_LARGEST_WAVE = 128 * MIB  # of small experts that are copied together
_TRANSIT_SHARE = 32  # of the experts' VRAM. A prompt's next layer is copied there while attention runs
_PREDICTED_LAYERS = 3  # the next one or two often need nothing from the drive, which would then stand idle
_GUESSED_BYTES = 384 * KIB  # so that a wrong guess holds up little. Without a GPU, pieces cost 2%
_LANDING_BYTES, _LANDING_ALIGNMENT = 48 * MIB, 2 * MIB


class ExpertUsage(NamedTuple):
    rows: int
    shares: Sequence[float]  # for each expert, layer by layer: the part of those rows that chose it


class ExpertPool(NamedTuple):
    """Layers whose experts are of one size, and so share slots."""

    layers: tuple[int, ...]  # counted among the routed ones
    expert_bytes: int
    slot_bytes: int
    slots_a: int = 0
    slots_b: int = 0


@dataclass(frozen=True)
class ExpertPlan:
    experts: int
    active: int
    pools: tuple[ExpertPool, ...]
    transit_bytes: int = 0  # in VRAM, for experts that are copied there but not kept
    usage: ExpertUsage | None = None
    predicted: int = 0  # how many of a later layer's experts are read ahead
    landing_bytes: int = 0  # in VRAM, for experts that the drive writes there
    runs: tuple[int, ...] = ()  # of each layer in a pass, if not one
    predicted_layers: int = 1
    guessed_bytes: int = 0  # that are read of a predicted expert at a time, if not all

    def held(self, tier: int) -> int:
        slots = sum((pool.slots_a, pool.slots_b)[tier] * pool.slot_bytes for pool in self.pools)
        return slots + (0 if tier else self.transit_bytes + self.landing_bytes)

    def unclaimed_slots(self, pool: ExpertPool) -> int:
        return max(0, pool.slots_a - _repeated(pool, self.runs) * self.experts)

    def kinds_of_layer(self) -> list[tuple[float, float]]:
        """For repeated layers and for the others: their part of all runs, and of the bytes not in VRAM."""
        runs = [each for each in self.runs if each > 1]
        if not runs:
            return [(1, 1)]
        absent = sum(
            max(0, _repeated(pool, self.runs) * self.experts - pool.slots_a) * pool.expert_bytes
            for pool in self.pools
        )
        tiers, repeated = self.tier_bytes, absent * max(runs)
        misses = repeated / max(1, repeated + tiers["B"] + tiers["C"] - absent)
        part = sum(runs) / sum(self.runs)
        return [(part, misses), (1 - part, 1 - misses)]

    @property
    def tier_bytes(self) -> dict[str, int]:
        return replace(self, runs=())._by_tier(None, 1.0, weighed=True)

    @functools.cached_property
    def token_bytes(self) -> dict[str, int]:
        """What a token is expected to need from each tier, if the likeliest experts are kept."""
        return self._by_tier(self.usage, self.active / self.experts, weighed=True)

    @property
    def hit_rates(self) -> dict[str, float]:
        uses = self._by_tier(self.usage, self.active / self.experts, weighed=False)
        return {tier: count / sum(uses.values()) for tier, count in uses.items()}

    def touched(self, rows: int) -> float:
        """How many times one row's experts a pass of so many needs, if they choose independently."""
        share = self.active / self.experts
        return (1 - (1 - share) ** rows) / share

    def bytes_for(self, rows: int) -> dict[str, int]:
        """What a pass of so many rows needs from each tier. A long one reaches the rare experts too."""
        if self.usage and rows > 1:
            reached = [1 - (1 - share) ** rows for share in self.usage.shares]
            return self._by_tier(self.usage._replace(shares=reached), 0, weighed=True)
        return {tier: round(size * self.touched(rows)) for tier, size in self.token_bytes.items()}

    def _by_tier(self, usage: ExpertUsage | None, even_share: float, *, weighed: bool) -> dict[str, int]:
        totals = dict.fromkeys("ABC", 0)
        for pool in self.pools:
            numbers = [layer * self.experts + index for layer in pool.layers for index in range(self.experts)]
            runs = (self.runs[at // self.experts] if self.runs else 1 for at in numbers)
            each = (usage.shares[at] if usage else even_share for at in numbers)
            shares = sorted(map(operator.mul, runs, each), reverse=True)
            ends = (0, pool.slots_a, pool.slots_a + pool.slots_b, None)
            for at, tier in enumerate(totals):
                totals[tier] += round(
                    sum(shares[ends[at] : ends[at + 1]]) * (pool.expert_bytes if weighed else MIB)
                )
        return totals


def expert_pools(network: Network) -> list[ExpertPool]:
    by_size: dict[tuple[int, int], list[int]] = {}
    for index, layer in enumerate(network.by_layer(Use.ROUTED).values()):
        parts = [tensor.nbytes // network.experts for tensor in layer]
        slot_bytes = sum(
            round_up(part, READ_BLOCK) + READ_BLOCK for part in parts
        )  # as in csrc/experts/shape.h
        by_size.setdefault((sum(parts), slot_bytes), []).append(index)
    return [ExpertPool(tuple(layers), *sizes) for sizes, layers in by_size.items()]


def least_room(network: Network, has_tier_a: bool) -> tuple[int, int]:
    """The VRAM and the RAM that experts need when none is kept."""
    sizes = [pool.slot_bytes for pool in expert_pools(network)] if network.experts else [0]
    return 2 * max(sizes) * has_tier_a, _FEWEST_RAM_SLOTS * sum(sizes)


def landing_room(experts: ExpertPlan) -> int:
    """What a drive that writes VRAM needs there: enough reads to keep it busy, and at least two."""
    slot = max(pool.slot_bytes for pool in experts.pools)
    slots = max(2, min(2 * experts.active, _LANDING_BYTES // slot))
    return round_up(slots * slot + READ_BLOCK, _LANDING_ALIGNMENT)


def place_mixture(
    network: Network, room_a: int, room_b: int, has_tier_a: bool, *, lends: bool = False, drops: bool = False
) -> tuple[Placement, ExpertPlan] | None:
    """All that every token needs comes first, then experts, and last the embedding. None without room.

    With `lends`, even experts that all fit in VRAM get the means to be used from RAM. With `drops`, they
    leave for the drive, so RAM gets all the slots that it has room for.
    """
    pools = expert_pools(network)
    counts = [len(pool.layers) * network.experts for pool in pools]
    all_slots = sum(count * pool.slot_bytes for count, pool in zip(counts, pools, strict=True))
    runs = tuple(network.runs(layer[0]) for layer in network.by_layer(Use.ROUTED).values())
    shared = multiplied_matrices(network)
    shared_bytes = total_bytes(shared, PADDING_A)
    if room_a >= shared_bytes + all_slots and not lends:
        resident = tuple(pool._replace(slots_a=count) for count, pool in zip(counts, pools, strict=True))
        return place(network, room_a - all_slots, room_b), ExpertPlan(
            network.experts, network.active_experts, resident, runs=runs
        )

    transit, least_b = least_room(network, has_tier_a)
    if room_a < transit or room_b < least_b:
        return None
    if transit:
        wanted = min(
            network.experts * transit // 2, 2 * _LARGEST_WAVE, (room_a - shared_bytes) // _TRANSIT_SHARE
        )
        transit = max(transit, wanted // transit * transit)
    placement = dict(place(network, min(room_a - transit, shared_bytes), room_b - least_b))
    room_a -= transit + sum(held_bytes(placement, 0, PADDING_A).values())
    in_ram = held_bytes(placement, 1, PADDING_B)
    room_b -= sum(in_ram.get(matrix, 0) for matrix in shared)

    claimed = _share_out(pools, [_repeated(pool, runs) * network.experts for pool in pools], room_a)
    room_a -= sum(slots * pool.slot_bytes for slots, pool in zip(claimed, pools, strict=True))
    further = _share_out(pools, [*map(operator.sub, counts, claimed)], room_a)
    slots_a = [*map(operator.add, claimed, further)]
    # An expert that is promoted trades places with another, for which RAM needs a spare slot.
    wanted_b = [
        count if drops else count - kept + min(kept, network.active_experts)
        for count, kept in zip(counts, slots_a, strict=True)
    ]
    more_b = _share_out(pools, [max(0, each - _FEWEST_RAM_SLOTS) for each in wanted_b], room_b - least_b)
    filled = (
        pool._replace(slots_a=a, slots_b=b + _FEWEST_RAM_SLOTS)
        for pool, a, b in zip(pools, slots_a, more_b, strict=True)
    )
    experts = ExpertPlan(network.experts, network.active_experts, tuple(filled), transit, runs=runs)
    # The likelier half of a prediction is nearly always right. The rest pays only beside a GPU, which leaves
    # the CPU free to drive the reads, and takes no longer for several routers than for one.
    if has_tier_a:
        experts = replace(
            experts,
            predicted=network.active_experts,
            predicted_layers=_PREDICTED_LAYERS,
            guessed_bytes=_GUESSED_BYTES,
        )
    else:
        experts = replace(experts, predicted=(network.active_experts + 1) // 2)
    if network.embedding not in shared and in_ram.get(network.embedding, 0) > room_b - experts.held(1):
        rows_a = placement[network.embedding].a
        placement[network.embedding] = Split(rows_a, 0, network.embedding.rows - rows_a)
    return placement, experts


def _repeated(pool: ExpertPool, runs: Sequence[int]) -> int:
    """Its layers that run several times in a pass, whose experts have the first claim on VRAM."""
    return sum(runs[layer] > 1 for layer in pool.layers) if runs else 0


def _share_out(pools: Sequence[ExpertPool], wanted: Sequence[int], room: int) -> list[int]:
    """Each pool gets the same part of the slots that it wants. What rounding leaves goes to the next."""
    left = sum(count * pool.slot_bytes for count, pool in zip(wanted, pools, strict=True))
    slots = []
    for count, pool in zip(wanted, pools, strict=True):
        slots.append(min(count, count * max(room, 0) // max(left, 1)))
        room -= slots[-1] * pool.slot_bytes
        left -= count * pool.slot_bytes
    return slots
