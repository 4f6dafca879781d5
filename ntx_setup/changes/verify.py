"""Whether what the journal promises is true of the running system."""

import http.client
from collections.abc import Iterator
from dataclasses import dataclass

from ntx.sizes import parse_size
from ntx_setup import cmdline
from ntx_setup.changes import engine, kernel_arguments, nvidia_options, vfio
from ntx_setup.changes.binding import wait_until
from ntx_setup.changes.changes import Changes
from ntx_setup.errors import SetupError
from ntx_setup.probe.drives import probe_drives
from ntx_setup.probe.memory import pool_size_file
from ntx_setup.probe.nvidia import Verdict, probe_nvidia


@dataclass(frozen=True)
class Promise:
    subject: str
    is_kept: bool
    remedy: str


def apply(changes: Changes, *, wait_s: int = 0, unless_reboot_pending: bool = False) -> None:
    if unless_reboot_pending and (changes.reboot_reasons or changes.dry_run):
        return
    found = list(promises(changes, int(wait_s)))  # a string, before ansible-core 2.19
    if broken := [promise for promise in found if not promise.is_kept]:
        lines = [f"Not live: {promise.subject}. {promise.remedy}" for promise in broken]
        raise SetupError("\n".join(lines + ["A reboot is pending."] * bool(changes.reboot_reasons)))
    changes.notes += [f"Live: {promise.subject}." for promise in found] or ["Nothing has been provisioned."]


def promises(changes: Changes, wait_s: int = 0) -> Iterator[Promise]:
    """Units that are still starting get up to wait_s each."""
    system, journal = changes.system, changes.journal
    if arguments := changes.recall(kernel_arguments.KEY).get("topics", {}).get("iommu"):
        yield Promise(
            f"kernel arguments {' '.join(arguments)}",
            cmdline.satisfies(system.value("/proc/cmdline"), arguments),
            "Reboot into the default entry.",
        )
    for size, record in journal.of_kind("hugepages").items():
        reserved = system.number(pool_size_file(parse_size(size))) or 0
        yield Promise(
            f"{record['pages']} hugepages of {size}",
            reserved >= record["pages"],
            f"There are {reserved}. Reboot; failing that, look for vm.nr_hugepages in /etc/sysctl.d.",
        )
    if serials := journal.of_kind("drive"):
        wait_until(lambda: _state(changes, vfio.UNIT) != "activating", wait_s)
        bound = {drive.serial for drive in probe_drives(system) if drive.bound_by_ntx}
        for serial in serials:
            yield Promise(f"drive {serial} bound", serial in bound, f"See `journalctl -b -u {vfio.UNIT}`.")
    driver = probe_nvidia(system)
    for source in driver.sources:
        if source.folder in journal.of_kind("patch"):
            works = source.verdict is Verdict.WORKS and "nvidia-patch" not in changes.reboot_reasons
            yield Promise(f"patched driver {source.version}", works, "Apply the patch again, and reboot.")
    for key, value in changes.recall(nvidia_options.KEY).get("keys", {}).items():
        yield Promise(
            f"NVIDIA option {key}={value}",
            driver.registry.get(key) == value,
            "See `journalctl -b -u ntx-nvidia-options`. If it wrote the option, the driver was loaded "
            "earlier, by the initramfs: take the nvidia modules out of that.",
        )
    if service := changes.recall(engine.KEY):
        host = str({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(service["host"], service["host"]))

        def has_settled() -> bool:
            return _state(changes, engine.UNIT) in ("failed", "inactive") or _is_healthy(
                host, service["port"]
            )

        wait_until(has_settled, wait_s)
        yield Promise(
            f"{engine.UNIT} answering on port {service['port']}",
            _state(changes, engine.UNIT) == "active" and _is_healthy(host, service["port"]),
            f"See `journalctl -b -u {engine.UNIT}`.",
        )


def _state(changes: Changes, unit: str) -> str:
    """A unit that waits for its turn at boot counts as activating."""
    lines = changes.system.attempt("systemctl", "show", "--property=ActiveState,Job", unit).stdout.split()
    state = dict(line.partition("=")[::2] for line in lines)
    return "activating" if state.get("Job") else state.get("ActiveState", "inactive")


def _is_healthy(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
