"""Two chats side by side through the scheduler: a first turn, a second, and the second asked again."""

import random
from unittest import mock

import numpy as np

from ntx.decode.draft.models import ModelDrafter
from ntx.decode.draft.pacing import FixedSize
from ntx.decode.draft.speculation import Speculation
from ntx.decode.logprobs import logprobs_of
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.measure.sequence import logits_from
from tests.decode.fakes import ByteVocabulary


class Vocabulary(ByteVocabulary):
    vocab_size = 1024

    def stream_decoder(self):
        return mock.Mock(**{"push.return_value": "", "flush.return_value": ""})


class Conversation:
    def __init__(self, runner, draft=None, answer_tokens=40, drafter=None):
        size = Vocabulary.vocab_size
        if draft and draft.network.guesses_in_chains:  # it drafts only here, and cannot grow a tree
            likeliest = draft.likeliest
            draft.likeliest = lambda _, *others: likeliest(1, *others)
        drafter = ModelDrafter(draft, size, size) if draft else drafter
        speculation = drafter and Speculation([drafter], FixedSize(16))
        self._scheduler = Scheduler(runner, Vocabulary(), 2, speculation)
        self._dice, self._answer_tokens = random.Random(0), answer_tokens
        self.generations, self.updates, self.passes = [], [], 0

    def hold(self, lengths):
        follow_ups = [said + self._text(20) for said in self.ask([self._text(each) for each in lengths])]
        self.ask(follow_ups)
        self.ask(follow_ups)

    def errors(self, generation, plain):
        """How far each token's log-probability is from the one that a lone prefill gives."""
        updates = [update for update in self.updates if update.generation is generation]
        rows = logits_from(plain, generation.tokens[:-1], len(generation.tokens) - len(updates) - 1)
        return np.abs(
            [
                update.logprobs.chosen - logprobs_of(logits, update.token, 0).chosen
                for update, logits in zip(updates, rows, strict=True)
            ]
        )

    def ask(self, prompts):
        # Warm enough that answers leave a tree's first branch, and cool enough that they stay in the tree.
        sampling = SamplingSettings(temperature=0.3, seed=len(self.generations))
        settings = AnswerSettings(sampling, self._answer_tokens, ignore_eos=True, top_logprobs=0)
        asked = [self._scheduler.prepare(Request(prompt, settings)) for prompt in prompts]
        for generation in asked:
            self._scheduler.add(generation)
        while self._scheduler.busy:
            self.updates += self._scheduler.step()
            self.passes += 1
        self.generations += asked
        return [generation.tokens for generation in asked]

    def _text(self, length):
        return self._dice.choices(range(Vocabulary.vocab_size), k=length)
