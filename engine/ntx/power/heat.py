"""Slows the passes down while a part is too hot, or the link keeps repeating packets."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ntx.plan.settings import PowerSettings

LOWEST_PACE = 0.1
_SLOWING = 0.8  # the pace is multiplied by this each second past a limit
_LONGEST_STEP_SECONDS = 3  # or one reading after an idle time would all but stop the passes
_RECOVERY = 0.02  # the pace gains this each second that all is well
_COOLING_CELSIUS = 3  # so that a part at its limit does not flap
_REPLAY_SECONDS = 60


class Reading(NamedTuple):
    gpu_celsius: float | None = None
    drive_celsius: float | None = None
    pcie_replays: float | None = None  # since the driver was loaded


class _Limit(NamedTuple):
    subject: str  # with a place for the value
    flag: str
    highest: int  # 0: no limit
    margin: int
    remedy: str


class HeatGuard:
    def __init__(self, settings: PowerSettings, warn: Callable[[str], None]) -> None:
        self.pace = 1.0  # the share of the time that passes may take
        self.reading = Reading()
        self._warn = warn
        self._limits = (
            _Limit(
                "The GPU is at {:.0f} °C",
                "--max-gpu-temp",
                settings.max_gpu_temp,
                _COOLING_CELSIUS,
                "Check its fans and the air around it.",
            ),
            _Limit(
                "A drive is at {:.0f} °C",
                "--max-drive-temp",
                settings.max_drive_temp,
                _COOLING_CELSIUS,
                "Give it a heat sink or moving air.",
            ),
            _Limit(
                "The PCIe link repeated {:.0f} packets within a minute",
                "--max-pcie-replays",
                settings.max_pcie_replays,
                settings.max_pcie_replays // 2,
                "Reseat the card, or take out the riser.",
            ),
        )
        self._passed: set[_Limit] = set()  # and not yet well below again
        self._warned: set[_Limit] = set()  # since the pace was last full
        self._replays: deque[tuple[float, float]] = deque()  # when, and the count
        self._judged = 0.0

    def judge(self, reading: Reading, now: float) -> None:
        seconds, self._judged = now - self._judged, now
        self.reading = reading
        values = reading.gpu_celsius, reading.drive_celsius, self._recent_replays(reading.pcie_replays, now)
        verdicts = [self._is_past(limit, value) for limit, value in zip(self._limits, values, strict=True)]
        if any(verdicts):
            self.pace = max(LOWEST_PACE, self.pace * _SLOWING ** min(seconds, _LONGEST_STEP_SECONDS))
        elif self.pace < 1 and not self._passed:
            self.pace = min(1.0, self.pace + _RECOVERY * seconds)
            if self.pace == 1:
                self._warned.clear()
                self._warn("All is within its limits again, and passes run at full speed.")

    def _is_past(self, limit: _Limit, value: float | None) -> bool:
        if value is None or not limit.highest or value <= limit.highest - limit.margin:
            self._passed.discard(limit)
            return False
        if value <= limit.highest:
            return False
        self._passed.add(limit)
        if limit not in self._warned:
            self._warned.add(limit)
            self._warn(
                f"{limit.subject.format(value)}, past {limit.flag} {limit.highest}, so passes are being "
                f"slowed down. {limit.remedy}"
            )
        return True

    def _recent_replays(self, count: float | None, now: float) -> float | None:
        if count is None:
            return None
        replays = self._replays
        replays.append((now, count))
        # The reading before this one always stays, in case a pass takes longer than the minute.
        while len(replays) > 2 and replays[0][0] < now - _REPLAY_SECONDS:
            replays.popleft()
        then, before = replays[0]
        return (count - before) * _REPLAY_SECONDS / max(now - then, _REPLAY_SECONDS)
