"""From the DRIVE arguments to open drives."""

from collections.abc import Sequence
from pathlib import Path

from ntx.drive import bound
from ntx.drive.volume import Volume
from ntx.errors import UsageError
from ntx_setup.changes.journal import Journal
from ntx_setup.errors import SetupError
from ntx_setup.probe.drives import find_drive
from ntx_setup.system import System


def open_named(names: Sequence[str]) -> list[Volume]:
    addresses = [_address_of(name) for name in names]
    if len(set(addresses)) < len(addresses):
        raise UsageError("The same drive is named twice. Name each drive of a stripe once.")
    return [Volume(bound.open_drive(address)) for address in addresses]


def _address_of(name: str) -> str:
    if files := bound.software_drives():
        for file in files:
            if name in (file, Path(file).stem):
                return file
        raise UsageError(f"{name!r} is not among the drives in NTX_SOFTWARE_DRIVES.")
    system = System()
    try:
        drive = find_drive(system, name)
    except UsageError:
        # A bound drive has lost its device name. That name serves while no other drive has taken it.
        known = Journal(system).of_kind("drive") if system.is_privileged else {}  # only root can read it
        serials = [serial for serial, record in known.items() if record["named"] == name]
        if len(serials) != 1:
            raise
        drive = find_drive(system, serials[0])
    if not drive.bound_by_ntx:
        raise SetupError(f"{drive.label} is not bound. If it is spare, run: sudo ntx-setup bind-nvme {name}")
    return drive.pci.address
