"""Weights make room for a growing context or a long pass and come back. The CPU shares keys in RAM."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ntx.blocks.reader import Dimensions
from ntx.blocks.weights import EVERY_PASS
from ntx.convert.synth import blueprint_of, write_random
from ntx.errors import EngineError
from ntx.families.description import known_families
from ntx.families.family import Preset
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from, sole_sequence
from ntx.plan.chunks import BORROWING_CHUNK_ROWS
from ntx.plan.host import Contention
from ntx.plan.loans import at_depth, during_pass, loans_of
from ntx.plan.options import RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.runtime.layout import footprint
from ntx.runtime.passes import PAGE_SIZE, Row
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import KIB, MIB
from tests.engine.backends import (
    DEVICES,
    GPU,
    HALF_TOLERANCE,
    INT8_TOLERANCE,
    load,
    prefill_then_decode,
    selecting,
    typical_error,
    worst_error,
)
from tests.engine.random_model import RandomModel, Shape
from tests.engine.test_mixtures import caches

CONTEXT, SPILLED = 512, 448
LENDING = {"ctx": CONTEXT, "rows": 40, "tiers": (1, 0, 0), "spilled": SPILLED, "lends": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = Shape(width=64, ffn=256, heads=4, kv_heads=1, head_size=128, vocab=50)
    return RandomModel(tmp_path_factory.mktemp("loans") / "model.gguf", "F16", shape)


def link_bytes_of_a_token(runner, at):
    before = runner.link_bytes
    feed(runner, [1], at)
    return runner.link_bytes - before


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_loans_change_no_bit(model, backend, kv_type):
    tokens = model.tokens(130 if backend == "emulated" else 500)
    with load(model.path, backend, ctx=CONTEXT, rows=40, kv_type=kv_type) as plain:
        expected = prefill_then_decode(plain, tokens, 12)
    with load(model.path, backend, kv_type=kv_type, jitter_us=200, **LENDING) as runner:
        for _ in range(2):
            np.testing.assert_array_equal(prefill_then_decode(runner, tokens, 12), expected)
        assert runner.link_bytes > 0


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_weights_stream_only_while_the_context_needs_their_room(model, backend):
    with load(model.path, backend, **LENDING) as runner:
        assert link_bytes_of_a_token(runner, 0) == 0
        feed(runner, model.tokens(300))
        planned = at_depth(runner.plan, 10 * PAGE_SIZE).pass_bytes["B"]
        assert 0 < link_bytes_of_a_token(runner, 300) == planned
        short = [link_bytes_of_a_token(runner, at) for at in range(6)]
    assert (short[0], short[-1]) == (planned, 0)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_a_short_chat_on_any_pages_borrows_nothing_and_spares_idle_ones(model, backend):
    tokens = model.tokens(41)

    def chat(runner, table, positions):
        runner.forward([Row(tokens[at], 0, at, at, wants_logits=True) for at in positions], [table])
        return runner.logits(len(positions) - 1)

    with load(model.path, backend, **LENDING) as runner:
        tables = [[15, 3], [0, 1], [9, 14]]
        for table in tables:
            chat(runner, table, range(40))
        for table in tables:
            assert worst_error(chat(runner, table, [40]), model.logits(tokens)[40]) < HALF_TOLERANCE
        assert runner.link_bytes == 0


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_experts_make_room_and_change_no_bit(tiny_model, backend):
    path, tokens = tiny_model("qwen3-moe").gguf("q8_0"), list(range(400))
    with load(path, backend, ctx=CONTEXT, rows=40, experts=caches(36, 0)) as plain:
        expected = prefill_then_decode(plain, tokens, 20)
    with load(path, backend, **{**LENDING, "tiers": None}, experts=caches(30, 6), jitter_us=200) as runner:
        assert sum(loan.slots for loan in loans_of(runner.plan)) > 3
        for _ in range(2):
            np.testing.assert_array_equal(prefill_then_decode(runner, tokens, 20), expected)
        np.testing.assert_array_equal(
            next(logits_from(runner, tokens[:1])), prefill_then_decode(runner, [0], 1)[0]
        )
        assert runner.expert_counts.drive_bytes == 0


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("cpu_share", [40, 100])
def test_cpu_shares_the_keys_that_lie_in_ram(model, backend, cpu_share):
    tokens = model.tokens(200)

    def logits(**options):
        with load(model.path, backend, ctx=CONTEXT, rows=47, spilled=SPILLED, **options) as runner:
            return prefill_then_decode(runner, tokens, 3)[-12:]  # a short chunk, and single rows

    shared = logits(cpu_share=cpu_share)
    assert worst_error(shared, model.logits(tokens)[-12:]) < HALF_TOLERANCE
    assert worst_error(shared, logits()) > 0


def test_the_cpu_takes_its_share_of_each_layer_however_the_loans_fall(tmp_path):
    shape = Shape(layers=4, width=64, ffn=256, heads=4, kv_heads=1, head_size=128, vocab=50)
    model = RandomModel(tmp_path / "model.gguf", "F16", shape)
    with load(model.path, "cpu", cpu_share=50, **LENDING) as runner:
        feed(runner, model.tokens(100))
        events = runner.trace(lambda: feed(runner, [1], 100))
        placement = at_depth(runner.plan, 4 * PAGE_SIZE).placement
    layers = runner.network.by_layer(*EVERY_PASS).values()
    in_ram = [sum(placement[matrix].b * matrix.row_bytes for matrix in layer) for layer in layers]
    ends = [event.end for event in events if event.track == "compute" and event.name == "attention"]
    computed = np.zeros(len(ends))
    for event in (event for event in events if event.track == "CPU share"):
        computed[np.searchsorted(ends, event.start) - 1] += event.size
    assert len(set(in_ram)) > 1
    np.testing.assert_allclose(computed, np.array(in_ram) / 2, rtol=0.02)


def in_passes_of(runner, tokens, lengths):
    """The logits of every token."""
    table, logits = [list(range(runner.kv_pages))], []
    for length in lengths:
        places = range(len(logits), len(logits) + length)
        runner.forward([Row(tokens[at], 0, at, at, wants_logits=True) for at in places], table)
        logits += map(runner.logits, range(length))
    return np.array(logits)


# Each size of loan follows each other one, and the short passes recur, as it takes to record a graph.
LENGTHS = (1, 1, 40, 1, 1, 17, 40, 9, 8, 1)


@pytest.mark.parametrize("backend", DEVICES)
def test_a_long_pass_borrows_beside_the_context_and_changes_no_bit(model, backend):
    tokens = model.tokens(sum(LENGTHS))
    with load(model.path, backend, ctx=CONTEXT, rows=40) as plain:
        expected = in_passes_of(plain, tokens, LENGTHS)
    with load(model.path, backend, own_rows=8, jitter_us=200, **LENDING) as runner:
        assert runner.plan.chunk_loans and loans_of(runner.plan)
        np.testing.assert_array_equal(in_passes_of(runner, tokens, LENGTHS), expected)


BESIDE_A_DRIVE = {"ctx": CONTEXT, "rows": 40, "own_rows": 8, "tiers": (6, 1, 1)}


@pytest.mark.parametrize("backend", DEVICES)
def test_matrices_that_a_long_pass_leaves_to_the_drive_come_back(model, backend):
    tokens = model.tokens(sum(LENGTHS))
    with load(model.path, backend, ctx=CONTEXT, rows=40) as plain:
        expected = in_passes_of(plain, tokens, LENGTHS)
    with load(model.path, backend, jitter_us=200, **BESIDE_A_DRIVE) as runner:
        assert runner.plan.drops_chunk_loans
        np.testing.assert_array_equal(in_passes_of(runner, tokens, LENGTHS), expected)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_pass_beside_a_drive_takes_the_bytes_that_its_plan_says(model, rows):
    with load(model.path, "cpu", cpu_share=100, **BESIDE_A_DRIVE) as runner:
        runner.sharing = Sharing({1: 1.0})
        feed(runner, model.tokens(40))
        events = runner.trace(lambda: feed(runner, model.tokens(rows)))
        tiers = during_pass(runner.plan, rows).pass_bytes
    assert (tiers["C"] > runner.pass_bytes["C"]) == (rows == 40)
    assert tiers["B"] == runner.pass_bytes["B"]
    assert sum(event.size for event in events if event.track == "CPU share") == tiers["B"] * (rows == 1)


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:4096], lambda whole: bytes(len(whole))], ids=["cut", "zeros"]
)
def test_matrices_that_could_not_come_back_are_read_again(model, tmp_path, backend, damage):
    path = shutil.copy2(model.path, tmp_path / "copy.gguf")
    content, status = path.read_bytes(), path.stat()
    with load(path, backend, **BESIDE_A_DRIVE) as runner:
        expected = in_passes_of(runner, [1], [1])
        feed(runner, model.tokens(40))
        path.write_bytes(damage(content))
        with pytest.raises(EngineError):
            feed(runner, [1])
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        np.testing.assert_array_equal(in_passes_of(runner, [1], [1]), expected)


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_the_room_for_staging_a_long_context_is_borrowed_too(model, backend):
    with load(model.path, backend, own_rows=8, **LENDING) as runner:
        limits = runner.plan.limits
        with_room, without = (
            footprint(runner.setup.device.native, runner.network, replace(limits, staged_tokens=tokens))
            for tokens in (SPILLED, 0)
        )
    assert with_room.workspace - without.workspace < KIB
    assert with_room.borrowed > without.borrowed


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_weights_stream_only_in_a_pass_that_needs_their_room(model, backend):
    with load(model.path, backend, rows=40, own_rows=8, tiers=(1, 0, 0)) as runner:
        streamed = []
        for rows in (8, 40, 1, 16):
            before = runner.link_bytes
            feed(runner, model.tokens(rows))
            streamed.append(runner.link_bytes - before)
        assert streamed[:3] == [0, during_pass(runner.plan, 40).pass_bytes["B"], 0]
    assert 0 < streamed[3] < streamed[1]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("name", [name for name, each in known_families().items() if each.generates])
def test_no_family_keeps_anything_in_its_activations(tiny_gguf, name, backend):
    path, tokens = tiny_gguf(name, "F16"), list(range(sum(LENGTHS)))
    options = {"rows": 40, "tiers": (1, 0, 0), "mtp": True}
    if experts := known_families()[name].tiny.sizes.experts:
        options["experts"] = caches(experts // 2, 99)
    answers = []
    for own_rows in (0, 8):
        with load(path, backend, own_rows=own_rows, **options) as runner:
            answers.append(in_passes_of(runner, tokens, LENGTHS))
    np.testing.assert_array_equal(*answers)


def test_layers_are_measured_where_a_long_pass_has_its_stream(tiny_gguf):
    """An indexer's choices lie before the stream, and grow with the pass."""
    rows, found = [Row(at, 0, at, at) for at in range(30)], []
    for own_rows in (0, 8):
        options = {"rows": 40, "tiers": (1, 0, 0), "experts": caches(4, 99), "own_rows": own_rows}
        with load(tiny_gguf("qwen4exp", "F16"), "cpu", ctx=2048, **options) as runner:
            found.append(runner.measure_layers(rows, sole_sequence(runner)))
    assert found[0] == found[1]


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("in_ram", [8, 2], ids=["kept in RAM", "left to the drive"])
def test_experts_that_a_long_pass_displaces_come_back(tiny_model, backend, in_ram):
    path, lengths = tiny_model("qwen3-moe").gguf("q8_0"), (1, 1, 24, 1, 12, 1)
    tokens = list(range(sum(lengths)))
    with load(path, backend, rows=24, experts=caches(36, 0)) as plain:
        expected = in_passes_of(plain, tokens, lengths)
    with load(path, backend, rows=24, own_rows=4, experts=caches(30, in_ram), jitter_us=200) as runner:
        assert runner.plan.drops_chunk_loans == (in_ram == 2)
        np.testing.assert_array_equal(in_passes_of(runner, tokens, lengths), expected)
        assert (runner.expert_counts.drive_bytes > 0) == (in_ram == 2)


@pytest.mark.parametrize("backend", DEVICES)
def test_an_expert_that_has_moved_since_the_last_loan_is_lent_whole(tiny_model, backend):
    def after_favouring(runner, token):
        for _ in range(6 if backend == "emulated" else 300):
            feed(runner, [token])
        return in_passes_of(runner, range(25), (24, 1))

    path = tiny_model("qwen3-moe").gguf("q8_0")
    with load(path, backend, rows=24, experts=caches(36, 0)) as plain:
        expected = in_passes_of(plain, range(25), (24, 1))
    with load(path, backend, rows=24, own_rows=4, experts=caches(10, 30)) as runner:
        for token in (5, 77):
            np.testing.assert_array_equal(after_favouring(runner, token), expected)


def test_slots_that_a_long_pass_has_emptied_are_filled_again(tiny_model):
    def hits(runner, tokens):
        before = runner.expert_counts
        feed(runner, tokens)
        return runner.expert_counts.since(before).uses_a

    path = tiny_model("qwen3-moe").gguf("q8_0")
    with load(path, "cpu", rows=64, own_rows=4, experts=caches(14, 12)) as runner:
        left = during_pass(runner.plan, 64).experts.pools[0].slots_a
        assert hits(runner, range(64)) <= left < 12
        assert 12 in (hits(runner, [5]) for _ in range(200))


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_a_long_pass_borrows_from_no_layer_that_it_runs_again(tiny_gguf, backend):
    """Of four layers of eight experts, the middle two run three times."""
    path, tokens = tiny_gguf("inkling2_loop", "F16"), list(range(sum(LENGTHS)))
    with load(path, backend, rows=40, experts=caches(32, 0)) as plain:
        expected = in_passes_of(plain, tokens, LENGTHS)
    with load(path, backend, rows=40, own_rows=8, experts=caches(24, 20)) as runner:
        lent = sum(loan.slots for loan in runner.plan.chunk_loans)
    with load(path, backend, rows=40, own_rows=8, experts=caches(16 + lent, 20)) as runner:
        feed(runner, tokens[:40])
        (pool,) = runner.plan.experts.pools
        assert lent > 0 and runner.expert_counts.link_bytes <= 16 * pool.slot_bytes
        np.testing.assert_array_equal(in_passes_of(runner, tokens, LENGTHS), expected)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_the_cpu_serves_misses_between_long_passes(tiny_model, backend):
    path, tokens = tiny_model("qwen3-moe").gguf("f16"), list(range(sum(LENGTHS)))
    with load(path, backend, rows=40, experts=caches(36, 0)) as plain:
        expected = in_passes_of(plain, tokens, LENGTHS)
    with load(
        path, backend, rows=40, own_rows=8, experts=caches(20, 20), rates=Contention(1e9, 1e9)
    ) as runner:
        assert typical_error(in_passes_of(runner, tokens, LENGTHS), expected) < HALF_TOLERANCE
        assert runner.expert_counts.cpu_bytes > 0


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.full), GPU])
def test_a_planned_mixture_borrows_within_its_budget_and_changes_no_bit(tmp_path, monkeypatch, backend):
    family, path = known_families()["qwen3moe"], tmp_path / "model.gguf"
    write_random(
        blueprint_of("wide", family, Preset(Dimensions(2, 256, 256, 4, 2, 64, 1024, 512, 2))), path, "Q8_0"
    )
    device, environment = selecting(backend)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = RuntimeOptions(device=device, ctx=8192, cpu_share=0)
    planned = prepare(GgufFile.open(path), options).plan
    setup = prepare(GgufFile.open(path), replace(options, vram=planned.vram_bytes - 110 * MIB))
    limits, capacity = setup.plan.limits, setup.device.native.capacity
    assert setup.plan.chunk_loans

    def logits(runner):
        found = []
        for count in (limits.own_rows + 1 if backend == "emulated" else limits.max_rows, 1):
            feed(runner, [at % 1024 for at in range(count)])
            found.append(runner.logits(count - 1))
        return found

    free = capacity()[0]
    with Runner(setup, Sharing({})) as runner:
        borrowing = logits(runner)
        planned_bytes = setup.plan.vram_bytes - setup.plan.host.gpu.held
        # Only a real card needs the margin.
        assert free - capacity()[0] <= planned_bytes - 47 * MIB * (backend == "emulated")
    with load(path, backend, ctx=8192, rows=limits.max_rows) as resident:
        np.testing.assert_array_equal(borrowing, logits(resident))


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.full), GPU])
def test_the_longest_chunk_has_more_choices_than_a_grid_has_rows(tmp_path, backend):
    family, path, count = known_families()["qwen3moe"], tmp_path / "model.gguf", BORROWING_CHUNK_ROWS[0]
    write_random(
        blueprint_of("thin", family, Preset(Dimensions(1, 64, 32, 1, 1, 64, 300, 16, 8))), path, "Q8_0"
    )
    # Short sequences, which spare the emulator's attention.
    rows = [Row(at % 299, at // 32, at % 32, at % 32, wants_logits=at % 32 == 31) for at in range(count)]

    def logits(on):
        with load(path, on, ctx=count, rows=count, experts=caches(4, 20)) as runner:
            runner.forward(rows, [[page] for page in range(count // 32)])
            return np.array([runner.logits(at) for at in range(31, count, 32)])

    assert typical_error(logits(backend), logits("cpu")) < INT8_TOLERANCE
