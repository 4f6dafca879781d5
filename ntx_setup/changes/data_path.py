"""The end of provisioning: the model onto the bound drives, their paths verified, the host measured."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ntx_setup.changes import engine, vfio
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.files import put_file
from ntx_setup.changes.planning import DRIVE_SOURCES, PlanRequest
from ntx_setup.changes.units import is_active
from ntx_setup.errors import SetupError
from ntx_setup.probe.drives import probe_drives

KEY = "data-path verified"
VERIFIED = "/var/cache/ntx/verified.json"


def apply(
    changes: Changes,
    *,
    model: str,
    plan_options: Mapping[str, object] | None = None,
    load_model: bool = True,
    overwrite_serials: Sequence[str] = (),
) -> None:
    service = changes.recall(engine.KEY)
    if not (model and service):
        return
    if changes.reboot_reasons:
        changes.notes.append("Run this again after the reboot, to verify the drives and measure the host.")
        return
    request = PlanRequest(model, plan_options or {})
    serials = sorted(changes.journal.of_kind("drive"))
    overwrite = sorted(vfio.listed(overwrite_serials))
    drives = [drive for drive in probe_drives(changes.system) if drive.serial in serials]
    record = {
        "service": service,
        "drives": {drive.serial: drive.pci.driver for drive in drives},
        "load_model": load_model,
        "overwrite": overwrite,
    }
    if changes.recall(KEY) == record:
        return
    if changes.dry_run:
        changes.act("verify the data paths and measure the host", lambda: None)
        return

    # The service holds the drives, and the memory that is to be measured.
    if is_active(changes, engine.UNIT):
        changes.run(f"stop {engine.UNIT}", "systemctl", "stop", engine.UNIT)
    try:
        with tempfile.TemporaryDirectory(prefix="ntx-setup-") as scratch:
            if serials and load_model:
                _load_model(changes, request, serials, overwrite)
            _verify(changes, request, Path(scratch, "verified.json"), has_drives=bool(serials))
            config = Path(scratch, "config.toml")
            options = [f"--output={config}", f"--host={service['host']}", f"--port={service['port']}"]
            changes.system.run(_program(changes, request), "config", model, *request.flags(), *options)
            put_file(changes, engine.CONFIG, config.read_text(encoding="utf-8"), inert=True)
        changes.record(KEY, record)
    finally:
        changes.run(f"start {engine.UNIT}", "systemctl", "start", engine.UNIT)


def _program(changes: Changes, request: PlanRequest) -> str:
    return str(Path(changes.system.resolve(request.command(changes.system)[0])).with_name("ntx-setup"))


def _load_model(changes: Changes, request: PlanRequest, serials: list[str], overwrite: list[str]) -> None:
    confirmations = [f"--confirm-serial={serial}" for serial in overwrite]
    done = changes.system.attempt(
        _program(changes, request), "load-model", *confirmations, "--", request.model, *serials
    )
    if done.returncode == 0:
        changes.done.append(f"put the model on {' + '.join(serials)}")
        return
    consent = "--overwrite-serial SERIAL, or ntx_data_path_overwrite_serials."
    reason = _last_words(done.stderr).replace("--confirm-serial SERIAL", consent)
    if request.options.get("source") in DRIVE_SOURCES:
        raise SetupError(reason)
    changes.notes.append(f"The model is not on the bound drives, so its file will be read. {reason}")


def _verify(changes: Changes, request: PlanRequest, record: Path, *, has_drives: bool) -> None:
    command = (_program(changes, request), "verify-p2p", "--json", request.model)
    done = changes.system.attempt(*command, env={"NTX_VERIFIED_FILE": str(record)})
    if not record.exists():
        raise SetupError(f"verify-p2p could not run. {_last_words(done.stderr)}")
    report = json.loads(done.stdout)
    put_file(changes, VERIFIED, record.read_text(encoding="utf-8"), inert=True)
    failures = [
        f"{stage['detail']} {stage['fix']}" for stage in report["stages"] if stage["status"] == "fail"
    ]
    outcome = " ".join([report["verdict"], *failures])
    if failures and request.options.get("source") == "p2p":
        raise SetupError(outcome)
    if has_drives:
        changes.notes.append(outcome)


def _last_words(log: str) -> str:
    return log.strip().rpartition("\n")[2].removeprefix("ntx-setup: ")
