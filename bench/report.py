"""The results as a Markdown table and as a plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ntx.figures import format_figure
from ntx.measure.routing import Routing
from ntx.sizes import GIB

Results = Mapping[str, Mapping[str, Any]]  # by case and step, as `bench.journal` keeps them
_PHASES = ("decode", "prefill")


def lines(results: Results) -> Iterator[str]:
    yield table(results)
    for part in (_depth_table, expert_lines, round_lines, stream_lines, _answer_lines, _rival_lines):
        if found := list(part(results)):
            yield from ("", *found)


def table(results: Results) -> str:
    lines = [
        "| Case | Decode, tok/s | llama.cpp | Ratio | Of roofline | Predicted "
        "| Prefill, tok/s | llama.cpp | Ratio | Peak VRAM, RAM (GiB) | Loading, of the drive's rate |",
        "|---" * 11 + "|",
    ]
    for name, result in results.items():
        if not (ours := result.get("ntx")):
            continue
        decode, prefill = (_comparison(result, phase) for phase in _PHASES)
        lines.append(
            f"| `{name}` | {decode} | {ours['roofline_fraction']:.0%} "
            f"| {format_figure(ours['predicted_tok_s'])} | {prefill} "
            f"| {(ours['peak_vram'] or 0) / GIB:.2f}, {ours['peak_ram'] / GIB:.2f} "
            f"| {ours['load_fraction']:.0%} |"
        )
    return "\n".join(lines)


def _depth_table(results: Results) -> Iterator[str]:
    """The prefill here is of the whole prompt, for which llama.cpp has the settings that decode best."""
    deep = {
        name: result for name, result in results.items() if len(result.get("ntx", {}).get("depths", ())) > 1
    }
    if deep:
        yield (
            "| Case | Depth | Decode | llama.cpp | Of roofline | Predicted "
            + "| Prefill | llama.cpp | Predicted |"
        )
        yield "|---" * 9 + "|"
    for name, result in deep.items():
        rival = {at["depth"]: at for at in result.get("llama_cpp", {}).get("depths", ())}
        for at in result["ntx"]["depths"]:
            decode, prefill = (
                f"{format_figure(at[key])} | {_beside(at[key], rival.get(at['depth'], {}).get(key))}"
                for key in ("decode_tok_s", "prefill_tok_s")
            )
            yield (
                f"| `{name}` | {at['depth']:,} | {decode} | {at['decode_tok_s'] / at['roofline_tok_s']:.0%} "
                f"| {_missed(at['predicted_tok_s'], at['decode_tok_s'])} | {prefill} "
                f"| {_missed(at['predicted_prefill_tok_s'], at['prefill_tok_s'])} |"
            )


def _beside(ours: float, theirs: float | None) -> str:
    return f"{format_figure(theirs)} ({ours / theirs:.2f}x)" if theirs else "not run"


def _missed(predicted: float, measured: float) -> str:
    return f"{format_figure(predicted)} ({predicted / measured - 1:+.0%})"


def _answer_lines(results: Results) -> Iterator[str]:
    for name, result in results.items():
        rival = result.get("llama_cpp", {})
        for count, speed in result.get("stream_counts", {}).get("tok_s", {}).items():
            theirs = _beside(speed, rival.get("by_count", {}).get(count))
            yield f"{name}: {count} streams give {format_figure(speed)} tok/s; llama.cpp {theirs}."
        for sampler, speed in (speeds := result.get("sampling", {}).get("tok_s", {})).items():
            share = speed / speeds["greedy"]
            yield f"{name}: {sampler} gives {format_figure(speed)} tok/s, {share:.1%} of greedy."
        for state, share in (chat := result.get("chat", {})).get("shares", {}).items():
            short, default = chat["contexts"]
            yield f"{name}: {state}, a context of {default:,} gives {share:.1%} of what {short:,} gives."
        if seconds := result.get("agent", {}).get("seconds"):
            theirs = f"{rival['seconds']:.1f} s ({rival['seconds'] / seconds:.2f}x)" if rival else "not run"
            yield f"{name}: the session takes {seconds:.1f} s; llama.cpp {theirs}."


def _rival_lines(results: Results) -> Iterator[str]:
    for name, result in results.items():
        rival = result.get("llama_cpp", {})
        for phase, flags in rival.get("flags", {}).items():
            held, excess = rival["peak_vram"][phase] / GIB, ", over the budget" * rival["over_budget"][phase]
            yield f"{name}: llama.cpp's best for {phase} is `{flags}`, in {held:.2f} GiB{excess}."
        if hit_rate := rival.get("hit_rate"):
            yield f"{name}: llama.cpp's cache had {hit_rate:.0%} of the experts."
        if "ntx" in result and (second := result.get("freetoken")):
            decode, prefill = (_beside(result["ntx"][f"{at}_tok_s"], second[f"{at}_tok_s"]) for at in _PHASES)
            yield f"{name}: FreeToken decodes {decode}, and prefills {prefill}."


def expert_lines(results: Results) -> Iterator[str]:
    for name, result in results.items():
        if found := result.get("ntx", {}).get("experts"):
            yield " ".join([f"{name}:", *Routing(**found).lines()])
            if best := result["ntx"].get("prefill_roofline_tok_s"):
                share = result["ntx"]["prefill_tok_s"] / best
                yield f"{name}: prefill is {share:.0%} of the drive's roofline."


def round_lines(results: Results) -> Iterator[str]:
    for name, result in results.items():
        for text, timed in result.get("head_round", {}).get("rounds", {}).items():
            ratio = timed["round_seconds"] / timed["plain_seconds"]
            yield f"{name}: among {text} tokens, a round of three guesses takes {ratio:.2f} plain passes."
    for timed in (result["rounds"] for result in results.values() if "rounds" in result):
        plain, wide = timed["streamed_seconds"].values()
        yield f"A streamed pass takes {plain:.3f} s, and {wide / plain:.2f}x that for 64 rows."
        for each in timed["rounds"].values():
            shape = f"{each['nodes']:.0f} nodes, {each['depth']:.0f} deep"
            yield f"A round of {shape}, takes {each['seconds'] / plain:.2f}x."


def stream_lines(results: Results) -> Iterator[str]:
    for result in (result for result in results.values() if "streams" in result):
        ours = result["streams"]
        rival = (
            f", and {ours['tok_s'] / result['llama_cpp']['tok_s']:.2f}x llama.cpp"
            if "llama_cpp" in result
            else ""
        )
        gain = f"{ours['tok_s'] / ours['alone_tok_s']:.1f}x one stream over the link"
        yield f"{ours['streams']} streams give {ours['tok_s']:.1f} tok/s: {gain}{rival}."


def compared(results: Results) -> Results:
    return {name: result for name, result in results.items() if {"ntx", "llama_cpp"} <= result.keys()}


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = compared(results)
    figure = Figure(figsize=(7, 1.2 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for offset, phase in zip((-0.2, 0.2), _PHASES, strict=True):
        ratios = {
            at + offset: _ratio(result, phase)
            for at, result in enumerate(shown.values())
            if f"{phase}_tok_s" in result["llama_cpp"]
        }
        bars = axes.barh(list(ratios), list(ratios.values()), height=0.38, label=phase)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("ntx's speed over llama.cpp's")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _ratio(result: Mapping[str, Any], phase: str) -> float:
    return float(result["ntx"][f"{phase}_tok_s"] / result["llama_cpp"][f"{phase}_tok_s"])


def _comparison(result: Mapping[str, Any], phase: str) -> str:
    ours = format_figure(result["ntx"][f"{phase}_tok_s"])
    if f"{phase}_tok_s" not in result.get("llama_cpp", {}):
        return f"{ours} | not run | "
    return f"{ours} | {format_figure(result['llama_cpp'][f'{phase}_tok_s'])} | {_ratio(result, phase):.2f}x"
