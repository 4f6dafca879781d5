"""Where RAM has no room for a long context, weights hold its VRAM, and go to the drive as it fills."""

import os
import random
import shutil

import numpy as np
import pytest

from ntx.decode.draft.lookup import LookupDrafter
from ntx.decode.draft.pacing import FixedSize
from ntx.decode.draft.speculation import Speculation
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.errors import EngineError
from ntx.families.description import known_families
from ntx.measure.sequence import feed
from ntx.plan.loans import at_depth
from ntx.runtime.passes import PAGE_SIZE, PAGE_STORE, Row
from tests.engine.backends import DEVICES, GPU, load
from tests.engine.conversation import Vocabulary
from tests.engine.random_model import RandomModel, Shape
from tests.engine.test_loans import LENGTHS, in_passes_of, link_bytes_of_a_token
from tests.engine.test_mixtures import caches
from tests.engine.test_prefix_cache import FIRST, SECOND, ask, process, text

DROPPING = {"ctx": 512, "rows": 40, "tiers": (1, 0, 0), "spilled": 448, "drops": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = Shape(width=128, ffn=768, heads=2, kv_heads=1, head_size=64, vocab=Vocabulary.vocab_size)
    return RandomModel(tmp_path_factory.mktemp("dropping") / "model.gguf", "F16", shape)


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_it_changes_no_bit_beside_a_long_pass_that_borrows_too(model, backend, kv_type):
    lengths = LENGTHS if backend == "emulated" else (*LENGTHS, *[40] * 9, 32)
    tokens = model.tokens(sum(lengths))
    with load(model.path, backend, ctx=512, rows=40, kv_type=kv_type) as plain:
        expected = in_passes_of(plain, tokens, lengths)
    options = {**DROPPING, "tiers": (6, 1, 1), "own_rows": 8, "jitter_us": 200}
    with load(model.path, backend, kv_type=kv_type, **options) as runner:
        np.testing.assert_array_equal(in_passes_of(runner, tokens, lengths), expected)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("name", [name for name, each in known_families().items() if each.generates])
def test_no_family_minds_what_weights_leave_in_its_pages(tiny_gguf, name, backend):
    path, tokens = tiny_gguf(name, "F16"), list(range(sum(LENGTHS)))
    options = {"ctx": 128, "rows": 40, "tiers": (1, 0, 0)}
    if experts := known_families()[name].tiny.sizes.experts:
        options["experts"] = caches(experts // 2, 99)
    with load(path, backend, **options) as plain:
        expected = in_passes_of(plain, tokens, LENGTHS)
    with load(path, backend, spilled=32, drops=True, **options) as runner:
        not_numbers = bytearray(b"\xff") * runner._loaded().bytes_in(PAGE_STORE)
        for page in range(runner.kv_pages):
            runner._loaded().restore(PAGE_STORE, page, 0, not_numbers)
        np.testing.assert_array_equal(in_passes_of(runner, tokens, LENGTHS), expected)


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("in_ram", [8, 2], ids=["RAM has the rest", "the drive is read anyway"])
def test_experts_go_and_come_back(tiny_model, backend, in_ram):
    path = tiny_model("qwen3-moe").gguf("q8_0")
    lengths = (1, 24, 1, 12, 1) if backend == "emulated" else (1, 24, 1, 24, 24, 1, 12, 1)
    tokens = list(range(sum(lengths)))
    with load(path, backend, ctx=96, rows=24, experts=caches(36, 0)) as plain:
        expected = in_passes_of(plain, tokens, lengths)
    options = {"ctx": 96, "rows": 24, "own_rows": 4, "spilled": 64, "drops": True, "jitter_us": 200}
    with load(path, backend, experts=caches(30, in_ram), **options) as runner:
        np.testing.assert_array_equal(in_passes_of(runner, tokens, lengths), expected)
        assert runner._loaded().loans_out()[0] > 0
        for page in range(runner.kv_pages):
            runner.dear_pages.empty(page)
        for _ in range(1 if backend == "emulated" else 20):
            np.testing.assert_array_equal(in_passes_of(runner, tokens, [1]), expected[:1])
        assert backend == "emulated" or runner._loaded().loans_out()[0] == 0


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_weights_stay_away_until_the_pages_are_emptied_and_the_others_stay_whole(model, backend):
    tokens, table = model.tokens(42), [15, 9]

    def chat(runner, positions):
        runner.forward([Row(tokens[at], 0, at, at, wants_logits=True) for at in positions], [table])
        return runner.logits(len(positions) - 1)

    with load(model.path, backend, **DROPPING) as runner:
        feed(runner, model.tokens(200))
        planned = at_depth(runner.plan, 7 * PAGE_SIZE).pass_bytes["C"]
        assert [link_bytes_of_a_token(runner, 0) for _ in range(6)] == [planned] * 6
        assert planned > 0
        chat(runner, range(40))
        expected = chat(runner, [40])
        for page in range(7):
            runner.dear_pages.empty(page)
        for _ in range(4):
            before = runner.link_bytes
            np.testing.assert_array_equal(chat(runner, [40]), expected)
        assert runner.link_bytes == before


def test_after_a_failed_return_nothing_is_lost(model, tmp_path):
    path = shutil.copy2(model.path, tmp_path / "copy.gguf")
    content, status = path.read_bytes(), path.stat()
    with load(path, "cpu", **DROPPING) as runner:
        feed(runner, model.tokens(200))
        expected = in_passes_of(runner, [1], [1])
        for page in range(1, 7):
            runner.dear_pages.empty(page)
        feed(runner, [1]), feed(runner, [1])
        path.write_bytes(content[:4096])
        with pytest.raises(EngineError):
            feed(runner, [1])
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        for _ in range(4):
            np.testing.assert_array_equal(in_passes_of(runner, [1], [1]), expected)
        assert link_bytes_of_a_token(runner, 0) == 0


@pytest.mark.parametrize(("tokens_between", "reused"), [(20, 128), (40, 0)])
def test_an_idle_prefix_is_kept_until_it_has_cost_too_much(model, tokens_between, reused):
    with load(model.path, "cpu", **DROPPING) as runner:
        scheduler = Scheduler(runner, Vocabulary())
        ask(scheduler, FIRST)
        short = Request(text(3, 5), AnswerSettings(max_tokens=tokens_between, ignore_eos=True))
        streamed = [runner.link_bytes for _ in scheduler.generate(scheduler.prepare(short))]
        assert (streamed[-1] > streamed[-2]) == bool(reused)
        cached, answer = ask(scheduler, SECOND)
    assert cached == reused
    assert answer == process(model.path, None, *[FIRST][: bool(reused)], SECOND, rows=40)[1]


def test_idle_prefixes_that_displace_no_weight_stay(model):
    with load(model.path, "cpu", **{**DROPPING, "spilled": 256}) as runner:
        scheduler = Scheduler(runner, Vocabulary())
        ask(scheduler, FIRST)
        short = Request(text(3, 5), AnswerSettings(max_tokens=50, ignore_eos=True))
        list(scheduler.generate(scheduler.prepare(short)))
        assert (ask(scheduler, SECOND)[0], runner.link_bytes) == (128, 0)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_pages_that_are_copied_or_restored_get_room_too(model, tmp_path, backend):
    forked = FIRST[:140] + text(4, 9)
    expected = process(model.path, None, FIRST, forked, backend=backend, rows=40)
    assert expected[0] == 140
    assert process(model.path, tmp_path, FIRST, forked, backend=backend, **DROPPING) == expected
    restored = process(model.path, tmp_path, SECOND, backend=backend, **DROPPING)
    assert restored == process(model.path, None, FIRST, SECOND, backend=backend, rows=40)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gpt-oss", "qwen4exp"])
def test_answers_stay_the_same_while_chats_fork_draft_and_fall_idle(tiny_gguf, monkeypatch, name):
    monkeypatch.setattr("ntx.runtime.runner._IDLE_READINGS", 2)
    options = {"ctx": 384, "rows": 40, "tiers": (1, 0, 0), "sequences": 3, "exact": True}
    if experts := known_families()[name].tiny.sizes.experts:
        options["experts"] = caches(2 * experts, 3)

    def answers_and_loans(**dropping):
        chance, generations, loans = random.Random(1), [], []
        histories = [chance.choices(range(40), k=250) for _ in range(3)]
        with load(tiny_gguf(name, "F16"), "cpu", **options, **dropping) as runner:
            scheduler = Scheduler(runner, Vocabulary(), 3, Speculation([LookupDrafter()], FixedSize(4)))
            for _ in range(25):
                for _ in range(chance.choice([1, 1, 2, 3])):
                    prompt = chance.choice(histories)[: chance.choice([3, 10, 40, 70, 140, 250])]
                    settings = AnswerSettings(SamplingSettings(temperature=0), 25, ignore_eos=True)
                    generations.append(scheduler.prepare(Request([*prompt, chance.randrange(40)], settings)))
                    scheduler.add(generations[-1])
                while scheduler.busy:
                    scheduler.step()
                    loans.append(runner._loaded().loans_out()[0])
        return [each.tokens for each in generations], loans

    answers, loans = answers_and_loans(spilled=288, drops=True)
    assert answers == answers_and_loans()[0]
    assert np.count_nonzero(np.diff(loans) < 0) > 3
