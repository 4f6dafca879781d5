"""Heads of 96 and 512 values, latent keys and borrowed ones: in each kind of cache, batch and tree."""

import dataclasses

import numpy as np
import pytest

from ntx.convert.synth import blueprint_of, write_random
from ntx.families.description import known_families
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.runtime.passes import NO_PARENT, PAGE_SIZE, Row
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
from tests.engine.random_model import RandomModel, Shape
from tests.engine.test_passes import chain, logits_of, with_each_store

TOKENS = np.random.default_rng(0).integers(0, 300, 80).tolist()


def synthetic(path, name, settings, quant="F16", **sizes):
    family = known_families()[name]
    preset = family.tiny._replace(
        sizes=dataclasses.replace(family.tiny.sizes, vocab_size=320, experts=0, **sizes),
        settings={**family.tiny.settings, **settings},
    )
    write_random(blueprint_of("tiny", family, preset), path, quant)
    return path


def latent(path, quant="F16", heads=6):
    return synthetic(
        path,
        "deepseek2",
        {
            "attention.key_length_mla": 96,
            "attention.value_length_mla": 48,
            "block_count": 1,
            DRAFTING_LAYERS: 0,
        },
        quant,
        layers=1,
        width=64,
        heads=heads,
    )


@pytest.fixture(scope="module", params=["latent", "borrowed"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("heads") / "model.gguf"
    return latent(path) if request.param == "latent" else synthetic(path, "gemma4", {}, width=64)


@pytest.mark.parametrize("backend", KERNEL_SETS[1:])
@pytest.mark.parametrize(
    ("architecture", "heads", "kv_heads", "size"),
    [("llama", 2, 2, 96), ("qwen3", 6, 2, 512), ("llama", 20, 1, 96)],
)
def test_attention_equals_numpys(tmp_path, architecture, heads, kv_heads, size, backend):
    model = RandomModel(
        tmp_path / "model.gguf", "F16", Shape(32, 32, heads, kv_heads, size, 1, 40, architecture)
    )
    tokens = model.tokens(76)
    with load(model.path, backend, rows=67) as runner:
        assert worst_error(prefill_then_decode(runner, tokens, 4), model.logits(tokens)) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES)
@with_each_store
def test_a_batch_and_a_tree_get_the_logits_of_their_own_paths(path, backend, store, tolerance):
    first, second, left, right = TOKENS[:38], TOKENS[40:43], TOKENS[50:52], TOKENS[60:62]
    with load(path, "cpu") as plain:
        expected = [prefill_then_decode(plain, text, 0) for text in (first + left, first + right, second)]
    tables = [[5, 0], [7]]
    with load(path, backend, **store) as runner:
        ours = logits_of(runner, chain(first) + chain(second[:2], 1), tables)
        assert worst_error(ours, np.concatenate([expected[0][:38], expected[2][:2]])) < tolerance
        tree = [Row(first[37], 0, 37, 37, NO_PARENT, True)] + [
            Row(token, 0, 38 + depth, 38 + index, parent, True)
            for index, (token, depth, parent) in enumerate(
                [(left[0], 0, 0), (right[0], 0, 0), (right[1], 1, 2)]
            )
        ]
        ours = logits_of(runner, tree, tables)
        assert worst_error(ours, np.concatenate([expected[0][37:39], expected[1][38:]])) < tolerance
        runner.copy_kv([(39 - PAGE_SIZE, 38 - PAGE_SIZE)])  # the second page of the sequence is page 0
        ours = logits_of(runner, chain(right[1:], 0, 39) + chain(second[2:], 1, 2), tables)
        assert worst_error(ours, np.array([expected[1][39], expected[2][2]])) < tolerance


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=pytest.mark.full), GPU])
def test_the_cpu_attends_to_its_share_of_keys_in_ram(path, backend):
    def logits(share):
        with load(path, backend, ctx=128, rows=33, spilled=3 * PAGE_SIZE, cpu_share=share) as runner:
            return prefill_then_decode(runner, TOKENS[:70], 2)

    assert 0 < worst_error(logits(100), logits(0)) < HALF_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("quant", ["q4_k_m", pytest.param("iq3_s", marks=pytest.mark.full)])
def test_matrices_by_head_may_be_quantised_and_cut_anywhere(tmp_path, backend, quant):
    """A card takes a whole matrix in larger blocks than its pieces."""
    path = latent(tmp_path / "model.gguf", quant, heads=48 if backend == "cuda" else 4)
    with (
        load(path, "reference") as plain,
        load(path, backend) as whole,
        load(path, backend, tiers=(3, 2, 2)) as cut,
    ):
        expected, resident, tiered = (
            prefill_then_decode(each, TOKENS[:20], 2) for each in (plain, whole, cut)
        )
    assert worst_error(resident, expected) < INT8_TOLERANCE
    np.testing.assert_array_equal(tiered, resident)
