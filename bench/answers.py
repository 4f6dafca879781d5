"""Several kinds of answer from a model, as a server plans it. `python -m bench` runs it."""

import argparse
import contextlib
import itertools
import json
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.cases import Case
from bench.streams import STREAM_TOKENS, time_streams
from ntx.decode.scheduler import Scheduler
from ntx.library.opened import OpenedModel, set_up
from ntx.measure.answer import USUAL_SAMPLING, TimedAnswer
from ntx.measure.memory import peak_ram
from ntx.plan.options import RuntimeOptions
from ntx.plan.settings import ServerSettings
from ntx.runtime.runner import Runner
from ntx.runtime.sharing import choose_sharing
from ntx.text.tokenizer import Tokenizer

_ROUNDS, _CHAT_ROUNDS, _TURN_TOKENS = 3, 9, 8
_BUSY_REQUESTS, _BUSY_TOKENS = 6, 8000
_FIELDS = {
    "kind": {"enum": ["read", "edit", "search"]},
    "line": {"type": "integer", "minimum": 1, "maximum": 999},
}
# A random model never ends a string, so the first schema times a string's masks and the second all others.
_SCHEMAS = {"schema": _FIELDS | {"text": {"type": "string"}}, "schema_of_short_fields": _FIELDS}


class _Timer:
    def __init__(self, scheduler: Scheduler, case: Case, vocab_size: int) -> None:
        self.scheduler, self._case = scheduler, case
        self._vocabulary, self._random = range(vocab_size), random.Random(0)

    def seconds(self, answer: TimedAnswer, length: int, count: int) -> list[float]:
        prompt = self._random.choices(self._vocabulary, k=length)
        return list(answer.seconds(self.scheduler, prompt, count))

    def token_seconds(self, answer: TimedAnswer) -> float:
        return statistics.mean(self.seconds(answer, self._case.depths[0], 1 + self._case.decode_tokens)[1:])

    def turns(self) -> Iterator[float]:
        """The seconds of an answer's tokens, some at a time. The first of each turn wakes the threads."""
        prompt = self._random.choices(self._vocabulary, k=self._case.depths[0])
        seconds = TimedAnswer().seconds(self.scheduler, prompt, self._case.decode_tokens)
        while turn := list(itertools.islice(seconds, _TURN_TOKENS)):
            yield sum(turn[1:])

    def tok_s(self, answers: dict[str, TimedAnswer]) -> dict[str, float]:
        """The median of some rounds, in which the answers take turns so that a drift meets them all."""
        rounds = [[*map(self.token_seconds, answers.values())] for _ in range(_ROUNDS)]
        return {name: 1 / statistics.median(each[at] for each in rounds) for at, name in enumerate(answers)}


def _samplers(tokenizer: Tokenizer) -> dict[str, TimedAnswer]:
    answers = {
        "greedy": TimedAnswer(replace(USUAL_SAMPLING, temperature=0)),
        "default": TimedAnswer(),
        "presence_penalty": TimedAnswer(replace(USUAL_SAMPLING, presence_penalty=1.5)),
    }
    for name, fields in _SCHEMAS.items():
        schema = {
            "type": "object",
            "properties": fields,
            "required": [*fields],
            "additionalProperties": False,
        }
        answers[name] = TimedAnswer.within(schema, name, tokenizer, USUAL_SAMPLING)
    return answers


def _chats(short: _Timer, default: _Timer) -> dict[str, float]:
    """What the default context keeps of the speed. The two take short turns, so that a drift meets both."""

    def share() -> float:
        pairs = (zip(short.turns(), default.turns(), strict=True) for _ in range(_CHAT_ROUNDS))
        return statistics.median(first / second for first, second in itertools.chain.from_iterable(pairs))

    fresh = share()
    for _ in range(_BUSY_REQUESTS):
        default.seconds(TimedAnswer(), min(_BUSY_TOKENS, default.scheduler.context // 2), 4)
    return {"fresh": fresh, "busy": share()}


def _streams(scheduler: Scheduler, counts: tuple[int, ...]) -> dict[str, float]:
    # A first round of the counts warms up.
    seconds = {count: sum(time_streams(scheduler, count, STREAM_TOKENS)) for count in (*counts, *counts)}
    return {str(count): count * STREAM_TOKENS / each for count, each in seconds.items()}


def measure(model: str, case: Case) -> dict[str, Any]:
    options = RuntimeOptions(
        case.device,
        case.vram,
        case.ram or case.own_ram,
        case.context,
        case.threads,
        kv_type=case.kv_type,
        no_mtp=True,
    )
    opened, parallel = OpenedModel.open(model, options), ServerSettings.parallel
    samplers = _samplers(opened.prompts.tokenizer) if case.work == "sampling" else {}
    contexts = [case.context, None] if case.work == "chat" else [case.context]
    # All are planned first, or a later one's budgets would count what an earlier one holds.
    setups = [set_up(opened.gguf, replace(options, ctx=each), parallel) for each in contexts]
    # One probe serves all, since the host's rates waver by more than what a context costs.
    sharing = choose_sharing(setups[0])
    with contextlib.ExitStack() as stack:
        # Unlike a server's, they keep no usage of experts, which would give the next load a head start.
        runners = [stack.enter_context(Runner(setup, sharing)) for setup in setups]
        timer, *others = (
            _Timer(opened.scheduler(at, parallel), case, at.network.vocab_size) for at in runners
        )
        if others:
            return {"shares": _chats(timer, *others), "contexts": [at.context for at in runners]}
        speeds = timer.tok_s(samplers) if samplers else _streams(timer.scheduler, case.stream_counts)
        return {"tok_s": speeds, "context": timer.scheduler.context, "peak_ram": peak_ram()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.answers", description="Time kinds of answer.")
    parser.add_argument("model")
    parser.add_argument("case", type=json.loads, help="the fields of a case, as JSON")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.model, Case(**arguments.case))))


if __name__ == "__main__":
    main()
