"""What the roles rest on. Playbooks themselves run only in tests/guest."""

import inspect
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from ntx_setup import playbooks
from ntx_setup.bundle import bundle
from ntx_setup.changes import steps
from ntx_setup.changes.steps import STEPS, resolve
from ntx_setup.cli import build_app
from ntx_setup.errors import SetupError

ROLES = [path.parents[1] for path in sorted(Path(__file__).parents[2].glob("roles/*/tasks/main.yml"))]


def test_the_bundle_needs_only_the_standard_library(tmp_path):
    code = tmp_path / "code.zip"
    code.write_bytes(bundle(files("ntx_setup"), files("ntx")))
    script = (
        f"import sys; sys.path.insert(0, {str(code)!r}); from ntx_setup import agent;"
        "from ntx_setup.changes import steps; print(len([steps.resolve(s) for s in steps.STEPS.values()]))"
    )
    assert int(subprocess.check_output([sys.executable, "-I", "-S", "-c", script])) == len(STEPS)


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
def test_a_roles_variables_are_specified_and_documented_and_fit_its_steps(role):
    defaults = yaml.safe_load((role / "defaults/main.yml").read_text())
    specification = yaml.safe_load((role / "meta/argument_specs.yml").read_text())
    assert set(defaults) == set(specification["argument_specs"]["main"]["options"])
    assert [name for name in defaults if f"`{name}`" not in (role / "README.md").read_text()] == []
    for task in (task for path in role.glob("tasks/*.yml") for task in yaml.safe_load(path.read_text())):
        if call := task.get("ntx_step"):
            inspect.signature(resolve(STEPS[call["step"]])).bind("changes", **call.get("options", {}))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 2, "No change was named"),
        (["--iommu", "on"], 2, "Choose one of"),
        (["--iommu", "off"], 1, "no DMA protection"),
        (["--hugepages", "lots"], 2, "not a size"),
        (["--hugepages", "512"], 2, "not a number of pages"),
        (["--hugepages", "plan"], 2, "needs --model"),
        (["--hugepages", "1G", "--hugepage-size", "4M"], 2, "2M and 1G"),
    ],
)
def test_apply_refuses_bad_flags_before_it_looks_at_the_host(flags, status, message):
    command = [sys.executable, "-m", "ntx_setup", "apply", "--dry-run", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert message in done.stderr


@pytest.mark.parametrize(("flag", "overwritten"), [("--confirm-serial", []), ("--overwrite-serial", ["AAA"])])
def test_only_overwrite_serial_lets_apply_destroy_data(monkeypatch, host, flag, overwritten):
    """tests/nvme/test_provisioning.py goes on from the role's option to the bytes on the drive."""
    runs = []
    monkeypatch.setattr(playbooks, "run_playbook", lambda name, variables, **_: runs.append(variables))
    with monkeypatch.context() as patch:
        patch.setattr(steps, "require_changeable", lambda system: None)
        flags = ["--dry-run", "--model", "/m.gguf", "--drive", "AAA", "--drive", "BBB", flag, "AAA"]
        assert CliRunner().invoke(build_app(), ["apply", *flags]).exit_code == 0
    (variables,) = runs
    assert variables["ntx_data_path_overwrite_serials"] == overwritten
    declared = {name for role in ROLES for name in yaml.safe_load((role / "defaults/main.yml").read_text())}
    assert set(variables) - declared == {"ntx_model", "ntx_plan_options", "ntx_accept_no_dma_protection"}

    for number, serial in enumerate(["AAA", "BBB"], 1):
        host.add_drive(number, serial)
        host.signatures[f"/dev/nvme{number}n1"] = ["gpt"]
    confirmed = variables["ntx_vfio_confirmed_serials"]
    with pytest.raises(SetupError, match=r"serial BBB\) is idle, but holds data"):
        host.step("preflight", drives=variables["ntx_vfio_drives"], confirmed_serials=confirmed)


def test_a_path_reaches_ansible_as_the_same_bytes_in_a_locale_without_utf8():
    script = "import sys; from ntx_setup.playbooks import as_yaml; print(as_yaml({'path': sys.argv[1]}))"
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    text = subprocess.check_output([sys.executable, "-c", script, "/srv/modèle".encode()], env=locale)
    assert yaml.load(text, yaml.BaseLoader) == {"path": "/srv/modèle"}
    with pytest.raises(SetupError, match="not in UTF-8"):
        playbooks.as_yaml({"path": "/srv/mod\udce8le"})
