"""With `exact`, a GPU spreads a short pass's sums over blocks and not a long one's. The bits are the same."""

import numpy as np
import pytest

from tests.engine.backends import (
    DEVICES,
    HALF_TOLERANCE,
    INT8_TOLERANCE,
    load,
    prefill_then_decode,
    worst_error,
)
from tests.engine.random_model import RandomModel, Shape
from tests.engine.test_mixtures import RESIDENT, TOKENS, caches

pytestmark = pytest.mark.parametrize("backend", DEVICES[1:])


def in_one_pass_and_in_pieces(model, backend, tokens, rows, expected=None, **options):
    """The pieces are long passes, a short one, and single rows, of which the last replays from a graph."""
    results = []
    for limit, singles in ((len(tokens), 0), (rows, 3)):
        with load(model.path, backend, ctx=len(tokens), rows=limit, exact=True, **options) as runner:
            results.append(prefill_then_decode(runner, tokens, singles))
    np.testing.assert_array_equal(*results)
    return worst_error(results[0], model.logits(tokens) if expected is None else expected)


@pytest.mark.parametrize(
    ("types", "gemm", "tolerance"),
    [
        (("Q4_K", "Q6_K", "F32"), "f16", HALF_TOLERANCE),
        (("IQ2_S", "NVFP4"), "f16", HALF_TOLERANCE),
        (("Q4_K", "Q6_K"), "int8", INT8_TOLERANCE),
        (("IQ2_S", "NVFP4"), "int8", INT8_TOLERANCE),
    ],
)
def test_products(tmp_path, monkeypatch, types, gemm, tolerance, backend):
    monkeypatch.setenv("NTX_CUDA_GEMM", gemm)
    # The longest pass has a tile for each multiprocessor.
    width, count, rows = (1024, 1203, 590) if backend == "cuda" else (256, 131, 59)
    shape = Shape(width=width, ffn=1280, kv_heads=1, layers=1)
    model = RandomModel(tmp_path / "model.gguf", types, shape, short_scales=True)
    tokens, expected = model.tokens(count), None
    if gemm == "int8":  # the CPU rounds alike, and that alone moves one of the wide model's positions by 5%
        with load(model.path, "avx2", ctx=count, exact=True) as runner:
            expected = prefill_then_decode(runner, tokens, 0)
    assert in_one_pass_and_in_pieces(model, backend, tokens, rows, expected) < tolerance


@pytest.mark.parametrize(
    ("size", "kv_type"), [(64, "f16"), (128, "q8_0"), (256, "f16"), (96, "q8_0"), (512, "f16")]
)
def test_attention(tmp_path, size, kv_type, backend):
    # Some chains have two steps, and some one.
    kv_heads = 3 if size == 512 else 6
    count = 2203 if backend == "cuda" else {64: 150, 128: 150, 256: 75, 96: 200, 512: 75}[size]
    model = RandomModel(tmp_path / "model.gguf", "F16", Shape(32, 32, 2 * kv_heads, kv_heads, size, 1, 40))
    error = in_one_pass_and_in_pieces(model, backend, model.tokens(count), count // 2 - 4, kv_type=kv_type)
    assert error < (HALF_TOLERANCE if kv_type == "f16" else INT8_TOLERANCE)


@pytest.mark.parametrize("gemm", ["f16", "int8"])
def test_experts_that_the_gpu_finds_itself(tiny_model, monkeypatch, gemm, backend):
    monkeypatch.setenv("NTX_CUDA_GEMM", gemm)
    path, tokens = tiny_model("qwen3-moe").gguf("q8_0"), TOKENS[:18]
    with load(path, backend, exact=True) as runner:
        listed_by_the_host = prefill_then_decode(runner, tokens, 0)
    for experts in (RESIDENT, caches(9, 30)):
        with load(path, backend, exact=True, experts=experts, rows=8) as runner:
            picked = prefill_then_decode(runner, tokens[:6], 3)
            assert bool(runner.expert_counts.link_bytes) == (experts is not RESIDENT)
        np.testing.assert_array_equal(picked, listed_by_the_host[:6])
