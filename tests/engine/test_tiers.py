"""Where the weights live changes no bit of the logits, and a bad read never becomes a token."""

import contextlib
import os
import shutil

import numpy as np
import pytest

from ntx.errors import EngineError
from ntx.measure.sequence import feed
from tests.engine.backends import DEVICES, INT8_TOLERANCE, load, prefill_then_decode, worst_error
from tests.engine.random_model import RandomModel, Shape

PLACEMENTS = {"ram": (0, 1, 0), "disk": (0, 0, 1), "mixed": (2, 3, 2)}
TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q4_K", "F16")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # An alignment of 8 leaves tensors where a GPU could not read them in place.
    path = tmp_path_factory.mktemp("tiers") / "model.gguf"
    return RandomModel(path, TYPES, Shape(ffn=256, architecture="qwen2"), alignment=8)


def run(model, backend, **placement):
    # The first chunk wants no logits, so the streamed head is passed over.
    with load(model.path, backend, rows=5, **placement) as runner:
        feed(runner, model.tokens(6))
        return prefill_then_decode(runner, model.tokens(8), singles=3)


@pytest.fixture(scope="module", params=DEVICES)
def resident(request, model):
    return request.param, run(model, request.param, tiers=(1, 0, 0))


@pytest.mark.parametrize("tiers", PLACEMENTS.values(), ids=PLACEMENTS)
def test_placement_changes_no_bit(model, resident, tiers):
    backend, expected = resident
    np.testing.assert_array_equal(run(model, backend, tiers=tiers), expected)


@pytest.mark.parametrize("backend", DEVICES)
def test_placement_changes_no_bit_of_a_long_chunk(model, backend):
    def logits(tiers):
        with load(model.path, backend, tiers=tiers) as runner:
            return prefill_then_decode(runner, model.tokens(17), singles=0)

    np.testing.assert_array_equal(logits(PLACEMENTS["mixed"]), logits((1, 0, 0)))


@pytest.mark.parametrize("count", [3, 40, 300, 1000])
def test_embeddings_on_the_drive_arrive_however_far_apart_they_lie(tmp_path, count):
    """A few are read one by one, and many in runs that fill several readers' buffers."""
    shape = Shape(layers=1, width=192, ffn=64, heads=1, kv_heads=1, head_size=64, vocab=9000)
    model = RandomModel(tmp_path / "model.gguf", "F32", shape, alignment=8)
    tokens = [8999, 0, 8999, *np.random.default_rng(count).integers(9000, size=count).tolist()]

    def logits(tiers):
        with load(model.path, "cpu", tiers=tiers, rows=1024, ctx=1024) as runner:
            return prefill_then_decode(runner, tokens, singles=0)

    np.testing.assert_array_equal(logits(PLACEMENTS["disk"]), logits((1, 0, 0)))


# The emulator's streams are synchronous, so there delays test nothing that the CPU does not.
@pytest.mark.parametrize("resident", [name for name in DEVICES if name != "emulated"], indirect=True)
@pytest.mark.parametrize("tiers", PLACEMENTS.values(), ids=PLACEMENTS)
def test_delays_change_no_bit(model, resident, tiers):
    backend, expected = resident
    np.testing.assert_array_equal(run(model, backend, tiers=tiers, jitter_us=2000), expected)


@pytest.mark.parametrize("resident", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [{"slots": 0}, {"slots": 1}, {"source": "buffered"}, {"cpu_share": 30}, {"cpu_share": 100}],
    ids=str,
)
def test_route_changes_no_bit_on_the_cpu(model, resident, settings):
    logits = run(model, "cpu", tiers=PLACEMENTS["mixed"], jitter_us=500, **settings)
    np.testing.assert_array_equal(logits, resident[1])


@pytest.mark.parametrize("resident", DEVICES[1:], indirect=True)
@pytest.mark.parametrize("cpu_share", [30, 100])
def test_cpu_and_gpu_share_tier_b(model, resident, cpu_share):
    backend, expected = resident
    logits = run(model, backend, tiers=PLACEMENTS["mixed"], cpu_share=cpu_share, jitter_us=500)
    assert 0 < worst_error(logits, expected) < INT8_TOLERANCE


@pytest.mark.parametrize("backend", DEVICES)
def test_share_may_change_from_pass_to_pass(model, backend):
    tokens = model.tokens(19)
    with load(model.path, backend, tiers=PLACEMENTS["ram"], cpu_share=50) as runner:
        for _ in range(2):
            assert worst_error(prefill_then_decode(runner, tokens, 1), model.logits(tokens)) < INT8_TOLERANCE


def test_a_sliver_of_a_matrix_takes_no_hand_over_and_is_made_up_for(tmp_path):
    """Gate and up are 40% of a layer."""
    shape = Shape(layers=12, width=64, ffn=128, heads=1, kv_heads=1, head_size=64, vocab=50)
    model = RandomModel(tmp_path / "model.gguf", "F16", shape)
    with load(model.path, "cpu", tiers=PLACEMENTS["ram"], cpu_share=41) as runner:
        events = runner.trace(lambda: feed(runner, [1]))
    jobs = [event.size for event in events if event.track == "CPU share"]
    assert 12 + 1 < len(jobs) < 12 + 5
    assert sum(jobs) == pytest.approx(0.41 * (12 * 81920 + 6400), rel=0.005)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@contextlib.contextmanager
def truncated(path):
    """Afterwards the file is as it was, with its time of change."""
    content, status = path.read_bytes(), path.stat()
    truncate(path)
    yield
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(100))


def replace(path):
    shutil.move(shutil.copy(path, path.with_suffix(".new")), path)


@pytest.mark.parametrize("backend", ["cpu", DEVICES[2]])
@pytest.mark.parametrize("source", ["auto", "buffered"])
@pytest.mark.parametrize("accident", [truncate, overwrite, replace, os.unlink])
def test_file_changed_while_streaming_fails_the_pass(model, tmp_path, accident, source, backend):
    path = shutil.copy2(model.path, tmp_path / "copy.gguf")
    with load(path, backend, tiers=PLACEMENTS["mixed"], source=source, cpu_share=50) as runner:
        feed(runner, [1, 2])
        accident(path)
        for _ in range(2):
            with pytest.raises(EngineError, match=r"copy\.gguf was changed"):
                feed(runner, [1, 2])


@pytest.mark.parametrize("backend", ["cpu", DEVICES[2]])
def test_streaming_resumes_after_a_failed_read(model, tmp_path, backend):
    path = shutil.copy2(model.path, tmp_path / "copy.gguf")
    with load(path, backend, tiers=PLACEMENTS["mixed"], cpu_share=50) as runner:
        expected = prefill_then_decode(runner, [1, 2, 3], 1)
        with truncated(path), pytest.raises(EngineError):
            feed(runner, [1, 2])
        np.testing.assert_array_equal(prefill_then_decode(runner, [1, 2, 3], 1), expected)


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_spilling_the_cache_changes_no_bit(tmp_path, kv_type, backend):
    small = RandomModel(tmp_path / "small.gguf", "F16", Shape(width=64, ffn=64, head_size=128, vocab=50))

    def logits(**store):
        with load(small.path, backend, ctx=96, rows=25, **store) as runner:
            return prefill_then_decode(runner, small.tokens(66), singles=4)

    spilled = logits(kv_type=kv_type, spilled=64)
    np.testing.assert_array_equal(spilled, logits(kv_type=kv_type))
    if kv_type == "q8_0":
        assert 0 < worst_error(spilled, logits()) < INT8_TOLERANCE
