"""A pass that takes each layer in slices gives the bits of as many passes, and reads the drive once."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ntx.blocks.reader import Dimensions
from ntx.convert.synth import blueprint_of, write_random
from ntx.errors import EngineError
from ntx.families.description import known_families
from ntx.families.family import Preset
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, sole_sequence
from ntx.plan.host import Contention
from ntx.plan.options import RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.runtime.layout import footprint
from ntx.runtime.passes import NO_PARENT, Row
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import MIB
from tests.engine.backends import DEVICES, GPU, INT8_TOLERANCE, load, selecting, worst_error
from tests.engine.conversation import Conversation
from tests.engine.test_loans import in_passes_of
from tests.engine.test_misses import MIXTURES
from tests.engine.test_mixtures import CACHES, RESIDENT, caches

TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()
SLICE = 20
EMULATED_IN_FULL = ["cpu", pytest.param("emulated", marks=pytest.mark.full), GPU]


@pytest.fixture(scope="module", params=MIXTURES)
def any_mixture(request, tiny_gguf):
    return tiny_gguf(request.param, "F16")


@pytest.fixture(scope="module")
def qwen(tiny_model):
    """Three layers of twelve experts, four of which a token chooses."""
    return tiny_model("qwen3-moe").gguf("q8_0")


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
def test_slices_give_the_bits_of_as_many_passes(any_mixture, backend):
    options = {"rows": 64, "experts": CACHES["all three"]}
    with load(any_mixture, backend, **options) as plain:
        expected = in_passes_of(plain, TOKENS, (3, SLICE, SLICE, 7, 1))
    with load(any_mixture, backend, **options, slice_rows=SLICE, jitter_us=200) as sliced:
        np.testing.assert_array_equal(in_passes_of(sliced, TOKENS, (3, 2 * SLICE + 7, 1)), expected)
    assert np.isfinite(expected).all()


def test_a_drafting_head_knows_a_prompt_that_was_read_in_slices(any_mixture):
    found = []
    for options in ({"rows": SLICE}, {"rows": 3 * SLICE, "slice_rows": SLICE}):
        with load(any_mixture, "cpu", mtp=True, **options) as runner:
            feed(runner, TOKENS[:50])
            if runner.network.draft_head:
                runner.forward_draft([Row(TOKENS[50], 0, 50, 50, NO_PARENT, True)], sole_sequence(runner))
            else:
                feed(runner, TOKENS[50:51], 50)
            found.append(runner.logits(0).copy())
    np.testing.assert_array_equal(*found)


def test_batches_checkpoints_windows_and_trees_stay_exact(any_mixture):
    """With `exact`, where the cuts fall changes no bit."""
    found = []
    for slicing in ({}, {"slice_rows": SLICE, "experts": CACHES["all three"]}):
        options = {"ctx": 512, "rows": 100, "sequences": 2, "exact": True}
        with (
            load(any_mixture, "cpu", **options, **slicing) as runner,
            load(any_mixture, "cpu", **options) as draft,
        ):
            talk = Conversation(runner, draft, answer_tokens=6)
            talk.hold(lengths=(40, 230))
            found.append([(update.token, update.logprobs.chosen) for update in talk.updates])
            assert all(each.cached_tokens >= 40 for each in talk.generations[2:])
    assert found[0] == found[1]


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("cache", ["resident", "vram over ram", "one slot each", "lent"])
def test_any_cache_gives_the_same_bits(qwen, backend, cache):
    options = {
        "resident": {"experts": RESIDENT},
        "lent": {"experts": caches(30, 2), "own_rows": 4},
        "vram over ram": {"experts": CACHES["vram over ram"], "rates": Contention(1e9, 1e9)},
        "one slot each": {"experts": CACHES["one slot each"]},
    }[cache]
    with load(qwen, backend, rows=SLICE, experts=RESIDENT) as plain:
        expected = in_passes_of(plain, TOKENS, (SLICE,) * 4)
    with load(qwen, backend, rows=2 * SLICE, slice_rows=SLICE, jitter_us=200, **options) as sliced:
        np.testing.assert_array_equal(in_passes_of(sliced, TOKENS, (2 * SLICE,) * 2), expected)


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
def test_slices_are_shorter_and_borrow_less_where_the_drive_hides_the_link(qwen, backend):
    found, borrowed = [], []
    for link in (1e3, 1e18):
        options = {"experts": caches(30, 2), "own_rows": 4, "rates": Contention(1e9, link)}
        with load(qwen, backend, rows=200, slice_rows=100, **options) as runner:
            feed(runner, TOKENS)
            found.append(runner.logits(len(TOKENS) - 1).copy())
            borrowed.append(runner._loaded().loans_out()[1])
    assert borrowed[1] < borrowed[0]
    with load(qwen, backend, rows=100, experts=RESIDENT) as plain:
        feed(plain, TOKENS)
        np.testing.assert_array_equal(found[0], plain.logits(99))
    assert worst_error(found[1], found[0]) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", EMULATED_IN_FULL)
@pytest.mark.parametrize("lends", [False, True], ids=["keys stay in RAM", "experts make room"])
def test_a_slice_sees_the_keys_that_earlier_ones_spilled(qwen, backend, lends):
    options = {"experts": caches(30, 8), "spilled": 224, "lends": lends}
    with load(qwen, backend, rows=40, **options) as plain:
        expected = in_passes_of(plain, TOKENS, (40, 40, 40, 1))
    with load(qwen, backend, rows=120, slice_rows=40, **options) as sliced:
        np.testing.assert_array_equal(in_passes_of(sliced, TOKENS, (120, 1)), expected)


def test_the_drive_is_read_once_for_all_slices(tmp_path):
    family, path = known_families()["qwen3moe"], tmp_path / "model.gguf"
    sizes = replace(family.tiny.sizes, layers=12)
    write_random(blueprint_of("deep", family, family.tiny._replace(sizes=sizes)), path, "F16")
    read = []
    for options in ({"rows": 160}, {"rows": 160, "slice_rows": 40}, {"rows": 40}):
        with load(path, "cpu", experts=caches(0, 3 * sizes.experts), **options) as runner:
            feed(runner, TOKENS[:160])
            read.append(runner.expert_counts.drive_bytes)
            assert runner.expert_counts.rows == 160
    whole, sliced, in_passes = read
    # The first layer has to evict what later ones need.
    assert sliced <= whole * (1 + 1 / 9) and in_passes > 3 * sliced


def test_only_what_lasts_takes_room_for_all_rows(qwen):
    def borrowed(**rows):
        limits = replace(runner.plan.limits, max_logit_rows=1, own_rows=4, **rows)
        return footprint(runner.setup.device.native, runner.network, limits).borrowed

    with load(qwen, "cpu") as runner:
        lasting = runner.network.lasting_row_bytes
        assert borrowed(max_rows=96, slice_rows=32) == borrowed(max_rows=32) + 64 * lasting


def test_routes_and_similarities_are_those_of_the_whole_pass(qwen):
    found, rows = [], [Row(TOKENS[at], 0, at, at) for at in range(50)]
    for slice_rows in (0, SLICE):
        with load(qwen, "cpu", rows=64, slice_rows=slice_rows, exact=True) as runner:
            found.append((runner.measure_layers(rows, sole_sequence(runner)), runner.routes().tolist()))
    assert found[0] == found[1]


def test_a_cut_goes_before_a_tree(qwen):
    rows = [Row(TOKENS[at], 0, at, at) for at in range(SLICE - 2)]
    root = len(rows)
    rows.append(Row(7, 0, root, root, NO_PARENT, True))
    rows += [Row(token, 0, root + 1, root + 1 + token, root, True) for token in range(4)]
    found = []
    for slice_rows in (0, SLICE):
        with load(qwen, "cpu", rows=64, slice_rows=slice_rows, exact=True) as runner:
            runner.forward(rows, sole_sequence(runner))
            found.append([runner.logits(row).copy() for row in range(root, len(rows))])
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_the_next_pass_is_right_after_a_read_has_failed(any_mixture, tmp_path, backend):
    path = shutil.copyfile(any_mixture, tmp_path / "model.gguf")
    with load(path, backend, rows=64, slice_rows=SLICE, experts=caches(2, 3)) as runner:
        expected, stamp = in_passes_of(runner, TOKENS, (50, 1)), path.stat()
        os.truncate(path, stamp.st_size // 2)
        with pytest.raises(EngineError):
            feed(runner, TOKENS[:50])
        shutil.copyfile(any_mixture, path)
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        np.testing.assert_array_equal(in_passes_of(runner, TOKENS, (50, 1)), expected)


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.full), GPU])
def test_a_planned_chunk_is_sliced_and_changes_no_bit(tmp_path, monkeypatch, backend):
    """The emulator is too slow for a whole slice. It shows that the engine accepts the plan."""
    family, path = known_families()["qwen3moe"], tmp_path / "model.gguf"
    sizes = Dimensions(16, 256, 256, 2, 1, 64, 1024, 128, 8)
    write_random(blueprint_of("deep", family, Preset(sizes)), path, "Q8_0")
    device, environment = selecting(backend)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = RuntimeOptions(device=device, ctx=32768, cpu_share=0)
    resident = prepare(GgufFile.open(path), options).plan
    budgets = {"vram": resident.vram_bytes - 400 * MIB, "ram": resident.ram_bytes + 100 * MIB}
    setup = prepare(GgufFile.open(path), replace(options, **budgets))
    slice_rows = setup.plan.limits.slice_rows
    assert slice_rows and setup.plan.drops_chunk_loans
    tokens = [at % 1000 for at in range(2 if backend == "emulated" else 2 * slice_rows + 100)]
    with Runner(setup, Sharing({})) as runner:
        feed(runner, tokens)
        found = runner.logits(len(tokens) - 1).copy()
    with load(path, backend, ctx=32768, rows=slice_rows) as plain:
        feed(plain, tokens)
        np.testing.assert_array_equal(found, plain.logits((len(tokens) - 1) % slice_rows))
