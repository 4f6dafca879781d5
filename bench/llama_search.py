"""Finds llama.cpp's best settings for a case in few loads of `llama-batched-bench`, and times it with them.

Trials are short, but reserve the case's whole context. Each shows how much VRAM llama.cpp takes beside
weights and KV cache, so that the next one fills the budget more closely.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench import agent
from bench.cases import Case
from bench.llama_settings import (
    NARROW,
    WIDE,
    WIDER,
    Settings,
    Strategy,
    idle_logits,
    placements,
    settings_for,
)
from bench.process import run_watched
from bench.streams import STREAM_TOKENS
from ntx.errors import NtxError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.runtime.host import default_threads
from ntx.sizes import MIB

# One load: its "strategy", "flags" and "seconds", and an "error" or its figures.
Trial = dict[str, Any]
_Score = Callable[[Trial], float]

_FIRST_OVERHEADS = {batch: (700 + 100 * batch // 1024) * MIB for batch in (NARROW, WIDE, *WIDER)}
_TRIAL_TOKENS = 32
_CHAIN_ROWS = (5, 9, 17, 33)  # passes that would check its own drafts
_ATTEMPTS = 3
_CLEAR_LOSS = 0.8  # of the best decoding
_ROW = re.compile(r'\{"n_kv_max".*\}')
_HITS = re.compile(r"ubatch <= 8: .*hit rate = ([\d.]+)%")


class Search:
    def __init__(
        self,
        programs: Path,
        case: Case,
        model: Path,
        earlier: Sequence[Trial] = (),
        note: Callable[[Trial], object] = lambda trial: None,
        elsewhere: Sequence[Sequence[Trial]] = (),
    ) -> None:
        """`earlier` trials, of this model, VRAM and context, are not run again. `note` hears of each load.

        `elsewhere` has the loads of each other case of this model. What clearly lost in all is left out.
        """
        self._programs, self._case, self._model, self._note = programs, case, model, note
        self._network = read_network(GgufFile.open(model))
        self._threads = case.threads or default_threads()
        self._placements = placements(case, self._network, self._threads)
        self._trials = [trial for trial in earlier if trial["is_trial"] and "error" not in trial]
        # What loses with one stream may win with many.
        self._losers = _losers(elsewhere if case.most_streams == 1 else ())
        self._loads, self._is_cut_short = 0, False
        self._wide = [
            WIDE,
            *(batch for batch in WIDER if self._network.experts and batch < 2 * case.prefill_tokens),
        ]

    def speed(self) -> dict[str, Any]:
        """Decode and prefill each get the settings that suit them, which no single server could."""
        case = self._case
        if "decode" not in case.phases:
            self._try_all(self._widened(), is_reported=True)
            return self._with_prefill({}, {})
        winner = self._search(_decoding)
        if case.vram and "prefill" in case.phases:
            self._try_all(self._widened(), is_reported=True)
        # The first prompt warms up. Without a budget there was no trial, and long prompts cost little.
        shorter = case.depths[:-1][:1] if case.vram else (case.prefill_tokens, *case.depths[:-1])
        prompts = [case.depths[0], *shorter]
        final = self._last_load(winner, [*prompts, case.depths[-1]], case.decode_tokens)
        figures = {
            "decode_tok_s": final["decode_tok_s"],
            "depths": [
                {"depth": row["pp"], "prefill_tok_s": row["speed_pp"], "decode_tok_s": row["speed_tg"]}
                for row in final["rows"][1:]
                if row["pp"] in case.depths
            ],
            "hit_rate": final["hit_rate"],
        }
        if not (case.is_deep or self._network.experts) and self._may_load():
            rows = self._load(winner, [_CHAIN_ROWS[0], *_CHAIN_ROWS], 1).get("rows", [])
            figures["pass_seconds"] = {row["pp"]: row["t_pp"] for row in rows}
        return self._with_prefill(figures, {"decode": final})

    def streams(self) -> dict[str, Any]:
        """A prompt of one token gives the first of each answer, as in `bench.streams`."""
        # A first round of the counts warms up.
        counts = [self._case.streams] if self._case.streams else 2 * self._case.stream_counts
        final = self._last_load(self._search(_decoding), [1], STREAM_TOKENS - 1, counts)
        by_count = {str(row["pl"]): row["speed"] for row in final["rows"]}
        return {"tok_s": final["rows"][-1]["speed"], "by_count": by_count} | _settings({"decode": final})

    def agent(self) -> dict[str, Any]:
        """One server does both prefill and decode, so the trials are weighed by the session's tokens."""
        session = agent.Session.within(self._case.context)
        winner = self._search(
            lambda trial: -session.seconds(trial["prefill_tok_s"], trial["decode_tok_s"]), widens_best=True
        )
        flags = self._settings_for(winner).flags
        server = [self._programs / "llama-server", "-m", self._model, *flags, "-np", 1]
        figures = agent.measure(self._case, self._model, server)
        final = {"flags": " ".join(flags), "peak_vram": figures["peak_vram"]}
        return figures | _settings({"agent": final | {"over_budget": self._exceeds(figures["peak_vram"])}})

    def _with_prefill(self, figures: dict[str, Any], won: dict[str, Trial]) -> dict[str, Any]:
        """A trial with more threads than the case allows counts here: the GPU reads the prompt."""
        loads = (*self._trials, *won.values())
        fitting = [at for at in loads if at["prefill_tok_s"] and not at["over_budget"]]
        # Without a trial of each wide micro-batch, the best prefill would not be llama.cpp's best.
        if any(_strategy(trial).micro_batch >= WIDE for trial in fitting) and not self._is_cut_short:
            won["prefill"] = max(fitting, key=lambda trial: trial["prefill_tok_s"])
            figures["prefill_tok_s"] = won["prefill"]["prefill_tok_s"]
        return figures | _settings(won)

    def _search(self, score: _Score, *, widens_best: bool = False) -> Strategy:
        case = self._case
        if not case.vram:
            return replace(self._placements[0], micro_batch=self._wide[-1])

        def best() -> Strategy:
            return _strategy(max(self._usable(), key=score)) if self._usable() else self._placements[0]

        def candidates() -> Iterator[Strategy]:
            yield from self._placements
            if widens_best:
                yield from (replace(best(), micro_batch=batch) for batch in self._wide)
            if not case.threads:
                yield replace(best(), threads=max(1, self._threads // 2))
            if widens_best:
                yield from (replace(self._placements[0], micro_batch=batch) for batch in self._wide)

        self._try_all(each for each in candidates() if each not in self._losers)
        return best()

    def _widened(self) -> list[Strategy]:
        tried = {_strategy(trial).micro_batch for trial in self._trials}
        return [replace(self._placements[0], micro_batch=batch) for batch in self._wide if batch not in tried]

    def _try_all(self, strategies: Iterable[Strategy], *, is_reported: bool = False) -> None:
        for strategy in strategies:
            if all(_strategy(trial) != strategy for trial in self._trials):
                if not self._may_load():
                    self._is_cut_short = True
                    return
                trial = self._try(strategy)
                # A figure that is reported as it stands has to come from a close fit.
                if is_reported and "error" not in trial and self._fits_better(trial) and self._may_load():
                    self._try(strategy)

    def _try(self, strategy: Strategy) -> Trial:
        case, tokens = self._case, min(_TRIAL_TOKENS, max(1, self._case.decode_tokens // 2))
        self._loads += 1
        prompts = [1, 1] if case.most_streams > 1 else [case.depths[0], case.prefill_tokens]
        trial = self._load(strategy, prompts, tokens, [case.most_streams], is_trial=True)
        if "error" not in trial:
            self._trials.append(trial)
        return trial

    def _last_load(
        self, strategy: Strategy, prompts: Sequence[int], tokens: int, streams: Sequence[int] = (1,)
    ) -> Trial:
        final = self._load(strategy, prompts, tokens, streams)
        if "error" in final:
            raise NtxError(final["error"])
        return final

    def _load(
        self,
        strategy: Strategy,
        prompts: Sequence[int],
        tokens: int,
        streams: Sequence[int] = (1,),
        is_trial: bool = False,
    ) -> Trial:
        trial: Trial = {"strategy": asdict(strategy), "flags": strategy.way, "is_trial": is_trial}
        started = time.monotonic()
        try:
            settings = self._settings_for(strategy)
            trial["flags"] = " ".join(settings.flags)
            trial |= self._figures(settings, strategy.micro_batch, prompts, tokens, streams)
        except NtxError as error:
            trial["error"] = str(error)
        trial["seconds"] = time.monotonic() - started
        self._note(trial)
        return trial

    def _figures(
        self,
        settings: Settings,
        micro_batch: int,
        prompts: Sequence[int],
        tokens: int,
        streams: Sequence[int],
    ) -> dict[str, Any]:
        command = [self._programs / "llama-batched-bench", "-m", self._model, *settings.flags, "-kvu"]
        command += ["-npp", ",".join(map(str, prompts)), "-ntg", tokens, "-npl", ",".join(map(str, streams))]
        command += ["--output-format", "jsonl", "-lv", 4]  # the cache tells its hits only at this verbosity
        # It can exit before its logger has written the last lines.
        for _ in range(_ATTEMPTS):
            outcome = run_watched(command, self._model, self._case.ram)
            rows = [json.loads(row) for row in _ROW.findall(outcome.stdout)]
            if len(rows) == len(prompts) * len(streams):
                break
        else:
            raise NtxError(f"llama-batched-bench left out some of its tests:\n{outcome.log[-2000:]}")
        prefills = (row["speed_pp"] for row in rows[1:] if row["pp"] == self._case.prefill_tokens)
        hits = _HITS.search(outcome.log + outcome.stdout)
        peak = outcome.peak_vram - (idle_logits(self._network, micro_batch) if self._case.vram else 0)
        return {
            "decode_tok_s": rows[-1]["speed_tg"],
            "prefill_tok_s": max(prefills, default=None),
            "hit_rate": hits and float(hits[1]) / 100,
            "peak_vram": peak,
            "overhead": peak - settings.held,  # below 0 where it keeps a smaller KV cache
            "over_budget": self._exceeds(peak),
            "rows": rows,
        }

    def _settings_for(self, strategy: Strategy) -> Settings:
        same_batch = [at for at in self._trials if _strategy(at).micro_batch == strategy.micro_batch]
        same_way = [at for at in same_batch if _strategy(at).way == strategy.way]
        known = same_way or same_batch
        overhead = known[-1]["overhead"] if known else _FIRST_OVERHEADS[strategy.micro_batch]
        return settings_for(self._case, self._network, strategy, overhead)

    def _fits_better(self, trial: Trial) -> bool:
        try:
            return bool(" ".join(self._settings_for(_strategy(trial)).flags) != trial["flags"])
        except NtxError:
            return False

    def _usable(self) -> list[Trial]:
        """Earlier ones may have had more threads than this case allows."""
        return [trial for trial in self._trials if self._case.threads in (None, _strategy(trial).threads)]

    def _may_load(self) -> bool:
        return self._case.trials is None or self._loads < self._case.trials

    def _exceeds(self, peak_vram: int) -> bool:
        return self._case.vram is not None and peak_vram > self._case.vram


def _strategy(trial: Trial) -> Strategy:
    return Strategy(**trial["strategy"])


def _losers(cases: Sequence[Sequence[Trial]]) -> set[Strategy]:
    lost: set[Strategy] = set()
    contending: set[Strategy] = set()
    for loads in cases:
        trials = [at for at in loads if at["is_trial"] and "error" not in at]
        narrow = [at for at in trials if _strategy(at).micro_batch == NARROW]
        for trial in narrow:
            loses = _decoding(trial) < _CLEAR_LOSS * max(map(_decoding, narrow))
            (lost if loses else contending).add(_strategy(trial))
    return lost - contending


def _decoding(trial: Trial) -> float:
    return float(trial["decode_tok_s"])


def _settings(won: dict[str, Trial]) -> dict[str, Any]:
    keys = ("flags", "peak_vram", "over_budget")
    return {key: {phase: trial[key] for phase, trial in won.items()} for key in keys}
