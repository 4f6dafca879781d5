"""Trees change no answer. The fake models fail a pass that reads a slot computed from another prefix."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx.decode.draft import verify
from ntx.decode.draft.drafter import Order
from ntx.decode.draft.lookup import LookupDrafter
from ntx.decode.draft.models import ModelDrafter
from ntx.decode.draft.pacing import FixedSize, Pacer
from ntx.decode.draft.speculation import Speculation
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import PassError, Scheduler
from tests.decode.fakes import ByteVocabulary, FakeRunner, logits_after

LETTERS = 4


class Model(FakeRunner):
    """Writes the letters a to d. With `noise` it is a drafter that is often right."""

    def __init__(self, noise=0.0, **sizes):
        super().__init__(**{"max_logit_rows": 64, **sizes})
        self.noise = noise

    def predict(self, tokens):
        logits = np.full(self.vocab_size, -99, np.float32)
        logits[97 : 97 + LETTERS] = 2 * logits_after(tokens, LETTERS) + self.noise * logits_after(
            [0, *tokens], LETTERS
        )
        return logits


def drafting(kinds, pacing, parallel=1, draft_sizes=None, **sizes):
    drafters = [ModelDrafter(Model(1.0, **draft_sizes or {}), 257, 257)] if "model" in kinds else []
    drafters += [LookupDrafter()] * ("lookup" in kinds)
    return Scheduler(
        Model(**sizes), ByteVocabulary(), parallel, Speculation(drafters, pacing) if kinds else None
    )


def answers(scheduler, requests):
    generations = [scheduler.prepare(request) for request in requests]
    said = {generation: [] for generation in generations}
    for generation in generations:
        scheduler.add(generation)
    while scheduler.busy:
        for update in scheduler.step():
            said[update.generation].append(update[1:])
    return list(said.values()), generations


def request(prompt=b"abcabd", count=60, stop=(), top_logprobs=None, **sampling):
    return Request(
        list(prompt), AnswerSettings(SamplingSettings(**sampling), count, stop, False, top_logprobs)
    )


@pytest.mark.parametrize("kinds", ["model", "lookup", "model and lookup"])
@pytest.mark.parametrize("size", [2, 17, 64])
@pytest.mark.parametrize(
    "asked",
    [
        request(temperature=0, top_logprobs=2),
        request(temperature=0.8, seed=1),
        request(temperature=0, frequency_penalty=1.5),
        request(temperature=0, count=200, stop=["dad", "ccb"]),
        request(temperature=0, count=None),
    ],
    ids=["greedy", "sampled", "penalised", "stop strings", "to the end of the context"],
)
def test_answer_is_the_plain_one(kinds, size, asked):
    plain, _ = answers(drafting("", None), [asked])
    scheduler = drafting(kinds, FixedSize(size))
    drafted, (generation,) = answers(scheduler, [asked])
    assert drafted == plain
    assert generation.accepted_tokens == len(plain[0]) - scheduler.passes
    assert generation.accepted_tokens > 0 or "model" not in kinds


@pytest.mark.parametrize("parallel", [1, 3])
@pytest.mark.parametrize("size", [2, 17])
def test_draws_that_go_with_the_pass_change_no_answer(size, parallel, monkeypatch):
    asked = [request(temperature=0.8, seed=seed, frequency_penalty=0.1 * seed) for seed in range(3)]
    scheduler = drafting("model", FixedSize(size), parallel)
    monkeypatch.setattr(Model, "draws_on_gpu", True, raising=False)
    drafted, generations = answers(scheduler, asked)
    assert drafted == answers(drafting("", None), asked)[0]
    assert all(each.accepted_tokens for each in generations)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    prompts=st.lists(st.text("ab", min_size=1, max_size=70), min_size=1, max_size=5),
    kv_pages=st.integers(4, 12),
    draft_pages=st.integers(2, 8),
    pacing=st.sampled_from([lambda: FixedSize(40), lambda: Pacer(40, True)]),
)
def test_answers_share_passes_and_few_pages(prompts, kv_pages, draft_pages, pacing):
    requests = [request(text.encode(), 40, temperature=0.7, seed=seed) for seed, text in enumerate(prompts)]
    scheduler = drafting(
        "model and lookup", pacing(), 3, {"kv_pages": draft_pages, "max_rows": 16}, kv_pages=kv_pages
    )
    assert answers(scheduler, requests)[0] == answers(drafting("", None), requests)[0]
    assert scheduler.pool.available == kv_pages


def test_trees_share_a_pass_with_a_prompt():
    runner = Model()
    scheduler = Scheduler(
        runner, ByteVocabulary(), 2, Speculation([ModelDrafter(Model(1.0), 257, 257)], FixedSize(64))
    )
    scheduler.add(scheduler.prepare(request(temperature=0)))
    scheduler.step()
    scheduler.add(scheduler.prepare(request(b"d" * 40, temperature=0)))
    scheduler.step()
    assert Counter(row.sequence for row in runner.passes[-1]) == {0: 40, 1: runner.max_rows - 40}


def test_next_turn_reuses_what_trees_left_in_the_cache():
    scheduler = drafting("model", FixedSize(32))
    _, (first,) = answers(scheduler, [request(temperature=0)])
    again = request([*first.tokens, 97], temperature=0)
    said, (second,) = answers(scheduler, [again])
    assert second.cached_tokens == len(first.tokens) - 1
    assert said == answers(drafting("", None), [again])[0]


def test_failed_round_frees_its_pages():
    runner = Model()
    scheduler = Scheduler(
        runner, ByteVocabulary(), 1, Speculation([ModelDrafter(Model(1.0), 257, 257)], FixedSize(64))
    )
    scheduler.add(scheduler.prepare(request(temperature=0)))
    scheduler.step()
    runner.failures = 1
    with pytest.raises(PassError):
        scheduler.step()
    assert scheduler.pool.available == runner.kv_pages
    assert (
        answers(scheduler, [request(temperature=0)])[0]
        == answers(drafting("", None), [request(temperature=0)])[0]
    )


def test_larger_trees_need_fewer_passes():
    passes = []
    for size in (1, 4, 16, 64):
        scheduler = drafting("model", FixedSize(size))
        answers(scheduler, [request(count=150, temperature=0)])
        passes.append(scheduler.passes)
    assert passes[0] == 150 and passes == sorted(set(passes), reverse=True)


def test_lookup_follows_the_longest_repetition():
    scheduler = drafting("", None)
    generation = scheduler.prepare(request(b"the cat sat; a cat ran; the cat "))
    speculation = Speculation([LookupDrafter()], FixedSize(4))
    speculation.catch_up(generation)
    assert bytes(speculation.draft(generation, Order(4)).tokens) == b" sat"


def chi_square_of_three_tokens():
    """Of the second to fourth tokens of many answers, against the model's exact distribution."""
    runs, prompt, model = 1500, b"ab", Model()

    def chance(tokens):
        product = 1.0
        for at in range(len(prompt), len(tokens)):
            weights = np.exp(model.predict(tokens[:at]))
            product *= weights[tokens[at]] / weights.sum()
        return product

    scheduler = drafting("model", FixedSize(6))
    generations = answers(scheduler, [request(prompt, 4, seed=seed) for seed in range(runs)])[1]
    assert sum(generation.accepted_tokens for generation in generations) > runs / 2
    counts = Counter(tuple(generation.tokens[3:]) for generation in generations)
    letters = range(97, 97 + LETTERS)
    cells = [(a, b, c) for a in letters for b in letters for c in letters]
    expected = np.array([runs * sum(chance([*prompt, first, *cell]) for first in letters) for cell in cells])
    seen = np.array([counts[cell] for cell in cells])
    rare = expected < 5
    expected, seen = (np.append(each[~rare], each[rare].sum()) for each in (expected, seen))
    freedom = len(seen) - 1
    return (((seen - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


def test_sampled_distribution_is_the_models():
    assert chi_square_of_three_tokens() < 3.5  # standard deviations


def test_that_test_catches_a_biased_verifier(monkeypatch):
    honest = verify.follow

    class SecondChance:
        """Draws again when a token is not in the tree, which favours the drafter's guesses."""

        def __init__(self, runner, tree):
            self.runner, self.tree = runner, tree

        def draw(self, draw):
            token = self.runner.draw(draw)
            if (draw.row, token) in self.tree.children():
                return token
            return self.runner.draw(type(draw)(draw.row, draw.temperature, uniform=draw.uniform * 1000 % 1))

    monkeypatch.setattr(
        verify,
        "follow",
        lambda tree, row, generation, runner: honest(tree, row, generation, SecondChance(runner, tree)),
    )
    assert chi_square_of_three_tokens() > 5
