"""A seeded moment of each fuzzer, which also shows that its samples still get through the parser."""

import random

import pytest

from tests.fuzz.mutation import mutate
from tests.fuzz.targets import TARGETS, load_target


@pytest.mark.parametrize("name", TARGETS)
def test_samples_are_accepted_and_their_mutations_accepted_or_refused(name, tmp_path):
    target, dice = load_target(name, tmp_path), random.Random(0)
    for seed in target.seeds:
        target.parse(seed)

    def change_a_byte(data):
        at = dice.randrange(len(data))
        return data[:at] + dice.randbytes(1) + data[at + 1 :]

    accepted = [
        target.attempt(mutate(target, dice.choice(target.seeds), dice, change_a_byte)) for _ in range(150)
    ]
    assert any(accepted)
    assert not all(accepted) or name in ("answer", "harmony")  # a model may say anything
