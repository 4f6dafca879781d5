"""Prefill and decode speed, beside the roofline of the same run."""

import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from ntx.decode.scheduler import Scheduler
from ntx.errors import UsageError
from ntx.measure.answer import TimedAnswer, textless_scheduler
from ntx.measure.forecast import USUAL_DEPTH, Forecast, forecasts
from ntx.measure.memory import peak_ram
from ntx.measure.routing import Routing, summarise
from ntx.measure.timeline import write_timeline
from ntx.plan.host import Rates
from ntx.plan.loans import at_depth
from ntx.plan.plan import Plan
from ntx.plan.settings import PowerSettings
from ntx.plan.speed import prompt_roofline, roofline
from ntx.power.energy import EnergyReport
from ntx.power.monitor import Monitor
from ntx.power.sensors import find_sensors
from ntx.runtime import nvml
from ntx.runtime.rates import measure_drive, measure_ram
from ntx.runtime.runner import Runner
from ntx.runtime.setup import Setup

DECODE_DEPTH = USUAL_DEPTH  # tokens of context that decoding starts after
_UNTIMED_TOKENS = 3  # the prompt's own, and two that use up what was fetched ahead during prefill
_TRACED_TOKENS = 3
_PROBE_SECONDS = 1.0
_DRIVE_SECONDS = 4.0
_PREFILL_SECONDS = 2.0  # a prefill is repeated until this is spent
_PREFILL_REPEATS = 5
_ENERGY_SECONDS = 3.0  # a card's counter moves only some ten times a second


@dataclass(frozen=True)
class DepthFigures:
    """Of a prompt of `depth` tokens, and of the answer to it."""

    depth: int
    prefill_tok_s: float
    decode_tok_s: float
    predicted_prefill_tok_s: float
    predicted_tok_s: float
    roofline_tok_s: float
    bottleneck: str
    experts: Routing | None


@dataclass(frozen=True)
class Benchmark:
    """Decoding is that at the greatest depth."""

    prefill_tok_s: float
    decode_tok_s: float
    roofline_tok_s: float
    roofline_fraction: float
    bottleneck: str
    predicted_tok_s: float
    rates: Rates
    cpu_share: float
    load_seconds: float
    load_fraction: float  # of the drive's rate
    peak_ram: int
    peak_vram: int | None
    energy: EnergyReport  # of decoding
    experts: Routing | None = None
    depth: int = DECODE_DEPTH
    predicted_prefill_tok_s: float = 0.0  # of a prompt of `depth` tokens
    depths: tuple[DepthFigures, ...] = ()
    prefill_roofline_tok_s: float | None = None  # where weights lie on the drive


@dataclass(frozen=True)
class _Decoding:
    prompt: list[int]
    prompt_seconds: float
    steps: list[float]  # the seconds of each token after the warm-up
    routing: Routing | None


def run_benchmark(
    setup: Setup,
    prompt_tokens: int,
    decode_tokens: int,
    timeline: BinaryIO | None = None,
    prices: PowerSettings | None = None,
    answer: TimedAnswer | None = None,
    depths: Sequence[int] = (),
) -> Benchmark:
    """With `timeline`, a prefill and a few tokens are traced after the figures are taken."""
    answer = answer or TimedAnswer()
    plan = setup.plan
    depths = sorted(set(depths)) or [min(DECODE_DEPTH, prompt_tokens)]
    needed = max(prompt_tokens + 1, depths[-1] + _UNTIMED_TOKENS + decode_tokens)
    if needed > plan.limits.context:
        raise UsageError(
            f"This benchmark needs a context of {needed} tokens, and has {plan.limits.context}. "
            "Raise --ctx, or lower -p, -n or --depth."
        )
    # Each prompt is new, or the scheduler would find it in the KV cache.
    new_prompt = functools.partial(random.Random(0).choices, range(plan.network.vocab_size))
    expected = forecasts(setup, _PROBE_SECONDS, depths)
    rates, sharing = expected[-1].rates, expected[-1].sharing
    drive_rate = rates.drive or measure_drive(setup, _PROBE_SECONDS)
    print(*setup.summary(sharing), sep="\n", file=sys.stderr)

    started = time.perf_counter()
    with Runner(setup, sharing, report=True) as runner:
        load_seconds = time.perf_counter() - started
        scheduler = textless_scheduler(runner)

        def run(length: int, count: int = 1) -> float:
            return sum(answer.seconds(scheduler, new_prompt(k=length), count))

        run(1)
        # A prompt that decoding follows counts as a prefill too, so that a long one is read only once.
        prefills: list[float] = []
        if prompt_tokens not in depths:
            _repeat_prefill(prefills, lambda: run(prompt_tokens))
        decodings = [_decode(runner, scheduler, answer, new_prompt(k=at), decode_tokens) for at in depths]
        energy = _decoding_energy(runner, scheduler, answer, decodings[-1], prices or PowerSettings())
        prefills += [each.prompt_seconds for each in decodings if len(each.prompt) == prompt_tokens]
        _repeat_prefill(prefills, lambda: run(prompt_tokens))
        # Nothing is freed while a model is loaded, so VRAM is at its peak now.
        ram, vram = peak_ram(), nvml.used_by_process() if plan.host.gpu else None
        if timeline:
            write_timeline(timeline, runner.trace(lambda: run(depths[-1], 1 + _TRACED_TOKENS)))

    if rates.drive:
        # A drive's rate drifts, so its roofline comes from just after the decoding that is held against it.
        seconds = min(max(sum(decodings[-1].steps), _PROBE_SECONDS), _DRIVE_SECONDS)
        rates = replace(rates, drive=measure_drive(setup, seconds))
    elif rates.ram:  # and so does that of RAM that other machines share
        rates = replace(rates, ram=measure_ram(setup, _PROBE_SECONDS))
    figures = tuple(
        _depth_figures(plan, rates, answer, *pair) for pair in zip(decodings, expected, strict=True)
    )
    deepest = figures[-1]
    return Benchmark(
        prefill_tok_s=prompt_tokens / statistics.median(prefills),
        decode_tok_s=deepest.decode_tok_s,
        roofline_tok_s=deepest.roofline_tok_s,
        roofline_fraction=deepest.decode_tok_s / deepest.roofline_tok_s,
        bottleneck=deepest.bottleneck,
        predicted_tok_s=deepest.predicted_tok_s,
        rates=rates,
        cpu_share=sharing.share(1),
        load_seconds=load_seconds,
        load_fraction=(plan.tier_bytes["A"] + plan.tier_bytes["B"]) / load_seconds / drive_rate,
        peak_ram=ram,
        peak_vram=vram,
        energy=energy,
        experts=deepest.experts,
        depth=deepest.depth,
        predicted_prefill_tok_s=deepest.predicted_prefill_tok_s,
        depths=figures,
        prefill_roofline_tok_s=prompt_roofline(plan, rates, prompt_tokens),
    )


def _repeat_prefill(seconds: list[float], prefill: Callable[[], float]) -> None:
    while sum(seconds) < _PREFILL_SECONDS and len(seconds) < _PREFILL_REPEATS:
        seconds.append(prefill())


def _decode(
    runner: Runner, scheduler: Scheduler, answer: TimedAnswer, prompt: list[int], count: int
) -> _Decoding:
    seconds, routes, before = [], [], None
    for step in answer.seconds(scheduler, prompt, _UNTIMED_TOKENS + count):
        seconds.append(step)
        if runner.expert_counts:
            routes.append(runner.routes())
        if len(seconds) == _UNTIMED_TOKENS:
            before = runner.expert_counts
    routing = None
    if before and runner.expert_counts:
        counts = runner.expert_counts.since(before)
        routing = summarise(counts, runner.network.experts, routes[0], routes[_UNTIMED_TOKENS:])
    return _Decoding(prompt, seconds[0], seconds[_UNTIMED_TOKENS:], routing)


def _depth_figures(
    plan: Plan, rates: Rates, answer: TimedAnswer, decoding: _Decoding, expected: Forecast
) -> DepthFigures:
    depth, routing, found = expected.depth, decoding.routing, None
    if routing and plan.experts:
        routed = sum(plan.experts.token_bytes.values())
        found = {
            tier: size + round(routed * routing.hit_rates[tier])
            for tier, size in at_depth(plan, depth).fixed_bytes.items()
        }
    best = roofline(plan, rates, found, depth)
    # A mixture's tokens differ in what they cost, as do a schema's, so all of them count.
    typical = statistics.mean if routing or answer.constraint else statistics.median
    return DepthFigures(
        depth=depth,
        prefill_tok_s=depth / decoding.prompt_seconds,
        decode_tok_s=1 / typical(decoding.steps),
        predicted_prefill_tok_s=expected.prefill_tok_s,
        predicted_tok_s=expected.predicted.tok_s,
        roofline_tok_s=best.tok_s,
        bottleneck=best.bottleneck,
        experts=routing,
    )


def _decoding_energy(
    runner: Runner, scheduler: Scheduler, answer: TimedAnswer, decoded: _Decoding, prices: PowerSettings
) -> EnergyReport:
    """Decodes again after the cached prompt, since reading the sensors would disturb the timing."""
    monitor = Monitor(prices, lambda warning: None)  # too short a run to be paced
    monitor.watch(sensors := find_sensors(runner.setup))
    request = answer.request(decoded.prompt, _UNTIMED_TOKENS + len(decoded.steps))
    end = time.monotonic() + _ENERGY_SECONDS
    while sensors.energy and time.monotonic() < end:
        scheduler.add(generation := scheduler.prepare(request))
        while scheduler.busy:
            monitor.before_pass()
            drawn = len(scheduler.step())
            monitor.after_pass(drawn, drawn)
            if time.monotonic() >= end:
                scheduler.remove(generation)
    monitor.fall_idle()
    return monitor.energy
