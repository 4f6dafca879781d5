import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench import agent, freetoken, report
from bench.cases import CASES, Case, model_file
from bench.journal import LOADS, Journal, tell
from bench.llama_cpp import measure_llama_cpp, needs_search
from bench.llama_search import Search, Trial
from bench.process import run_watched, time_limit
from ntx.errors import NtxError

_Steps = dict[str, Callable[[], dict[str, Any]]]


def _flags(values: dict[str, object]) -> list[object]:
    return [word for flag, value in values.items() if value is not None for word in (flag, value)]


def _runtime_flags(case: Case) -> list[object]:
    flags = _flags(
        {
            "--device": case.device,
            "--ctx": case.context,
            "--vram": case.vram,
            "--ram": case.ram or case.own_ram,
            "--cpu-share": case.cpu_share,
            "--threads": case.threads,
            "--kv-type": case.kv_type,
        }
    )
    return [*flags, "--no-mtp"]


def _figures(case: Case, model: Path, module: str, *arguments: object) -> dict[str, Any]:
    variables = {"NTX_CUDA_BASELINE": "1"} if case.geforce else {}
    outcome = run_watched([sys.executable, "-m", module, *arguments], model, case.ram, variables)
    return {**json.loads(outcome.stdout), "peak_vram": outcome.peak_vram}


def measure_ntx(case: Case, model: Path) -> dict[str, Any]:
    flags = _flags({"-p": case.prefill_tokens, "-n": case.decode_tokens, "--pace-link": case.link})
    flags += [word for depth in case.depths for word in ("--depth", depth)]
    return _figures(case, model, "ntx", "bench", model, "--json", *_runtime_flags(case), *flags)


def measure_rounds(case: Case, model: Path, draft_preset: str) -> dict[str, Any]:
    with model_file(draft_preset, case.quant, model.parent) as draft:
        return _figures(case, model, "bench.rounds", model, draft, "--vram", case.vram)


def measure_streams(case: Case, model: Path) -> dict[str, Any]:
    return _figures(case, model, "bench.streams", model, "--vram", case.vram, "--streams", case.streams)


def known_layers(case: Case, results: report.Results) -> dict[str, int]:
    """Those of llama.cpp that were found to fit the same VRAM in another case."""
    alike = (
        other
        for other in CASES
        if (other.model, other.quant, other.vram) == (case.model, case.quant, case.vram)
    )
    found = (results.get(other.name, {}).get("llama_cpp", {}).get("layers") for other in alike)
    return next(filter(None, found), {})


def _file_of(case: Case) -> tuple[object, ...]:
    return case.model, case.quant, case.skew, case.layers


def _earlier_trials(case: Case, results: report.Results) -> list[Trial]:
    def load_of(each: Case) -> tuple[object, ...]:
        return *_file_of(each), each.vram, each.context, each.prefill_tokens, each.kv_type, each.most_streams

    alike = (other for other in CASES if load_of(other) == load_of(case))
    return [trial for other in alike for trial in results.get(other.name, {}).get(LOADS, ())]


def _ntx_steps(case: Case, model: Path) -> _Steps:
    def answers() -> dict[str, Any]:
        return _figures(case, model, "bench.answers", model, json.dumps(asdict(case)))

    if draft := case.draft:
        return {"rounds": lambda: measure_rounds(case, model, draft)}
    if case.streams:
        return {"streams": lambda: measure_streams(case, model)}
    server = [sys.executable, "-m", "ntx", "serve", model, *_runtime_flags(case)]
    steps: dict[str, _Steps] = {
        "speed": {"ntx": lambda: measure_ntx(case, model)},
        "streams": {"stream_counts": answers},
        "sampling": {"sampling": answers},
        "chat": {"chat": answers},
        "head": {"head_round": lambda: _figures(case, model, "bench.head_round", model)},
        "agent": {"agent": lambda: agent.measure(case, model, server)},
    }
    return steps[case.work]


def _measure_rival(programs: Path, case: Case, model: Path, journal: Journal) -> dict[str, Any]:
    earlier = _earlier_trials(case, journal.results)
    others = (other.name for other in CASES if _file_of(other) == _file_of(case) and other.work == "speed")
    elsewhere = [journal.results.get(name, {}).get(LOADS, ()) for name in others]
    search = Search(
        programs, case, model, earlier, lambda load: journal.note_load(case.name, load), elsewhere
    )
    if case.streams or case.work == "streams":
        return search.streams()
    if case.work == "agent":
        return search.agent()
    if needs_search(case):
        return search.speed()
    return measure_llama_cpp(programs, case, model, known_layers(case, journal.results))


def _run_case(case: Case, model: Path, journal: Journal, options: argparse.Namespace) -> None:
    steps = {} if options.only == "llama.cpp" else _ntx_steps(case, model)
    # A ratio is of one run, unless --only asks for it to be put together.
    journal.forget(case.name, ["model", *steps, *([] if options.only == "ntx" else ["llama_cpp", LOADS])])
    journal.forget(case.name, [] if options.only else ["freetoken"])
    if options.llama_cpp and case.compared and options.only != "ntx":
        steps["llama_cpp"] = lambda: _measure_rival(options.llama_cpp, case, model, journal)
    if options.freetoken and freetoken.takes(case) and not options.only:
        steps["freetoken"] = lambda: freetoken.measure(options.freetoken, case, model)
    for name, measure in steps.items():
        journal.step(case.name, name, measure)


def _run_model(cases: Sequence[Case], journal: Journal, options: argparse.Namespace) -> None:
    first, started = cases[0], time.monotonic()
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(
                model_file(first.model, first.quant, options.models, first.skew, first.layers)
            )
        except NtxError as error:
            for case in cases:
                journal.fail(case.name, "model", error)
            return
        tell(f"{path.name}: {time.monotonic() - started:.1f} s")
        for case in cases:
            tell(f"Case {case.name}")
            _run_case(case, path, journal, options)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time ntx beside llama.cpp.")
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names)
    )
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="DIR", help="where its programs are; without it, ntx alone"
    )
    parser.add_argument(
        "--models", type=Path, required=True, metavar="DIR", help="room for 55 GB, on the drive to test"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets speed.png and results.json, whose other cases stay",
    )
    parser.add_argument("--freetoken", type=Path, metavar="FT", help="FreeToken's program, as a second peer")
    parser.add_argument(
        "--only", choices=("ntx", "llama.cpp"), help="run one side, and keep the other's results"
    )
    parser.add_argument(
        "--trials", type=int, metavar="N", help="most loads in a case's search of llama.cpp's settings"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="give up on a program after this long"
    )
    options = parser.parse_args(arguments)
    if options.only == "llama.cpp" and not options.llama_cpp:
        parser.error("--only llama.cpp needs --llama-cpp")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    for folder in (options.models, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    journal, named = Journal(options.out / "results.json"), {case.name: case for case in CASES}
    by_model: dict[object, list[Case]] = {}
    for case in (named[name] for name in dict.fromkeys(options.cases)):
        if case.compared or options.only != "llama.cpp":
            limited = case if options.trials is None else replace(case, trials=options.trials)
            by_model.setdefault(_file_of(case), []).append(limited)
    with time_limit(options.timeout):
        for cases in by_model.values():
            _run_model(cases, journal, options)
    print(*report.lines(journal.results), sep="\n")
    if report.compared(journal.results):
        try:
            report.plot(journal.results, options.out / "speed.png")
        except ModuleNotFoundError:
            tell("speed.png needs matplotlib, which the extra `bench` installs.")
    if journal.failures:
        raise NtxError(f"These failed: {', '.join(journal.failures)}.")


if __name__ == "__main__":
    try:
        main()
    except NtxError as error:
        sys.exit(f"bench: {error}")
