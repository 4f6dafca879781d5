"""The search for llama.cpp's settings, on real shapes, against an imitation of its benchmark."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

from bench import llama_search
from bench.__main__ import _earlier_trials
from bench.cases import CASES
from bench.journal import LOADS
from bench.llama_search import Search
from bench.llama_settings import Strategy, placements, settings_for
from bench.process import Outcome
from bench.shapes import cut_blueprint
from ntx.convert.synth import imagined_file, imagined_network
from ntx.errors import NtxError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.sizes import GIB, MIB

NAMED = {case.name: case for case in CASES}


class Rival:
    """Its cache decodes best, without the CPU and on 8 threads. For many streams, `-ncmoe` does.

    It needs more VRAM than is first guessed. Its server would need `vram`, which has no room for logits.
    """

    def __init__(self, monkeypatch, name, broken=lambda flags: False):
        self.case, self.broken, self.commands, self.loads = NAMED[name], broken, [], []
        gguf = imagined_file(self.case.model, self.case.quant)
        self.vocab_size = read_network(gguf).vocab_size
        self.sizes = {name: tensor.nbytes for name, tensor in gguf.tensors.items()}
        monkeypatch.setattr(GgufFile, "open", lambda path: gguf)
        monkeypatch.setattr(llama_search, "run_watched", self.run)
        monkeypatch.setattr(llama_search, "default_threads", lambda: 16)

    def search(self, earlier=(), elsewhere=(), **changes):
        case = replace(self.case, **{"phases": ("decode", "prefill"), **changes})
        return Search(Path(), case, Path(), earlier, self.loads.append, elsewhere)

    def vram(self, flags):
        def is_on_the_gpu(name):
            layer = int(name.split(".")[1]) if name.startswith("blk.") else 1000
            if "_exps" in name:
                return "-cmoe" not in flags and layer >= int(flags.get("-ncmoe", 0))
            is_dense_ffn = any(f"ffn_{part}." in name for part in ("up", "down", "gate"))
            return name != "token_embd.weight" and not (is_dense_ffn and layer < int(flags.get("-ncffn", 0)))

        kv = {"qwen3-30b-a3b": 3 * GIB, "llama-70b": 10 * GIB}[self.case.model]
        weights = sum(size for name, size in self.sizes.items() if is_on_the_gpu(name))
        return weights + kv + (1500 + int(flags["-ub"]) // 2 + int(flags.get("--moe-cache-mib", 0))) * MIB

    def run(self, command, model, ram):
        words = [str(word) for word in command]
        self.commands.append(flags := dict(itertools.pairwise(words)))
        if self.broken(flags):
            raise NtxError("it crashed")
        decode = 40 + 10 * (flags.get("--moe-cache-cpu-share") == "0.0") + (flags["-t"] == "8")
        if flags["-npl"] != "1":
            decode = 200 if "-ncmoe" in flags else 100
        speeds = {"speed_pp": int(flags["-ub"]), "speed_tg": decode, "speed": decode}
        tests = itertools.product(flags["-npp"].split(","), flags["-npl"].split(","))
        rows = [{"n_kv_max": 1, "pp": int(length), "pl": int(count), **speeds} for length, count in tests]
        log = "llama_moe_cache: ubatch <= 8: hits = 3, misses = 1 (0 on the CPU), hit rate = 75.00%, uploaded"
        peak = self.vram(flags) + 4 * self.vocab_size * int(flags["-ub"])
        return Outcome("\n".join(map(json.dumps, rows)), peak, log * ("-cmoe" in flags))


def test_each_phase_gets_its_best_settings_within_the_budget(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-deep")
    found = rival.search().speed()
    assert (found["decode_tok_s"], found["prefill_tok_s"], found["hit_rate"]) == (51, 2048, 0.75)
    assert "--moe-cache-cpu-share 0.0" in found["flags"]["decode"] and "-t 8" in found["flags"]["decode"]
    assert "-ncmoe" in found["flags"]["prefill"]
    assert 8 * GIB - 80 * MIB < found["peak_vram"]["decode"] <= 8 * GIB
    assert 8 * GIB - 400 * MIB < found["peak_vram"]["prefill"] <= 8 * GIB
    assert rival.vram(rival.commands[-1]) == found["peak_vram"]["decode"]
    assert {flags["-c"] for flags in rival.commands} == {"32768"}
    assert ["30000" in flags["-npp"] for flags in rival.commands] == [False] * 6 + [True]


def test_a_long_prompt_gets_wider_micro_batches_as_far_as_they_fit(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-16k")
    found = rival.search(vram=12 * GIB).speed()
    assert "-b 8192 -ub 8192" in found["flags"]["prefill"] and not found["over_budget"]["prefill"]
    assert "prefill_tok_s" not in rival.search(vram=12 * GIB, trials=6).speed()


def test_a_case_of_one_phase_takes_no_load_for_the_other(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-16k")
    found = rival.search(phases=rival.case.phases).speed()
    assert "decode_tok_s" not in found and found["prefill_tok_s"] == max(
        int(at["-ub"]) for at in rival.commands if rival.vram(at) <= 8 * GIB
    )
    assert "512" not in {flags["-ub"] for flags in rival.commands}
    rival = Rival(monkeypatch, "qwen3-moe-deep")
    assert "prefill_tok_s" not in rival.search(phases=rival.case.phases).speed()
    assert {flags["-ub"] for flags in rival.commands} == {"512"}


def test_only_what_lost_clearly_in_every_other_case_is_left_out(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-deep")
    rival.search(phases=("decode",)).speed()
    clear, rival.commands = rival.loads.copy(), []
    assert rival.search(elsewhere=[clear], phases=("decode",)).speed()["decode_tok_s"] == 51
    assert {flags.get("--moe-cache-cpu-share") for flags in rival.commands} == {"0.0"}
    close, rival.commands = [load | {"decode_tok_s": 45} for load in clear], []
    rival.search(elsewhere=[clear, close], phases=("decode",)).speed()
    assert len(rival.commands) == len(clear)


def test_many_streams_get_the_settings_that_suit_them(monkeypatch):
    alone = Rival(monkeypatch, "qwen3-moe")
    alone.search().speed()
    rival = Rival(monkeypatch, "qwen3-moe-streams")
    earlier = _earlier_trials(rival.case, {"qwen3-moe": {LOADS: alone.loads}})
    assert rival.search(earlier, elsewhere=[alone.loads]).streams()["tok_s"] == 200


def test_a_failed_trial_is_recorded_and_skipped(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-deep", broken=lambda flags: "-cmoe" in flags)
    assert "-ncmoe" in rival.search().speed()["flags"]["decode"]
    assert [load["error"] for load in rival.loads if "error" in load] == ["it crashed"] * 2


def test_a_load_whose_last_line_was_lost_is_repeated(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-deep")

    def run(*arguments):
        outcome = rival.run(*arguments)
        return replace(outcome, stdout=outcome.stdout[:-5]) if len(rival.commands) == 1 else outcome

    monkeypatch.setattr(llama_search, "run_watched", run)
    assert rival.search(trials=0).speed()["depths"][-1]["depth"] == 30000
    assert len(rival.commands) == 2


def test_the_70b_takes_three_loads_and_claims_no_best_prefill(monkeypatch):
    rival = Rival(monkeypatch, "ram-deep")
    found = rival.search().speed()
    assert len(rival.commands) == 3 and "prefill_tok_s" not in found
    assert rival.loads[0]["over_budget"] and 23.5 * GIB < found["peak_vram"]["decode"] <= 24 * GIB


def test_earlier_trials_are_used_unless_they_had_other_threads(monkeypatch):
    rival = Rival(monkeypatch, "qwen3-moe-deep")
    first = rival.search().speed()
    earlier, rival.commands = rival.loads.copy(), []
    assert rival.search(earlier).speed() == first and len(rival.commands) == 1
    rival.commands = []
    assert rival.search(earlier, threads=6).speed()["decode_tok_s"] == 50
    assert {flags["-t"] for flags in rival.commands} == {"6"}


def test_an_agents_server_trades_decode_for_prefill(monkeypatch):
    monkeypatch.setattr(llama_search.agent, "measure", lambda case, model, server: {"peak_vram": 0})
    flags = Rival(monkeypatch, "agent").search().agent()["flags"]["agent"]
    assert "-ub 4096" in flags and "--moe-cache-cpu-share 0.0" in flags


def test_whole_layers_take_their_kv_cache_along():
    network = read_network(imagined_file("llama-70b", "q4_k_m"))
    by_layers = settings_for(NAMED["ram"], network, Strategy("ngl", 16), 1000 * MIB)
    assert by_layers.flags[-2:] == ["-ngl", "46"]
    with pytest.raises(NtxError, match="does not fit"):
        settings_for(replace(NAMED["ram-deep"], vram=12 * GIB), network, Strategy("ncffn", 16), 12 * GIB)


def settings_of(name, overhead=GIB):
    case = NAMED[name]
    network = imagined_network(cut_blueprint(case.model, case.layers), case.quant)
    return [settings_for(case, network, each, overhead) for each in placements(case, network, 16)]


@pytest.mark.parametrize("name", [name for name in NAMED if name.endswith("-half")])
def test_every_way_fills_a_familys_budget(name):
    for settings in settings_of(name):
        assert 0.7 < (settings.held + GIB) / NAMED[name].vram <= 1


def test_whole_layers_leave_where_the_context_alone_is_too_large():
    (settings,) = settings_of("ministral-3-8b-half")
    flags = dict(itertools.pairwise(settings.flags))
    assert flags["-ncffn"] == "34" and 0 < int(flags["-ngl"]) < 34


def test_a_window_keeps_few_keys():
    """llama.cpp's peak was 25.2 GiB, with 2 GiB of logits and its other buffers."""
    (settings,) = settings_of("gemma-4-31b-resident")
    assert 20 * GIB < settings.held < 23 * GIB
