"""`ntx plan` and `ntx bench`."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ntx.cli.options import JsonFlag, ModelArgument, WhatIfOption, with_power_settings, with_runtime_options
from ntx.cli.sampling import with_sampling
from ntx.decode.sampling import SamplingSettings
from ntx.errors import ModelError, UsageError
from ntx.figures import format_figure
from ntx.files import atomic_write
from ntx.plan import report
from ntx.plan.config import Config, write_config
from ntx.plan.loans import at_depth
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Plan
from ntx.plan.settings import PRICE_SETTINGS, PowerSettings, ServerSettings
from ntx.plan.what_if import Machine, parse_machine, parse_rate
from ntx.progress import note
from ntx.runtime.hardware import describe_hardware
from ntx.sizes import format_size
from ntx.store.model_name import HubName, parse_model_name, split_quant

if TYPE_CHECKING:
    from ntx.gguf.file import GgufFile
    from ntx.measure.forecast import Forecast
    from ntx.runtime.setup import Setup
    from ntx.store.outlines import Outline

PaceOption = Annotated[
    str | None,
    typer.Option("--pace-link", metavar="GB/S", help="Slow the link down, to stand for another slot."),
]
DepthOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Decode after a prompt of N tokens, instead of 512.")
]

_PLAN_PROBE_SECONDS = 0.15
_PRESET_QUANT = "q4_k_m"


def register(app: typer.Typer) -> None:
    app.command("plan")(plan)
    app.command("bench")(bench)


@with_runtime_options
def plan(
    model: ModelArgument,
    options: RuntimeOptions,
    as_json: JsonFlag = False,
    config_out: Annotated[
        Path | None,
        typer.Option("--write-config", metavar="FILE", help="Write a tier config for `ntx serve`."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to write in that config.")] = ServerSettings.host,
    port: Annotated[int, typer.Option(help="The port to write in that config.")] = ServerSettings.port,
    what_if: WhatIfOption = None,
    pace_link: PaceOption = None,
    depth: DepthOption = None,
    all_quants: Annotated[
        bool,
        typer.Option("--all-quants", help="Compare a repository's quantisations, even if one is stored."),
    ] = False,
) -> None:
    """Show where a model's weights would go, how fast it would run, and what holds it back.

    Of a model on Hugging Face it reads only the headers. Several quantisations get a row each.

    MODEL may also be a preset of `ntx synth`, such as qwen3-30b-a3b or llama-70b:q8_0.
    """
    from ntx.measure.depth import made_for_depth
    from ntx.measure.forecast import forecast

    if what_if and (config_out or pace_link):
        raise UsageError(
            "--what-if measures nothing here, so it goes with neither --write-config nor --pace-link."
        )
    machine = parse_machine(what_if) if what_if else None
    needs_file = bool(config_out or options.lossy or options.draft or options.self_spec)
    outlines = _outlines(model, needs_file=needs_file, all_quants=all_quants)
    if len(outlines) > 1:
        if pace_link:
            raise UsageError(f"--pace-link goes with one model. Name it, as in {outlines[0].name}.")
        return _compare(outlines, options, machine, depth, as_json)
    gguf = outlines[0].opened() if outlines else _open_or_imagine(model)
    download = outlines[0] if outlines else None
    if gguf.is_imagined and needs_file:
        raise UsageError(
            f"{model} is a preset, with no weights. --write-config, --draft, --self-spec and the "
            "lossy options need a model's file."
        )
    if not gguf.is_imagined:
        options = _with_modelfile(model, gguf, options, for_config=config_out is not None)
    if machine:
        return _print_plan(*_projection(gguf, options, machine, depth), download, as_json)
    server = ServerSettings(host=host, port=port)
    setup = made_for_depth(
        lambda tried: _prepare(gguf, tried, pace_link, for_server=config_out is not None, for_loading=False),
        lambda made: made.plan,
        options,
        depth,
    )
    expected = forecast(setup, _PLAN_PROBE_SECONDS, depth)
    lines = describe_plan(setup, expected)
    if config_out:
        write_config(config_out, config_of(setup, server), "\n".join(lines))
    return _print_plan(lines, setup_fields(setup) | _speed_fields(setup.plan, expected), download, as_json)


def _print_plan(
    lines: list[str], fields: dict[str, object], download: "Outline | None", as_json: bool
) -> None:
    if download:
        size = format_size(download.download_bytes)
        lines = [*lines, f"Only headers were read. `ntx pull {download.name}` downloads {size}."]
        fields = fields | {"name": download.name, "download_bytes": download.download_bytes, "files": []}
    print(json.dumps(fields) if as_json else "\n".join(lines))


def _is_preset(model: str) -> bool:
    """A file or folder of a preset's name comes first."""
    from ntx.convert.synth import presets

    name = split_quant(model)[0]
    return name.lower() in presets() and not Path(name).exists()


def _outlines(model: str, *, needs_file: bool, all_quants: bool) -> list["Outline"]:
    """Empty for a model that is at hand, or that has to be fetched whole."""
    from ntx.store.models import only_on_hub

    if all_quants:
        named = None if _is_preset(model) else parse_model_name(model)
        if not isinstance(named, HubName) or named.quant or needs_file:
            raise UsageError(
                "--all-quants takes OWNER/REPO without :QUANT, and goes with no option that needs the file."
            )
    elif _is_preset(model) or not (named := only_on_hub(model)):
        return []
    if needs_file:
        note("--write-config, --draft, --self-spec and the lossy options need the model's file.")
        return []
    from ntx.store.outlines import read_outlines

    return read_outlines(named, several=True, every_mix=all_quants)


def _compare(
    outlines: list["Outline"],
    options: RuntimeOptions,
    machine: Machine | None,
    depth: int | None,
    as_json: bool,
) -> None:
    from ntx.cli.comparison import Row, comparison_fields, comparison_lines
    from ntx.measure.comparison import AGENT_DEPTH, Comparison

    comparison, rows = Comparison(options, depth or AGENT_DEPTH, machine), []
    for each in outlines:
        repository, _, quant = each.name.rpartition(":")
        if isinstance(each.gguf, ModelError):
            rows.append(Row(quant, each.name, each.download_bytes, each.gguf))
        else:
            rows.append(Row.of(comparison, quant, each.name, each.gguf))
    if as_json:
        print(json.dumps(comparison_fields(comparison, rows)))
    else:
        last = f"Only headers were read. `ntx chat {repository}:QUANT` downloads one and runs it."
        print(*comparison_lines(comparison, rows, "QUANT"), last, sep="\n")


def _open_or_imagine(model: str) -> "GgufFile":
    from ntx.convert.synth import imagined_file
    from ntx.store.models import open_model

    name, quant = split_quant(model)
    return imagined_file(name, quant or _PRESET_QUANT) if _is_preset(model) else open_model(model)


def _with_modelfile(
    model: str, gguf: "GgufFile", options: RuntimeOptions, *, for_config: bool
) -> RuntimeOptions:
    from ntx.families.description import read_network
    from ntx.store.modelfile import Modelfile, read_modelfile

    modelfile = read_modelfile(model)
    if for_config and modelfile != Modelfile():
        note(f'The config names only the weights. To keep their manifest too, write model = "{model}".')
    return dataclasses.replace(
        options, ctx=modelfile.context(options.ctx, read_network(gguf).trained_context)
    )


def _projection(
    gguf: "GgufFile", options: RuntimeOptions, machine: Machine, depth: int | None
) -> tuple[list[str], dict[str, object]]:
    from ntx.measure.forecast import imagine

    chosen, expected = imagine(gguf, options, machine, depth)
    lines = [
        f"A projection, for {machine}.",
        *report.placement_lines(chosen, expected.sharing),
        *report.detail_lines(chosen),
        *_speed_lines("Projected", chosen, expected),
    ]
    return lines, report.plan_fields(chosen) | _speed_fields(chosen, expected) | {"projection": True}


def _speed_lines(label: str, chosen: Plan, expected: "Forecast") -> list[str]:
    prefill = format_figure(expected.prefill_tok_s)
    if chosen.network.pooling:
        return [f"{label}: texts of {expected.depth} tokens are read at about {prefill} tokens/s."]
    return [
        f"For a prompt of {expected.depth} tokens, which it should read at about {prefill} tokens/s:",
        f"{label}: {report.speed_line(at_depth(chosen, expected.depth), expected.predicted)}",
    ]


def _speed_fields(chosen: Plan, expected: "Forecast") -> dict[str, object]:
    deep = at_depth(chosen, expected.depth)
    decoding = report.speed_fields(deep, expected.predicted, expected.rates, expected.sharing)
    return decoding | {"depth": expected.depth, "predicted_prefill_tok_s": expected.prefill_tok_s}


def config_of(setup: "Setup", server: ServerSettings) -> Config:
    """Files are named whole, since the server may run as another user, with a store of its own."""
    from ntx.lossy.calibration import CalibrationFile

    options = setup.options
    if setup.draft:
        options = dataclasses.replace(options, draft=str(setup.draft.gguf.paths[0].absolute()))
    if options.self_spec or options.skip_threshold is not None:
        options = dataclasses.replace(
            options, calibration=CalibrationFile(setup.gguf, options.calibration).path
        )
    return Config(str(setup.gguf.paths[0].absolute()), options, server, tuple(describe_hardware()))


def describe_plan(setup: "Setup", expected: "Forecast") -> list[str]:
    return [
        *setup.summary(expected.sharing),
        *report.detail_lines(setup.plan),
        report.rates_line(expected.rates),
        *_speed_lines(f"Predicted{' before drafting' * setup.options.drafts}", setup.plan, expected),
    ]


@with_power_settings(PRICE_SETTINGS)
@with_runtime_options
@with_sampling
def bench(
    model: ModelArgument,
    options: RuntimeOptions,
    power: PowerSettings,
    sampling: SamplingSettings,
    prompt_tokens: Annotated[
        int | None, typer.Option("-p", "--prompt-tokens", min=1, help="Tokens to prefill: --depth, or 512.")
    ] = None,
    decode_tokens: Annotated[
        int, typer.Option("-n", "--decode-tokens", min=1, help="Tokens to decode.")
    ] = 16,
    as_json: JsonFlag = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a Perfetto timeline of reads, copies and kernels."),
    ] = None,
    pace_link: PaceOption = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Hold the decoded tokens to this JSON schema.")
    ] = None,
    depth: Annotated[
        list[int] | None,
        typer.Option(
            min=1, metavar="N", help="Decode after a prompt of N tokens, instead of 512. Repeatable."
        ),
    ] = None,
) -> None:
    """Measure prefill and decode speed against this host's roofline, and the energy of a token."""
    from ntx.families.description import read_network
    from ntx.measure.answer import TimedAnswer
    from ntx.measure.bench import DECODE_DEPTH, run_benchmark
    from ntx.store.models import open_model

    gguf, depths = open_model(model), depth or []
    read_network(gguf).require_logits()
    answer = TimedAnswer.of(gguf, sampling, schema)  # first, so that the plan counts its RAM
    setup = _prepare(gguf, options, pace_link)
    prompt_tokens = prompt_tokens or max(depths, default=DECODE_DEPTH)
    with atomic_write(trace) if trace else contextlib.nullcontext() as timeline:
        result = run_benchmark(setup, prompt_tokens, decode_tokens, timeline, power, answer, depths)
    if as_json:
        print(json.dumps({**setup_fields(setup), **dataclasses.asdict(result)}))
        return
    vram = f", VRAM {format_size(result.peak_vram)}" if result.peak_vram else ""
    print(
        report.rates_line(result.rates),
        f"Prefill: {result.prefill_tok_s:.1f} tokens/s, for {prompt_tokens} tokens",
        f"Decode: {result.decode_tok_s:.2f} tokens/s, {result.roofline_fraction:.0%} of the roofline "
        f"({result.roofline_tok_s:.2f} tokens/s, set by {report.PATH_NAMES[result.bottleneck]})",
        *(
            f"After {at.depth} tokens, read at {format_figure(at.prefill_tok_s)} tokens/s: "
            f"{format_figure(at.decode_tok_s)} tokens/s. Predicted: "
            f"{format_figure(at.predicted_prefill_tok_s)} and {format_figure(at.predicted_tok_s)}"
            for at in result.depths
            if depths
        ),
        f"Loaded in {result.load_seconds:.1f} s, at {result.load_fraction:.0%} of the drive's rate. "
        f"Peak RAM {format_size(result.peak_ram)}{vram}",
        *(result.experts.lines() if result.experts else ()),
        *result.energy.lines(power),
        sep="\n",
    )


def _prepare(
    gguf: "GgufFile",
    options: RuntimeOptions,
    pace_link: str | None,
    *,
    for_server: bool = False,
    for_loading: bool = True,
) -> "Setup":
    from ntx.runtime.setup import prepare

    rate = pace_link and parse_rate(pace_link) * 1e9
    sequences = ServerSettings.parallel if for_server else 1
    setup = prepare(
        gguf,
        options,
        for_server=for_server,
        sequences=sequences,
        for_loading=for_loading,
    )
    return setup.with_paced_link(rate) if rate else setup


def setup_fields(setup: "Setup") -> dict[str, object]:
    return {**report.plan_fields(setup.plan), "source": setup.source.native.name}
