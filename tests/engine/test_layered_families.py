"""The families with loops, scans or pooled keys, against transformers and llama.cpp."""

import json
import shutil

import numpy as np
import pytest

from ntx.convert.converter import convert
from ntx.convert.synth import blueprint_of, write_random
from ntx.families.description import known_families
from ntx.measure.sequence import logits_from
from tests.engine.backends import (
    HALF_TOLERANCE,
    INT8_TOLERANCE,
    guessed_logits,
    load,
    prefill_then_decode,
    typical_error,
    worst_error,
)
from tests.engine.routing import beside_transformers
from tests.engine.test_family_references import assert_tokens_of_llama_cpp
from tests.support.layered_models import LAYERED_MODELS, layered_model, published_deepseek_config
from tests.support.llama_cpp import second_half_logprobs
from tests.support.rewritten_gguf import widened
from tests.support.tiny_models import VOCAB_SIZE

# Enough for two of the longest blocks of pooled keys.
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 262).tolist()
BACKENDS = [
    "cpu",
    pytest.param("emulated", marks=pytest.mark.full),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def tokens_for(name, backend):
    if name == "deepseek-v4":
        return TOKENS[: 132 if backend == "emulated" else None]
    return TOKENS[: 36 if backend == "emulated" else 100]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERED_MODELS)
def test_own_conversion_matches_transformers(name, backend):
    model = layered_model(name)
    with load(model.gguf(), backend, ctx=288, rows=50) as runner:
        ours, theirs = beside_transformers(runner, model, tokens_for(name, backend), 7, near_tie=0.01)
    assert worst_error(ours, theirs[:, :VOCAB_SIZE]) < 0.01


@pytest.mark.full
@pytest.mark.parametrize("name", LAYERED_MODELS)
def test_llama_cpps_files_match_transformers(name):
    model = layered_model(name)
    # Its experts are MXFP4, whose fast kernels round their input.
    backend = "reference" if name == "deepseek-v4" else "cpu"
    with load(model.gguf_by_llama_cpp("f16"), backend, ctx=288) as runner:
        ours, theirs = beside_transformers(runner, model, tokens_for(name, backend), 5, near_tie=0.01)
    assert worst_error(ours, theirs[:, :VOCAB_SIZE]) < 0.01


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "writer"),
    # The next test has its DeepSeek.
    [(name, "ntx") for name in LAYERED_MODELS]
    + [(name, "llama.cpp") for name in LAYERED_MODELS if name != "deepseek-v4"],
)
def test_llama_cpp_chooses_the_same_tokens(llama_cpp, tmp_path, name, writer):
    model = layered_model(name)
    assert_tokens_of_llama_cpp(
        llama_cpp, model.gguf() if writer == "ntx" else model.gguf_by_llama_cpp("f16"), tmp_path
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "packed", "tolerance"), [("reference", "", HALF_TOLERANCE), ("cpu", "MXFP4", INT8_TOLERANCE)]
)
def test_llama_cpps_deepseek_differs_only_by_its_rounding(llama_cpp, tmp_path, backend, packed, tolerance):
    """The file is BF16 and MXFP4. llama.cpp rounds a product's input to BF16 for one and int8 for the other.

    That turns so many of a random model's routers and indexers that llama.cpp agrees with itself, on the
    same weights as F32, at under 90% of the tokens. So it gets as F32 each type whose input we do not round.
    """
    path, count = layered_model("deepseek-v4").gguf_by_llama_cpp("f16"), 256
    tokens, theirs = second_half_logprobs(
        llama_cpp, widened(path, tmp_path / "wide.gguf", packed), tmp_path, count
    )
    with load(path, backend) as runner:
        ours = np.array(list(logits_from(runner, tokens[:-1], count // 2)))
    assert typical_error(*(each - each.mean(1, keepdims=True) for each in (ours, theirs))) < tolerance
    assert np.mean(ours.argmax(1) == theirs.argmax(1)) > 0.9


@pytest.mark.full
@pytest.mark.parametrize("name", ["inkling2_loop", "nemotron_h_moe", "glm5-next", "deepseek4"])
def test_llama_cpp_runs_synthetic_files_alike(llama_cpp, tmp_path, name):
    family = known_families()[name]
    write_random(blueprint_of("tiny", family, family.tiny), tmp_path / "model.gguf", "F16")
    assert_tokens_of_llama_cpp(llama_cpp, tmp_path / "model.gguf", tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["nemotron", "glm5"])
def test_drafting_head_matches_transformers_modules(name, backend):
    model, known = layered_model(name), 29
    tokens = TOKENS[: known + 4]
    ours = guessed_logits(model.gguf(), backend, tokens, known)
    assert worst_error(ours, model.draft_logits(tokens, known)[known:]) < 0.01


def assert_same_model(first, second):
    with load(first, "cpu") as one, load(second, "cpu") as other:
        np.testing.assert_array_equal(*(prefill_then_decode(each, TOKENS[:20], 1) for each in (one, other)))


@pytest.mark.parametrize("name", ["inkling", "nemotron", "glm5", "deepseek-v4"])
def test_file_converts_to_another(tmp_path, name):
    convert(layered_model(name).gguf(), tmp_path / "again.gguf", "f16")
    assert_same_model(layered_model(name).gguf(), tmp_path / "again.gguf")


PUBLISHED = {
    "deepseek-v4": published_deepseek_config,
    "nemotron": lambda config: config | {"layers_block_type": None, "hybrid_override_pattern": "MEM*E"},
    "inkling": lambda config: {
        "model_type": "inkling2_loop",
        "text_config": config
        | {"layer_types": None, "local_layer_ids": [0, 1, 3, 4, 6], "loop_num_passes": None},
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_keys_give_the_same_model(tmp_path, name):
    folder = shutil.copytree(layered_model(name).folder, tmp_path / "checkpoint")
    config = folder / "config.json"
    config.write_text(json.dumps(PUBLISHED[name](json.loads(config.read_text()))))
    convert(folder, tmp_path / "model.gguf", "f16")
    assert_same_model(layered_model(name).gguf(), tmp_path / "model.gguf")
