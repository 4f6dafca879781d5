"""What a round with a model's own drafting head costs beside a plain pass. `python -m bench` runs it.

It is staged as in `bench.rounds`, so that all three guesses are accepted, which is the dearest outcome.
"""

import argparse
import json
import random
import statistics
import time

from bench.rounds import Stage
from ntx.decode.draft.assembly import drafters_of
from ntx.decode.draft.own_head import COMMON_TOKENS
from ntx.decode.draft.speculation import Speculation
from ntx.decode.scheduler import Scheduler
from ntx.library.opened import OpenedModel
from ntx.measure.answer import TimedAnswer
from ntx.measure.bench import DECODE_DEPTH
from ntx.plan.options import RuntimeOptions

GUESSES = 3
_WARM_UP, _REPEATS = 4, 16


def measure_head_round(opened: OpenedModel) -> dict[str, dict[str, float]]:
    """In text of common tokens, and in text that needs the whole vocabulary."""
    results, tokenizer = {}, opened.prompts.tokenizer
    with opened.load() as runner:
        stage = Stage(runner, runner)
        scheduler = Scheduler(runner, tokenizer, 1, Speculation(drafters_of(runner), stage))

        def step_seconds(size: int) -> float:
            stage.size, seconds = size, []
            for _ in range(_WARM_UP + _REPEATS):
                started = time.perf_counter()
                scheduler.step()
                seconds.append(time.perf_counter() - started)
            return statistics.median(seconds[_WARM_UP:])

        for text, most in (("common", COMMON_TOKENS), ("any", tokenizer.vocab_size)):
            stage.size, stage.vocabulary = 1, min(most, tokenizer.vocab_size)
            prompt = random.Random(text).choices(range(stage.vocabulary), k=DECODE_DEPTH)
            scheduler.add(generation := scheduler.prepare(TimedAnswer().request(prompt, DECODE_DEPTH)))
            while not scheduler.step():
                pass
            plain, drafted = step_seconds(1), step_seconds(1 + GUESSES)
            rounds = stage.rounds[-_REPEATS:]
            results[text] = {
                "plain_seconds": plain,
                "round_seconds": drafted,
                "draft_seconds": statistics.median(done.draft_seconds for done in rounds),
                "accepted": statistics.median(done.accepted for done in rounds),
            }
            scheduler.remove(generation)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.head_round", description=__doc__)
    parser.add_argument("model")
    opened = OpenedModel.open(parser.parse_args().model, RuntimeOptions(ctx=4096))
    print(json.dumps({"rounds": measure_head_round(opened)}))


if __name__ == "__main__":
    main()
