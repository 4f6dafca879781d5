"""The NVMe driver under a real kernel: first with the IOMMU, then without. The tests run in order."""

import json
import re
import time

import pytest

from ntx.drive import layout
from ntx.sizes import MIB, parse_size
from tests.guest.install import folder_disk, mount_disk, mount_ntx
from tests.guest.machine import PATIENCE_S, Drive
from tests.guest.noiommu import noiommu_modules
from tests.guest.results import changed_tasks
from tests.nvme.rig import flip_bit, write_mixture
from tests.support.small_gguf import write_small_gguf

pytestmark = [pytest.mark.guest, pytest.mark.full]

MODEL, SMALL_MODEL = "/mnt/model.gguf", "/root/small.gguf"
MIXTURE = "/media/mixture.gguf"
PROMPT, TOKENS = "1, 2, 3,", 2
# Far less than the model, so that most of it is in tier C.
HARDWARE = "--device cpu --threads 1 --ctx 64 --ram 192M"
STAND_IN = "0000:00:10.0"
IVSHMEM = [
    *("-object", "memory-backend-ram,id=vram,size=256M,share=on"),
    *("-device", "ivshmem-plain,memdev=vram,addr=0x10"),
]
# In the small model, and not among the round sectors that udev reads. Three failures outlast the retries.
BAD_SECTOR = (layout.MODELS_OFFSET + 40_000) // 512 | 1
READ_ERRORS = f'[inject-error]\nevent = "read_aio"\niotype = "read"\nerrno = "5"\nsector = "{BAD_SECTOR}"\n'
DRIVES = [
    Drive("FIRST", size=256 * MIB),
    Drive("SECOND", size=256 * MIB, block_size=4096, controller_options="mdts=2"),
    Drive("FAILING", blkdebug_rules=READ_ERRORS),
]


@pytest.fixture(scope="module")
def guest(boot_guest, ntx_disk, model_disk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    write_mixture(folder / "mixture.gguf", experts=64)
    disks = [ntx_disk, model_disk, folder_disk(folder.with_suffix(".raw"), folder, "mixture")]
    guest = boot_guest(drives=DRIVES, disks=disks, qemu_arguments=IVSHMEM)
    mount_ntx(guest)
    mount_disk(guest, "models", "/mnt")
    mount_disk(guest, "mixture", "/media")
    guest.put(write_small_gguf(tmp_path_factory.mktemp("small") / "small.gguf"), SMALL_MODEL)
    guest.sh("sysctl vm.nr_hugepages=64")  # Debian turns the IOMMU on by itself
    return guest


@pytest.fixture(scope="module")
def from_the_file(guest):
    answer = generate(guest, "direct")
    assert answer["text"] == " 4"
    return answer


def run_command(source, model=MODEL, options=""):
    prompt = f"-p '{PROMPT}' -n {TOKENS} --raw --temp 0"
    return f"ntx run {model} {prompt} --json {HARDWARE} --source {source} {options}"


def generate(guest, source, model=MODEL):
    return json.loads(guest.sh(run_command(source, model)))


def assert_fails(guest, command, *words):
    result = guest.attempt(command)
    assert (result.returncode, result.stdout) == (1, ""), result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert [word for word in words if word not in result.stderr] == [], result.stderr


def wait_for(guest, condition):
    guest.sh(f"for try in $(seq {PATIENCE_S}); do {condition} && exit; sleep 1; done; exit 1")


def masters_the_bus(guest, serial):
    config = f"/sys/bus/pci/devices/{guest.address_of(serial)}/config"
    return bool(int(guest.sh(f"od -An -tu1 -j4 -N1 {config}")) & 4)


def start_server(guest, command):
    """Returns what it said as it started. serve.pid names it."""
    guest.sh(f"rm -f serve.log; setsid env {command} > serve.log 2>&1 < /dev/null & echo $! > serve.pid")
    wait_for(guest, "{ grep -qs ^Serving serve.log || ! test -e /proc/$(cat serve.pid); }")
    log = guest.sh("cat serve.log")
    assert "Serving" in log, log
    return log


def stop_server(guest, signal):
    guest.sh(f"kill -{signal} $(cat serve.pid)")
    wait_for(guest, "! test -e /proc/$(cat serve.pid)")


def complete(guest, prompt=PROMPT, **fields):
    request = json.dumps({"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, **fields})
    reply = guest.sh("curl -sS --json @- http://127.0.0.1:8000/v1/completions", stdin=request)
    return json.loads(reply)["choices"][0]


def ask_the_mixture(guest, source):
    """Its answer to a prompt that needs most experts, and their bytes for each token, by path."""
    command = (
        f"NTX_P2P_STAND_IN={STAND_IN} NTX_STORE=$(mktemp -d) ntx serve {MIXTURE} "
        f"--device cpu --threads 1 --ctx 64 --exact --source {source} --vram 8M"
    )
    refusal = guest.attempt(f"{command} --ram 1M").stderr
    least = re.search(r"needs (\S+ \S+) of RAM", refusal)
    assert least, refusal
    # What a process holds is rounded to 8 MiB. So RAM keeps under a third of the experts.
    log = start_server(guest, f"{command} --ram {parse_size(least[1]) + 9 * MIB}")
    assert f"Source: {source}" in log
    answer = complete(guest, list(range(5, 53)), logprobs=5)
    metrics = guest.sh("curl -sS http://127.0.0.1:8000/metrics")
    stop_server(guest, "TERM")
    paths = re.findall(r'ntx_expert_bytes_per_token\{path="(\w+)"\} (\S+)', metrics)
    print(log, paths)
    return answer, {path: float(size) for path, size in paths}


def check_the_hand_off(guest, from_the_file, mode):
    """verify-p2p, config and a bare `ntx serve`, which is then killed."""
    report = json.loads(guest.sh(f"ntx-setup verify-p2p --stand-in {STAND_IN} --seconds 0.2 --json"))
    assert {stage["status"] for stage in report["stages"]} == {"ok"}
    assert f"p2p works on a stand-in, the ivshmem device at {STAND_IN}" in report["verdict"]
    assert mode in report["stages"][0]["detail"]
    assert "50 °C" in report["stages"][0]["detail"]  # QEMU's constant

    assert "Predicted before drafting: " in guest.sh(f"ntx-setup config {MODEL} {HARDWARE}")
    log = start_server(guest, "HOME=/root ntx serve")
    assert "Source: vfio (drive FIRST" in log
    assert mode in log
    assert "MiB on the drive" in log
    assert complete(guest)["text"] == from_the_file["text"]
    assert_fails(guest, "ntx-setup list-models FIRST", "in use by another program")

    assert masters_the_bus(guest, "FIRST")
    stop_server(guest, "KILL")
    assert not masters_the_bus(guest, "FIRST")


def check_p2p(guest, from_the_file):
    result = guest.attempt(f"ntx-setup verify-p2p --stand-in {STAND_IN} --seconds 0 --wrong-address")
    assert result.returncode == 1
    assert "p2p failed at the pattern stage" in result.stdout
    command = f"NTX_P2P_STAND_IN={STAND_IN} " + run_command("p2p", options="--vram 16M --ram 164M")
    answer = json.loads(guest.sh(command))
    assert (answer["source"], answer["tokens"]) == ("p2p", from_the_file["tokens"])
    assert answer["tier_bytes"]["C"] > 0


def test_foreign_data_is_overwritten_only_with_the_serial(guest):
    assert_fails(guest, run_command("p2p", SMALL_MODEL), "No NVMe drive is bound")
    guest.sh("echo label: gpt | sfdisk -q /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_FIRST_1; udevadm settle")
    assert_fails(guest, f"ntx-setup load-model {SMALL_MODEL} FIRST", "is not bound")
    guest.sh("ntx-setup bind-nvme FIRST --confirm-serial FIRST; ntx-setup bind-nvme SECOND")
    before = guest.drive_file("FIRST").read_bytes()
    assert_fails(guest, f"ntx-setup load-model {SMALL_MODEL} FIRST", "data that is not ntx's")
    assert guest.drive_file("FIRST").read_bytes() == before
    guest.sh(f"ntx-setup load-model {SMALL_MODEL} FIRST --confirm-serial FIRST")


def test_a_kill_during_load_model_loses_no_model(guest):
    guest.monitor("block_set_io_throttle", **throttle("FIRST", bps_wr=MIB))
    guest.sh(f"setsid ntx-setup load-model {MODEL} FIRST > load.log 2>&1 < /dev/null & echo $! > load.pid")
    wait_for(guest, "grep -q Writing load.log")
    with guest.drive_file("FIRST").open("rb") as drive:
        for _ in range(PATIENCE_S):
            drive.seek(layout.MODELS_OFFSET + 2 * MIB)
            if any(drive.read(MIB)):
                break
            time.sleep(1)
        else:
            pytest.fail("load-model wrote nothing")
    guest.sh("kill -9 $(cat load.pid)")
    guest.monitor("block_set_io_throttle", **throttle("FIRST"))
    wait_for(guest, "! test -e /proc/$(cat load.pid)")
    assert "whole on FIRST" in guest.sh("ntx-setup check-model small")
    assert_fails(guest, run_command("vfio"), "is not on the bound drives, which hold small.")


def throttle(serial, **limits):
    unlimited = dict.fromkeys(["bps", "bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"], 0)
    return {"device": f"nvme-{serial}-1", **unlimited, **limits}


def test_with_the_iommu_the_server_answers_from_striped_drives(guest, from_the_file):
    assert "is written to FIRST + SECOND" in guest.sh(f"ntx-setup load-model {MODEL} FIRST SECOND")
    check_the_hand_off(guest, from_the_file, "VFIO with the IOMMU")


def test_with_the_iommu_the_drives_write_another_devices_bar(guest, from_the_file):
    check_p2p(guest, from_the_file)
    assert "DMA Write" not in guest.sh("dmesg")


def test_experts_that_ram_would_not_keep_go_straight_to_the_bar(guest):
    expected, through_ram = ask_the_mixture(guest, "direct")
    guest.sh(f"ntx-setup load-model {MIXTURE} FIRST SECOND")
    answer, moved = ask_the_mixture(guest, "p2p")
    guest.sh("ntx-setup remove-model mixture")
    assert answer == expected
    assert moved["drive"] > 0.5 * through_ram["link"] and moved["link"] < 0.8 * through_ram["link"]
    assert "DMA Write" not in guest.sh("dmesg")


def test_a_corrupted_block_gives_no_token(guest):
    place = layout.MODELS_OFFSET + 20_000
    flip_bit(guest.drive_file("FIRST"), place)
    assert_fails(guest, run_command("vfio", SMALL_MODEL), "Drive FIRST", "is corrupt", "load-model")
    flip_bit(guest.drive_file("FIRST"), place)


def test_a_stalled_controller_gives_no_token_and_recovers(guest):
    guest.monitor("block_set_io_throttle", **throttle("FIRST", bps_rd=1))
    command = "NTX_NVME_TIMEOUT_MS=3000 " + run_command("vfio", SMALL_MODEL)
    assert_fails(guest, command, "Drive FIRST", "stopped answering and was reset, in each of 3 attempts")
    guest.monitor("block_set_io_throttle", **throttle("FIRST"))
    assert generate(guest, "vfio", SMALL_MODEL)["tokens"] == generate(guest, "direct", SMALL_MODEL)["tokens"]


def test_read_errors_give_no_token(guest):
    guest.sh("ntx-setup bind-nvme FAILING")
    command = f"ntx-setup load-model {SMALL_MODEL} FAILING --confirm-serial FAILING"
    assert_fails(guest, command, "Drive FAILING", "unrecovered read error, status 0x281")
    # As if the sector had gone bad after the model was written.
    with guest.drive_file("FIRST").open("rb") as sound, guest.drive_file("FAILING").open("r+b") as failing:
        failing.write(sound.read(layout.MODELS_OFFSET + MIB))
    guest.sh("ntx-setup unbind-nvme FIRST")
    assert_fails(guest, run_command("vfio", SMALL_MODEL), "Drive FAILING", "unrecovered read error")
    guest.sh("ntx-setup unbind-nvme FAILING; ntx-setup bind-nvme FIRST")


def test_provisioning_ends_with_a_service_that_reads_the_drives(guest, from_the_file):
    settings = {
        "ntx_model": MODEL,
        "ntx_vfio_drives": ["FIRST", "SECOND"],
        "ntx_hugepages_amount": "keep",
        "ntx_iommu_mode": "keep",
        "ntx_plan_options": {"device": "cpu", "threads": 1, "ctx": 64, "ram": "192M", "source": "vfio"},
    }
    guest.sh("ntx-setup remove-model model; rm /etc/ntx/config.toml* /var/cache/ntx/verified.json")
    run = guest.playbook("provision.yml", **settings)
    assert changed_tasks(run) > 0
    assert "p2p failed at the topology stage" in run.stdout
    assert "Live: ntx.service answering" in run.stdout
    assert "Source: vfio (drive FIRST" in guest.sh("journalctl -u ntx")
    assert guest.sh("ps -o user= $(systemctl show -P MainPID ntx)") == "ntx"
    assert complete(guest)["text"] == from_the_file["text"]
    assert changed_tasks(guest.playbook("provision.yml", **settings)) == 0
    guest.sh("ntx-setup revert --yes")
    assert not guest.host.file("/var/cache/ntx/verified.json").exists


def test_without_the_iommu_the_server_answers_too(guest, from_the_file):
    arguments = "GRUB_CMDLINE_LINUX='intel_iommu=off hugepages=64'"
    guest.sh("cat > /etc/default/grub.d/60-test.cfg; update-grub 2>&1", stdin=arguments)
    guest.reboot()
    for serial in ("FIRST", "SECOND"):
        guest.sh(f"ntx-setup bind-nvme {serial} --accept-no-dma-protection")
    guest.sh("ntx-setup remove-model model")
    assert "is written to FIRST." in guest.sh(f"ntx-setup load-model {MODEL} FIRST")
    check_the_hand_off(guest, from_the_file, "uio_pci_generic without an IOMMU")


def test_without_the_iommu_the_drive_writes_another_devices_bar(guest, from_the_file):
    check_p2p(guest, from_the_file)


def test_without_the_iommu_hugepages_are_required(guest):
    guest.sh("echo 0 > /proc/sys/vm/nr_hugepages")
    assert_fails(guest, "ntx-setup list-models", "free 2 MiB hugepages")


def test_vfio_in_its_no_iommu_mode(guest):
    release = guest.sh("uname -r")
    guest.put(noiommu_modules(release), f"/lib/modules/{release}/updates")
    guest.sh(
        "ntx-setup unbind-nvme FIRST; echo 64 > /proc/sys/vm/nr_hugepages\n"
        "modprobe -r vfio-pci vfio_iommu_type1 vfio; depmod\n"
        "ntx-setup bind-nvme FIRST --accept-no-dma-protection"
    )
    report = json.loads(guest.sh(f"ntx-setup verify-p2p --stand-in {STAND_IN} --seconds 0 --json"))
    assert "reads into RAM by VFIO without an IOMMU" in report["stages"][0]["detail"]
    assert generate(guest, "vfio", SMALL_MODEL)["tokens"] == generate(guest, "direct", SMALL_MODEL)["tokens"]
