"""Recurrent state cannot be rewound, and still nothing is lost: trees, checkpoints, pauses, failed passes."""

import random
from unittest import mock

import numpy as np
import pytest

from ntx.convert.synth import blueprint_of, write_random
from ntx.decode.draft.lookup import LookupDrafter
from ntx.decode.draft.pacing import FixedSize
from ntx.decode.draft.speculation import Speculation
from ntx.decode.logprobs import logprobs_of
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import PassError, Scheduler
from ntx.errors import EngineError, ModelError, UsageError
from ntx.families.description import known_families
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from
from ntx.plan.options import RuntimeOptions
from ntx.runtime.passes import NO_PARENT, Row, sole_sequence
from ntx.runtime.setup import prepare
from tests.engine.backends import DEVICES, GPU, HALF_TOLERANCE, load, worst_error
from tests.engine.conversation import Vocabulary

DICE = random.Random(0)


def text(length, dice=DICE):
    return dice.choices(range(Vocabulary.vocab_size), k=length)


def written(folder, name, **keys):
    family = known_families()[name]
    blueprint = blueprint_of("tiny", family, family.tiny)
    blueprint.keys.update(keys)
    write_random(blueprint, folder / "model.gguf", "F16")
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return written(tmp_path_factory.mktemp("recurrent"), "qwen35")


@pytest.fixture(scope="module")
def plain(path):
    with load(path, "cpu", ctx=5000, rows=256, exact=True) as runner:
        yield runner


class Chats:
    """Checks each token's probability against that of a lone prefill. With `exact` they are equal."""

    def __init__(self, runner, plain, parallel=1, speculation=None):
        self.scheduler, self._plain = Scheduler(runner, Vocabulary(), parallel, speculation), plain
        self._updates, self._rounding = [], 0 if runner.plan.limits.exact else 0.01

    def add(self, prompt, count=6):
        settings = AnswerSettings(
            SamplingSettings(temperature=0.7, seed=1), count, ignore_eos=True, top_logprobs=0
        )
        self.scheduler.add(generation := self.scheduler.prepare(Request(prompt, settings)))
        return generation

    def step(self):
        self._updates += self.scheduler.step()

    def finish(self):
        while self.scheduler.busy:
            self.step()
        for generation in dict.fromkeys(update.generation for update in self._updates):
            updates = [update for update in self._updates if update.generation is generation]
            rows = logits_from(self._plain, generation.tokens[:-1], len(generation.tokens) - len(updates) - 1)
            for update, logits in zip(updates, rows, strict=True):
                alone = logprobs_of(logits, update.token, 0).chosen
                assert abs(update.logprobs.chosen - alone) <= self._rounding
        self._updates.clear()

    def ask(self, prompt, count=6):
        generation = self.add(prompt, count)
        self.finish()
        return generation


@pytest.mark.parametrize("backend", DEVICES)
def test_each_branch_of_a_tree_has_its_own_past_and_one_is_kept(path, plain, backend):
    prompt, tokens, parents = text(5), text(8), [NO_PARENT, 0, 0, 1, 2, 3, 1, 5]
    lines = []
    for token, parent in zip(tokens, parents, strict=True):
        lines.append([*(prompt if parent == NO_PARENT else lines[parent]), token])
    with load(path, backend) as runner:
        feed(runner, prompt)
        pages = sole_sequence(runner)
        runner.forward(
            [Row(line[-1], 0, len(line) - 1, 5 + at, parents[at], True) for at, line in enumerate(lines)],
            pages,
        )
        ours = [runner.logits(row) for row in range(len(lines))]
        runner.copy_kv([(5 + node, 5 + depth) for depth, node in enumerate((0, 1, 3, 5, 7))])
        runner.recurrent.accept([(0, 5 + 7)])
        lines.append([*lines[7], 9])
        runner.forward([Row(9, 0, 10, 10, wants_logits=True)], pages)
        ours.append(runner.logits(0))
    expected = [next(logits_from(plain, line, len(line) - 1)) for line in lines]
    assert worst_error(np.array(ours), np.array(expected)) < HALF_TOLERANCE


def test_going_back_is_refused_and_harms_nothing(path):
    with load(path, "cpu") as runner:
        tokens = text(9)
        expected = feed(runner, tokens)
        feed(runner, tokens[:8])
        for slot in (7, 9):
            with pytest.raises(ValueError, match="cannot go back or skip"):
                feed(runner, tokens[8:], slot)
        assert feed(runner, tokens[8:], 8) == expected


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_agents_turn_computes_its_new_tokens_and_few_others(path, backend):
    with (
        load(path, backend, ctx=2048, rows=128, exact=True) as runner,
        load(path, backend, ctx=2048, rows=256, exact=True) as plain,
    ):
        chats, prompt = Chats(runner, plain), text(500)
        last = chats.ask(prompt, 20)
        for turn in range(8):
            # Every other template drops the answer's reasoning, and the tag that opened it.
            kept = last.tokens if turn % 2 else prompt[:-4]
            prompt = kept + text(DICE.randrange(5, 150))
            last = chats.ask(prompt, 20)
            assert len(kept) - last.cached_tokens <= 64
        assert len(prompt) - chats.ask(prompt).cached_tokens <= 64


def test_forks_and_long_prompts_leave_checkpoints(path, plain):
    with load(path, "cpu", ctx=5000, rows=256, exact=True) as runner:
        chats, system = Chats(runner, plain), text(4300)
        assert [chats.ask(system + text(100), 2).cached_tokens for _ in range(3)] == [0, 4096, 4288]


def test_answers_to_one_prompt_read_it_once(path, plain):
    with load(path, "cpu", ctx=1024, rows=64, sequences=3, exact=True) as runner:
        chats, prompt = Chats(runner, plain, 3), text(300)
        asked = [chats.add(prompt) for _ in range(3)]
        chats.finish()
        assert [each.cached_tokens for each in asked] == [0, 256, 256]


def test_answer_that_is_paused_goes_on(path, plain):
    with load(path, "cpu", ctx=160, sequences=2, exact=True) as runner:
        chats = Chats(runner, plain, 2)
        asked, paused = [chats.add(text(20), 100) for _ in range(2)], False
        while chats.scheduler.busy:
            chats.step()
            paused |= bool(chats.scheduler.waiting)
        chats.finish()
        assert paused
        assert [len(each.tokens) for each in asked] == [120, 120]


@pytest.mark.parametrize(("seed", "exact"), [(0, True), (1, True), (2, False)])  # trees grow only without it
def test_no_mix_of_chats_cancellations_and_failures_gives_a_wrong_answer(path, plain, seed, exact):
    dice, asked, failures = random.Random(seed), [], 0
    with load(path, "cpu", ctx=640, rows=40, sequences=3, exact=exact) as runner:
        chats, forward = Chats(runner, plain, 3, Speculation([LookupDrafter()], FixedSize(4))), runner.forward

        def failing(*arguments):
            forward(*arguments)
            raise EngineError("The drive is gone.")

        for _ in range(250):
            if dice.random() < 0.2:
                earlier = dice.choice(asked[-5:]).tokens if asked else []
                kept = earlier[: dice.choice((len(earlier), len(earlier), dice.randint(0, len(earlier))))][
                    :200
                ]
                asked.append(chats.add(kept + text(dice.randint(1, 25), dice) * 2, dice.randint(1, 12)))
            if asked and dice.random() < 0.03:
                chats.scheduler.remove(dice.choice(asked[-3:]))
            if chats.scheduler.busy and dice.random() < 0.04:
                with mock.patch.object(runner, "forward", failing), pytest.raises(PassError):
                    chats.step()
                failures += 1
            elif chats.scheduler.busy:
                chats.step()
        chats.finish()
    assert failures
    assert sum(each.cached_tokens > 0 for each in asked) > 5


@pytest.mark.parametrize("key", ["qwen35.ssm.gate_lower_bound", "prism.hadamard.version"])
def test_setting_that_is_not_understood_is_refused_by_name(tmp_path, key):
    with pytest.raises(ModelError, match=key):
        load(written(tmp_path, "qwen35", **{key: 1}), "cpu")


def test_skipping_layers_to_draft_is_refused(path):
    with pytest.raises(UsageError, match="recurrent layers"):
        prepare(GgufFile.open(path), RuntimeOptions(device="cpu", self_spec=True))
