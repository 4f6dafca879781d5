"""Follows the passes of a process: their energy, and the rests that heat asks for between them."""

import time
from collections import Counter
from collections.abc import Callable

from ntx.plan.settings import PowerSettings
from ntx.power.energy import EnergyMeter, EnergyReport
from ntx.power.heat import HeatGuard, Reading
from ntx.power.sensors import Sensors

_SAMPLE_SECONDS = 1.0  # a reading takes milliseconds, as a whole pass may


class Monitor:
    """The thread that runs passes calls it, and any may read it. Idle time is not counted."""

    def __init__(
        self,
        settings: PowerSettings,
        warn: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.heat = HeatGuard(settings, warn)
        self._clock = clock
        self._working = False
        self._sampled = self._began = 0.0
        self._counts: Counter[str] = Counter()
        self.energy = EnergyReport({})  # up to the last sample
        self.watch(Sensors())

    def watch(self, sensors: Sensors) -> None:
        """Call it while idle. The totals go on."""
        self._sensors, self._meter = sensors, EnergyMeter(sensors.energy)

    def before_pass(self) -> None:
        if not self._working:
            self._working, self._sampled = True, self._clock()
            self._meter.restart(self._sampled)
        self._began = self._clock()

    def after_pass(self, tokens: int, streams: int) -> float:
        """`streams` answers got `tokens`. Returns the seconds to rest before the next pass."""
        now = self._clock()
        self._counts.update(tokens=tokens, streams=streams, passes=bool(streams))
        if now - self._sampled >= _SAMPLE_SECONDS:
            self._sample(now)
        return (now - self._began) * (1 / self.heat.pace - 1)

    def fall_idle(self) -> None:
        if self._working:
            self._working = False
            self._sample(self._clock())

    def _sample(self, now: float) -> None:
        self._sampled, counts, sensors = now, self._counts, self._sensors
        joules = dict(self.energy.joules)
        for part, used in self._meter.sample(now).items():
            joules[part] = joules.get(part, 0) + used
        streams = counts["streams"] / max(counts["passes"], 1)
        self.energy = EnergyReport.of(joules, counts["tokens"], streams, self.settings)
        self.heat.judge(Reading(sensors.gpu_celsius(), sensors.drive_celsius(), sensors.pcie_replays()), now)
