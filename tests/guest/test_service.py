"""The installed ntx-setup: the wizard at a terminal, the service after a reboot, and uninstall. In order."""

import json

import pexpect
import pytest

from tests.cli.process import run_json
from tests.guest.install import mount_disk, mount_ntx
from tests.guest.machine import PATIENCE_S, Drive
from tests.guest.results import changed_tasks

pytestmark = [pytest.mark.guest, pytest.mark.full]

MODEL = "/srv/{{ my }} modèls/model.gguf"


@pytest.fixture(scope="module")
def guest(boot_guest, ntx_disk, model_disk):
    guest = boot_guest(drives=[Drive("SPARE", size=256 << 20)], disks=[ntx_disk, model_disk])
    mount_ntx(guest)
    mount_disk(guest, "models", "/mnt")
    guest.sh(f"""ln -s /mnt "$(dirname '{MODEL}')"; echo label: gpt | sfdisk -q /dev/nvme0n1""")
    # With the IOMMU off, the wizard has a reason to reboot.
    guest.sh("echo GRUB_CMDLINE_LINUX=intel_iommu=off >> /etc/default/grub; update-grub 2>&1")
    guest.reboot()
    return guest


def converse(guest, command, *exchanges):
    """Answer each question as it comes. Returns all that was printed."""
    ssh, *arguments = guest.ssh_command("-tt")
    terminal = pexpect.spawn(ssh, [*arguments, command], encoding="utf-8", timeout=2 * PATIENCE_S)
    screen = ""
    for question, answer in exchanges:
        terminal.expect_exact([question, pexpect.EOF])
        screen += terminal.before
        assert terminal.after == question, screen
        terminal.sendline(answer)
    return screen + terminal.read()


def test_the_wizard_carries_on_after_the_reboot(guest):
    # The default context shrinks to this before any weight goes to the drive.
    whole = json.loads(guest.sh("ntx plan /mnt/model.gguf --ctx 4096 --json"))
    too_little = whole["ram_bytes"] - (22 << 20)  # for the weights, yet enough for the server
    screen = converse(
        guest,
        f"ntx-setup --ram {too_little}",
        ("Model (", MODEL),
        ("Which drive", "1"),
        ("Include this?", "y"),
        ("Type its serial", "SPARE"),
        ("as a service", "y"),
        ("Make these changes?", "y"),
        ("Reboot now?", "y"),
    )
    assert "Gain:" in screen
    assert "+User=ntx" in screen
    assert "go to its console" in screen
    guest.wait_for_boot()
    screen = converse(guest, "ntx-setup", ("Carry on", "y"))
    assert "Live: drive SPARE bound" in screen
    assert "put the model on SPARE" in screen
    assert "This host is ready" in screen


def test_after_a_reboot_the_service_answers_from_the_drive_without_root(guest, smol_gguf):
    guest.reboot()
    run = guest.playbook("verify.yml")
    assert changed_tasks(run) == 0
    assert "Live: ntx.service answering" in run.stdout
    assert "Source: vfio (drive SPARE" in guest.sh("journalctl -b -u ntx")
    request = json.dumps({"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0})
    reply = guest.sh("curl -sS --json @- http://127.0.0.1:8000/v1/completions", stdin=request)
    expected = run_json(smol_gguf("q4_0"), "--raw", "-p", "The capital of France is", "-n", 2, "--temp", 0)
    assert json.loads(reply)["choices"][0]["text"] == expected["text"]
    assert guest.sh("ps -o user= $(systemctl show -P MainPID ntx)") == "ntx"
    assert guest.sh("stat -c %U /dev/vfio/[0-9]*") == "ntx"


def test_the_doctor_needs_no_root(guest):
    report = json.loads(guest.sh("runuser -u nobody -- ntx-setup doctor --json"))
    assert [path["source"] for path in report["paths"] if path["usable"]] == ["buffered", "direct", "vfio"]


def test_uninstall_leaves_the_model(guest):
    guest.sh("ntx-setup uninstall --yes")
    assert not guest.host.user("ntx").exists
    assert not guest.host.file("/etc/systemd/system/ntx.service").exists
    assert guest.host.file(MODEL).exists
    assert guest.driver_of("SPARE") == "nvme"
    assert "changed nothing" in guest.sh("ntx-setup status")


def test_a_playbook_does_not_reboot_the_machine_that_it_runs_on(guest):
    command = "/opt/ntx/bin/ansible-playbook revert.yml -e ntx_reboot_ok=true"
    assert "so it was not rebooted" in guest.sh(f'cd "$(ntx-setup playbooks)"; LC_ALL=C.UTF-8 {command}')
    assert guest.sh("cat /proc/sys/kernel/random/boot_id") == guest.boot_id.strip()
