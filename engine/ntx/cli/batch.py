"""`ntx batch`: a file of requests, for the least time and energy."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ntx.cli.lossy_log import lossy_stderr
from ntx.cli.options import JsonFlag, ModelArgument, with_power_settings, with_runtime_options
from ntx.cli.sampling import with_sampling_defaults
from ntx.errors import UsageError
from ntx.library.opened import OpenedModel
from ntx.plan.lineup import public_name
from ntx.plan.options import RuntimeOptions
from ntx.plan.settings import MAX_PARALLEL, MAX_QUEUE, POWER_SETTINGS, PowerSettings, ServerSettings

if TYPE_CHECKING:
    from ntx.power.energy import EnergyReport
    from ntx.serve.batch.lines import Line
    from ntx.serve.batch.progress import Tally
    from ntx.serve.batch.results import Results
    from ntx.serve.batch.sizing import Size


def register(app: typer.Typer) -> None:
    app.command()(batch)


@lossy_stderr(waits=True)
@with_power_settings(POWER_SETTINGS)
@with_runtime_options
@with_sampling_defaults
def batch(
    model: ModelArgument,
    requests: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="Requests, as for OpenAI's Batch API.")
    ],
    output: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Results. Those it holds are kept.")],
    options: RuntimeOptions,
    power: PowerSettings,
    parallel: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_PARALLEL, metavar="N", help="Answers at once. Default: what is fastest."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a file of requests, many in each pass. Run it again to resume."""
    from ntx.lossy.calibration import fingerprint
    from ntx.power.energy import EnergyReport
    from ntx.serve.batch.lines import BadLine, Line, read_lines
    from ntx.serve.batch.progress import Tally
    from ntx.serve.batch.results import Results
    from ntx.serve.service import log

    name, lines = public_name(model), read_lines(requests)
    good, bad = [at for at in lines if isinstance(at, Line)], [at for at in lines if isinstance(at, BadLine)]
    for line in bad:
        log(f"Line {line.number}: {line.message}")
    if not good:
        raise UsageError(f"{requests} holds no request. Give a file with one JSON request on each line.")
    digests: dict[str, str | None] = {line.custom_id: None for line in bad if line.custom_id}
    digests |= {line.custom_id: line.digest(name) for line in good}

    opened = OpenedModel.open(model, options)
    with Results(output, digests, fingerprint(opened.gguf)[:16]) as results:
        for line in bad:
            if line.custom_id:
                results.add_error(line.custom_id, line.number, line.message)
        # Sorted, prompts that begin alike are neighbours, and find their beginning in the KV cache.
        left = sorted((at for at in good if at.custom_id not in results.answered), key=lambda at: at.prompt)
        tally = Tally(len(left), len(results.answered))
        size, energy = None, EnergyReport({})
        if left:
            size = _choose_size(opened, left, tally, parallel)
            resumed = f" {tally.earlier} were answered before." if tally.earlier else ""
            log(f"Answering {len(left)} request{'s' * (len(left) != 1)}, {size.streams} at once.{resumed}")
            energy = _answer(name, opened, size, power, left, results, tally)

    figures = {"answered": tally.earlier + tally.answered, "failed": tally.failed + len(bad)}
    if as_json:
        work = {"answered_before": tally.earlier, "tokens": tally.tokens, "seconds": tally.seconds}
        sizes = {"streams": size and size.streams, "kv_tokens": size and size.kv_tokens}
        print(json.dumps(figures | work | sizes | {"energy": dataclasses.asdict(energy)}))
    else:
        print(f"{figures['answered']} answered, {figures['failed']} failed. The results are in {output}")
        if tally.tokens:
            speed = (
                f"{tally.tokens} tokens in {tally.seconds:.0f} s: {tally.tokens / tally.seconds:.1f} tokens/s"
            )
            print(speed, *energy.lines(power), sep="\n")
    if not figures["answered"]:
        raise UsageError(f"No request in {requests} could be answered, for the reasons above.")


def _choose_size(opened: OpenedModel, lines: list["Line"], tally: "Tally", parallel: int | None) -> "Size":
    from ntx.serve.batch.sizing import USUAL_ANSWER_TOKENS, own_prompt_tokens, size_batch

    context, encode = opened.longest_context, opened.prompts.tokenizer.encode
    answer = statistics.mean(min(at.max_tokens or context, context, USUAL_ANSWER_TOKENS) for at in lines)
    prompt = own_prompt_tokens([at.prompt for at in lines], lambda text: len(encode(text)), context)
    answers = sum(min(at.answers, MAX_PARALLEL) for at in lines)
    tally.expected_tokens = answer * answers / len(lines)
    most = min(answers, parallel or MAX_PARALLEL)
    return size_batch(opened.gguf, opened.options, round(prompt + answer), most, fixed=parallel is not None)


def _answer(
    name: str,
    opened: OpenedModel,
    size: "Size",
    power: PowerSettings,
    lines: list["Line"],
    results: "Results",
    tally: "Tally",
) -> "EnergyReport":
    import asyncio

    from ntx.serve.batch.job import BatchJob
    from ntx.serve.keeper import Keeper
    from ntx.serve.recipe import Recipe
    from ntx.serve.room import Room
    from ntx.serve.service import ServedModel, Service

    settings = ServerSettings(parallel=size.streams, max_queue=MAX_QUEUE)
    sized = dataclasses.replace(opened, options=dataclasses.replace(opened.options, kv_tokens=size.kv_tokens))
    service = Service([ServedModel.of(name, Recipe(sized, size.streams))], settings, power)
    keeper = Keeper(service, Room(service))
    keeper.load(name)
    asyncio.run(BatchJob(service, keeper, results, tally).run(lines, size.streams))
    return service.monitor.energy
