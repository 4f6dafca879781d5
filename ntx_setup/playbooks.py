"""Runs the playbooks against this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ntx_setup.errors import SetupError

_YAML_TAG = "tag:yaml.org,2002:"
_EXIT_INTERRUPTED = 99  # ansible-playbook's status after Ctrl-C


def playbook_folder() -> Path:
    package = Path(__file__).resolve().parent
    for folder in (package / "ansible/playbooks", package.parent / "playbooks"):  # installed, or a checkout
        if (folder / "provision.yml").exists():
            return folder
    raise SetupError("This installation of ntx has no playbooks. Install it again.")


def run_playbook(name: str, variables: Mapping[str, object], *, dry_run: bool, diff: bool) -> None:
    folder = playbook_folder()
    # The user's own Ansible settings, an inventory above all, must not redirect this run.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ANSIBLE_")}
    with tempfile.TemporaryDirectory(prefix="ntx-setup-") as scratch:
        environment |= {
            "ANSIBLE_CONFIG": str(folder / "ansible.cfg"),
            "ANSIBLE_HOME": scratch,
            "ANSIBLE_REMOTE_TMP": scratch,
            "ANSIBLE_STDOUT_CALLBACK": "ntx_brief",
            "ANSIBLE_CALLBACK_PLUGINS": str(folder / "callback_plugins"),
            "PYTHONWARNINGS": "ignore",  # those of Ansible's libraries are nothing the user can act on
            "LC_ALL": "C.UTF-8",  # Ansible refuses any other encoding
        }
        variables_file = Path(scratch, "variables.yml")
        variables_file.write_text(as_yaml(variables), encoding="utf-8")
        command = [sys.executable, "-m", "ansible.cli.playbook", name, f"--extra-vars=@{variables_file}"]
        command += ["--check"] * dry_run + ["--diff"] * diff
        sys.stdout.flush()
        status = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL).returncode
    if status == _EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    if status:
        outcome = (
            "Nothing was changed." if dry_run else "Run it again to resume, or `ntx-setup revert` to undo."
        )
        raise SetupError(f"Stopped for the reason above. {outcome}")


def as_yaml(variables: Mapping[str, object]) -> str:
    """Every string is tagged !unsafe, which keeps Ansible from reading a path such as {{x}} as a template."""
    import yaml

    def node(value: object) -> object:
        if isinstance(value, Mapping):
            pairs = [(yaml.ScalarNode(_YAML_TAG + "str", key), node(item)) for key, item in value.items()]
            return yaml.MappingNode(_YAML_TAG + "map", pairs)
        if isinstance(value, list):
            return yaml.SequenceNode(_YAML_TAG + "seq", [node(item) for item in value])
        if isinstance(value, str):
            return yaml.ScalarNode("!unsafe", _as_ansible_reads(value), style='"')
        return yaml.representer.SafeRepresenter().represent_data(value)

    return str(yaml.serialize(node(variables)))


def _as_ansible_reads(name: str) -> str:
    """Ansible runs in a UTF-8 locale whatever ours is, and must arrive at the same bytes."""
    try:
        return os.fsencode(name).decode("utf-8")
    except UnicodeError:
        raise SetupError(f"{name!r} is not in UTF-8, which Ansible needs. Rename it.") from None
