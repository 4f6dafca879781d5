"""NVMe controllers, and finding one by any of its names."""

import re
from dataclasses import dataclass

from ntx.errors import UsageError
from ntx_setup import stored
from ntx_setup.probe.pci import DEVICES, PciDevice, probe_pci
from ntx_setup.system import System

BLOCKS = "/sys/class/block"
USERSPACE_DRIVERS = ("vfio-pci", "uio_pci_generic")


@dataclass
class Drive:
    pci: PciDevice
    controller: str  # such as nvme0; empty unless the kernel's driver has the drive
    state: str
    serial: str  # empty if somebody else has taken the drive from the kernel
    model: str
    size: int
    celsius: float | None
    namespaces: list[str]
    partitions: list[str]
    bound_by_ntx: bool

    @property
    def block_devices(self) -> list[str]:
        return self.namespaces + self.partitions

    @property
    def label(self) -> str:
        names = [self.pci.address, *self.namespaces, f"serial {self.serial}" if self.serial else ""]
        return f"{self.model or 'NVMe drive'} ({', '.join(filter(None, names))})"


def probe_drives(system: System, devices: dict[str, PciDevice] | None = None) -> list[Drive]:
    # A drive that has left the kernel's driver tells nobody its serial, so binding notes it down.
    bound = stored.load(system, stored.BOUND_DRIVES)
    drives = []
    for device in (devices or probe_pci(system)).values():
        if device.is_nvme:
            drive = _probe_drive(system, device)
            if device.driver != "nvme" and (note := bound.get(device.address)):
                drive.serial, drive.model, drive.size = note["serial"], note["model"], note["size"]
                drive.bound_by_ntx = device.driver in USERSPACE_DRIVERS
            drives.append(drive)
    return drives


def find_drive(system: System, name: str) -> Drive:
    """name is a serial, a PCI address, or a device such as nvme1, /dev/nvme1n1 or a link to one."""
    name = name.strip()
    drives = probe_drives(system)
    matches = [drive for drive in drives if name and drive.serial == name]
    if not matches:
        wanted = system.resolve(name).removeprefix("/dev/") if name.startswith("/dev/") else name.lower()
        matches = [drive for drive in drives if wanted and wanted in _names(drive)]
        for drive in drives:
            if wanted in drive.partitions:
                raise UsageError(f"{name} is a partition. Only a whole drive can be bound: {drive.label}.")
            # With native multipath, controller nvme1 need not be the drive that holds nvme1n1.
            if matches and drive not in matches and any(n.startswith(f"{wanted}n") for n in drive.namespaces):
                raise UsageError(
                    f"{name} is the controller of {matches[0].label}, but looks like a name of "
                    f"{drive.label}. Give the serial."
                )
    if len(matches) > 1:
        labels = " and ".join(drive.label for drive in matches)
        raise UsageError(f"{name} names both {labels}. They cannot be told apart, so take one out.")
    if not matches:
        known = "; ".join(drive.label for drive in drives) or "none"
        raise UsageError(f"No NVMe drive is called {name!r}. This host has: {known}.")
    return matches[0]


def _names(drive: Drive) -> list[str]:
    address = drive.pci.address
    return [address, address.removeprefix("0000:"), drive.serial.lower(), drive.controller, *drive.namespaces]


def _probe_drive(system: System, device: PciDevice) -> Drive:
    controller = next(iter(system.names(f"{DEVICES}/{device.address}/nvme")), "")
    folder = f"{DEVICES}/{device.address}/nvme/{controller}"
    # With native multipath, nvme0c1n2 here is this controller's path to the block device nvme0n2.
    paths = [re.fullmatch(r"(nvme\d+)(?:c\d+)?(n\d+)", entry) for entry in system.names(folder)]
    namespaces = [path[1] + path[2] for path in paths if path]
    sensors = system.glob(f"{folder}/hwmon*/temp1_input") if controller else []
    millidegrees = system.number(sensors[0]) if sensors else None
    return Drive(
        pci=device,
        controller=controller,
        state=system.value(f"{folder}/state"),
        serial=system.value(f"{folder}/serial"),
        model=system.value(f"{folder}/model"),
        size=sum(512 * (system.number(f"{BLOCKS}/{name}/size") or 0) for name in namespaces),
        celsius=None if millidegrees is None else millidegrees / 1000,
        namespaces=namespaces,
        partitions=[name for name in system.names(BLOCKS) if name.rpartition("p")[0] in namespaces],
        bound_by_ntx=False,
    )
