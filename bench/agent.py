"""A coding agent's session, through either program's server. `python -m bench` runs it."""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.cases import DEEP_CONTEXT, Case
from bench.process import run_watched
from bench.server import completion, require_whole_answer, serving
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.library.options import DEFAULT_TEMPERATURE


class Session(NamedTuple):
    first: int = 12000
    added: int = 2000  # by each later turn
    answer: int = 300
    later_turns: int = 8

    @staticmethod
    def within(context: int) -> "Session":
        """A context that is less than deep gets a session that is smaller in proportion."""
        sizes = Session()[:3]
        return Session(*(max(1, size * min(context, DEEP_CONTEXT) // DEEP_CONTEXT) for size in sizes))

    def prompts(self, vocab_size: int) -> Iterator[list[int]]:
        """Other tokens stand in for each answer, so that both programs get the very same prompts."""
        turn = self.answer + self.added
        tokens = random.Random(0).choices(range(vocab_size), k=self.first + self.later_turns * turn)
        return (tokens[:end] for end in range(self.first, len(tokens) + 1, turn))

    def seconds(self, prefill_tok_s: float, decode_tok_s: float) -> float:
        read = self.first + self.later_turns * (self.answer + self.added)
        return read / prefill_tok_s + (1 + self.later_turns) * self.answer / decode_tok_s


def measure(case: Case, model: Path, server: Sequence[object]) -> dict[str, Any]:
    """`server` is a command that takes `--host` and `--port`."""
    command = [sys.executable, "-m", "bench.agent", model, case.context, "--", *server]
    outcome = run_watched(command, model, case.ram)
    return {**json.loads(outcome.stdout), "peak_vram": outcome.peak_vram}


def _turn(port: int, prompt: list[int], tokens: int) -> dict[str, Any]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": DEFAULT_TEMPERATURE, "ignore_eos": True}
    started = time.perf_counter()
    with completion(port, body) as response:
        usage = json.load(response)["usage"]
    seconds = time.perf_counter() - started
    require_whole_answer(usage, tokens)
    return {
        "seconds": seconds,
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.agent", description="Time an agent's session.")
    parser.add_argument("model", type=Path)
    parser.add_argument("context", type=int)
    parser.add_argument("server", nargs="+", help="the command that starts it, after --")
    arguments = parser.parse_args()
    session, vocab_size = (
        Session.within(arguments.context),
        read_network(GgufFile.open(arguments.model)).vocab_size,
    )
    with serving(arguments.server) as port:
        _turn(port, [0], 4)  # warms up
        turns = [_turn(port, prompt, session.answer) for prompt in session.prompts(vocab_size)]
    print(json.dumps({"seconds": sum(turn["seconds"] for turn in turns), "turns": turns}))


if __name__ == "__main__":
    main()
