"""Every set of kernels against NumPy, on weights that the gguf package dequantised."""

import functools

import numpy as np
import pytest

from ntx.errors import EngineError
from ntx.measure.sequence import feed, logits_from
from tests.engine.backends import (
    DEVICES,
    GPU,
    HALF_TOLERANCE,
    INT8_TOLERANCE,
    KERNEL_SETS,
    load,
    prefill_then_decode,
    worst_error,
)
from tests.engine.random_model import FLOAT_TYPES, TYPES, RandomModel, Shape
from tests.support.tensor_types import block_size

QUANTIZED_TYPES = [name for name in TYPES if name not in FLOAT_TYPES]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    return functools.cache(
        lambda types, shape: RandomModel(folder / f"{hash((types, shape))}.gguf", types, shape)
    )


def ragged(type_name):
    """Rows that end in the middle of whatever the kernels take at once, and that start misaligned."""
    block = max(32, block_size(type_name)[0])
    return Shape(width=min(256, 3 * block), ffn=2048 + min(256, 3 * block), layers=1)


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize("type_name", TYPES)
def test_format(model, type_name, backend):
    random = model(type_name, ragged(type_name))
    tokens = random.tokens(9)
    with load(random.path, backend) as runner:
        logits = prefill_then_decode(runner, tokens, singles=2)
    expected = random.logits(tokens)
    exact = type_name in FLOAT_TYPES or backend == "reference"
    assert worst_error(logits, expected) < (HALF_TOLERANCE if exact else INT8_TOLERANCE)
    if backend in ("cuda", "emulated"):
        assert worst_error(logits[:7], expected[:7]) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES[1:])
@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_format_on_both_sides_of_a_few_rows(tmp_path, type_name, backend):
    """Up to 16 rows have a kernel in three sizes, of which the first two share out a sum alike."""
    # The GEMM rounds a group's scale and minimum to halves. `test_format` has scales that this changes.
    random = RandomModel(tmp_path / "model.gguf", type_name, ragged(type_name), short_scales=True)
    tokens = random.tokens(17)
    expected = random.logits(tokens)
    with load(random.path, backend) as runner:
        many, few, five, two = (prefill_then_decode(runner, tokens[:rows], 0) for rows in (17, 16, 5, 2))
    assert worst_error(many, expected) < HALF_TOLERANCE
    assert worst_error(few, expected[:16]) < HALF_TOLERANCE
    assert worst_error(five, expected[:5]) < HALF_TOLERANCE
    np.testing.assert_array_equal(two, five[:2])


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_every_weight_where_activations_do_not_round(tmp_path, type_name, backend):
    """The head gets only 1 and -1, so one wrong entry of a codebook shows. Each entry is there many times."""
    shape = Shape(width=1024, ffn=256, heads=1, kv_heads=1, layers=1)
    given = {
        "token_embd.weight": np.random.default_rng(0).choice([-1, 1], (shape.vocab, shape.width)),
        "blk.0.attn_output.weight": 0,
        "blk.0.ffn_down.weight": 0,
        "output_norm.weight": 1,
    }
    random = RandomModel(tmp_path / "model.gguf", type_name, shape, given=given)
    with load(random.path, backend) as runner:
        for rows in (1, 3, 7):
            tokens = random.tokens(rows, seed=rows)
            assert worst_error(prefill_then_decode(runner, tokens, 0), random.logits(tokens)) < 2e-5


@pytest.mark.parametrize("backend", KERNEL_SETS[1:])
@pytest.mark.parametrize("rows", [2, 13, 50, 131])
def test_batch_size_with_codebooks_beside_other_formats(model, rows, backend):
    """One input goes to three matrices that differ in their tables, or in their kernels."""
    types = ("IQ2_S", "IQ1_M", "IQ3_S", "Q8_0", "IQ2_XXS", "NVFP4", "IQ3_XXS", "Q2_0", "IQ2_XS")
    random = model(types, Shape(ffn=256, layers=1))
    tokens = random.tokens(rows + 1)
    with load(random.path, backend) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 1), random.logits(tokens)) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_few_rows_of_a_matrix_that_is_both_tall_and_wide(model, backend):
    """On the emulator's six multiprocessors a block has several bands, and a warp several steps in each."""
    random = model("Q8_0", Shape(width=2080, ffn=32, heads=1, kv_heads=1, layers=1, vocab=603))
    tokens = random.tokens(8)
    with load(random.path, backend) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 0), random.logits(tokens)) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES[1:])
@pytest.mark.parametrize(("type_name", "width"), [("Q5_0", 32), ("Q8_0", 352), ("Q6_K", 768), ("Q4_K", 1024)])
def test_narrow_rows_give_the_same_bits_in_bundles_as_alone(model, type_name, width, backend):
    """A matrix has bundles only as far as they divide its rows, and these tiers leave odd numbers."""
    random = model(type_name, Shape(width=width, ffn=256, heads=4, kv_heads=1, layers=1, vocab=224))
    tokens = random.tokens(2)
    results = []
    for tiers in (None, (13, 19, 0)):
        with load(random.path, backend, tiers=tiers) as runner:
            results.append(prefill_then_decode(runner, tokens, 1))
    np.testing.assert_array_equal(*results)
    assert worst_error(results[0], random.logits(tokens)) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", KERNEL_SETS[1:])
@pytest.mark.parametrize("rows", [2, 3, 13, 31, 50, 131])
def test_batch_size_with_mixed_formats(model, rows, backend):
    random = model(("Q4_K", "Q6_K", "F32", "Q8_0", "F16"), Shape(ffn=256, layers=1))
    tokens = random.tokens(rows + 1)
    with load(random.path, backend) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 1), random.logits(tokens)) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", KERNEL_SETS[1:])
@pytest.mark.parametrize(
    ("architecture", "heads", "kv_heads", "head_size"),
    [("llama", 2, 2, 64), ("qwen2", 7, 1, 64), ("qwen3", 4, 2, 128), ("llama", 16, 1, 128)],
)
def test_attention(model, architecture, heads, kv_heads, head_size, backend):
    random = model("F16", Shape(32, 32, heads, kv_heads, head_size, 1, 40, architecture))
    tokens = random.tokens(140)
    # A long chunk, a short one behind it, then single tokens, which a GPU comes to replay from a graph.
    with load(random.path, backend, rows=131) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 4), random.logits(tokens)) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_rope_on_half_of_each_head(model, architecture, backend):
    random = model("F16", Shape(32, 32, 4, 2, 128, 1, 40, architecture, rotated=64))
    tokens = random.tokens(40)
    with load(random.path, backend) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 3), random.logits(tokens)) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_long_context_at_full_width(model, backend):
    """Large enough that a real GPU splits its products and its attention over many blocks."""
    random = model(("Q4_K", "Q6_K"), Shape(1024, 4352, 8, 2, 128, 1, 1003))
    tokens = random.tokens(2200 if backend == "cuda" else 300)
    with load(random.path, backend, ctx=len(tokens)) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 3), random.logits(tokens)) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", KERNEL_SETS[:3])
def test_cpu_takes_any_widths(model, backend):
    random = model("F16", Shape(width=36, ffn=172, heads=3, kv_heads=1, head_size=12))
    tokens = random.tokens(20)
    with load(random.path, backend) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 2), random.logits(tokens)) < HALF_TOLERANCE


def test_gpu_refuses_a_shape_that_it_cannot_run(model):
    with pytest.raises(EngineError, match=r"heads of 64 or 128.*--device cpu"):
        load(model("F16", Shape(head_size=32)).path, "emulated")


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize("vocab", [1500, 5001])
def test_best_token_is_the_largest_logit(model, vocab, backend):
    """On a GPU, blocks share the larger vocabulary."""
    random = model("Q8_0", Shape(width=64, ffn=64, layers=1, vocab=vocab))
    halves = set()
    with load(random.path, backend) as runner:
        for seed in range(6):
            tokens = random.tokens(2, seed)
            best = feed(runner, tokens)
            assert best == np.argmax(next(logits_from(runner, tokens, 1)))
            halves.add(2 * best // vocab)
    assert halves == {0, 1}


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize("tensor", ["blk.0.attn_k.weight", "blk.0.ffn_gate.weight", "output.weight"])
def test_weights_that_give_nan_are_an_error(tmp_path, tensor, backend):
    random = RandomModel(
        tmp_path / "spoilt.gguf", "Q8_0", Shape(width=64, ffn=64, layers=1, vocab=5001), spoil=tensor
    )
    with load(random.path, backend) as runner:
        for count in (1, 9, 17):
            with pytest.raises(EngineError, match="NaN"):
                feed(runner, random.tokens(count))
