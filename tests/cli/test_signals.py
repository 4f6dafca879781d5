"""Ctrl-C leaves no traceback, and a killed conversion no file."""

import signal
import subprocess
import sys
import time

import pytest

from ntx.store.models import resolve_model
from tests.cli.process import PATIENCE, environment, ntx, start_ntx

# It interrupts at the Nth module that is imported once our first line has run.
INTERRUPTER = """
import _signal, os, sys, time
left = int(os.environ["IMPORTS"])

class Finalised:
    def __del__(self):
        _signal.raise_signal(_signal.SIGINT)
        for _ in range(9):
            pass

def watch(event, arguments):
    global left
    if event == "import" and ("ntx" in sys.modules or "ntx_setup" in sys.modules):
        left -= 1
        if left == 0 and os.environ.get("IN_FINALISER"):
            Finalised()
            time.sleep(60)
        elif left == 0:
            _signal.raise_signal(_signal.SIGINT)

sys.addaudithook(watch)
"""
ENTRIES = {"ntx": "ntx.cli.main", "ntx-setup": "ntx_setup.cli"}


def interrupted(folder, command, imports, **variables):
    (folder / "sitecustomize.py").write_text(INTERRUPTER)
    env = environment(PYTHONPATH=str(folder), IMPORTS=str(imports), **variables)
    return subprocess.run(
        [sys.executable, *command, "--help"], env=env, capture_output=True, timeout=PATIENCE
    )


@pytest.mark.parametrize("program", ["ntx", "ntx-setup", "-m ntx", "-m ntx_setup"])
def test_ctrl_c_at_any_import_is_quiet(tmp_path, program):
    command = program.split()
    if program in ENTRIES:  # as pip writes it
        command = [tmp_path / program]
        command[0].write_text(f"from {ENTRIES[program]} import main\nmain()\n")
    for imports in (1, 2, 4, 8, 16, 32, 48, 64, 128):
        result = interrupted(tmp_path, command, imports)
        assert (result.returncode in (-signal.SIGINT, 130), result.stderr) == (True, b""), imports


def test_ctrl_c_in_a_finaliser_is_neither_printed_nor_lost(tmp_path):
    result = interrupted(tmp_path, ["-m", "ntx"], 128, IN_FINALISER="1")
    assert (result.returncode, result.stderr) == (130, b"")


def test_a_program_that_imports_the_library_keeps_its_keyboard_interrupt():
    script = "import signal, ntx, ntx_setup; print(signal.getsignal(2) is signal.default_int_handler)"
    assert subprocess.check_output([sys.executable, "-c", script, "ntx"]) == b"True\n"


def kill_while_writing(number, out):
    # Under nohup it would ignore SIGHUP, and rightly.
    with start_ntx("synth", "llama-1b", out, through=["env", "--default-signal"]) as process:
        while not any(path.stat().st_size > 1 << 26 for path in out.parent.iterdir()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.full)])
def test_a_conversion_that_is_told_to_end_removes_its_file(tmp_path, number):
    kill_while_writing(number, tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_the_next_conversion_into_the_folder_removes_a_killed_ones_file(small_model, tmp_path):
    kill_while_writing(signal.SIGKILL, tmp_path / "model.gguf")
    assert ntx("convert", small_model, tmp_path / "other.gguf").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["other.gguf"]


@pytest.mark.full
def test_the_next_pull_of_any_model_removes_it_from_the_store(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NTX_STORE", str(tmp_path))
    room = tmp_path / "owner--model/q4_k_m"
    room.mkdir(parents=True)
    kill_while_writing(signal.SIGKILL, room / "model.gguf")
    resolve_model(str(tiny_model("llama3").folder))
    assert not list(room.iterdir())
