"""Formulas that follow one another share a launch. The families' references check what they compute."""

import itertools

import pytest

from ntx.blocks.operations import Compute, Formula
from ntx.measure.sequence import feed
from tests.engine.backends import load


def launches(runner, rows):
    return sum(event.name == "rows" for event in runner.trace(lambda: feed(runner, range(rows))))


def neighbours(runner):
    pairs = itertools.pairwise(runner.network.own(object))
    return [(a, b) for a, b in pairs if isinstance(a, Compute) and isinstance(b, Compute)]


@pytest.mark.parametrize("rows", [1, 40])
def test_streams_are_added_to_and_normed_again_in_one_launch_also_across_layers(tiny_gguf, rows):
    with load(tiny_gguf("qwen4exp", "F16"), "cpu") as runner:
        pairs = neighbours(runner)
        joined = sum((a.formula, b.formula) == (Formula.INJECT, Formula.NORM) for a, b in pairs)
        assert joined > len(runner.network.layers)
        assert len(runner.network.own(Compute)) - launches(runner, rows) >= joined


def test_a_part_that_needs_anothers_result_waits_for_a_launch_of_its_own(tiny_gguf):
    """Here one formula turns the ends of all heads, and the next copies several heads in each part."""
    with load(tiny_gguf("deepseek4", "F16"), "cpu") as runner:
        pairs = neighbours(runner)
        apart = sum((a.formula, b.formula) == (Formula.ROTATE, Formula.COPY) for a, b in pairs)
        assert apart > 0
        assert len(runner.network.own(Compute)) - launches(runner, 1) <= len(pairs) - apart
