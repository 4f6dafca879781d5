"""Adds up energy, and says what a token costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ntx.figures import format_figure
from ntx.plan.settings import MAX_PARALLEL, PowerSettings
from ntx.power.sensors import EnergySensor

_JOULES_PER_KWH = 3.6e6
_PART_NAMES = {"gpu": "the GPU", "cpu": "the CPU", "ram": "the RAM"}
_NOT_MEASURED = (
    "Energy: not measured. That needs an NVIDIA card, or leave to read "
    "/sys/class/powercap/intel-rapl:*/energy_uj, which only root has by default."
)


class EnergyMeter:
    """Sample it every few seconds: a counter wraps after some minutes, and watts are only a moment's."""

    def __init__(self, sensors: Sequence[EnergySensor]) -> None:
        self._sensors = sensors
        self._last: dict[EnergySensor, tuple[float, float]] = {}  # when, and the value

    def restart(self, now: float) -> None:
        """What was used until now is not counted."""
        self._last.clear()
        self.sample(now)

    def sample(self, now: float) -> dict[str, float]:
        """The joules of each part since the last sample."""
        joules: dict[str, float] = {}
        for sensor in self._sensors:
            if (value := sensor.read()) is None:
                continue  # the next reading covers the gap
            then, before = self._last.get(sensor, (now, value))
            self._last[sensor] = now, value
            if sensor.gives_watts:
                used = value * (now - then)  # a card reports its mean over the last moments
            elif value >= before:
                used = value - before
            else:  # without a known range, the counter was reset
                used = value + sensor.wraps_at - before if sensor.wraps_at else value
            joules[sensor.part] = joules.get(sensor.part, 0) + used
        return joules


@dataclass(frozen=True)
class EnergyReport:
    """A figure is None where nothing was measured, or a price is missing."""

    joules: Mapping[str, float]  # of each part that was measured
    joules_per_token: float | None = None
    cost_per_million_tokens: float | None = None
    break_even_streams: int | None = None  # also None if no pass holds that many

    @staticmethod
    def of(joules: Mapping[str, float], tokens: int, streams: float, prices: PowerSettings) -> "EnergyReport":
        """`streams` is how many answers shared a pass, on average."""
        total = math.fsum(joules.values())
        if not (tokens and total):
            return EnergyReport(joules)
        per_token = total / tokens
        if prices.price_kwh is None:
            return EnergyReport(joules, per_token)
        cost = per_token * 1e6 / _JOULES_PER_KWH * prices.price_kwh
        if prices.api_price is None:
            return EnergyReport(joules, per_token, cost)
        # A pass is taken to cost the same however many answers share it.
        needed = cost * streams / prices.api_price
        return EnergyReport(
            joules, per_token, cost, None if needed > MAX_PARALLEL else math.ceil(needed) or 1
        )

    def lines(self, prices: PowerSettings) -> list[str]:
        if self.joules_per_token is None:
            return ["Energy: too little work to measure."] if self.joules else [_NOT_MEASURED]
        counted = " and ".join(name for part, name in _PART_NAMES.items() if part in self.joules)
        lines = [f"Energy: {format_figure(self.joules_per_token)} J a token, counting only {counted}"]
        if (cost := self.cost_per_million_tokens) is not None:
            lines.append(f"Cost: {format_figure(cost)} for a million tokens, at {prices.price_kwh:g} a kWh")
        if prices.api_price is not None:
            streams = self.break_even_streams
            verdict = f"{streams} stream{'s' * (streams != 1)}" if streams else f"over {MAX_PARALLEL} streams"
            lines.append(f"Break-even with {prices.api_price:g} for a million: {verdict}")
        return lines
