"""Prefixes that wait in RAM, or outlive their process on the drive."""

import errno
import functools
import os
import random
import shutil
import stat
from unittest import mock

import pytest

from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.errors import UsageError
from ntx.families.description import known_families
from ntx.runtime import prefix_files, state_archive
from ntx.sizes import KIB, MIB
from tests.engine.backends import GPU, load
from tests.engine.conversation import Vocabulary

KINDS = ["llama", "gpt-oss", "qwen4exp"]  # paged, window and recurrent state


def text(seed, length):
    return random.Random(seed).choices(range(Vocabulary.vocab_size), k=length)


FIRST = text(0, 150)
SECOND = FIRST[:128] + text(1, 20)


@pytest.fixture
def model(tiny_gguf):
    return functools.partial(tiny_gguf, quant="F16")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a tiny model's state takes several files, as a real one's does."""
    monkeypatch.setattr(state_archive, "_PIECE_BYTES", 20 * KIB)


def ask(scheduler, prompt):
    """The tokens that were reused, and the answer with its log-probabilities."""
    settings = AnswerSettings(SamplingSettings(temperature=0), max_tokens=3, ignore_eos=True, top_logprobs=2)
    generation = scheduler.prepare(Request(prompt, settings))
    answer = [(each.token, each.logprobs) for updates in scheduler.generate(generation) for each in updates]
    return generation.cached_tokens, answer


def process(path, folder, *prompts, backend="cpu", size=64 * MIB, **options):
    """Loads the model, and returns what `ask` does for the last prompt."""
    options = {"ctx": 512, "rows": 48, "sequences": 2, **options}
    with load(path, backend, prefix_cache=folder and size, prefix_cache_dir=folder, **options) as runner:
        scheduler = Scheduler(runner, Vocabulary(), 2)
        return [ask(scheduler, prompt) for prompt in prompts][-1]


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("name", [name for name, family in known_families().items() if family.generates])
def test_a_restored_prefix_gives_the_bits_of_one_that_stayed(model, tmp_path, name, backend):
    stayed = process(model(name), None, FIRST, SECOND, backend=backend)
    assert stayed[0] == 128
    assert process(model(name), tmp_path, FIRST, backend=backend)[0] == 0
    assert process(model(name), tmp_path, SECOND, backend=backend) == stayed


@pytest.mark.parametrize("backend", ["emulated", GPU])
def test_pages_are_saved_and_restored_wherever_they_lie(model, tmp_path, backend):
    options = {"backend": backend, "kv_type": "q8_0", "ctx": 128, "spilled": 96, "rows": 32}
    first = FIRST[:90]
    second = first[:64] + text(1, 4)
    stayed = process(model("qwen35"), None, first, second, **options)
    process(model("qwen35"), tmp_path, first, **options)
    assert stayed[0] == 64
    assert process(model("qwen35"), tmp_path, second, **options) == stayed


@pytest.mark.parametrize("name", KINDS)
def test_a_prefix_that_was_overwritten_comes_back_in_the_same_process(model, tmp_path, name):
    others = [text(seed, 500) for seed in (2, 3)]
    assert process(model(name), None, FIRST, *others, SECOND)[0] == 0
    assert process(model(name), tmp_path, FIRST, *others, SECOND) == process(model(name), None, FIRST, SECOND)


@pytest.mark.parametrize("name", KINDS)
def test_a_chat_goes_on_with_a_restart_before_each_turn(model, tmp_path, name):
    whole = text(4, 450)
    assert [process(model(name), tmp_path, whole[:end])[0] for end in (150, 250, 350, 450)] == [
        0,
        128,
        224,
        320,
    ]


@pytest.mark.parametrize("name", KINDS)
def test_a_system_prompt_is_read_twice_at_most_whatever_restarts(model, tmp_path, name):
    system = text(5, 100)
    assert [process(model(name), tmp_path, system + text(seed, 300))[0] for seed in (6, 7, 8)][-1] == 96


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit of the state": lambda path, other: flip(path, 100),
    "a bit of the version": lambda path, other: flip(path, -36),
    "cut short": lambda path, other: os.truncate(path, 4096),
    "empty": lambda path, other: os.truncate(path, 0),
    "another's bytes": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
}


@pytest.mark.parametrize("name", KINDS)
def test_any_damaged_file_is_a_miss_and_is_replaced(model, tmp_path, name):
    run = functools.partial(process, model(name), exact=True)
    run(tmp_path / "sound", FIRST)
    names = sorted(path.name for path in (tmp_path / "sound").iterdir())
    _, right = run(None, FIRST, SECOND)
    reused = set()
    for number, (kind, damage) in enumerate(DAMAGE.items()):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / kind)
        at = number * len(names) // len(DAMAGE)
        damage(folder / names[at], folder / names[at - 1])
        cached, answer = run(folder, SECOND)
        reused.add(cached)
        assert answer == right
        assert run(folder, SECOND) == (128, right)
    assert min(reused) < 128


def test_a_file_of_a_later_version_or_of_another_user_is_a_miss(model, tmp_path):
    label = prefix_files._LABEL
    with mock.patch.object(prefix_files, "_label", lambda key: label.pack(b"ntxstate", 2, key)):
        process(model("llama"), tmp_path, FIRST)
    assert process(model("llama"), tmp_path, FIRST)[0] == 0
    assert process(model("llama"), tmp_path, FIRST)[0] == 128
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        assert process(model("llama"), tmp_path, FIRST)[0] == 0


def test_other_weights_or_another_format_of_state_find_nothing(model, tmp_path):
    path, folder = shutil.copy(model("llama"), tmp_path / "model.gguf"), tmp_path / "cache"
    process(path, folder, FIRST)
    assert process(path, folder, FIRST, kv_type="q8_0")[0] == 0
    path = path.rename(tmp_path / "moved.gguf")
    assert process(path, folder, FIRST)[0] == 128
    flip(path, -2)
    assert process(path, folder, FIRST)[0] == 0


def test_files_are_private_and_keep_to_their_size_and_others_are_left_alone(model, tmp_path):
    folder = tmp_path / "cache"
    process(model("llama"), folder, FIRST)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    page = sum(path.stat().st_size for path in folder.iterdir()) // 4
    (folder / "notes.txt").write_text("mine")

    process(model("llama"), folder, text(2, 150), size=6 * page)
    assert sum(path.stat().st_size for path in folder.glob("*.prefix")) == 6 * page
    assert process(model("llama"), folder, FIRST[:70], size=6 * page)[0] == 64  # its end went first
    process(model("llama"), folder, text(3, 400), size=6 * page)
    assert process(model("llama"), folder, text(3, 400), size=6 * page)[0] == 6 * 32
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_full_disk_is_named_once_and_costs_no_answer(model, tmp_path, capsys):
    with mock.patch.object(prefix_files, "_open", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert process(model("llama"), tmp_path, FIRST, SECOND) == process(
            model("llama"), None, FIRST, SECOND
        )
    assert capsys.readouterr().err.count("No space left") == 1
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_used_is_refused(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--prefix-cache-dir"):
        process(model("llama"), tmp_path / "file", FIRST)


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("name", ["llama", "qwen4exp"])
def test_idle_prefixes_wait_in_ram(model, name, backend):
    options = {"backend": backend, "ctx": 256}
    assert process(model(name), None, FIRST, text(2, 250), SECOND, **options)[0] == 0
    waited = process(model(name), None, FIRST, text(2, 250), SECOND, idle=256, **options)
    assert waited == process(model(name), None, FIRST, SECOND, **options)
    assert waited[0] == 128


def test_answers_never_take_the_room_of_idle_prefixes(model):
    with load(model("llama"), "cpu", ctx=256, idle=256, sequences=2) as runner:
        scheduler = Scheduler(runner, Vocabulary(), 2)
        for seed in (1, 2):
            scheduler.add(scheduler.prepare(Request(text(seed, 150), AnswerSettings(max_tokens=4))))
        scheduler.step()
        assert (len(scheduler.running), len(scheduler.waiting)) == (1, 1)
