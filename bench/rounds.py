"""What a round of drafting costs beside a plain pass, on random weights. `python -m bench` runs it.

Random models agree on nothing, so two things are staged: the drafter's probabilities are sharpened until its
trees are as deep as a real one's, and the model's draws are replaced by a path through the tree.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

from ntx.decode.draft.assembly import drafters_of
from ntx.decode.draft.drafter import Order
from ntx.decode.draft.pacing import Round
from ntx.decode.draft.speculation import Speculation
from ntx.decode.draft.tree import Tree
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.library.opened import OpenedModel
from ntx.measure.bench import DECODE_DEPTH
from ntx.measure.sequence import feed
from ntx.plan.options import RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.runtime import nvml
from ntx.runtime.passes import NO_PARENT, Row, sole_sequence
from ntx.runtime.runner import Runner

_SHARPENING = 0.08  # of the temperature, for logits that spread by about 1
_ACCEPTED = 8
_REPEATS = 5


class Stage:
    """Paces the rounds at one size, and has the model draw the path to a deep node of each tree."""

    def __init__(self, runner: Runner, draft: Runner) -> None:
        self.size, self.vocabulary = 1, runner.network.vocab_size
        self.rounds: list[Round] = []
        self._path: list[int] = []
        forward, draw, likeliest = runner.forward, runner.draw, draft.likeliest

        def staged(token: int) -> int:
            return self._path.pop() if self._path else token % self.vocabulary

        def staged_forward(*arguments: Any) -> list[int]:
            return [*map(staged, forward(*arguments))]

        def sharpened(count: int, temperature: float, least: float) -> list[list[tuple[int, float]]]:
            return likeliest(count, temperature * _SHARPENING, least)

        vars(runner).update(forward=staged_forward, draw=lambda wanted: staged(draw(wanted)))
        vars(draft)["likeliest"] = sharpened

    def order(self, generations: int, room: int) -> Order:
        return Order(min(self.size, room))

    def cut(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        (tree,) = trees
        node = max(
            range(len(tree)), key=lambda each: (min(tree.depths[each], _ACCEPTED), -tree.depths[each], each)
        )
        while node:
            self._path.append(tree.tokens[node])
            node = tree.parents[node]
        return trees

    def record(self, done: Round) -> None:
        self.rounds.append(done)


def _pass_seconds(runner: Runner, tokens: Sequence[int]) -> float:
    rows = [Row(token, 0, at, at, NO_PARENT, True) for at, token in enumerate(tokens, DECODE_DEPTH)]
    pages = sole_sequence(runner)
    times = []
    for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        runner.forward(rows, pages)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure_rounds(opened: OpenedModel, sizes: Sequence[int]) -> dict[str, Any]:
    tokens = random.Random(0).choices(range(opened.prompts.tokenizer.vocab_size), k=DECODE_DEPTH)
    with opened.load() as runner:
        assert runner.draft
        feed(runner, tokens)
        results: dict[str, Any] = {"shared_seconds": _pass_seconds(runner, tokens[:1]), "rounds": {}}
        runner.sharing = Sharing({})
        results["streamed_seconds"] = {rows: _pass_seconds(runner, tokens[:rows]) for rows in (1, 64)}

        stage = Stage(runner, runner.draft)
        scheduler = Scheduler(runner, opened.prompts.tokenizer, 1, Speculation(drafters_of(runner), stage))
        settings = AnswerSettings(SamplingSettings(temperature=0), ignore_eos=True)
        scheduler.add(scheduler.prepare(Request(tokens, settings)))
        while not scheduler.step():
            pass
        for stage.size in sizes:
            scheduler.step()
            stage.rounds.clear()
            started = time.perf_counter()
            for _ in range(_REPEATS):
                scheduler.step()
            results["rounds"][stage.size] = {
                "seconds": (time.perf_counter() - started) / _REPEATS,
                "draft_seconds": statistics.mean(done.draft_seconds for done in stage.rounds),
                "nodes": statistics.mean(len(done.checked[0]) for done in stage.rounds),
                "depth": statistics.mean(max(done.checked[0].depths) for done in stage.rounds),
                "accepted": statistics.mean(done.accepted for done in stage.rounds),
            }
        return results | {"tier_bytes": runner.tier_bytes, "peak_vram": nvml.used_by_process()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rounds", description="Time rounds of drafting.")
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--vram", type=int, required=True, metavar="BYTES")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 256], metavar="N")
    arguments = parser.parse_args()
    options = RuntimeOptions(vram=arguments.vram, draft=arguments.draft, draft_budget=max(arguments.sizes))
    print(json.dumps(measure_rounds(OpenedModel.open(arguments.model, options), arguments.sizes)))


if __name__ == "__main__":
    main()
