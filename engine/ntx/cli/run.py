"""`ntx run`: one prompt, one answer."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ntx.cli.loading import OpenedModel
from ntx.cli.options import JsonFlag, ModelArgument, with_runtime_options
from ntx.cli.sampling import SystemOption, with_answer_settings
from ntx.decode.request import AnswerSettings, Request
from ntx.errors import UsageError
from ntx.files import read_open_text, read_text
from ntx.plan.options import RuntimeOptions
from ntx.sizes import MIB

MAX_PROMPT_FILE_BYTES = 32 * MIB

_REPORTED = (
    "text",
    "tokens",
    "finish_reason",
    "prompt_tokens",
    "passes",
    "tokens_per_pass",
    "drafted_tokens",
    "accepted_tokens",
    "prefill_tok_s",
    "decode_tok_s",
)


def register(app: typer.Typer) -> None:
    app.command()(run)


@with_runtime_options
@with_answer_settings
def run(
    model: ModelArgument,
    options: RuntimeOptions,
    settings: AnswerSettings,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", metavar="TEXT", help="The prompt.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("-f", "--file", metavar="FILE", help="Read the prompt from a file; - is stdin."),
    ] = None,
    system: SystemOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt."""
    from ntx.cli.answers import generate_answer

    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw skips. Give only one of them.")
    text = _read_prompt(prompt, file)
    opened = OpenedModel.open(model, options)
    if raw:
        tokens = opened.prompts.raw(text, opened.longest_context)
    else:
        messages = [] if system is None else [{"role": "system", "content": system}]
        tokens = opened.prompts.chat([*messages, {"role": "user", "content": text}], opened.longest_context)
    request = Request(tokens, settings)
    request.check(opened.longest_context, opened.prompts.tokenizer.vocab_size)

    with opened.load() as runner:
        answer = generate_answer(opened.scheduler(runner), request, show=not as_json)
        placement = {"tier_bytes": dict(runner.tier_bytes), "source": runner.source, "device": runner.device}
    if as_json:
        print(json.dumps({name: getattr(answer, name) for name in _REPORTED} | placement))
    print(answer.summary(), file=sys.stderr)


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is None:
        return prompt
    if prompt is not None or file is None:
        raise UsageError(
            "Give the prompt with either -p TEXT or --file FILE. For a conversation, use `ntx chat`."
        )
    if str(file) == "-":
        return read_open_text(sys.stdin.buffer, "The input", limit=MAX_PROMPT_FILE_BYTES)
    return read_text(file, limit=MAX_PROMPT_FILE_BYTES)
