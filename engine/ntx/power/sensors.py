"""The host's energy counters, thermometers and error counters. All are only read."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ntx.errors import EngineError
from ntx.runtime import nvml

if TYPE_CHECKING:
    from ntx.runtime.setup import Setup

SYS = Path("/sys")

Read = Callable[[], float | None]  # None when the sensor does not answer


@dataclass(frozen=True)
class EnergySensor:
    part: str  # gpu, cpu or ram
    read: Read  # joules since some time, or watts
    gives_watts: bool = False
    wraps_at: float | None = None


@dataclass(frozen=True)
class Sensors:
    energy: Sequence[EnergySensor] = ()
    gpu_celsius: Read = lambda: None
    pcie_replays: Read = lambda: None
    drives: Sequence[Read] = ()

    def drive_celsius(self) -> float | None:
        """Of the hottest."""
        return max((celsius for read in self.drives if (celsius := read()) is not None), default=None)


def find_sensors(setup: "Setup", root: Path = SYS) -> Sensors:
    """Those of the card that computes, and of the drives that every pass reads."""
    drives: list[Read] = []
    if setup.plan.pass_bytes["C"]:
        bound = [partial(_or_none, read) for read in setup.source.thermometers]
        drives = [*bound] or drive_thermometers(setup.plan.network.paths, root)
    if not setup.plan.host.gpu:
        return Sensors(rapl_sensors(root), drives=drives)
    card = setup.device.native.address
    return Sensors(
        [*_gpu_energy(card), *rapl_sensors(root)],
        partial(nvml.celsius, card),
        partial(nvml.pcie_replays, card),
        drives,
    )


def rapl_sensors(root: Path = SYS) -> list[EnergySensor]:
    """Each socket and its RAM. The other zones overlap these. AMD's go by Intel's name too."""
    sensors = []
    for zone in sorted(root.glob("class/powercap/intel-rapl:*")):
        part = {"package": "cpu", "dram": "ram"}.get(_text(zone / "name").partition("-")[0])
        read = partial(_number, zone / "energy_uj", 1e6)
        if part and read() is not None:
            sensors.append(EnergySensor(part, read, wraps_at=_number(zone / "max_energy_range_uj", 1e6)))
    return sensors


def drive_thermometers(paths: Sequence[Path], root: Path = SYS) -> list[Read]:
    """Of the drives that hold these files."""
    found: set[Path] = set()
    for path in paths:
        device = path.stat().st_dev
        block = root / f"dev/block/{os.major(device)}:{os.minor(device)}"
        # Btrfs and ZFS name no device, so there every NVMe drive counts.
        found.update(_thermometers(block) if block.exists() else root.glob("class/nvme/*/hwmon*/temp1_input"))
    return [partial(_number, file, 1000) for file in sorted({file.resolve() for file in found})]


def _thermometers(block: Path) -> Iterator[Path]:
    block = block.resolve()
    disk = block.parent if (block / "partition").exists() else block
    for member in disk.glob("slaves/*"):  # of LVM, LUKS or RAID
        yield from _thermometers(member)
    # An NVMe disk's device is its controller, or with multipath a subsystem that links to the controllers.
    for place in ("device/hwmon*", "device/nvme*/hwmon*", "device/hwmon/hwmon*"):
        yield from disk.glob(f"{place}/temp1_input")


def _gpu_energy(card: str) -> Iterator[EnergySensor]:
    if nvml.joules(card) is not None:
        yield EnergySensor("gpu", partial(nvml.joules, card))
    elif nvml.watts(card) is not None:
        yield EnergySensor("gpu", partial(nvml.watts, card), gives_watts=True)


def _or_none(read: Read) -> float | None:
    """A drive that has failed is reported by the next pass."""
    try:
        return read()
    except EngineError:
        return None


def _number(path: Path, scale: float) -> float | None:
    text = _text(path)
    return int(text) / scale if text.removeprefix("-").isdecimal() else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
