"""How fast a plan can decode: at best, and in practice."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ntx.blocks.operations import Attend, Compute, Experts, Formula, KvShape, Route
from ntx.plan.host import Contention, Rates
from ntx.plan.loans import at_depth
from ntx.plan.placement import multiplied_matrices, total_bytes
from ntx.plan.plan import Plan
from ntx.sizes import GIB, format_size

# The roofline grants a plan this much for everything but weights and the KV cache.
ROOFLINE_ALLOWANCE = 2 * GIB
# Kernels reach about this share of the memory's rate, and each on a GPU has this fixed cost.
_KERNEL_EFFICIENCY = 0.9
_KERNEL_SECONDS = 3.4e-6
_KERNELS = {Attend: 2.4, Route: 1.4, Experts: 4}  # of the operations that count for more than one
_CPU_EFFICIENCY = 0.9  # the rest goes to threads waiting for one another
_ATTENTION_EFFICIENCY = {"cuda": 0.88, "cpu": 0.75}
_LARGEST_WHOLE_HEAD = 256  # a GPU takes larger ones in slices
_IN_SLICES_EFFICIENCY, _IN_SLICES_KERNELS = 0.32, 5  # the second counts beyond those of other attention
_HAND_OVER_SECONDS = 20e-6  # for each layer whose attention the CPU shares
_SHARED_LAYER_SECONDS = 60e-6  # and for each whose weights it shares
_SHARING_EFFICIENCY = 0.92  # the CPU and the link wait for each other
_DEALING_SECONDS = 10e-6  # for a routed layer on a GPU to hand its misses to the CPU and the link
# With a drive, the host looks up each such layer's picks. Short bursts do not reach a path's steady rate.
_ROUTING_SECONDS = 25e-6
_MISS_SECONDS = 10e-6  # for each expert that is not in VRAM
_BURST_EFFICIENCY = 0.8


@dataclass(frozen=True)
class Estimate:
    seconds: dict[str, float]  # for a pass, on each path in use

    @property
    def bottleneck(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def tok_s(self) -> float:
        return 1 / self.seconds[self.bottleneck]


class StateReads(NamedTuple):
    """The bytes of state that a token reads, or writes whole."""

    resident: float  # beside the compute unit
    spilled: float
    in_slices: float = 0  # of the resident ones


def state_reads(plan: Plan, depth: int) -> StateReads:
    """`plan` is as it stands at that depth."""
    total = spilled = in_slices = 0.0
    for state, token in plan.token_state_bytes.items():
        reach, read = min(depth, state.window or depth), state.seen(depth) * token
        total += read
        in_ram = max(0, reach - plan.resident_tokens) * read / max(reach, 1)
        spilled += in_ram
        in_slices += (read - in_ram) * is_in_slices(plan, state)
    return StateReads(total - spilled + 2 * plan.network.recurrent_bytes, spilled, in_slices)


def is_in_slices(plan: Plan, state: KvShape) -> bool:
    return bool(plan.host.gpu) and state.head_size > _LARGEST_WHOLE_HEAD


def predict(
    plan: Plan, rates: Rates, single: Contention | None = None, cpu_share: float = 0, depth: int = 0
) -> Estimate:
    """After `depth` tokens.

    `single` holds the rates of the CPU's kernels on one row, where they have a part in the plan.
    """
    plan = at_depth(plan, depth)
    reads = state_reads(plan, depth)
    whole = (reads.resident - reads.in_slices) / _ATTENTION_EFFICIENCY[plan.device]
    attention = (whole + reads.in_slices / _IN_SLICES_EFFICIENCY) / rates.compute
    seconds = _weight_seconds(plan, rates, single, cpu_share, attention)
    if not reads.spilled or not rates.link:
        return Estimate(seconds)
    # Unlike weights, keys in RAM are not fetched ahead, so every path waits for them.
    if single and plan.limits.helper_threads:
        path, rate = "ram", single.cpu * _ATTENTION_EFFICIENCY["cpu"] + single.link
        waiting = reads.spilled / rate / _BURST_EFFICIENCY + len(plan.network.layers) * _HAND_OVER_SECONDS
    else:
        path, waiting = "link", reads.spilled / rates.link / _BURST_EFFICIENCY
    slowest = Estimate(seconds).bottleneck
    return Estimate({slowest if seconds[slowest] > waiting else path: seconds[slowest] + waiting})


def _weight_seconds(
    plan: Plan, rates: Rates, single: Contention | None, cpu_share: float, attention: float
) -> dict[str, float]:
    tiers = plan.pass_bytes
    seconds = _path_seconds(plan, rates, tiers["B"] + tiers["C"], tiers["C"])
    if plan.host.gpu:
        # Formats of few bits take longer to unpack than to read.
        rate = min(rates.compute * _KERNEL_EFFICIENCY, rates.kernels or math.inf)
        seconds["compute"] = sum(tiers.values()) / rate + kernel_count(plan) * _KERNEL_SECONDS
    if single and not plan.host.gpu:
        seconds["compute"] = sum(tiers.values()) / single.cpu / _CPU_EFFICIENCY
    beside_cpu = seconds["compute"] / 2 + attention + len(plan.network.layers) * _SHARED_LAYER_SECONDS
    seconds["compute"] += attention
    if single and plan.experts and "link" in seconds:
        del seconds["link"]
        seconds["ram"] = (tiers["B"] + tiers["C"]) / (single.cpu + single.link)
    elif single and cpu_share and "link" in seconds:
        in_place = cpu_share * tiers["B"]
        del seconds["link"]
        # The CPU waits while the GPU does the parts of a layer that are not shared.
        on_link = (tiers["B"] + tiers["C"] - in_place) / single.link
        seconds["ram"] = max(in_place / single.cpu + beside_cpu, on_link) / _SHARING_EFFICIENCY
    if plan.experts:
        # An expert cannot be fetched before it is chosen, so the paths mostly take turns.
        total = sum(seconds.values())
        if plan.host.gpu and tiers["C"]:
            misses = plan.experts.active * (1 - plan.experts.hit_rates["A"])
            total = seconds["compute"] + (total - seconds["compute"]) / _BURST_EFFICIENCY
            total += plan.network.routed_layers * (_ROUTING_SECONDS + misses * _MISS_SECONDS)
        elif plan.host.gpu and tiers["B"]:
            total += plan.network.routed_layers * _DEALING_SECONDS
        return {Estimate(seconds).bottleneck: total}
    return seconds


def kernel_count(plan: Plan) -> float:
    """Of a pass on a GPU. A kernel of several long steps counts for as many."""
    operations = plan.network.own(object)
    chained = sum(
        isinstance(first, Compute) and isinstance(second, Compute) and first.parts == second.parts
        for first, second in itertools.pairwise(operations)
    )
    in_slices = sum(
        is_in_slices(plan, plan.network.program.groups[at.group]) for at in plan.network.own(Attend)
    )
    mixes = (each.operands for each in plan.network.own(Compute) if each.formula == Formula.DEPTH_MIX)
    earlier_vectors = sum(run.size // operands[0].size for operands in mixes for run in operands[3:])
    launches = sum(_KERNELS.get(type(each), 1) for each in operations) - chained
    return launches + in_slices * _IN_SLICES_KERNELS + earlier_vectors


def roofline(
    plan: Plan, rates: Rates, token_bytes: Mapping[str, int] | None = None, depth: int = 0
) -> Estimate:
    """From the budgets, so that a wasteful plan does not lower its own mark.

    Where a plan needs less than the allowance and so streams less, its own bytes count instead. For a mixture
    they always do, or the `token_bytes` that were measured.
    """
    plan = at_depth(plan, depth)
    tiers, reads = token_bytes or plan.pass_bytes, state_reads(plan, depth)
    over_link, from_drive = tiers["B"] + tiers["C"], tiers["C"]
    if not plan.experts:
        weights = total_bytes(multiplied_matrices(plan.network))
        set_aside = plan.kv_bytes + ROOFLINE_ALLOWANCE
        over_link = min(over_link, weights - (plan.budgets.vram - set_aside))
        from_drive = min(from_drive, weights - (plan.budgets.vram + plan.budgets.ram - set_aside))
    over_link = max(0, over_link) + round(reads.spilled)
    seconds = _path_seconds(plan, rates, over_link, from_drive)
    seconds["compute"] += reads.resident / rates.compute
    if rates.ram and "link" in seconds:
        seconds["ram"] = min(seconds.pop("link"), over_link / rates.ram)
    return Estimate(seconds)


def prompt_roofline(plan: Plan, rates: Rates, tokens: int) -> float | None:
    """Tokens a second, if a prompt had to wait only for one reading of each weight on the drive."""
    on_drive = at_depth(plan, tokens).bytes_for(tokens)["C"]
    return tokens * rates.drive / on_drive if rates.drive and on_drive else None


def _path_seconds(plan: Plan, rates: Rates, over_link: int, from_drive: int) -> dict[str, float]:
    seconds = {"compute": sum(plan.pass_bytes.values()) / rates.compute}
    if rates.link and over_link > 0:
        seconds["link"] = over_link / rates.link
    if rates.drive and from_drive > 0:
        seconds["drive"] = from_drive / rates.drive
    return seconds


def advice(plan: Plan, bottleneck: str) -> str:
    """What would lift the bottleneck."""
    tiers = plan.pass_bytes
    if plan.experts:  # a table is never in VRAM
        tiers = {tier: size - plan.table_bytes[tier] for tier, size in plan.tier_bytes.items()}
    if bottleneck == "drive":
        return f"{format_size(tiers['C'])} more RAM would end the reading; a faster drive shortens it."
    if bottleneck in ("link", "ram") and not tiers["B"] + tiers["C"]:
        return "More VRAM or --kv-type q8_0 would keep more of the context on the GPU."
    if bottleneck in ("link", "ram"):
        faster = "a faster PCIe slot" if bottleneck == "link" else "faster RAM"
        return (
            f"{format_size(tiers['B'] + tiers['C'])} more VRAM would end the streaming; "
            f"{faster}, a shorter context or a smaller quantisation shortens it."
        )
    memory = "A card with faster memory" if plan.host.gpu else "A GPU, faster RAM"
    return f"{memory} or a smaller quantisation would raise the speed."
