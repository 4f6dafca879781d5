"""What ntx learns of a model on the hub before it downloads it, and what it says and asks then."""

import json
import random
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pexpect
import pytest

from ntx.errors import ModelError, NtxError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.sizes import KIB, MIB
from ntx.store.consent import asking
from ntx.store.model_name import HubName
from ntx.store.models import list_models, open_model, resolve_model
from ntx.store.outlines import read_outlines
from tests.cli.process import PATIENCE, assert_refused, environment, ntx
from tests.support.hybrid_models import hybrid_model
from tests.support.pooling_models import pooling_model
from tests.support.small_gguf import WIDTH, write_small_gguf

NAME = "Owner/Model"
FFN_WIDTH = 8192  # which makes the weights far longer than the header
WHAT_IF = ["--what-if", "vram=1G,ram=2G", "--json"]


def wide_model(path, dtype=np.float32, keys=None, **options):
    tensors = {f"blk.0.ffn_{name}.weight": np.zeros((FFN_WIDTH, WIDTH), dtype) for name in ("gate", "up")}
    tensors["blk.0.ffn_down.weight"] = np.zeros((WIDTH, FFN_WIDTH), dtype)
    return write_small_gguf(path, {"llama.feed_forward_length": FFN_WIDTH} | (keys or {}), tensors, **options)


def publish(hub, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.repositories[NAME] = {str(path.relative_to(folder)): path.read_bytes() for path in files}


def shapes(gguf):
    return {
        name: (at.type_name, at.shape) for name, at in gguf.tensors.items() if name != "rope_freqs.weight"
    }


def outline(quant=None):
    (only,) = read_outlines(HubName(NAME, quant))
    return only


def test_each_quantisation_gets_the_row_of_its_file_and_nothing_is_downloaded(hub, tmp_path, store):
    local = {"f16": wide_model(tmp_path / "m-F16.gguf", np.float16)}
    wide_model(tmp_path / "m-F32.gguf", split_max_tensors=4)
    local["f32"] = tmp_path / "m-F32-00001-of-00003.gguf"
    write_small_gguf(tmp_path / "m-Q8_0.gguf", architecture="unheard-of")
    publish(hub, tmp_path)

    refused, *rows = json.loads(ntx("plan", NAME, *WHAT_IF, "--depth", 300).stdout)["models"]
    assert "unheard-of" in refused["error"] and refused["command"] is None
    for row, (quant, path) in zip(rows, local.items(), strict=True):
        expected = json.loads(ntx("plan", path, *WHAT_IF, "--depth", 300).stdout)
        assert row["command"] == f"ntx chat {NAME}:{quant}"
        for key in ("tier_bytes", "context", "vram_bytes", "ram_bytes"):
            assert row[key] == expected[key]
        for key in ("depth", "predicted_tok_s", "predicted_prefill_tok_s"):
            assert row["depths"][1][key] == expected[key]
    assert not hub.transfers and not list(store.iterdir())
    assert len(hub.pieces) <= 10 and max(end for _, _, end in hub.pieces) < 1.1 * MIB

    table = ntx("plan", NAME, "--device", "cpu", "--threads", 1).stdout
    assert re.search(r"^f16 +[\d.]+ +0 +[\d.]+ +0 +512 +[\d.,]+ +[\d.,]+ +- +-$", table, re.MULTILINE)
    assert re.search(r"^q8_0 .* cannot run$", table, re.MULTILINE) and "unheard-of" in table


def test_a_stored_model_is_planned_without_the_hub_unless_all_are_asked_for(hub, tmp_path):
    wide_model(tmp_path / "m-F16.gguf", np.float16)
    wide_model(tmp_path / "m-F32.gguf")
    publish(hub, tmp_path)
    before = json.loads(ntx("plan", f"{NAME}:F16", *WHAT_IF).stdout)
    assert before.pop("download_bytes") == (tmp_path / "m-F16.gguf").stat().st_size
    assert before.pop("name") == f"{NAME}:f16"
    resolve_model(NAME)
    assert len(json.loads(ntx("plan", NAME, "--all-quants", *WHAT_IF).stdout)["models"]) == 2
    assert_refused(ntx("plan", tmp_path / "m-F16.gguf", "--all-quants"), 2, "OWNER/REPO")
    hub.repositories.clear()
    assert not before["files"]
    assert json.loads(ntx("plan", NAME, *WHAT_IF).stdout) == before | {"files": [str(resolve_model(NAME))]}


@pytest.mark.parametrize(("lists_sizes", "honours_ranges"), [(True, True), (False, True), (False, False)])
def test_a_long_header_is_read_in_pieces_from_any_mirror(hub, tmp_path, lists_sizes, honours_ranges):
    path = wide_model(tmp_path / "m.gguf", keys={f"general.note{at}": "x" * 100 * KIB for at in range(20)})
    publish(hub, tmp_path)
    hub.lists_sizes, hub.honours_ranges = lists_sizes, honours_ranges
    found = outline()
    assert found.opened().tensors == GgufFile.open(path).tensors
    assert found.download_bytes == path.stat().st_size
    assert not (honours_ranges and hub.transfers)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:1000], "is truncated"),
        (lambda data: data[:-1000], "is truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "HTML"),
    ],
)
def test_a_spoilt_file_is_refused_by_its_name_on_the_hub(hub, tmp_path, spoil, words):
    hub.repositories[NAME] = {"m.gguf": spoil(write_small_gguf(tmp_path / "m.gguf").read_bytes())}
    with pytest.raises(ModelError, match=f"{NAME}/m.gguf .*{words}"):
        outline().opened()


def test_a_header_that_breaks_off_is_not_called_damaged(hub, tmp_path):
    write_small_gguf(tmp_path / "m.gguf")
    publish(hub, tmp_path)
    hub.alter = lambda body: body[:100]
    with pytest.raises(ModelError, match="keeps breaking off"):
        outline()


@pytest.mark.parametrize("family", ["llama3", "qwen3", "qwen35moe"])
def test_a_checkpoints_outline_is_what_the_pull_then_writes(hub, tiny_model, family):
    publish(hub, (hybrid_model if family == "qwen35moe" else tiny_model)(family).folder)
    imagined = outline("q4_0").opened()
    assert not hub.transfers
    real = open_model(f"{NAME}:q4_0")
    assert shapes(imagined) == shapes(real)
    assert read_network(imagined).states == read_network(real).states


@pytest.mark.parametrize("name", ["bert", "bert-reranker", "qwen3-embedding"])
def test_a_model_that_pools_is_outlined_and_pulled_too(hub, name):
    publish(hub, pooling_model(name).folder)
    assert shapes(outline("q8_0").opened()) == shapes(open_model(f"{NAME}:q8_0"))


def test_a_table_in_its_own_file_counts(hub):
    model = hybrid_model("qwen4exp")
    files = hub.repositories[NAME] = {
        "Model-F16.gguf": model.gguf_by_llama_cpp("f16", "--no-ple").read_bytes(),
        "ple-Model-F16.gguf": model.gguf_by_llama_cpp("f16", "--ple-only").read_bytes(),
    }
    assert outline().download_bytes == sum(map(len, files.values()))
    assert shapes(outline().opened()) == shapes(open_model(NAME))


def test_a_file_too_long_for_one_request_comes_in_several(hub, monkeypatch):
    content = random.Random(0).randbytes(5 * MIB + 17)
    hub.repositories[NAME] = {"m.gguf": content}
    hub.longest_answer = 2 * MIB
    monkeypatch.setattr("ntx.store.hub._LONGEST_TRANSFER", 2 * MIB)
    assert resolve_model(NAME).read_bytes() == content
    assert [at[1] for at in hub.pieces + hub.transfers] == [0, 2 * MIB, 4 * MIB]


@pytest.mark.parametrize("family", ["llama3", "llama3.2"])
def test_the_disk_must_hold_a_checkpoint_and_its_conversion(hub, tiny_model, monkeypatch, family):
    publish(hub, tiny_model(family).folder)
    found = outline("q4_0")
    needed = found.download_bytes + sum(at.nbytes for at in found.opened().tensors.values())
    disk = SimpleNamespace(total=1 << 40, free=needed - 16 * KIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with pytest.raises(NtxError, match="The disk is too full"):
        resolve_model(f"{NAME}:q4_0")
    assert not hub.transfers
    disk.free = needed
    assert resolve_model(f"{NAME}:q4_0").exists()


def test_only_a_large_download_is_asked_about_and_once(hub, tmp_path, monkeypatch, capsys):
    wide_model(tmp_path / "m-F16.gguf", np.float16)
    wide_model(tmp_path / "m-F32.gguf", split_max_tensors=4)
    publish(hub, tmp_path)
    monkeypatch.setattr("ntx.store.consent.LARGE_DOWNLOAD_BYTES", 5 * MIB)
    answers = [False, True]
    with asking(lambda question: answers.pop(0)):
        resolve_model(f"{NAME}:f16")
        assert capsys.readouterr().err.startswith(f"{NAME}: 3.1 MiB to download. The disk has ")
        with pytest.raises(NtxError, match="not downloaded"):
            resolve_model(f"{NAME}:f32")
        assert len(hub.transfers) == len(list_models()) == 1
        resolve_model(f"{NAME}:f32")
    assert not answers


@pytest.mark.parametrize(
    ("line", "typed", "stored"),
    [
        ("{pull}", "", False),
        ("echo y | {pull}", "n", False),
        ("{pull}", "Yes", True),
        ("{pull} --yes", None, True),
        ("{pull} 2>/dev/null", None, True),
        ("set -m; {pull} & wait", None, True),
    ],
)
def test_who_is_asked(hub, tmp_path, line, typed, stored):
    write_small_gguf(tmp_path / "m.gguf")
    publish(hub, tmp_path)
    script = "from ntx.store import consent; consent.LARGE_DOWNLOAD_BYTES = 1; import ntx.__main__"
    command = line.format(pull=f"{sys.executable} -c '{script}' pull {NAME}")
    with pexpect.spawn("bash", ["-c", command], env=environment(), timeout=PATIENCE) as terminal:
        if typed is not None:
            terminal.expect(r"(?s)to download.*\[y/N\]")
            terminal.sendline(typed)
        assert terminal.expect([pexpect.EOF, "y/N"]) == 0
    assert bool(list_models()) == bool(hub.transfers) == stored
