"""`python -m bench` from end to end, with its cases shrunk to a tiny mixture on the CPU."""

import itertools
import json
import shlex
import sys
from dataclasses import replace

import psutil
import pytest

from bench import __main__ as program
from bench import freetoken
from bench.agent import Session
from bench.cases import CASES
from bench.process import Outcome, run_watched, time_limit
from bench.server import serving
from bench.shapes import cut_blueprint
from ntx.convert.synth import blueprint_of, imagined_network, presets, write_random
from ntx.errors import NtxError
from ntx.families.qwen3moe import FAMILY
from ntx.sizes import GIB, MIB
from tests.support.llama_cpp import library_1_0


@pytest.fixture
def run(tmp_path, monkeypatch):
    write_random(blueprint_of("tiny", FAMILY, FAMILY.tiny), tmp_path / "tiny-q4_k_m.gguf", "q4_k_m")
    small = {
        "model": "tiny",
        "skew": 0,
        "layers": 0,
        "device": "cpu",
        "vram": None,
        "threads": 1,
        "context": 1024,
    }
    short = {"depths": (16, 48), "prefill_tokens": 32, "decode_tokens": 4}
    monkeypatch.setattr(program, "CASES", [replace(case, **small, **short) for case in CASES])
    monkeypatch.setenv("NTX_STORE", str(tmp_path))

    def run(*arguments):
        program.main(["--models", str(tmp_path), "--out", str(tmp_path), *map(str, arguments)])
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_every_sampler_and_stream_count_is_reported(run, capsys):
    run("--cases", "8b-sampling", "8b-streams")
    report = capsys.readouterr().out
    for name in ("greedy", "default", "presence_penalty", "schema", "2 streams", "4 streams", "8 streams"):
        assert f": {name} give" in report


@pytest.mark.full
def test_a_chat_is_timed_at_both_contexts(run, capsys):
    run("--cases", "qwen3-moe-chat")
    report = capsys.readouterr().out
    assert "busy, a context of 131,072" in report and "of what 1,024 gives" in report


def test_a_failed_side_is_recorded_and_leaves_the_other_and_later_cases(run, tmp_path):
    before = run("--cases", "8b-deep", "--only", "ntx", "--llama-cpp", tmp_path)["8b-deep"]
    assert [at["depth"] for at in before["ntx"]["depths"]] == [16, 48]
    with pytest.raises(NtxError, match=r"8b-deep \(llama_cpp\), 8b-streams \(llama_cpp\)"):
        run("--cases", "8b-deep", "8b-streams", "--only", "llama.cpp", "--llama-cpp", tmp_path)
    after = json.loads((tmp_path / "results.json").read_text())["8b-deep"]
    assert after["ntx"] == before["ntx"] and "Cannot start" in after["errors"]["llama_cpp"]


def assert_each_turn_reuses_the_last(turns):
    assert [turn["prompt_tokens"] for turn in turns] == list(range(375, 944, 71))
    assert all(turn["cached_tokens"] >= turn["prompt_tokens"] - 71 for turn in turns[1:])


def test_an_agents_turns_go_through_the_server(run):
    assert_each_turn_reuses_the_last(run("--cases", "agent")["agent"]["agent"]["turns"])


def test_the_second_peer_is_timed_through_its_server(run, tmp_path, monkeypatch, capsys):
    """ntx's own server stands in for it, since it runs only on a GPU."""
    stand_in = tmp_path / "ft"
    stand_in.write_text(
        "#!/bin/sh\nmodel=$3 name=$5\nshift $(($# - 4))\n"
        f'exec {shlex.quote(sys.executable)} -m ntx serve "$model" --model-name "$name" '
        '--device cpu --ctx 1024 "$@"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr(freetoken, "takes", lambda case: True)
    found = run("--cases", "qwen3-moe", "--freetoken", stand_in)["qwen3-moe"]["freetoken"]
    assert found["decode_tok_s"] > 0 and found["prefill_tok_s"] > 0
    assert "qwen3-moe: FreeToken decodes" in capsys.readouterr().out


def test_the_second_peer_gets_both_its_strategies_with_a_full_budget(tmp_path, monkeypatch):
    def run_watched(command, model, ram):
        flags = dict(itertools.pairwise(map(str, command)))
        cache = int(flags.get("--moe-cache-mem", "0MiB").removesuffix("MiB"))
        is_hybrid = flags.get("--moe-strategy") == "hybrid"
        speeds = {"decode_tok_s": cache + is_hybrid, "prefill_tok_s": cache - is_hybrid}
        return Outcome(json.dumps(speeds), (cache + 5000) * MIB)

    monkeypatch.setattr(freetoken, "run_watched", run_watched)
    named = {case.name: case for case in CASES}
    found = freetoken.measure(tmp_path, named["qwen3-moe"], tmp_path)
    assert (found["decode_tok_s"], found["prefill_tok_s"]) == (3129, 3128)
    assert [freetoken.takes(named[at]) for at in ("qwen3-moe", "qwen3-moe-disk", "ram")] == [
        True,
        False,
        False,
    ]


def test_the_full_session_fits_a_deep_context():
    lengths = [len(prompt) for prompt in Session.within(32768).prompts(10)]
    assert (len(lengths), lengths[0], lengths[-1]) == (9, 12000, 30400)


@pytest.mark.full
def test_llama_cpp_takes_the_flags_and_the_session(run, llama_cpp):
    library_1_0(llama_cpp)  # older ones lack some of the flags
    results = run("--cases", "agent", "8b-streams", "--only", "llama.cpp", "--llama-cpp", llama_cpp)
    assert_each_turn_reuses_the_last(results["agent"]["llama_cpp"]["turns"])
    assert list(results["8b-streams"]["llama_cpp"]["by_count"]) == ["2", "4", "8"]


def test_a_servers_workers_end_with_it(tmp_path):
    """One that lingered would hold VRAM while the next load's baseline is taken."""
    (tmp_path / "health").write_text('{"status": "ok"}')
    script = 'cd "$1"; sleep 60 & echo $! > worker; exec "$0" -m http.server --bind "$3" "$5"'
    with serving(["sh", "-c", script, sys.executable, str(tmp_path)]):
        worker = psutil.Process(int((tmp_path / "worker").read_text()))
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_a_program_that_hangs_is_ended_with_its_children(tmp_path):
    with time_limit(1), pytest.raises(NtxError, match="ran out of time") as caught:
        run_watched(["sh", "-c", "sleep 60 & echo $! >&2; wait"], tmp_path, None)
    child = int(str(caught.value).split()[-1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_program_finds_nothing_that_an_earlier_one_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("NTX_STORE", str(tmp_path))
    command = ["sh", "-c", 'ls "$NTX_STORE" && touch "$NTX_STORE/usage"']
    assert [run_watched(command, tmp_path, None).stdout for _ in range(2)] == ["", ""]
    assert not list(tmp_path.iterdir())


def test_no_two_cases_have_one_name():
    assert len({case.name for case in CASES}) == len(CASES)


def test_no_case_goes_beyond_its_models_context():
    for case in (case for case in CASES if case.model in presets()):
        blueprint = cut_blueprint(case.model, case.layers)
        trained = blueprint.keys[f"{blueprint.family.name}.context_length"]
        assert case.depths[-1] + case.decode_tokens < case.context <= trained, case.name


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.endswith("-half")], ids=lambda at: at.name
)
def test_a_familys_case_has_vram_for_half_of_a_shape_with_every_kind_of_layer(case):
    def kinds(network):
        program = network.program
        return {
            tuple(map(type, program.operations[a:b])) for a, b in itertools.pairwise(program.layer_starts)
        }

    whole, cut = (
        imagined_network(cut_blueprint(case.model, count), case.quant) for count in (0, case.layers)
    )
    assert kinds(cut) == kinds(whole)
    weights = sum(weight.tensor.nbytes for weight in set(replace(cut, draft_head=None).weights))
    assert GIB < case.vram - weights / 2 < 3.5 * GIB
