import itertools
import json

import pytest

from ntx_setup.changes.changes import exclusive
from ntx_setup.changes.journal import JOURNAL
from ntx_setup.errors import SetupError
from ntx_setup.probe.memory import pool_size_file
from ntx_setup.system import System
from tests.setup.fake_host import FakeHost, Killed

ADDRESS = "0000:01:00.0"


def provision(host, **options):
    return [
        *host.step("iommu", mode="passthrough", **options).done,
        *host.step("vfio", drives=["AAA"], **options).done,
        *host.step("hugepages", amount="1G", **options).done,
    ]


def state(host):
    kernel = [pool_size_file(2 << 20), f"/sys/bus/pci/devices/{ADDRESS}/driver_override"]
    return host.files(), host.driver_of(ADDRESS), [host.value(name) for name in kernel]


def new_host(folder):
    host = FakeHost(folder)
    host.add_drive(1, "AAA")
    return host


def was_killed(host, effects, action):
    host.effects_left = effects
    try:
        action(host)
    except Killed:
        return True
    finally:
        host.effects_left = None
    return False


@pytest.mark.parametrize("resume", [True, False])
def test_a_run_killed_at_any_step_can_be_resumed_or_reverted(tmp_path, resume):
    host = new_host(tmp_path)
    original = state(host)
    provision(host)
    entry = host.boot_entry()
    host.step("revert")
    for effects in itertools.count():
        if not was_killed(host, effects, provision):
            break
        if resume:
            provision(host)
            assert (host.boot_entry(), host.driver_of(ADDRESS)) == (entry, "vfio-pci"), effects
            assert host.number(pool_size_file(2 << 20)) == 512, effects
            assert not provision(host), effects
        host.step("revert")
        assert state(host) == original, effects
    assert effects > 30


def test_a_revert_killed_at_any_step_can_be_finished(tmp_path):
    host = new_host(tmp_path)
    original = state(host)
    for effects in itertools.count():
        provision(host)
        killed = was_killed(host, effects, lambda host: host.step("revert"))
        host.step("revert")
        assert state(host) == original, effects
        if not killed:
            break
    assert effects > 15


def test_dry_runs_report_the_real_runs_actions_and_change_nothing(tmp_path):
    host = new_host(tmp_path)
    original = state(host)
    predicted = provision(host, dry_run=True)
    assert state(host) == original
    assert not host.exists("/run/ntx-setup")
    assert predicted == provision(host)
    provisioned = state(host)
    assert host.step("revert", dry_run=True).done
    assert state(host) == provisioned


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": 2}), "format version 2"),
        ("{", "damaged"),
        ('{"version":1,"records":[]}', "damaged"),
        ('{"version":1e999}', "damaged"),
        ('{"version":1,"records":{"file /etc/fstab":{}},"owed":[]}', "damaged .*file /etc/fstab"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_kept(host, text, message):
    host.put({JOURNAL: text})
    with pytest.raises(SetupError, match=message):
        host.step("revert")
    assert host.read(JOURNAL) == text


def test_two_runs_do_not_overlap(host):
    with exclusive(host), pytest.raises(SetupError, match="Another ntx-setup"):
        host.step("revert")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"/etc/os-release": 'PRETTY_NAME="Arch Linux"\nID=arch\n'}, "this is Arch Linux"),
        ({"/run/ostree-booted": ""}, "image-based"),
        ({"/.dockerenv": ""}, "a container"),
        ({"/proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2"}, "WSL"),
        ({"/run/WSL/1_interop": ""}, "WSL"),
    ],
)
def test_an_unsupported_host_is_not_changed(host, files, message):
    host.put(files)
    original = host.files()
    with pytest.raises(SetupError, match=message):
        host.step("iommu", mode="passthrough")
    assert host.files() == original


def test_root_is_needed(host):
    host.is_privileged = False
    with pytest.raises(SetupError, match="sudo"):
        host.step("iommu", mode="passthrough")


def test_no_command_runs_on_behalf_of_a_file_tree(tmp_path):
    with pytest.raises(SetupError, match="file tree"):
        System(tmp_path).run("true")


def test_commands_answer_in_english_whatever_the_locale(monkeypatch):
    for name in ("LANG", "LANGUAGE", "LC_ALL", "LC_MESSAGES"):
        monkeypatch.setenv(name, "de_DE.UTF-8")
    assert System().run("printenv", "LC_ALL", "LANGUAGE").split() == ["C.UTF-8", "C"]
