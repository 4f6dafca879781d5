"""systemd units, and the copy of this code that the boot units run."""

import os
import sys
from importlib.resources import files

from ntx_setup.bundle import bundle
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.files import put_file
from ntx_setup.changes.journal import Record
from ntx_setup.errors import SetupError
from ntx_setup.probe.platform import version_of
from ntx_setup.system import decode

FOLDER = "/etc/systemd/system"
AGENT = "/usr/lib/ntx-setup/agent.pyz"  # under /usr, which is mounted before any unit starts
HEADER = "# Written by ntx-setup, and removed by `ntx-setup revert`.\n"


def put_unit(changes: Changes, unit: str, text: str, wanted_by: str = "multi-user.target") -> bool:
    """Install and enable a unit. Returns whether its text changed."""
    text = f"{HEADER}{text}\n[Install]\nWantedBy={wanted_by}\n"
    changed = put_file(changes, f"{FOLDER}/{unit}", text, then=("systemctl", "daemon-reload"))
    link = f"{FOLDER}/{wanted_by}.wants/{unit}"
    if not changes.system.exists(link):
        changes.record(f"unit {unit}", {"link": link})
        changes.run(f"enable {unit}", "systemctl", "enable", "--no-reload", unit)
    return changed


def undo_unit(changes: Changes, unit: str, record: Record) -> None:
    if changes.system.exists(f"{FOLDER}/{unit}"):
        changes.run(f"stop and disable {unit}", "systemctl", "disable", "--now", "--no-reload", unit)
        if changes.dry_run:
            return
    # systemctl leaves the link of a unit that is masked, as ours are in a boot that recovers the machine.
    if changes.system.exists(record["link"]):
        changes.act(f"disable {unit}", lambda: changes.system.remove(record["link"]))


def is_active(changes: Changes, unit: str) -> bool:
    return changes.system.attempt("systemctl", "is-active", "--quiet", unit).returncode == 0


def put_agent(changes: Changes) -> str:
    """Returns the command that runs it, to be followed by a job's name."""
    put_file(changes, AGENT, decode(bundle(files("ntx_setup"), files("ntx"))))
    return f"{lasting_python(changes)} -I {AGENT}"


def lasting_python(changes: Changes) -> str:
    """The distribution's own name for Python outlives a release upgrade, so it is preferred."""
    if version_of(changes.system.resolve("/usr/bin/python3")) >= (3, 11):
        return "/usr/bin/python3"
    return os.path.realpath(sys.executable)


def quote(word: str) -> str:
    """One word of an ExecStart= line, with nothing in it left for systemd to expand."""
    if not word.isprintable():
        raise SetupError(f"{word!r} holds a control character, which a systemd unit cannot. Rename it.")
    for special, plain in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%"), ("$", "$$")):
        word = word.replace(special, plain)
    return f'"{word}"'
