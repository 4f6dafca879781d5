"""Short passes in which a GPU finds its experts by itself, and the CPU reads and computes the others."""

import shutil

import numpy as np
import pytest

from ntx.errors import EngineError
from ntx.measure.sequence import feed, logits_from
from tests.engine.backends import DEVICES, GPU, INT8_TOLERANCE, load, worst_error
from tests.engine.test_misses import MIXTURES, SHARES, decode, wait_only
from tests.engine.test_mixtures import RESIDENT, TOKENS, caches, repeat_a_token
from tests.engine.test_tiers import truncated

FAST_CPU = SHARES["cpu alone"]
IN_PIECES = {"predicted": 4, "predicted_layers": 2, "guessed_bytes": 4096}
SMALL_CACHES = {
    "no guesses": caches(0, 12, predicted=0),
    "guesses in pieces": caches(0, 12, **IN_PIECES),
    "one slot": caches(0, 1, **IN_PIECES),
}


@pytest.fixture(scope="module")
def path(tiny_model):
    """Three layers of twelve experts, four of which a token chooses."""
    return tiny_model("qwen3-moe").gguf("q8_0")


@pytest.fixture(scope="module", params=DEVICES[1:])
def from_ram(request, path):
    return request.param, decode(path, request.param, caches(0, 36), rates=FAST_CPU)[0]


@pytest.mark.parametrize("cache", SMALL_CACHES)
def test_the_drive_changes_no_bit_of_what_the_cpu_computes(path, from_ram, cache):
    backend, expected = from_ram
    logits, counts = decode(path, backend, SMALL_CACHES[cache], rates=FAST_CPU, jitter_us=300)
    np.testing.assert_array_equal(logits, expected)
    assert counts.link_bytes == 0 < counts.uses_c


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("name", MIXTURES)
def test_every_familys_experts_can_come_from_the_drive(tiny_gguf, name, backend):
    model = tiny_gguf(name, "Q8_0")
    expected, _ = decode(model, backend, caches(0, 99), rates=FAST_CPU)
    logits, counts = decode(model, backend, caches(0, 3), rates=FAST_CPU)
    np.testing.assert_array_equal(logits, expected)
    assert counts.link_bytes == 0 < counts.uses_c


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_routes_and_usage_are_those_of_experts_in_ram(path, backend):
    seen = []
    for experts in (caches(0, 36), SMALL_CACHES["guesses in pieces"]):
        with load(path, backend, experts=experts, rates=FAST_CPU) as runner:
            routes = [
                (feed(runner, [token], at), runner.routes().tolist()) for at, token in enumerate(TOKENS[:4])
            ]
            counts = runner.expert_counts
            seen.append((routes, runner.expert_usage(), sum(counts.uses.values()), counts.cpu_bytes))
    assert seen[0] == seen[1]


def test_a_slow_cpu_leaves_the_experts_to_the_link(path):
    _, counts = decode(path, "emulated", SMALL_CACHES["no guesses"], rates=SHARES["link alone"])
    assert counts.cpu_bytes == 0 < counts.link_bytes


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_experts_rise_to_vram_and_long_passes_find_them_all(path, backend):
    with load(path, backend, experts=caches(12, 6, **IN_PIECES), rates=SHARES["some of down"]) as runner:
        answers, hits = repeat_a_token(runner, 24)
        feed(runner, TOKENS[:18])
        answers += [runner.logits(17), next(logits_from(runner, [5]))]
    assert hits[0] < 0.7
    assert hits[-1] == 1
    with load(path, backend, experts=RESIDENT) as runner:
        alone = next(logits_from(runner, [5]))
        feed(runner, TOKENS[:18])
        expected = [alone] * 24 + [runner.logits(17), alone]
    assert worst_error(np.array(answers), np.array(expected)) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_displaced_experts_reach_ram_whole(path, backend):
    with load(path, backend, experts=caches(12, 20, predicted=0), rates=SHARES["some of down"]) as runner:
        first, _ = repeat_a_token(runner, 8)
        _, hits = repeat_a_token(runner, 30, token=9)
        before = runner.expert_counts
        again, hits_again = repeat_a_token(runner, 1)
        assert runner.expert_counts.since(before).uses_c == 0
    assert hits_again[0] < hits[-1] == 1
    assert worst_error(np.array(again), np.array(first[-1:])) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_a_failed_read_fails_the_pass_and_leaves_no_wrong_expert(path, tmp_path, backend):
    copy = shutil.copy2(path, tmp_path / "copy.gguf")
    with load(copy, backend, experts=caches(0, 6, **IN_PIECES), rates=FAST_CPU) as runner:
        expected = next(logits_from(runner, [5]))
        with truncated(copy), pytest.raises(EngineError, match="was changed"):
            feed(runner, [5])
        np.testing.assert_array_equal(next(logits_from(runner, [5])), expected)


@pytest.mark.parametrize("backend", DEVICES[1:])
@pytest.mark.parametrize("jitter_us", [8_000_000, 900_000], ids=["one read", "only several together"])
def test_a_stalled_drive_is_blamed_and_not_the_cpu(path, backend, jitter_us, monkeypatch):
    wait_only(1000, monkeypatch)  # long enough that a busy host does not make the CPU late
    with (
        load(path, backend, experts=caches(0, 1), rates=FAST_CPU, jitter_us=jitter_us) as runner,
        pytest.raises(EngineError, match="No weights arrived"),
    ):
        for _ in range(100):
            feed(runner, [5])
