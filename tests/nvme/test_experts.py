"""Experts that a drive writes straight into the device's memory."""

import numpy as np
import pytest

from ntx.drive import layout, peers
from ntx.errors import EngineError
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed
from ntx.sizes import MIB
from tests.engine.backends import load, prefill_then_decode
from tests.engine.test_mixtures import caches
from tests.nvme.rig import flip_bit, put, write_mixture

TOKENS = list(range(5, 35))
LANDING = caches(2, 3, predicted=1, landing_bytes=2 * MIB)


@pytest.fixture
def mixture(tmp_path, bar, monkeypatch):
    monkeypatch.setenv(peers.STAND_IN_VARIABLE, str(bar))
    return write_mixture(tmp_path / "model.gguf", experts=12)


def run(path, source):
    with load(path, "cpu", experts=LANDING, source=source, jitter_us=200) as runner:
        return prefill_then_decode(runner, TOKENS, 10), runner.expert_counts


def test_those_that_ram_would_not_keep_never_cross_the_link(mixture, bind):
    put(mixture, *bind("A", "B"))
    (direct, saved), (through_ram, plain) = run(mixture, "p2p"), run(mixture, "vfio")
    np.testing.assert_array_equal(direct, through_ram)
    assert plain.link_bytes > plain.drive_bytes * 0.8
    assert saved.link_bytes < plain.link_bytes * 0.7


def test_a_pass_in_slices_gets_the_same_weights(mixture, bind):
    put(mixture, *bind("A"))
    tokens = TOKENS * 2
    with load(mixture, "cpu", rows=20, source="buffered") as plain:
        expected = prefill_then_decode(plain, tokens, 0)
    with load(mixture, "cpu", rows=60, slice_rows=20, experts=LANDING, source="p2p", jitter_us=200) as sliced:
        np.testing.assert_array_equal(prefill_then_decode(sliced, tokens, 0), expected)


def test_a_damaged_one_fails_the_pass_and_the_next_is_right(mixture, bind):
    (drive,) = bind("A")
    put(mixture, drive)
    last = GgufFile.open(mixture).tensors["blk.1.ffn_down_exps.weight"]
    start = drive.read_bytes().index(
        GgufFile.open(mixture).read(last, range(last.rows - 8, last.rows)), layout.MODELS_OFFSET
    )
    with load(mixture, "cpu", experts=LANDING, source="p2p") as runner:
        flip_bit(drive, start)
        with pytest.raises(EngineError, match="corrupt"):
            feed(runner, TOKENS)
        flip_bit(drive, start)
        logits = prefill_then_decode(runner, TOKENS, 10)
    np.testing.assert_array_equal(logits, run(mixture, "buffered")[0])
