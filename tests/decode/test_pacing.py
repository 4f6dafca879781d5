"""The pacer on imagined machines: the costs are given, so nothing here is timed."""

import random

import pytest

from ntx.decode.draft.costs import CostCurve
from ntx.decode.draft.pacing import FixedSize, Pacer, Round
from ntx.decode.draft.tree import Tree
from ntx.plan.experts import ExpertPlan

# Seconds for a pass of so many rows, and for drafting a tree of so many nodes.
MACHINES = {
    "streamed": (lambda rows: 0.4 + rows * 1e-4, lambda size: 0.002 * size**0.6),
    "streamed, with the CPU's share": (
        lambda rows: min(0.15 + 0.03 * rows, 0.4),
        lambda size: 0.002 * size**0.6,
    ),
    "resident GPU": (
        lambda rows: 0.002 if rows == 1 else 0.0042 + rows * 5e-5,
        lambda size: 0.001 * size**0.6,
    ),
    "resident CPU": (lambda rows: max(0.04, 0.02 + 0.008 * rows), lambda size: 0.004 * size),
    "CPU and disk": (lambda rows: max(0.6, 0.01 * rows), lambda size: 0.003 * size),
    "a drafter slower than the model": (lambda rows: 0.04 + 0.001 * rows, lambda size: 0.05 * size**0.7),
}
# What a drafter promises for each node, and how much of that comes true.
DRAFTERS = {
    "good": (0.85, 1.0),
    "overconfident": (0.85, 0.3),
    "never right": (0.85, 0.0),
    "clueless": (0.01, 1.0),
}


def rounds(pacing, machine, drafter, count, seed=0):
    """Tokens per second over that many rounds, and the sizes checked."""
    (pass_seconds, draft_seconds), (confidence, truth) = MACHINES[machine], DRAFTERS[drafter]
    chance = random.Random(seed)
    tokens = seconds = 0
    sizes = []
    for _ in range(count):
        size = pacing.order(1, 256).size
        chances = [1.0, *(confidence * 2 / (node + 1) for node in range(1, size))]
        drafted = [Tree([0] * size, [0] * size, [0] * size, chances)]
        (checked,) = pacing.cut(drafted)
        accepted = sum(chance.random() < truth * each for each in checked.chances[1:])
        costs = [
            cost * chance.lognormvariate(0, 0.05)
            for cost in (draft_seconds(size) * (size > 1), pass_seconds(len(checked)))
        ]
        pacing.record(Round(drafted, [checked], accepted, 0, *costs))
        tokens, seconds = tokens + 1 + accepted, seconds + sum(costs)
        sizes.append(len(checked))
    return tokens / seconds, sizes


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_once_adapted_it_is_near_the_best_size_and_never_far_under_plain(machine, drafter):
    fixed = [rounds(FixedSize(1 << step), machine, drafter, 1000)[0] for step in range(9)]
    pacer = Pacer(256, True)
    rounds(pacer, machine, drafter, 40)
    adapted, _ = rounds(pacer, machine, drafter, 1000)
    assert adapted >= 0.95 * fixed[0]
    assert adapted >= 0.88 * max(fixed)


def test_a_streamed_model_gets_full_trees_within_a_few_passes():
    assert min(rounds(Pacer(256, True), "streamed", "good", 10)[1][3:]) >= 128


def test_drafting_comes_back_when_the_text_suits_it_again():
    pacer = Pacer(256, True)
    assert rounds(pacer, "streamed, with the CPU's share", "never right", 300)[1][-100:].count(1) > 80
    assert max(rounds(pacer, "streamed, with the CPU's share", "good", 100)[1][-20:]) >= 128


def test_a_wider_pass_of_a_mixture_is_expected_to_cost_more_before_it_is_tried():
    dense, mixture = CostCurve(), CostCurve(ExpertPlan(128, 8, ()).touched)
    for curve in (dense, mixture):
        curve.record(1, 0.1)
    assert dense.seconds(16) == mixture.seconds(1) == 0.1
    assert 0.4 < mixture.seconds(16) < mixture.seconds(256) < 1.6
