"""The limits on heat, against series of sensor values that are played back one a second."""

import pytest

from ntx.plan.settings import PowerSettings
from ntx.power.heat import LOWEST_PACE, HeatGuard, Reading
from ntx.power.monitor import Monitor
from ntx.power.sensors import Sensors

# Made up: a card whose fan stalls and starts again, in °C.
STALLED_FAN = [78, 80, 83, 85, 86, 88, 89, 88, 86, 85, 86, 84, 83, 82, *[79] * 50]
# Recorded once a second: an H200 that prefills a batch of the 70B for eight seconds, and then decodes it.
RECORDED_PREFILL = [41] * 4 + [58, 60, 61, 61, 62, 61, 61, 61, 53, 46, 46] + [45] * 11


def play(readings, **limits):
    warnings, paces = [], []
    guard = HeatGuard(PowerSettings(**limits), warnings.append)
    for second, reading in enumerate(readings, 1):
        guard.judge(reading, second)
        paces.append(guard.pace)
    return paces, warnings


def test_a_hot_gpu_is_paced_until_it_has_cooled_and_is_reported_once():
    paces, warnings = play(map(Reading, STALLED_FAN))
    assert paces[:4] == [1] * 4
    assert 1 > paces[4] > paces[5] > paces[8] == paces[9]
    assert paces[10] == paces[12] < paces[13] < paces[-1] == 1
    assert len(warnings) == 2
    assert "86 °C, past --max-gpu-temp 85" in warnings[0] and "full speed" in warnings[1]


@pytest.mark.parametrize("limit", [0, 89])
def test_a_limit_that_is_off_or_not_passed_does_nothing(limit):
    assert play(map(Reading, STALLED_FAN), max_gpu_temp=limit) == ([1] * len(STALLED_FAN), [])


def test_a_real_prefill_is_paced_only_under_a_limit_that_it_passes():
    assert play(map(Reading, RECORDED_PREFILL)) == ([1] * len(RECORDED_PREFILL), [])
    paces, warnings = play(map(Reading, RECORDED_PREFILL), max_gpu_temp=55)
    assert paces[:4] == [1] * 4
    assert paces[4] > min(paces) == paces[12] < paces[13] < paces[-1]
    assert "58 °C, past --max-gpu-temp 55" in warnings[0]


def test_each_part_is_reported_and_work_never_stops():
    paces, warnings = play([Reading(60, 76)] * 30 + [Reading(90, 76)] * 30)
    assert paces[-1] == LOWEST_PACE
    assert ["--max-drive-temp 75" in warnings[0], "--max-gpu-temp" in warnings[1], len(warnings)] == [1, 1, 2]


def test_a_sensor_that_falls_silent_does_not_hold_the_pace_down():
    assert play([Reading(95)] * 5 + [Reading()] * 60)[0][-1] == 1


def test_replays_count_by_the_minute_and_not_since_boot():
    trickle = [9000 + second // 2 for second in range(200)]
    assert play(Reading(pcie_replays=count) for count in trickle) == ([1] * 200, [])
    paces, warnings = play(Reading(pcie_replays=count) for count in [9000, 9040, *[9100] * 120])
    assert (paces[1], paces[50], paces[-1]) == (1, LOWEST_PACE, 1)
    assert "repeated 100 packets" in warnings[0]


@pytest.mark.parametrize("pass_seconds", [0.02, 0.4, 3])
def test_the_rests_hold_a_part_near_its_limit(pass_seconds):
    """A drive that would reach 105 °C, with a time constant of a minute."""
    now, celsius, worked, seen = 0, 40.0, 0, []

    def spend(seconds, towards):
        nonlocal now, celsius
        now += seconds
        celsius += (towards - celsius) * seconds / 60

    monitor = Monitor(PowerSettings(), lambda warning: None, lambda: now)
    monitor.watch(Sensors(drives=[lambda: round(celsius)]))
    while now < 900:
        monitor.before_pass()
        spend(pass_seconds, 105)
        worked += pass_seconds
        seen.append(celsius)
        spend(monitor.after_pass(1, 1), 40)
    assert max(seen) < 75 + 5
    assert worked / now > 0.4  # at 75 °C it could work 54% of the time
