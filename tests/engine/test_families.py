"""What every family gets from the engine, with no code of its own: tiers, batches, prefixes and drafts."""

import contextlib

import numpy as np
import pytest

from ntx.convert.synth import blueprint_of, write_random
from ntx.families.description import known_families
from tests.engine.backends import DEVICES, GPU, load, prefill_then_decode, worst_error
from tests.engine.conversation import Conversation
from tests.engine.routing import beside_transformers
from tests.engine.test_mixtures import CACHES
from tests.support.mixed_layer_models import MIXED_LAYER_FAMILIES, mixed_layer_model
from tests.support.synthetic import write_without_choices
from tests.support.tiny_models import VOCAB_SIZE

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 100).tolist()


@pytest.fixture(scope="module", params=[name for name, each in known_families().items() if each.generates])
def family(request):
    return known_families()[request.param]


@pytest.fixture(scope="module")
def path(family, tmp_path_factory):
    path = tmp_path_factory.mktemp("families") / "model.gguf"
    write_random(blueprint_of("tiny", family, family.tiny), path, "F16")
    return path


def in_all_tiers(family):
    return {"tiers": (1, 1, 1), "experts": CACHES["all three"] if family.tiny.sizes.experts else None}


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_tiers_change_no_bit(family, path, backend):
    with (
        load(path, backend) as resident,
        load(path, backend, **in_all_tiers(family), jitter_us=200) as tiered,
    ):
        assert all(tiered.tier_bytes.values())
        expected = prefill_then_decode(resident, TOKENS[:40], 4)
        np.testing.assert_array_equal(prefill_then_decode(tiered, TOKENS[:40], 4), expected)
    assert np.isfinite(expected).all()


def conversation_errors(family, path, backend):
    """Without `exact`, which test_exact.py has, so that guesses grow as trees."""
    with contextlib.ExitStack() as stack:
        runner, draft, plain = (
            stack.enter_context(load(path, backend, ctx=512, rows=48, **options))
            for options in ({**in_all_tiers(family), "sequences": 2}, {"sequences": 2}, {})
        )
        talk = Conversation(runner, draft, answer_tokens=12)
        talk.hold(lengths=(150, 40))
        again = [161, 51] if runner.recurrent else [181, 71]
        assert [each.cached_tokens for each in talk.generations] == [0, 0, 161, 51, *again]
        assert any(0 < each.accepted_tokens < each.drafted_tokens for each in talk.generations)
        assert talk.passes < 6 * 12 / 2 or runner.guess_limits.in_chains
        return np.concatenate([talk.errors(generation, plain) for generation in talk.generations])


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_batches_reuse_and_trees_change_only_the_rounding(family, tmp_path, backend):
    path = write_without_choices(tmp_path / "model.gguf", family.name)
    assert conversation_errors(family, path, backend).max() < 0.01


def test_they_change_no_route_and_no_bit_on_the_reference_kernels(tiny_gguf):
    family = known_families()["qwen3moe"]
    assert not conversation_errors(family, tiny_gguf(family.name, "F16"), "reference").any()


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("name", MIXED_LAYER_FAMILIES)
def test_llama_cpps_files_match_transformers(name, backend):
    model, tokens = mixed_layer_model(name), TOKENS[: 24 if backend == "emulated" else None]
    with load(model.gguf_by_llama_cpp("f16"), backend) as runner:
        assert worst_error(*beside_transformers(runner, model, tokens, 5, near_tie=0.01)) < 0.01


@pytest.mark.parametrize("name", MIXED_LAYER_FAMILIES)
def test_own_conversion_gives_the_logits_of_llama_cpps(name):
    model = mixed_layer_model(name)
    with load(model.gguf(), "cpu") as ours, load(model.gguf_by_llama_cpp("f16"), "cpu") as theirs:
        np.testing.assert_array_equal(*(prefill_then_decode(each, TOKENS, 2) for each in (ours, theirs)))
