"""llama.cpp through `llama-bench`, for the cases whose only choice is how many layers go to the GPU."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.cases import CONTEXT, PREFILL_TOKENS, Case
from bench.llama_search import Search
from bench.llama_settings import idle_logits
from bench.process import run_watched
from ntx.blocks.network import Network
from ntx.blocks.weights import Use
from ntx.errors import NtxError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.measure.bench import DECODE_DEPTH
from ntx.plan.placement import total_bytes
from ntx.runtime.host import default_threads
from ntx.sizes import MIB

# First guesses of what it holds beside weights and KV cache. The measured peak has the last word.
_OVERHEADS = {"decode": 750 * MIB, "prefill": 900 * MIB}
_Trials = list[dict[str, Any]]


def needs_search(case: Case) -> bool:
    """`llama-bench` has neither `-ncffn` nor the expert cache, and reserves no context beyond its test."""
    return case.is_deep or case.context > CONTEXT or (case.vram is not None and case.ram is None)


def measure_llama_cpp(
    programs: Path, case: Case, model: Path, known_layers: Mapping[str, int]
) -> dict[str, Any]:
    """Decode and prefill each get the settings that suit them, which no single server could.

    A mixture's `layers` are those whose experts are on the GPU, beside all else.

    `known_layers` are those that an earlier case found to fit this budget, for each phase.
    """
    if needs_search(case):
        return Search(programs, case, model).speed()
    network, threads = read_network(GgufFile.open(model)), case.threads or default_threads()
    on_cpu = case.device == "cpu"
    command: list[object] = [programs / "llama-bench", "-m", model, "-o", "jsonl", "-b", PREFILL_TOKENS]
    command += ["-r", 1 if case.vram or on_cpu else 3, *(["--no-warmup"] if case.ram or on_cpu else [])]
    if case.ram:
        command += ["--repack", 0]  # a repacked copy cannot be paged out
    batches = [PREFILL_TOKENS] if case.vram else [512] if on_cpu else [512, PREFILL_TOKENS]
    phases: dict[str, list[object]] = {
        "decode": [
            "-fa",
            "on,off" if on_cpu and not case.ram else "on",
            "-p",
            0,
            "-n",
            case.decode_tokens,
            "-d",
            DECODE_DEPTH,
            "-t",
            threads,
        ],
        "prefill": ["-fa", "on", "-p", PREFILL_TOKENS, "-n", 0, "-t", threads, "-ub", _listed(batches)],
    }
    results: dict[str, Any] = {"layers": {}, "peak_vram": {}, "trials": {}}
    for phase, arguments in phases.items():
        trials, layers, peak = _with_most_layers(
            [*command, *arguments], case, network, phase, known_layers.get(phase)
        )
        results[f"{phase}_tok_s"] = max(trial["avg_ts"] for trial in trials)
        results["version"] = f"{trials[0]['build_number']} ({trials[0]['build_commit']})"
        results["layers"][phase], results["peak_vram"][phase] = layers, peak
        keys = ("avg_ts", "n_prompt", "n_threads", "n_ubatch", "flash_attn", "load_mode")
        results["trials"][phase] = [{key: trial.get(key) for key in keys} for trial in trials]
    return results


def measure_sequences(
    programs: Path, case: Case, model: Path, known_layers: Mapping[str, int]
) -> dict[str, Any]:
    """The streams of `bench.streams`. Its search has no use for `known_layers`."""
    return Search(programs, case, model).streams()


def _with_most_layers(
    command: Sequence[object], case: Case, network: Network, phase: str, layers: int | None
) -> tuple[_Trials, int, int]:
    """The trials, the layers on the GPU, and the peak VRAM."""
    if not case.vram:
        layers = 0 if case.device == "cpu" else len(network.layers) + 1
        trials, peak = _run(command, layers, case, network)
        return trials, layers, peak
    if layers is not None:
        trials, peak = _run(command, layers, case, network)
        return trials, layers, peak

    # llama-bench sizes its KV cache to the test, so the rest of the case's context is added to its peak.
    tokens = DECODE_DEPTH + case.decode_tokens if phase == "decode" else PREFILL_TOKENS
    overhead = _OVERHEADS[phase]
    tried: dict[int, tuple[_Trials, int, int]] = {}
    while (layers := _fitting(network, case, overhead)) not in tried:
        trials, peak = _run(command, layers, case, network)
        overhead = peak - _held(network, layers, tokens)
        tried[layers] = trials, layers, _held(network, layers, CONTEXT) + overhead
    return tried[max(layers for layers, (_, _, peak) in tried.items() if peak <= case.vram)]


def _fitting(network: Network, case: Case, overhead: int) -> int:
    counts = range(1, len(network.layers) + 2)
    fitting = [layers for layers in counts if _held(network, layers, CONTEXT) + overhead <= (case.vram or 0)]
    if not fitting:
        raise NtxError("Not one of llama.cpp's layers fits the budget.")
    return fitting[-1]


def _run(command: Sequence[object], layers: int, case: Case, network: Network) -> tuple[_Trials, int]:
    count = len(network.layers)
    placing = (
        ["-ngl", count + 1, "-ncmoe", max(0, count - layers)]
        if network.experts and case.vram
        else ["-ngl", layers]
    )
    outcome = run_watched([*command, *placing], network.paths[0], case.ram)
    trials = [json.loads(line) for line in outcome.stdout.splitlines() if line.startswith("{")]
    widest = max(trial["n_ubatch"] for trial in trials)
    return trials, outcome.peak_vram - (idle_logits(network, widest) if case.vram else 0)


def _held(network: Network, layers: int, context: int) -> int:
    """llama.cpp counts the head as a layer, and offloads from the end."""
    kv = 4 * max(state.kv_heads * state.head_size for state in network.states) * context
    whole = [kv + total_bytes(tensors) for tensors in network.by_layer(*Use).values()]
    if not network.experts:
        return network.output.nbytes + sum(whole[len(whole) - (layers - 1) :])
    on_cpu = (at for index, at in network.by_layer(Use.ROUTED).items() if index < len(whole) - layers)
    return network.output.nbytes + sum(whole) - sum(map(total_bytes, on_cpu))


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
