"""Families with recurrent layers, against transformers, on files that llama.cpp's converter wrote."""

import json
import shutil

import gguf
import numpy as np
import pytest

import ntx
from ntx.convert.converter import convert
from ntx.convert.synth import blueprint_of, write_random
from ntx.decode.draft.assembly import drafters_of
from ntx.decode.draft.own_head import COMMON_TOKENS, guessed_vocabulary
from ntx.decode.draft.pacing import FixedSize
from ntx.decode.draft.speculation import Speculation
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.errors import ModelError
from ntx.families.description import known_families
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from
from ntx.runtime.passes import Row, sole_sequence
from tests.engine.backends import (
    DEVICES,
    GPU,
    HALF_TOLERANCE,
    KERNEL_SETS,
    guessed_logits,
    load,
    prefill_then_decode,
    worst_error,
)
from tests.engine.conversation import Vocabulary
from tests.engine.routing import beside_transformers
from tests.engine.test_mixtures import CACHES
from tests.support.hybrid_models import HYBRID_FAMILIES, INDEX_BUDGET, hybrid_model, trained_hybrid
from tests.support.llama_cpp import likeliest_tokens
from tests.support.tiny_models import VOCAB_SIZE

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 150).tolist()
CHUNK = 45


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_llama_cpps_files_match_transformers(name, backend):
    model, tokens = hybrid_model(name), TOKENS[: 58 if backend == "emulated" else None]
    assert len(tokens) > max(CHUNK, INDEX_BUDGET) + 8
    # No n-gram reaches back past this one.
    tokens[20] = tokens[-4] = model.reference_tokenizer.eos_token_id
    with load(model.gguf_by_llama_cpp("f16"), backend, rows=CHUNK) as runner:
        assert worst_error(*beside_transformers(runner, model, tokens, 6, near_tie=0.01)) < 0.01


@pytest.mark.parametrize("name", HYBRID_FAMILIES)
@pytest.mark.parametrize("writer", ["llama.cpp", "ntx synth"])
def test_llama_cpp_chooses_the_same_tokens(llama_cpp, tmp_path, name, writer):
    family, path, count = known_families()[name], tmp_path / "model.gguf", 4 * INDEX_BUDGET
    if writer == "ntx synth":
        write_random(blueprint_of("tiny", family, family.tiny), path, "F16")
    else:
        shutil.copy(hybrid_model(name).gguf_by_llama_cpp("f16"), path)
        # The converter turns the indexer off, and llama.cpp cannot run the result.
        if blocks := gguf.GGUFReader(path, "r+").fields.get(f"{name}.attention.compress_ratios"):
            blocks.parts[blocks.data[1]][0] = 4
    tokens, theirs = likeliest_tokens(llama_cpp, path, tmp_path, count)
    with load(path, "cpu") as runner:
        ours = np.array(list(logits_from(runner, tokens[:-1], count // 2)))
    # A near-tie may turn at a few positions: of two tokens, two experts or two blocks.
    assert np.mean(ours.argmax(1) == theirs) > 0.9


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_drafting_head_matches_transformers(name, backend):
    model, known, guesses = hybrid_model(name), 26, 3
    tokens = TOKENS[: known + guesses]
    ours = guessed_logits(model.gguf_by_llama_cpp("f16"), backend, tokens, known)
    assert worst_error(ours, model.draft_logits(tokens, known)[known:]) < 0.01


@pytest.mark.parametrize("backend", DEVICES)
def test_a_head_can_guess_among_the_first_tokens_alone(backend):
    with load(hybrid_model("qwen35").gguf_by_llama_cpp("f16"), backend, rows=12, mtp=True) as runner:
        feed(runner, TOKENS[:3])
        row = Row(5, 0, 3, 3, wants_logits=True)
        runner.forward_draft([row], sole_sequence(runner))
        whole = runner.logits(0)
        vocabulary = int(whole.argmax())  # which leaves out the likeliest
        runner.forward_draft([row], sole_sequence(runner), vocabulary)
        np.testing.assert_array_equal(runner.logits(0), whole[:vocabulary])
        assert runner.likeliest(1, 1.0, 0)[0][0][0] == whole[:vocabulary].argmax()


def test_a_head_guesses_among_all_tokens_while_rare_ones_are_frequent():
    common, rare = [7] * 200, [COMMON_TOKENS] * 8
    assert guessed_vocabulary(common + rare[1:]) == guessed_vocabulary(rare + common) == COMMON_TOKENS
    assert guessed_vocabulary(common + rare) == 0


@pytest.mark.parametrize("backend", DEVICES)
def test_large_heads_read_a_quantised_cache(backend):
    path, tokens = hybrid_model("qwen35").gguf_by_llama_cpp("f16"), TOKENS[:50]
    with load(path, backend, rows=CHUNK, kv_type="q8_0") as runner:
        assert (
            worst_error(prefill_then_decode(runner, tokens, 3), hybrid_model("qwen35").logits(tokens)) < 0.02
        )


@pytest.mark.parametrize("name", ["qwen35", "qwen4exp"])
def test_trained_heads_guesses_are_accepted_and_change_nothing(name):
    path, text = trained_hybrid(name)
    answers = []
    for no_mtp in (True, False):
        with load(path, "cpu", mtp=not no_mtp) as runner:
            drafters = drafters_of(runner)
            scheduler = Scheduler(
                runner, Vocabulary(), 1, Speculation(drafters, FixedSize(4)) if drafters else None
            )
            settings = AnswerSettings(SamplingSettings(temperature=0), 40, ignore_eos=True)
            answers.append(scheduler.prepare(Request(text[:8], settings)))
            list(scheduler.generate(answers[-1]))
    plain, drafted = answers
    assert plain.tokens == drafted.tokens == text[:48]
    assert plain.drafted_tokens == 0
    assert drafted.accepted_tokens >= 24  # of 29, if all three guesses of each round were right


def test_head_is_used_unless_it_is_turned_off():
    path, text = trained_hybrid("qwen35")
    prompt = hybrid_model("qwen35").reference_tokenizer.decode(text[:8])
    for no_mtp in (True, False):
        with ntx.load(path, device="cpu", ctx=256, no_mtp=no_mtp) as model:
            assert bool(model.generate(prompt, max_tokens=30, temperature=0).drafted_tokens) != no_mtp


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next"])
def test_own_conversion_gives_the_logits_of_llama_cpps(name):
    model, results = hybrid_model(name), []
    for path in (model.gguf(), model.gguf_by_llama_cpp("f16")):
        with load(path, "cpu", mtp=True) as runner:
            logits = prefill_then_decode(runner, TOKENS[:30], 2)
            runner.forward_draft([Row(5, 0, 30, 30, wants_logits=True)], sole_sequence(runner))
            results.append(np.vstack([logits, runner.logits(0)]))
    assert worst_error(*results) < HALF_TOLERANCE


def test_checkpoint_that_also_sees_and_has_lost_its_head_converts(llama_cpp, tmp_path):
    from safetensors.torch import load_file, save_file

    model = hybrid_model("qwen35")
    folder = shutil.copytree(model.folder, tmp_path / "seeing")
    tensors = {
        name.replace("model.", "model.language_model.", 1): value
        for name, value in load_file(folder / "model.safetensors").items()
        if not name.startswith("mtp.")
    }
    save_file(
        tensors | {"model.visual.merger.norm.weight": tensors["lm_head.weight"][0].clone()},
        folder / "model.safetensors",
    )
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": text, "vision_config": {}})
    )
    convert(folder, path := tmp_path / "model.gguf", "f16")
    with load(path, "cpu", mtp=True) as runner:
        assert not runner.network.draft_head
        assert worst_error(prefill_then_decode(runner, TOKENS[:20], 2), model.logits(TOKENS[:20])) < 0.01
    tokens, theirs = likeliest_tokens(llama_cpp, path, tmp_path, 32)
    assert np.mean(model.logits(tokens)[16:-1].argmax(1) == theirs) > 0.9


@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_file_converts_to_another_with_its_head_and_table(tmp_path, name):
    source = hybrid_model(name).gguf_by_llama_cpp("f16")
    convert(source, tmp_path / "again.gguf", "f16")
    with load(source, "cpu", mtp=True) as first, load(tmp_path / "again.gguf", "cpu", mtp=True) as second:
        assert second.network.draft_head
        np.testing.assert_array_equal(
            *(prefill_then_decode(each, TOKENS[:20], 2) for each in (first, second))
        )


def test_table_may_be_a_file_of_its_own(tmp_path):
    model, backbone = hybrid_model("qwen4exp"), tmp_path / "model.gguf"
    shutil.copy(model.gguf_by_llama_cpp("f16", "--no-ple"), backbone)
    with pytest.raises(ModelError, match="without its table of n-grams"):
        load(backbone, "cpu")
    table = shutil.copy(model.gguf_by_llama_cpp("f16", "--ple-only"), tmp_path / "any name.GGUF")
    (tmp_path / "broken.gguf").write_text("not a model")
    with (
        load(backbone, "cpu", tiers=(1, 0, 1)) as parted,
        load(model.gguf_by_llama_cpp("f16"), "cpu") as whole,
    ):
        np.testing.assert_array_equal(
            *(prefill_then_decode(each, TOKENS[:40], 2) for each in (parted, whole))
        )
    with pytest.raises(ModelError, match="is a model's table"):
        load(table, "cpu")


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_experts_may_have_gate_and_up_in_one_tensor(backend):
    model, tiers = hybrid_model("qwen35moe"), {"experts": CACHES["all three"]}
    fused = model.gguf_by_llama_cpp("f16", "--fuse-gate-up-exps")
    assert "blk.0.ffn_gate_up_exps.weight" in GgufFile.open(fused).tensors
    with load(fused, backend, **tiers) as one, load(model.gguf_by_llama_cpp("f16"), backend) as two:
        np.testing.assert_array_equal(*(prefill_then_decode(each, TOKENS[:20], 2) for each in (one, two)))


def test_indexer_that_the_file_turns_off_is_refused():
    path = hybrid_model("qwen4exp").gguf_by_llama_cpp("f16", "--no-mtp")
    assert not any(GgufFile.open(path).metadata["qwen4exp.attention.compress_ratios"])
    with pytest.raises(ModelError, match="turns it off"):
        load(path, "cpu")
