"""The expert cache beside other policies, on a real mixture. Run it with `python -m bench.expert_policy`.

ntx's own figures are counted by the engine. The others replay the routes that it recorded.
"""

import argparse
import itertools
import json
import sys
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bench.prompts import PROMPTS
from ntx.errors import NtxError, UsageError
from ntx.library.opened import OpenedModel
from ntx.measure.routing import busiest_quarter
from ntx.measure.sequence import feed
from ntx.plan.experts import ExpertPlan, ExpertUsage
from ntx.plan.options import RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.runtime.expert_counts import ExpertCounts
from ntx.runtime.runner import Runner
from ntx.runtime.setup import Setup, prepare

CONTEXT = 1024
# The experts that a layer needs at once, numbered through all layers, and whether they are counted.
Step = tuple[list[int], bool]


def record(
    setup: Setup, prompts: Sequence[list[int]], tokens: int
) -> tuple[list[Step], ExpertCounts, ExpertUsage, float]:
    """Answers the prompts greedily. The counts and the seconds are those of decoding alone."""
    steps: list[Step] = []
    decoding, seconds = np.zeros(len(ExpertCounts._fields), np.int64), 0.0
    with Runner(setup, Sharing({})) as runner:

        def note(counts: bool) -> None:
            steps.extend(
                ((np.unique(chosen) + at * runner.network.experts).tolist(), counts)
                for at, chosen in enumerate(runner.routes())
            )

        for prompt in prompts:
            for first in range(0, len(prompt), runner.max_rows):
                token = feed(runner, prompt[first : first + runner.max_rows], first)
                note(False)
            before, started = runner.expert_counts, time.perf_counter()
            for at in range(len(prompt), len(prompt) + tokens):
                token = feed(runner, [token], at)
                note(True)
            seconds += time.perf_counter() - started
            assert before and runner.expert_counts
            decoding += runner.expert_counts.since(before)
        return steps, ExpertCounts(*decoding.tolist()), runner.expert_usage(), seconds


def static_hits(steps: Sequence[Step], first: Sequence[int]) -> int:
    kept = set(first)
    return sum(len(kept.intersection(needed)) for needed, counts in steps if counts)


def lru_hits(steps: Sequence[Step], first: Sequence[int]) -> int:
    kept, hits = OrderedDict.fromkeys(reversed(first)), 0
    for needed, counts in steps:
        hits += counts * sum(expert in kept for expert in needed)
        for expert in needed:
            kept[expert] = None
            kept.move_to_end(expert)
        while len(kept) > len(first):
            kept.popitem(last=False)
    return hits


def optimal_hits(steps: Sequence[Step], first: Sequence[int]) -> int:
    """Belady's rule: after each step, keep those whose next counted use is soonest."""
    never = len(steps)
    upcoming: dict[int, int] = {}
    next_uses = []
    for at, (needed, counts) in reversed(list(enumerate(steps))):
        next_uses.append({expert: upcoming.get(expert, never) for expert in needed})
        if counts:
            upcoming.update(dict.fromkeys(needed, at))
    kept, hits = {expert: upcoming.get(expert, never) for expert in first}, 0
    for (needed, counts), uses in zip(steps, reversed(next_uses), strict=True):
        hits += counts * sum(expert in kept for expert in needed)
        kept |= uses
        for expert in sorted(kept, key=kept.__getitem__)[len(first) :]:
            del kept[expert]
    return hits


def with_cache(setup: Setup, experts: ExpertPlan, share: float) -> Setup:
    """RAM holds that share of the experts, and the drive the rest."""
    pools = (
        pool._replace(slots_a=0, slots_b=round(share * len(pool.layers) * experts.experts))
        for pool in experts.pools
    )
    return replace(setup, plan=replace(setup.plan, experts=replace(experts, pools=tuple(pools))))


def compare(setup: Setup, steps: Sequence[Step], usage: ExpertUsage) -> dict[str, float]:
    """Every policy has the same pools, and starts with the experts that the training prompts chose most."""
    experts = setup.plan.experts
    assert experts
    policies = {"static": static_hits, "lru": lru_hits, "optimal": optimal_hits}
    hits = dict.fromkeys(policies, 0)
    for pool in experts.pools:
        own = [step for step in steps if step[0][0] // experts.experts in pool.layers]
        members = [
            layer * experts.experts + index for layer in pool.layers for index in range(experts.experts)
        ]
        first = sorted(members, key=usage.shares.__getitem__, reverse=True)[: pool.slots_b]
        for name, policy in policies.items():
            hits[name] += policy(own, first)
    uses = sum(len(needed) for needed, counts in steps if counts)
    return {name: count / uses for name, count in hits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.expert_policy", description="Hit rates of the expert cache."
    )
    parser.add_argument("model")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[1 / 8, 1 / 3, 2 / 3], help="of the experts, in RAM"
    )
    parser.add_argument("--tokens", type=int, default=48, help="of each answer")
    parser.add_argument(
        "--predicted", type=int, nargs="+", default=[0], metavar="N", help="experts read ahead"
    )
    parser.add_argument(
        "--layers", type=int, nargs="+", default=[1], choices=(1, 2, 3), help="whose experts are read ahead"
    )
    arguments = parser.parse_args()

    opened = OpenedModel.open(arguments.model, RuntimeOptions(device="cpu", ctx=CONTEXT))
    setup = prepare(opened.gguf, opened.options)
    if not setup.plan.experts:
        raise UsageError(f"{arguments.model} is not a mixture of experts.")
    training, trial = (
        [
            opened.prompts.chat([{"role": "user", "content": text}], CONTEXT)
            for texts in PROMPTS.values()
            for text in texts[part]
        ]
        for part in (slice(0, 1), slice(1, 3))
    )
    untrained = replace(setup.plan.experts, usage=None)
    usage = record(with_cache(setup, untrained, 1), training, arguments.tokens)[2]
    for share, predicted, layers in itertools.product(
        arguments.shares, arguments.predicted, arguments.layers
    ):
        experts = replace(untrained, usage=usage, predicted=predicted, predicted_layers=layers)
        limited = with_cache(setup, experts, share)
        steps, counts, _, seconds = record(limited, trial, arguments.tokens)
        chosen = np.bincount(
            [expert for needed, counted in steps if counted for expert in needed], minlength=len(usage.shares)
        )
        figures = {
            "share": share,
            "predicted": predicted,
            "layers": layers,
            "ntx": counts.hit_rates["B"],
            **compare(limited, steps, usage),
        }
        skew = busiest_quarter(chosen.reshape(-1, untrained.experts))
        print(
            json.dumps(
                figures | {"busiest_quarter": skew, "tokens": counts.rows, "tok_s": counts.rows / seconds}
            ),
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except NtxError as error:
        sys.exit(f"bench: {error}")
