"""FreeToken, a second peer for mixtures, through its server. `python -m bench --freetoken FT` runs it."""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from bench.cases import Case
from bench.process import run_watched
from bench.server import completion, require_whole_answer, serving
from ntx.convert.synth import presets
from ntx.errors import NtxError
from ntx.gguf.file import GgufFile
from ntx.library.options import DEFAULT_TEMPERATURE
from ntx.runtime.host import default_threads
from ntx.sizes import MIB
from ntx.text.tokenizer import Tokenizer

_NAME = "timed"
_WARMING_TOKENS = 8
_CHUNK = 8192
_FIRST_OVERHEAD, _CLOSE_FIT = 2200 * MIB, 128 * MIB  # of VRAM: beside its cache, and unused
_SPARE_CPUS = 3  # with fewer, its workers sleep between layers instead of spinning


def takes(case: Case) -> bool:
    """It keeps every expert in RAM."""
    is_mixture = case.model in presets() and presets()[case.model][1].sizes.experts > 0
    return is_mixture and case.compared and case.work == "speed" and not (case.ram or case.geforce)


def measure(program: Path, case: Case, model: Path) -> dict[str, Any]:
    """The best decode and the best prefill of its loads. Each load's peak VRAM sizes the next one's cache."""
    if not case.vram:
        return _best([_load(program, case, model, ["--moe-strategy", "fused"])])
    vram, loads = case.vram, list[dict[str, Any]]()
    threads = max(1, min(case.threads or default_threads(), len(os.sched_getaffinity(0)) - _SPARE_CPUS))
    # Without these rates, `hybrid` does not balance the CPU against the link.
    run_watched([program, "bench", "bw", "--model", model, "--cpu-threads", threads], model, None)

    def load(strategy: str) -> None:
        overhead = loads[-1]["peak_vram"] - loads[-1]["cache"] if loads else _FIRST_OVERHEAD
        cache = vram - overhead - _CLOSE_FIT // 2
        flags = ["--moe-strategy", strategy, "--moe-cache-mem", f"{cache // MIB}MiB"]
        flags += ["--moe-cpu-threads", str(threads), "--embed-weights", "host", "--moe-prefill-hit-d2d"]
        loads.append(_load(program, case, model, flags) | {"strategy": strategy, "cache": cache})

    for strategy in ("offload", "hybrid"):
        load(strategy)
    fastest = max(loads, key=lambda each: each["decode_tok_s"])
    if not 0 <= vram - fastest["peak_vram"] <= _CLOSE_FIT:
        load(fastest["strategy"])
    # As for llama.cpp, a last load that exceeds the budget counts all the same.
    return _best([each for each in loads if each["peak_vram"] <= vram] + loads[-1:]) | {"loads": loads}


def _best(loads: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: max(load[key] for load in loads) for key in ("decode_tok_s", "prefill_tok_s")}


def _load(program: Path, case: Case, model: Path, flags: list[str]) -> dict[str, Any]:
    server: list[object] = [program, "serve", "--model", model, "--served-model-name", _NAME, *flags]
    server += ["--max-seq-len-override", case.context, "--num-tokens", case.context]
    server += ["--max-running-requests", 1, "--max-prefill-length", min(_CHUNK, case.context)]
    sizes = (case.prefill_tokens, case.depths[-1], case.decode_tokens)
    outcome = run_watched(
        [sys.executable, "-m", "bench.freetoken", model, *sizes, "--", *server], model, None
    )
    if "no `ft bench bw` row" in outcome.log:  # which exits with 0 even if it fails
        raise NtxError("FreeToken has no measured rates, so it would not run at its best.")
    return {**json.loads(outcome.stdout), "flags": " ".join(flags), "peak_vram": outcome.peak_vram}


def _speeds(port: int, prompt: str, tokens: int) -> tuple[float, float]:
    """Of the prompt, and of the tokens after the first."""
    body = {"model": _NAME, "prompt": prompt, "max_tokens": tokens, "temperature": DEFAULT_TEMPERATURE}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    started, events = time.perf_counter(), []
    with completion(port, body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                events.append((time.perf_counter(), json.loads(line.removeprefix(b"data: "))))
    (first, _), (last, ending) = events[0], events[-1]
    if not ending.get("usage"):
        sys.exit(f"bench: the answer ended with {ending}")
    require_whole_answer(ending["usage"], tokens)
    return ending["usage"]["prompt_tokens"] / (first - started), (tokens - 1) / (last - first)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.freetoken", description="Time a server on text.")
    parser.add_argument("model", type=Path)
    for size in ("prefill", "depth", "answer"):
        parser.add_argument(size, type=int)
    parser.add_argument("server", nargs="+", help="the command that starts it, after --")
    arguments = parser.parse_args()
    tokenizer, chance = Tokenizer.from_gguf(GgufFile.open(arguments.model)), random.Random(0)

    def new_prompt(length: int) -> str:
        """It takes no token ids, and random ones do not come back from their text as they were."""
        text = tokenizer.decode(chance.choices(range(tokenizer.vocab_size), k=2 * length))
        return tokenizer.decode(tokenizer.encode(text)[:length])

    with serving(arguments.server) as port:
        # It compiles kernels when it first needs them.
        for length in (arguments.prefill, min(arguments.depth, arguments.prefill)):
            _speeds(port, new_prompt(length), _WARMING_TOKENS)
        prefill, _ = _speeds(port, new_prompt(arguments.prefill), 2)
        _, decode = _speeds(port, new_prompt(arguments.depth), 1 + arguments.answer)
    print(json.dumps({"prefill_tok_s": prefill, "decode_tok_s": decode}))


if __name__ == "__main__":
    main()
