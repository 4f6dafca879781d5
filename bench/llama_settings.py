"""The flags with which llama.cpp fills a case's VRAM, for each of its ways to leave weights in RAM."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from bench.cases import Case
from ntx.blocks.network import Network
from ntx.blocks.operations import Attend
from ntx.blocks.weights import EVERY_PASS, Use
from ntx.errors import NtxError
from ntx.plan.placement import total_bytes
from ntx.sizes import MIB

NARROW, WIDE = 512, 2048  # micro-batches: the first leaves more VRAM for weights, the second prefills faster
WIDER = (4096, 8192, 16384)  # a mixture's long prompts are faster still
_KV_VALUE_BYTES = {"f16": 2, "q8_0": 34 / 32}
_CACHE_STEP = 64 * MIB
_OF_A_LAYER = (*EVERY_PASS, Use.ROUTED, Use.VECTOR)


@dataclass(frozen=True)
class Strategy:
    way: str  # "ngl", "ncffn", "ncmoe" or "cache"
    threads: int
    micro_batch: int = NARROW
    cpu_share: float = 0.0  # of the cache's misses


class Settings(NamedTuple):
    flags: list[str]
    held: int  # bytes of weights and KV cache in VRAM


def idle_logits(network: Network, micro_batch: int) -> int:
    """VRAM that its benchmarks reserve and its server does not, and that is therefore free of the budget."""
    return 4 * network.vocab_size * micro_batch


def placements(case: Case, network: Network, threads: int) -> list[Strategy]:
    """The likeliest winner comes first."""
    if not case.vram:
        return [Strategy("ngl", threads, WIDE)]
    if network.experts:
        cached = (Strategy("cache", threads, cpu_share=share) for share in (0.5, 0.0))
        return [Strategy("ncmoe", threads), *cached]
    # Whole layers on the CPU take their attention along, whose cost at depth a short trial would not show.
    return [Strategy("ncffn", threads), *([] if case.is_deep else [Strategy("ngl", threads)])]


def settings_for(case: Case, network: Network, strategy: Strategy, overhead: int) -> Settings:
    """`overhead` is the VRAM that it takes beside weights and KV cache."""
    placed = _place(case, network, strategy, case.vram - overhead if case.vram else None)
    # Unlike a mapped file, its own memory is pinned, and so crosses the link at the full rate.
    flags = ["-c", case.context, "-fa", "on", "-fit", "off", "-lm", "none" if case.vram else "auto"]
    flags += ["-ctk", case.kv_type, "-ctv", case.kv_type, "-t", strategy.threads]
    flags += ["-b", max(WIDE, strategy.micro_batch), "-ub", strategy.micro_batch]
    return Settings([*map(str, flags), *placed.flags], placed.held)


def _layer_bytes(case: Case, network: Network) -> list[int]:
    """Of each layer's weights and state."""
    program, weights, sizes = network.program, network.by_layer(*_OF_A_LAYER), []
    for index, (start, end) in enumerate(itertools.pairwise(program.layer_starts)):
        steps = (step for step in program.operations[start:end] if isinstance(step, Attend))
        shapes = (program.groups[step.group] for step in steps if not step.only_reads)
        values = sum(
            at.token_values * min(case.context, at.window + NARROW if at.window else case.context)
            for at in shapes
        )
        # A layer that runs again has no weights of its own.
        sizes.append(round(values * _KV_VALUE_BYTES[case.kv_type]) + total_bytes(weights.get(index, ())))
    return sizes


def _place(case: Case, network: Network, strategy: Strategy, room: int | None) -> Settings:
    layers = _layer_bytes(case, network)
    whole, count = network.output.nbytes + sum(layers), len(layers)
    beyond = 1 + bool(network.draft_head)  # the heads count as layers, though one for drafting is not loaded
    everything = ["-ngl", str(count + beyond)]
    if room is None:
        return Settings(["-ngl", "0"], 0) if case.device == "cpu" else Settings(everything, whole)

    # Each way leaves the first layers in RAM, or a part of each of them.
    parts = network.by_layer(Use.ROUTED if network.experts else Use.FEED_FORWARD)
    movable = [0 if strategy.way == "ngl" else total_bytes(parts.get(at, ())) for at in range(count)]
    if strategy.way == "cache":
        cache = min(room - whole + sum(movable), sum(movable)) // _CACHE_STEP * _CACHE_STEP
        if cache > 0:
            flags = ["-cmoe", "--moe-cache-mib", cache // MIB, "--moe-cache-cpu-share", strategy.cpu_share]
            return Settings([*everything, *map(str, flags)], whole - sum(movable) + cache)
    else:
        in_file = list(network.by_layer(*_OF_A_LAYER))
        # Whole layers go only once all the parts have.
        steps = [(0, moved) for moved in range(count + 1)] + [(gone + 1, count) for gone in range(count)]
        for gone, moved in steps:
            if (held := whole - sum(layers[:gone]) - sum(movable[gone:moved])) <= room:
                way = [f"-{strategy.way}", str(sum(at < moved for at in in_file))]
                return Settings(["-ngl", str(count + beyond - gone), *way * (strategy.way != "ngl")], held)
    raise NtxError(f"With {strategy.way}, llama.cpp does not fit the budget.")
