"""A model's file may list tokens that no answer is to have, as Gemma 4's does for images and sound."""

import json
import shutil

import pytest

from ntx.convert.converter import convert
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import Sampler, SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.errors import ModelError
from ntx.gguf.file import GgufFile
from ntx.text.tokenizer import SUPPRESSED_IDS_KEY, Tokenizer
from tests.engine.backends import DEVICES, load
from tests.engine.test_draws import ROWS, VOCAB, assert_is_drawn, mask_of, model_with
from tests.support.small_gguf import TOKENS, write_small_gguf

PROMPT, COUNT = [5, 300, 17, 420], 12


def greedy_by_transformers(model, **options):
    import torch

    answer = model.reference.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=COUNT, eos_token_id=None, **options
    )
    return answer[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("sampling", [{}, {"top_n_sigma": 1.0}], ids=["native", "chain"])
def test_answer_is_that_of_transformers(tiny_model, tmp_path, sampling):
    model = tiny_model("qwen3")
    suppressed = greedy_by_transformers(model)[:3]
    folder = shutil.copytree(model.folder, tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    convert(folder, path := tmp_path / "model.gguf", "f16")
    wanting = SamplingSettings(temperature=0, logit_bias={suppressed[0]: 100}, **sampling)
    with load(path, "cpu") as runner:
        scheduler = Scheduler(runner, Tokenizer.from_gguf(GgufFile.open(path)), 1)
        answer = scheduler.prepare(Request(PROMPT, AnswerSettings(wanting, COUNT, ignore_eos=True)))
        list(scheduler.generate(answer))
    assert answer.tokens[len(PROMPT) :] == greedy_by_transformers(model, suppress_tokens=suppressed)


@pytest.mark.parametrize("backend", DEVICES)
def test_no_temperature_draws_them_but_a_mask_may_insist(tmp_path, backend):
    suppressed = range(0, VOCAB, 2)
    with load(model_with(tmp_path), backend) as runner:
        runner.forward(ROWS, [[0]])
        for settings in ({"temperature": 100}, {"top_k": VOCAB - 1}, {"top_p": 0.9, "repeat_penalty": 1.3}):
            sampler = Sampler(SamplingSettings(seed=1, **settings), suppressed)
            for draw in (sampler.draw(0, PROMPT, 2) for _ in range(4)):
                token = runner.draw(draw)
                assert token not in suppressed
                assert_is_drawn(token, runner.logits(0), draw)
        assert runner.draw(sampler.draw(0, PROMPT, 2, mask_of([8]))) == 8


def tokenizer_with(folder, listed):
    return Tokenizer.from_gguf(
        GgufFile.open(write_small_gguf(folder / "m.gguf", {SUPPRESSED_IDS_KEY: listed}))
    )


def test_ids_outside_the_vocabulary_are_dropped_as_in_llama_cpp(tmp_path):
    assert tokenizer_with(tmp_path, [-1, 7, len(TOKENS)]).suppressed_ids == {7}


@pytest.mark.parametrize("listed", ["7", [0.5], list(range(len(TOKENS)))], ids=["text", "floats", "all"])
def test_unusable_list_is_refused(tmp_path, listed):
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.suppress_tokens"):
        tokenizer_with(tmp_path, listed)
