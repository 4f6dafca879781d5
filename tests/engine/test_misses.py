"""Short passes in which a GPU finds its experts by itself, and shares those in RAM with the CPU."""

from datetime import timedelta

import numpy as np
import pytest

from ntx.blocks.weights import Use
from ntx.errors import EngineError
from ntx.families.description import known_families, read_network
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from
from ntx.plan.host import Contention
from ntx.runtime import runner as runners
from tests.engine.backends import (
    DEVICES,
    GPU,
    INT8_TOLERANCE,
    load,
    prefill_then_decode,
    typical_error,
    worst_error,
)
from tests.engine.test_mixtures import RESIDENT, TOKENS, caches, repeat_a_token

# The link's first share: none, a part of down, all of down and a part of the others, and everything.
SHARES = {
    "cpu alone": Contention(1e12, 1e6),
    "some of down": Contention(5e9, 1e9),
    "some of gate and up": Contention(1e9, 2e9),
    "link alone": Contention(1e6, 1e12),
}
MIXTURES = [name for name, each in known_families().items() if each.generates and each.tiny.sizes.experts]


@pytest.fixture(scope="module")
def qwen(tiny_model):
    """Three layers of twelve experts, four of which a token chooses."""
    return tiny_model("qwen3-moe").gguf("q8_0")


def decode(path, backend, experts, **options):
    """A pass of three rows, and three of one. The last is replayed from a graph."""
    with load(path, backend, experts=experts, **options) as runner:
        return prefill_then_decode(runner, TOKENS[:6], 3), runner.expert_counts


@pytest.fixture(scope="module", params=DEVICES[1:])
def resident(request, qwen):
    return request.param, decode(qwen, request.param, RESIDENT)[0]


@pytest.mark.parametrize("share", SHARES)
def test_any_share_gives_the_logits_of_resident_experts(qwen, resident, share):
    backend, expected = resident
    logits, counts = decode(qwen, backend, caches(9, 30), rates=SHARES[share], jitter_us=300)
    assert worst_error(logits, expected) < INT8_TOLERANCE
    if share != "link alone":
        assert counts.cpu_bytes > 0
    if share != "cpu alone":
        assert counts.link_bytes > 0


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("name", MIXTURES)
def test_every_familys_misses_can_be_shared(tiny_gguf, name, backend):
    path = tiny_gguf(name, "Q8_0")
    expected, _ = decode(path, backend, None)
    network, error, tolerance = read_network(GgufFile.open(path)), worst_error, INT8_TOLERANCE
    if any(network.runs(weight.tensor) > 1 for weight in network.weights if weight.use is Use.ROUTED):
        # A loop magnifies rounding so much that the CPU and the GPU alone are further apart than that.
        error = typical_error
        tolerance = max(tolerance, error(decode(path, "cpu", None)[0], expected))
    for share in ("some of down", "some of gate and up"):
        logits, counts = decode(path, backend, caches(2, 99), rates=SHARES[share])
        assert error(logits, expected) < tolerance
        assert counts.cpu_bytes > 0 < counts.link_bytes


def test_the_side_that_is_early_gets_more(qwen):
    """The emulator is far slower than the CPU's kernels, except while a busy host holds their thread up."""

    def linked(runner):
        before = runner.expert_counts
        feed(runner, [5])
        return runner.expert_counts.since(before).link_bytes

    with load(qwen, "emulated", experts=caches(0, 36), rates=SHARES["some of down"]) as runner:
        assert linked(runner) > 0
        assert 0 in (linked(runner) for _ in range(1000))


@pytest.mark.parametrize("jitter_us", [0, 5000], ids=["in time", "late"])
def test_the_idle_link_brings_likely_experts_and_they_count_as_hits(qwen, resident, jitter_us):
    """A traced pass is not replayed, so even the emulator lets the host follow it layer by layer."""
    backend, found = resident[0], []
    with load(qwen, backend, experts=RESIDENT) as runner:
        expected = prefill_then_decode(runner, TOKENS[:7], 6)
    options = {"experts": caches(0, 36, wave=8), "rates": SHARES["link alone"], "jitter_us": jitter_us}
    with load(qwen, backend, **options) as runner:
        events = runner.trace(lambda: found.extend(prefill_then_decode(runner, TOKENS[:7], 6)))
        counts, size = runner.expert_counts, runner.plan.experts.pools[0].expert_bytes
        replayed = prefill_then_decode(runner, TOKENS[:7], 6)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(replayed, expected)
    pulled = counts.link_bytes - sum(event.size for event in events if event.name == "likely expert")
    assert pulled < counts.uses_b * size


def test_the_cpu_leaves_out_the_experts_that_came_early(qwen):
    found = []
    with load(qwen, "emulated", experts=caches(0, 36, wave=8), rates=SHARES["some of down"]) as runner:
        events = runner.trace(lambda: found.extend(prefill_then_decode(runner, TOKENS[:7], 6)))
        counts, size = runner.expert_counts, runner.plan.experts.pools[0].expert_bytes
    with load(qwen, "emulated", experts=RESIDENT) as runner:
        assert worst_error(np.array(found), prefill_then_decode(runner, TOKENS[:7], 6)) < INT8_TOLERANCE
    pulled = counts.link_bytes - sum(event.size for event in events if event.name == "likely expert")
    assert counts.cpu_bytes + pulled < counts.uses_b * size


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_experts_that_stay_in_use_trade_places_with_idle_ones(qwen, backend):
    with load(qwen, backend, experts=caches(12, 26)) as runner:
        answers, hits = repeat_a_token(runner, 12)
        # Those that left are whole, also for a pass that the host steers.
        feed(runner, TOKENS[:18])
        after = runner.logits(17)
    assert hits[0] < 0.7
    assert hits[-1] == 1
    np.testing.assert_array_equal(answers[-1], answers[0])
    with load(qwen, backend, experts=RESIDENT) as runner:
        feed(runner, TOKENS[:18])
        np.testing.assert_array_equal(after, runner.logits(17))


def wait_only(milliseconds, monkeypatch):
    def impatient(*arguments):
        layout = model_layout(*arguments)
        layout.stream.timeout = timedelta(milliseconds=milliseconds)
        return layout

    model_layout = runners.model_layout
    monkeypatch.setattr(runners, "model_layout", impatient)


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_the_device_does_not_wait_for_ever(qwen, backend, monkeypatch):
    wait_only(20, monkeypatch)
    # One layer in four finds the CPU asleep.
    with load(qwen, backend, experts=caches(0, 36), rates=SHARES["cpu alone"], jitter_us=600_000) as runner:
        outcomes = {}
        for _ in range(60):
            try:
                outcomes["answered"] = next(logits_from(runner, [5]))
            except EngineError as error:
                outcomes = {"failed": str(error)}
            if len(outcomes) == 2:
                break
    assert "waited 20 ms for the CPU" in outcomes["failed"]
    with load(qwen, backend, experts=RESIDENT) as runner:
        assert worst_error(outcomes["answered"], next(logits_from(runner, [5]))) < INT8_TOLERANCE
