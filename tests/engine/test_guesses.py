"""Experts that are read from the drive before their layer has chosen them."""

import itertools
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ntx.blocks.weights import Use
from ntx.measure.sequence import feed
from ntx.plan.placement import as_used, total_bytes
from tests.engine.backends import GPU, load, prefill_then_decode
from tests.engine.test_mixtures import TOKENS, caches, write_mixture
from tests.engine.test_slices import EMULATED_IN_FULL

LAYERS, EXPERTS, ACTIVE = 6, 32, 4
PIECE = 4096  # a matrix has 8,704 bytes


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("guesses"), LAYERS, EXPERTS, ACTIVE, skew=0.9)


@pytest.fixture(scope="module")
def foreseeable(tmp_path_factory):
    """No layer changes its input, so every guess is right."""
    path = write_mixture(tmp_path_factory.mktemp("guesses"), LAYERS, EXPERTS, ACTIVE, skew=0.9)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if "attn_output" in tensor.name or "ffn_down" in tensor.name:
            tensor.data[:] = 0
    return path


def decode(runner):
    for at, token in enumerate(TOKENS):
        feed(runner, [token], at)


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize(("layers", "piece"), [(1, 0), (3, 0), (3, PIECE)])
def test_guesses_are_read_ahead_and_change_no_bit(mixture, backend, layers, piece):
    def decoding(predicted):
        experts = caches(8, 40, predicted=predicted, predicted_layers=layers, guessed_bytes=piece)
        with load(mixture, backend, experts=experts, jitter_us=200) as runner:
            return prefill_then_decode(runner, TOKENS[:40], 40), runner.expert_counts

    (plain, unaided), (logits, aided) = decoding(0), decoding(ACTIVE)
    np.testing.assert_array_equal(logits, plain)
    assert unaided.predicted_uses == 0 < aided.predicted_uses


def test_a_guess_is_read_only_while_the_drive_has_no_other_guess(mixture):
    experts = caches(0, 40, wave=0, predicted=ACTIVE, predicted_layers=3)
    with load(mixture, "cpu", experts=experts, jitter_us=500) as runner:
        events = runner.trace(lambda: decode(runner))
    guesses = sorted((event.start, event.end) for event in events if event.name == "predicted read")
    assert len(guesses) > 1
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(guesses))


def test_a_wrong_guess_is_given_up_between_its_pieces(mixture):
    experts = caches(0, 40, wave=0, predicted=ACTIVE, predicted_layers=3, guessed_bytes=PIECE)
    with load(mixture, "cpu", experts=experts, jitter_us=500) as runner:
        traces = [runner.trace(lambda: decode(runner)) for _ in range(3)]
        each = runner.plan.experts.pools[0].expert_bytes
    assert max(event.size for event in traces[0] if event.name == "predicted read") == PIECE
    # The rest of a right one is read at once.
    assert any(PIECE < event.size < each for event in traces[0] if event.name == "read")
    totals = [sum(event.size for event in events if event.name.endswith("read")) for events in traces]
    assert any(total % each for total in totals)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_the_drive_works_so_many_layers_ahead(foreseeable, layers):
    """Only the last layer needs the drive."""

    def last_layer_paged(plan):
        (pool,) = plan.pools
        held = pool._replace(layers=pool.layers[:-1], slots_a=0, slots_b=(LAYERS - 1) * EXPERTS)
        pools = (held, pool._replace(layers=pool.layers[-1:], slots_a=0, slots_b=2 * ACTIVE))
        return replace(plan, pools=pools, transit_bytes=0, predicted=ACTIVE, predicted_layers=layers)

    with load(foreseeable, "cpu", experts=last_layer_paged, jitter_us=2000) as runner:
        events = runner.trace(lambda: decode(runner))
    routed_at = sorted(event.start for event in events if event.name == "router")
    guessed_at = [event.start for event in events if event.name == "predicted read"]
    under_way = (np.searchsorted(routed_at, guessed_at) - 1) % LAYERS
    assert under_way.min() == LAYERS - 1 - layers


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
def test_a_guess_stays_until_its_layer_however_unlikely_it_was(foreseeable, backend):
    experts = caches(0, 60, predicted=ACTIVE, predicted_layers=3, guessed_bytes=PIECE)
    with load(foreseeable, backend, experts=experts, jitter_us=1000) as runner:
        decode(runner)
        counts = runner.expert_counts
        each = total_bytes(as_used(runner.network, Use.ROUTED)) // (LAYERS * EXPERTS)
    assert counts.predicted_uses > 0
    assert counts.drive_bytes == counts.uses_c * each
