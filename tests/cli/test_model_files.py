"""Model files and prompts where, and as, people keep them."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.cli.process import SMALL, assert_refused, confined_ntx, environment, ntx, run_json
from tests.support.small_gguf import CHAT_KEYS, FFN_WIDTH, WIDTH, write_small_gguf

PROMPT = "Café\n\n🙂"
GREEDY = ["--temp", "0", "-n", "8"]


@pytest.fixture(scope="module")
def expected(small_model):
    return run_json(small_model, "-p", PROMPT, *GREEDY)["tokens"]


def test_a_link_with_spaces_and_accents_to_a_blob_with_another_alignment(tmp_path, expected):
    blob = write_small_gguf(tmp_path / "sha256-0123", CHAT_KEYS, alignment=4096)
    link = tmp_path / os.fsdecode("mon modèle ".encode() + "à moi.gguf".encode("latin-1"))
    link.symlink_to(blob.name)
    assert run_json(link, "-p", PROMPT, *GREEDY, env=environment(LC_ALL="C"))["tokens"] == expected


def on_read_only(file_system, model, folder, *flags):
    shutil.copy(model, folder / "model.gguf")
    (folder / "disk").mkdir()
    mounts = f"mount -t {file_system} none disk; cp model.gguf disk; mount -o remount,ro,bind disk"
    command = ["run", "disk/model.gguf", *SMALL, "--json", "-p", PROMPT, *GREEDY, *flags]
    return confined_ntx(mounts, *command, cwd=folder)


@pytest.mark.parametrize("file_system", ["tmpfs", "ramfs"])
def test_a_read_only_folder_in_memory(small_model, tmp_path, expected, file_system):
    result = on_read_only(file_system, small_model, tmp_path)
    assert json.loads(result.stdout)["tokens"] == expected
    if file_system == "ramfs":  # tmpfs has taken O_DIRECT since Linux 6.6
        assert "Reads are buffered" in result.stderr and "refuses O_DIRECT" in result.stderr


def test_direct_reads_asked_for_by_name_do_not_fall_back(small_model, tmp_path):
    assert_refused(on_read_only("ramfs", small_model, tmp_path, "--source", "direct"), 1, "refuses O_DIRECT")


def test_an_adapter_is_named_wherever_a_model_is_taken(small_model, tmp_path):
    keys = {"general.type": "adapter", "tokenizer.ggml.model": None, "tokenizer.ggml.tokens": None}
    adapter = write_small_gguf(tmp_path / "adapter.gguf", keys)
    for command in (["run", adapter], ["tokenize", adapter], ["run", small_model, "--draft", adapter]):
        assert_refused(ntx(*command, "-p", "Hi"), 1, "LoRA adapter")


@pytest.mark.parametrize("command", ["plan", "pull", "bench", "serve"])
def test_an_unknown_pre_tokenizer_is_refused_before_any_other_work(tmp_path, command):
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "martian"}
    flags = ["--port", 0] if command == "serve" else []
    result = ntx(command, write_small_gguf(tmp_path / "model.gguf", keys), *flags)
    assert_refused(result, 1, "unknown pre-tokenizer 'martian'")


def test_weights_that_give_nan_print_no_answer(tmp_path):
    tensors = {"blk.0.ffn_up.weight": np.full((FFN_WIDTH, WIDTH), np.nan, np.float32)}
    model = write_small_gguf(tmp_path / "model.gguf", CHAT_KEYS, tensors)
    assert_refused(ntx("run", model, *SMALL, "-p", "Hi"), 1, "NaN", "Download")


@pytest.mark.parametrize("piped", [False, True])
def test_a_prompt_saved_on_windows(small_model, tmp_path, expected, piped):
    path = tmp_path / "prompt.txt"
    path.write_bytes(PROMPT.replace("\n", "\r\n").encode("utf-16"))
    with path.open("rb") as file:
        answer = run_json(small_model, "--file", "-" if piped else path, *GREEDY, stdin=file)
    assert answer["tokens"] == expected


def test_a_chats_lines_saved_on_windows(small_model, tmp_path):
    def chat(lines):
        (tmp_path / "lines").write_bytes(lines)
        with (tmp_path / "lines").open("rb") as file:
            return ntx("chat", small_model, *SMALL, *GREEDY, stdin=file)

    clean = chat("Café\nMore\n".encode())
    assert clean.stderr.count("Answer:") == 2
    for encoding in ("utf-8-sig", "utf-16"):
        assert chat("Café\r\n\r\nMore\r\n".encode(encoding)).stdout == clean.stdout
