import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from bench import report
from bench.cases import CASES, Case, model_file
from bench.llama_cpp import measure_llama_cpp, measure_sequences
from bench.process import run_watched
from ntx.errors import NtxError


def measure_ntx(case: Case, model: Path) -> dict[str, Any]:
    command: list[object] = [sys.executable, "-m", "ntx", "bench", model, "--json"]
    flags = {
        "--device": case.device,
        "--ctx": case.context,
        "-p": case.prefill_tokens,
        "-n": case.decode_tokens,
        "--vram": case.vram,
        "--ram": case.ram,
        "--cpu-share": case.cpu_share,
        "--threads": case.threads,
        "--pace-link": case.link,
        "--kv-type": case.kv_type,
    }
    command += [word for flag, value in flags.items() if value is not None for word in (flag, value)]
    outcome = run_watched(command, model, case.ram)
    return {**json.loads(outcome.stdout), "peak_vram": outcome.peak_vram}


def measure_rounds(case: Case, model: Path, draft_preset: str) -> dict[str, Any]:
    with model_file(draft_preset, case.quant, model.parent) as draft:
        outcome = run_watched(
            [sys.executable, "-m", "bench.rounds", model, draft, "--vram", case.vram], model, None
        )
    return {**json.loads(outcome.stdout), "peak_vram": outcome.peak_vram}


def measure_streams(case: Case, model: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.streams", model, "--vram", case.vram, "--streams", case.streams]
    outcome = run_watched(command, model, None)
    return {**json.loads(outcome.stdout), "peak_vram": outcome.peak_vram}


def known_layers(case: Case, results: report.Results) -> dict[str, int]:
    """Those of llama.cpp that were found to fit the same VRAM in another case."""
    alike = (
        other
        for other in CASES
        if (other.model, other.quant, other.vram) == (case.model, case.quant, case.vram)
    )
    found = (results.get(other.name, {}).get("llama_cpp", {}).get("layers") for other in alike)
    return next(filter(None, found), {})


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time ntx beside llama.cpp.")
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names)
    )
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="DIR", help="where llama-bench is; without it, ntx alone"
    )
    parser.add_argument(
        "--models", type=Path, required=True, metavar="DIR", help="room for 44 GB, on the drive to test"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets speed.png and results.json, whose other cases stay",
    )
    options = parser.parse_args()
    for folder in (options.models, options.out):
        folder.mkdir(parents=True, exist_ok=True)

    stored = options.out / "results.json"
    results: dict[str, dict[str, Any]] = json.loads(stored.read_text()) if stored.exists() else {}

    def keep(case: Case, program: str, figures: dict[str, Any]) -> None:
        results.setdefault(case.name, {})[program] = figures
        stored.write_text(json.dumps(results, indent=1))

    chosen = (case for case in CASES if case.name in options.cases)
    for (model, quant), cases in itertools.groupby(chosen, lambda case: (case.model, case.quant)):
        with model_file(model, quant, options.models) as path:
            for case in cases:
                print(f"Case {case.name}", file=sys.stderr, flush=True)
                results.pop(case.name, None)
                if case.draft:
                    keep(case, "rounds", measure_rounds(case, path, case.draft))
                elif case.streams:
                    keep(case, "streams", measure_streams(case, path))
                else:
                    keep(case, "ntx", measure_ntx(case, path))
                if options.llama_cpp and case.compared:
                    layers = known_layers(case, results)
                    measure = measure_sequences if case.streams else measure_llama_cpp
                    keep(case, "llama_cpp", measure(options.llama_cpp, case, path, layers))
    print(
        report.table(results),
        *report.expert_lines(results),
        *report.round_lines(results),
        *report.stream_lines(results),
        sep="\n",
    )
    if report.compared(results):
        report.plot(results, options.out / "speed.png")


if __name__ == "__main__":
    try:
        main()
    except NtxError as error:
        sys.exit(f"bench: {error}")
