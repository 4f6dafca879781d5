"""Experts lend their VRAM to the recurrent states of further sequences."""

import pytest

from tests.engine.backends import load
from tests.engine.conversation import Conversation
from tests.engine.test_mixtures import caches
from tests.engine.test_slices import EMULATED_IN_FULL


@pytest.fixture(scope="module")
def hybrid(tiny_gguf):
    return tiny_gguf("qwen35moe", "F16")


def lent(runner):
    return runner._loaded().loans_out()[2]


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafted"])
def test_a_state_in_a_loan_gives_the_same_bits(hybrid, backend, drafts):
    """The longer chat is the second, whose state moves. Long passes and the context borrow too."""
    found, most_lent = [], []
    lending = {"experts": caches(20, 14), "state_loans": 1, "own_rows": 17, "spilled": 416, "lends": True}
    for options in ({}, lending):
        with (
            load(hybrid, backend, ctx=512, rows=24, sequences=2, exact=True, **options) as runner,
            load(hybrid, "cpu", ctx=512, rows=24, sequences=2, exact=True) as draft,
        ):
            talk = Conversation(runner, draft if drafts else None, answer_tokens=5)
            talk.hold(lengths=(5, 70))
            found.append([(update.token, update.logprobs.chosen) for update in talk.updates])
            most_lent.append(lent(runner))
            assert talk.generations[-1].cached_tokens >= 64
    assert found[0] == found[1]
    assert most_lent == [0, 1]


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
def test_experts_come_back_for_a_lone_answer_and_the_idle_state_lasts(hybrid, backend):
    found = []
    for options in ({}, {"experts": caches(20, 14), "state_loans": 1}):
        with load(hybrid, backend, ctx=512, sequences=2, exact=True, **options) as runner:
            talk = Conversation(runner, answer_tokens=3)
            said = talk.ask([[1, 2, 3], [4, 5, 6, 7]])
            assert lent(runner) == bool(options)
            for first in range(4):
                talk.ask([[10 + first]])
            assert lent(runner) == 0
            talk.ask([[*said[1], 8]])
            assert talk.generations[-1].cached_tokens == len(said[1]) - 1
            found.append([(update.token, update.logprobs.chosen) for update in talk.updates])
    assert found[0] == found[1]
