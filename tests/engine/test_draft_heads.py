"""The drafting heads of GLM and DeepSeek, and heads that come as a file of their own."""

import re
import shutil

import gguf
import numpy as np
import pytest

import ntx
from ntx.convert.converter import convert
from ntx.decode.draft.own_head import HeadDrafter
from ntx.errors import ModelError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from tests.engine.backends import GPU, HALF_TOLERANCE, guessed_logits, load, prefill_then_decode, worst_error
from tests.engine.conversation import Conversation
from tests.engine.routing import head_beside_transformers
from tests.support.head_models import HEAD_MODELS, head_model
from tests.support.hybrid_models import HYBRID_FAMILIES, hybrid_model
from tests.support.layered_models import layered_model
from tests.support.llama_cpp import draft_logits
from tests.support.rewritten_gguf import rewritten, widened
from tests.support.synthetic import write_tiny, write_without_choices
from tests.support.tiny_models import VOCAB_SIZE

KNOWN = 30
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, KNOWN + 4).tolist()
FULL = pytest.mark.full


def guessed(path, backend="cpu"):
    return guessed_logits(path, backend, TOKENS, KNOWN)


def in_two_files(model, folder, write=shutil.copy):
    """The model's and the head's, from llama.cpp's converter."""
    paths = folder / "Model-F16.gguf", folder / "mtp-Model-F16.gguf"
    for path, flag in zip(paths, ("--no-mtp", "--mtp"), strict=True):
        write(model.gguf_by_llama_cpp("f16", flag), path)
    return paths


def files_of(name, folder):
    """ntx converts no head of DeepSeek V4. Its files are widened, or fast kernels would round their input."""
    model = head_model(name)
    return in_two_files(model, folder, write=widened) if name == "deepseek-v4" else (model.gguf(),) * 2


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=FULL), GPU])
@pytest.mark.parametrize(
    "name", ["glm4moe", "glm-flash", *(pytest.param(f"deepseek-v{at}", marks=FULL) for at in (3, 4))]
)
def test_head_matches_transformers_modules(tmp_path, name, backend):
    path, _ = files_of(name, tmp_path)
    ours, theirs = head_beside_transformers(path, backend, head_model(name), TOKENS, KNOWN, HALF_TOLERANCE)
    assert worst_error(ours, theirs) < 0.01


@FULL
@pytest.mark.parametrize("name", HEAD_MODELS)
def test_head_matches_llama_cpps(llama_cpp, tmp_path, name):
    path, head = files_of(name, tmp_path)
    assert worst_error(guessed(path), draft_logits(llama_cpp, path, head, TOKENS, KNOWN)) < 0.01


@FULL
def test_deepseeks_packed_head_is_read_as_it_comes(tmp_path):
    model = head_model("deepseek-v4")
    path, _ = in_two_files(model, tmp_path)
    assert worst_error(guessed(path, "reference"), model.draft_logits(TOKENS, KNOWN)) < 0.01


@FULL
@pytest.mark.parametrize("name", ["glm4moe", "glm-flash"])
def test_own_conversion_gives_the_head_of_llama_cpps(name):
    model = head_model(name)
    np.testing.assert_array_equal(guessed(model.gguf()), guessed(model.gguf_by_llama_cpp("f16")))


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("architecture", ["glm4moe", "deepseek2", "deepseek4"])
def test_chats_with_the_heads_guesses_are_those_of_plain_passes(tmp_path, architecture, backend):
    path = write_without_choices(tmp_path / "model.gguf", architecture)
    with (
        load(path, backend, ctx=512, rows=48, sequences=2, mtp=True) as runner,
        load(path, backend, ctx=512, rows=48) as plain,
    ):
        likeliest = runner.likeliest  # a random head is sure of nothing, and would not guess
        runner.likeliest = lambda *arguments: [[(token, 0.9) for token, _ in likeliest(1, 1.0, 0)[0]]]
        talk = Conversation(runner, drafter=HeadDrafter(runner), answer_tokens=8)
        talk.hold(lengths=(70, 40))
        assert all(each.drafted_tokens for each in talk.generations)
        assert all(each.cached_tokens for each in talk.generations[2:])
        errors = np.concatenate([talk.errors(generation, plain) for generation in talk.generations])
    assert errors.max() < 0.01


@pytest.mark.parametrize("stripped", ["blk.3.", "blk.3.nextn."])
@pytest.mark.parametrize("architecture", ["glm4moe", "deepseek2", "deepseek4"])
def test_file_that_has_lost_its_head_runs(tmp_path, architecture, stripped):
    whole, path = write_tiny(tmp_path, architecture, "F16"), tmp_path / "model.gguf"
    rewritten(whole, path, lambda tensor: None if tensor.name.startswith(stripped) else tensor.data)
    with load(whole, "cpu", mtp=True) as one, load(path, "cpu", mtp=True) as other:
        assert one.network.draft_head and not other.network.draft_head
        np.testing.assert_array_equal(*(prefill_then_decode(each, TOKENS, 2) for each in (one, other)))


@pytest.fixture
def parted(tmp_path):
    """A synthetic file, and the same as two files in a folder."""
    whole, folder = write_tiny(tmp_path, "deepseek2", "F16"), tmp_path / "parted"
    folder.mkdir()
    rewritten(whole, folder / "model.gguf", lambda at: None if at.name.startswith("blk.3.") else at.data)
    rewritten(
        whole, folder / "mtp-model.gguf", lambda at: None if re.match(r"blk\.[012]\.", at.name) else at.data
    )
    return whole, folder / "model.gguf", folder / "mtp-model.gguf"


def test_head_beside_the_model_is_found_among_other_files(parted):
    whole, path, head = parted
    shutil.copy(whole, path.with_name("model-mtp.gguf"))
    path.with_name("mtp-model.GGUF").write_text("not a model")
    head = head.rename(head.with_name("another name with MTP.gguf"))
    assert GgufFile.open(path).paths == (path, head)
    np.testing.assert_array_equal(guessed(path), guessed(whole))
    with pytest.raises(ModelError, match="is a model's head for drafting"):
        ntx.load(head, device="cpu")


@pytest.mark.parametrize("differs", ["weights", "shape"])
def test_head_of_another_model_is_left_alone(parted, differs):
    _, path, head = parted
    contents = gguf.GGUFReader(head, "r+")
    if differs == "weights":
        next(at for at in contents.tensors if at.name == "output_norm.weight").data[0] += 1
    else:
        contents.fields["deepseek2.expert_used_count"].parts[-1][0] += 1
    network = read_network(GgufFile.open(path))
    assert network.paths == (path,) and not network.draft_head


def test_damaged_head_is_named(parted):
    _, path, head = parted
    source = head.rename(head.with_suffix(".old"))
    rewritten(source, head, lambda at: None if "enorm" in at.name else at.data)
    with pytest.raises(ModelError, match=r"mtp-model\.gguf is damaged: tensor blk\.3\.nextn\.enorm"):
        ntx.load(path, device="cpu")


def test_converting_a_model_leaves_the_head_beside_it_a_file_of_its_own(parted):
    _, path, head = parted
    convert(path, again := path.with_name("again.gguf"), "q8_0")
    assert GgufFile.open(again).paths == (again, head)


@FULL
@pytest.mark.parametrize("name", ["qwen35", "qwen4exp", "glm5", "nemotron"])
def test_llama_cpps_two_files_draft_as_its_one_does(tmp_path, name):
    model = (hybrid_model if name in HYBRID_FAMILIES else layered_model)(name)
    path, _ = in_two_files(model, tmp_path)
    np.testing.assert_array_equal(guessed(path), guessed(model.gguf_by_llama_cpp("f16")))
