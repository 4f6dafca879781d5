import contextlib
import random

import numpy as np
import pytest

from ntx.decode.errors import ContextOverflowError, RequestError
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import PassError, Scheduler
from tests.decode.fakes import END, ByteVocabulary, FakeRunner, greedy_continuation, logits_after

GREEDY = SamplingSettings(temperature=0)


def text_of(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def setup(parallel=8, **sizes):
    runner = FakeRunner(**sizes)
    return runner, Scheduler(runner, ByteVocabulary(), parallel)


def add(scheduler, prompt, count, sampling=GREEDY, **settings):
    generation = scheduler.prepare(
        Request(prompt, AnswerSettings(sampling, count, ignore_eos=True, **settings))
    )
    scheduler.add(generation)
    return generation


def drain(scheduler):
    updates = []
    while scheduler.busy:
        updates += scheduler.step()
    return updates


def answer(generation):
    return generation.tokens[generation.prompt_length :]


def test_prefill_uses_the_fewest_passes_and_its_last_gives_the_first_token():
    runner, scheduler = setup(max_rows=64)
    generation = add(scheduler, text_of(150), 3)
    drain(scheduler)
    assert [len(rows) for rows in runner.passes] == [64, 64, 22, 1, 1]
    assert answer(generation) == greedy_continuation(text_of(150), 3)


def test_requests_share_passes():
    runner, scheduler = setup()
    generations = [add(scheduler, text_of(8, seed), 20) for seed in range(8)]
    drain(scheduler)
    assert len(runner.passes) == 20
    for seed, generation in enumerate(generations):
        assert answer(generation) == greedy_continuation(text_of(8, seed), 20)


def test_an_answer_goes_on_while_a_long_prompt_is_read():
    _, scheduler = setup(max_rows=16)
    talking = add(scheduler, text_of(4), 50)
    scheduler.step()
    add(scheduler, text_of(200, 1), 1)
    for _ in range(10):
        assert [update.generation for update in scheduler.step()] == [talking]


@pytest.mark.parametrize("kv_pages", [32, 8])
def test_a_next_turn_pays_only_for_its_new_tokens(kv_pages):
    runner, scheduler = setup(kv_pages=kv_pages)
    first = add(scheduler, text_of(100), 10)
    drain(scheduler)
    add(scheduler, text_of(40, seed=1), 10)  # another conversation in between
    drain(scheduler)
    runner.passes.clear()
    prompt = first.tokens + text_of(7, seed=2)
    second = add(scheduler, prompt, 5)
    drain(scheduler)
    assert second.cached_tokens == 109  # the last token of an answer is never evaluated
    assert len(runner.passes[0]) == 8
    assert answer(second) == greedy_continuation(prompt, 5)


@pytest.mark.parametrize("common", [0, 1, 31, 32, 33, 64, 99])
def test_an_edited_prompt_reuses_up_to_the_edit_and_leaves_the_original_cached(common):
    _, scheduler = setup()
    original = text_of(100)
    edited = [*original[:common], original[common] ^ 1, *text_of(20, seed=1)]
    for prompt, cached in ((original, 0), (edited, common), (original, 99)):
        generation = add(scheduler, prompt, 4)
        drain(scheduler)
        assert generation.cached_tokens == cached
        assert answer(generation) == greedy_continuation(prompt, 4)


def test_requests_that_arrive_together_compute_their_common_pages_once():
    runner, scheduler = setup(max_rows=256)
    for _ in range(4):
        add(scheduler, text_of(130), 2)
    drain(scheduler)
    assert sum(row.slot < 128 for rows in runner.passes for row in rows) == 128


def test_requests_that_wait_for_a_prefix_hold_up_no_other_prompt_and_keep_their_places():
    runner, scheduler = setup(parallel=6, max_rows=256)
    prompts = [[*text_of(64, group), member] for group in range(4) for member in range(2)]
    generations = [add(scheduler, prompt, 3) for prompt in prompts]
    scheduler.step()
    assert scheduler.running == generations[0:6:2]
    scheduler.step()
    assert list(scheduler.waiting) == generations[6:]
    drain(scheduler)
    assert sum(row.slot < 64 for rows in runner.passes for row in rows) == 4 * 64
    assert list(map(answer, generations)) == [greedy_continuation(prompt, 3) for prompt in prompts]


def test_when_pages_run_out_the_youngest_waits_and_loses_nothing():
    runner, scheduler = setup(context=128, kv_pages=6)
    seeded = [SamplingSettings(seed=seed) for seed in range(3)]
    crowded = [add(scheduler, text_of(10, seed), 118, seeded[seed]) for seed in range(3)]
    finished = [update.generation for update in drain(scheduler) if update.finish_reason]
    assert finished == crowded
    assert sum(map(len, runner.passes)) > 3 * 127, "nothing was computed again, so nothing was sent back"
    for seed, generation in enumerate(crowded):
        _, roomy = setup()
        alone = add(roomy, text_of(10, seed), 118, seeded[seed])
        drain(roomy)
        assert alone.tokens == generation.tokens


def test_a_failed_pass_drops_its_own_requests_only_and_caches_nothing_it_wrote():
    runner, scheduler = setup(parallel=1, max_rows=40)
    doomed, queued = add(scheduler, text_of(100), 4), add(scheduler, text_of(100), 4)
    scheduler.step()
    runner.failures = 1
    with pytest.raises(PassError, match="read of the model failed") as caught:
        scheduler.step()
    assert caught.value.generations == [doomed]
    drain(scheduler)
    assert queued.cached_tokens == 40
    assert answer(queued) == greedy_continuation(text_of(100), 4)


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gives_each_request_its_own_tokens_and_leaks_no_page(seed):
    dice = random.Random(seed)
    runner, scheduler = setup(
        parallel=dice.randint(1, 8),
        context=160,
        kv_pages=dice.randint(5, 14),
        max_rows=dice.choice([3, 32, 50, 400]),
        max_logit_rows=dice.randint(1, 8),
    )
    generations, dropped, finished = [], set(), set()
    while len(generations) < 25 or scheduler.busy:
        roll = dice.random()
        if roll < 0.15 and len(generations) < 25:
            stem = dice.choice(generations).tokens[: dice.randint(0, 159)] if generations else []
            prompt = (stem + dice.choices([1, 2], k=dice.choice([0, 1, 30, 70])))[:159] or [1]
            generations.append(add(scheduler, prompt, dice.choice([1, 5, 40, None])))
        elif roll < 0.17 and generations:
            dropped.add(victim := dice.choice(generations))
            scheduler.remove(victim)
        elif scheduler.busy:
            runner.failures = int(roll > 0.995)
            try:
                finished |= {update.generation for update in scheduler.step() if update.finish_reason}
            except PassError as error:
                dropped.update(error.generations)
    assert finished | dropped == set(generations)
    assert scheduler.pool.available == runner.kv_pages
    for generation in generations:
        prompt = generation.tokens[: generation.prompt_length]
        assert answer(generation) == greedy_continuation(prompt, len(answer(generation)))


def test_closing_a_lone_generation_frees_its_pages():
    runner, scheduler = setup()
    with contextlib.closing(scheduler.generate(scheduler.prepare(Request(text_of(70))))) as passes:
        next(passes)
        assert scheduler.pool.available < runner.kv_pages
    assert not scheduler.busy
    assert scheduler.pool.available == runner.kv_pages


@pytest.mark.parametrize(
    ("script", "settings", "pieces", "reason"),
    [
        ([*b"ab", END], {}, ["a", "b", ""], "stop"),
        ([*b"a", END, *b"b"], {"ignore_eos": True, "max_tokens": 3}, ["a", "", "b"], "length"),
        ([*"é€".encode(), END], {}, ["", "é", "", "", "€", ""], "stop"),
        ([*"a€".encode()], {"max_tokens": 3}, ["a", "", "\ufffd"], "length"),
        ([*"a€!b".encode()], {"stop": ["€!"]}, ["a", "", "", "", ""], "stop"),
        ([*b"a<b", END], {"stop": ["<br>"]}, ["a", "", "", "<b"], "stop"),
        ([*b"ab"], {"stop": ["b"], "max_tokens": 2}, ["a", ""], "stop"),
    ],
)
def test_text_and_ending(script, settings, pieces, reason):
    _, scheduler = setup(script=script)
    scheduler.add(scheduler.prepare(Request([1], AnswerSettings(**settings))))
    updates = drain(scheduler)
    assert [update.text for update in updates] == pieces
    assert [update.finish_reason for update in updates] == [None] * (len(pieces) - 1) + [reason]


def test_the_context_ends_an_answer_and_refuses_a_prompt():
    _, scheduler = setup(context=64)
    generation = add(scheduler, text_of(63), 1000)
    assert [update.finish_reason for update in drain(scheduler)] == ["length"]
    assert len(generation.tokens) == 64
    with pytest.raises(ContextOverflowError, match="has 64 tokens"):
        add(scheduler, text_of(64), 1)


@pytest.mark.parametrize(("prompt", "bias"), [([], {}), ([257], {}), ([-1], {}), ([1], {257: 1.0})])
def test_what_would_fail_a_pass_is_refused_first(prompt, bias):
    _, scheduler = setup()
    with pytest.raises(RequestError):
        add(scheduler, prompt, 1, SamplingSettings(logit_bias=bias))


def test_penalties_see_their_own_histories():
    runner, scheduler = setup(script=[7, 8, 9])
    add(scheduler, [1, 2, 3], 3, SamplingSettings(repeat_penalty=1.1, repeat_last_n=4, presence_penalty=1))
    drain(scheduler)
    assert [draw.repeat_history for draw in runner.draws] == [[1, 2, 3], [1, 2, 3, 7], [2, 3, 7, 8]]
    assert [draw.generated for draw in runner.draws] == [[], [7], [7, 8]]


def test_logprobs_belong_to_each_requests_own_row():
    _, scheduler = setup()
    for seed in range(3):
        add(scheduler, text_of(5, seed), 1, SamplingSettings(seed=seed), top_logprobs=3)
    for seed, update in enumerate(drain(scheduler)):
        logits = logits_after(text_of(5, seed)).astype(np.float64)
        expected = logits - np.logaddexp.reduce(logits)
        assert update.logprobs.chosen == pytest.approx(expected[update.token], abs=1e-5)
        assert dict(update.logprobs.top) == pytest.approx({t: expected[t] for t in expected.argsort()[-3:]})
        assert update.logprobs.top[0][0] == expected.argmax()
