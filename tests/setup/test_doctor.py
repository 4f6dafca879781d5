import json
import struct
import subprocess
import sys

import pytest

from ntx.sizes import GIB, MIB
from ntx_setup.checks import examine
from ntx_setup.checks.paths import data_paths
from ntx_setup.probe.capture import read_host, save_capture
from ntx_setup.probe.host import probe_host
from ntx_setup.probe.memory import pool_size_file
from ntx_setup.probe.platform import _SECURE_BOOT
from tests.setup.fake_host import KERNEL

GPU, DRIVE = "0000:0a:00.0", "0000:01:00.0"
DRIVER = {
    "/proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  R"
}


def probed(host):
    facts = probe_host(host)
    facts.live.vram[GPU] = 24 * GIB
    return facts


def finding(host, identifier):
    found = next(finding for finding in examine(probed(host)) if finding.id == identifier)
    return f"{found.status}: {found.detail} {found.fix}"


def ntx_setup(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "ntx_setup", *map(str, arguments)], capture_output=True, text=True
    )


def test_a_bare_host_is_reported_calmly_and_left_alone(host):
    original = host.files()
    report = json.loads(ntx_setup("doctor", "--json", "--root", host.root).stdout)
    assert {check["status"] for check in report["checks"]} == {"ok", "info"}
    assert all(set(check) == {"id", "status", "detail", "fix"} for check in report["checks"])
    assert [path["source"] for path in report["paths"] if path["usable"]] == ["buffered", "direct"]
    assert host.files() == original


def test_this_machine_gets_a_report():
    done = ntx_setup("doctor")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Data paths" in done.stdout


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({}, "ok: BAR1 is 32.0 GiB"),
        (
            {"bar1": 256 * MIB, "largest": 32 * GIB, "start": 3 * GIB},
            "BIOS is the limit. Above 4G Decoding looks off",
        ),
        ({"bar1": 256 * MIB, "largest": 256 * MIB}, "no BIOS setting helps"),
        ({"bar1": 256 * MIB}, "no BIOS setting helps"),
        ({"bar1": 0}, "info: The kernel shows no BAR1"),
    ],
)
def test_a_vbios_limit_is_told_from_a_bios_setting(host, card, expected):
    host.add_gpu(**card)
    assert expected in finding(host, f"bar1:{GPU}")


def test_an_idle_gpus_slow_link_is_no_fault_but_missing_lanes_are(host):
    host.add_gpu(link=(5, 16), best=(16, 16))
    assert finding(host, f"gpu-link:{GPU}").startswith("ok")
    host.add_gpu(link=(16, 4), best=(16, 16))
    assert "Reseat" in finding(host, f"gpu-link:{GPU}")


def test_a_slow_slot_the_route_and_acs(host):
    acs = bytes(256) + struct.pack("<II", 0x0001 | 0x108 << 20, 0) + struct.pack("<IHH", 0x000D, 0x1F, 0x1D)
    host.add_device("0000:00:1c.0", 0x060400, link=(8, 4), config=acs)
    host.add_drive(1, "AAA", bridges=["0000:00:1c.0"], link=(8, 4), best=(16, 4))
    host.add_gpu()
    assert "2.0 times as much" in finding(host, f"nvme-link:{DRIVE}")
    assert "ACS redirects at 0000:00:1c.0" in finding(host, f"route:{DRIVE}:{GPU}")


@pytest.mark.parametrize(
    ("files", "identifier", "expected"),
    [
        (
            {_SECURE_BOOT: b"\6\0\0\0\1", "/sys/kernel/security/lockdown": "none [integrity]"},
            "lockdown",
            "Disabled",
        ),
        ({f"/boot/config-{KERNEL}": "# CONFIG_VFIO_NOIOMMU is not set"}, "noiommu", "uio_pci_generic"),
        ({"/run/reboot-required": ""}, "reboot", "warn"),
        ({"/etc/os-release": "ID=arch"}, "system", "changes only Debian"),
        ({"/proc/self/cgroup": "0::/a/b", "/sys/fs/cgroup/a/memory.max": GIB}, "cgroup", "1.0 GiB"),
        ({"/proc/self/limits": "Max locked memory  65536  65536  bytes"}, "memlock", "64.0 KiB"),
        (
            {f"/sys/bus/pci/devices/{DRIVE}/nvme/nvme1/hwmon3/temp1_input": 78850},
            f"nvme-temperature:{DRIVE}",
            "heatsink",
        ),
        (
            {f"/sys/bus/pci/devices/{DRIVE}/driver_override": "vfio-pci"},
            f"nvme:{DRIVE}",
            "stale driver_override",
        ),
        ({f"/sys/bus/pci/devices/{DRIVE}/link/l1_aspm": 1}, f"aspm:{DRIVE}", "ASPM is on"),
        ({"/run/udev/data/b259:111": "E:ID_FS_TYPE=crypto_LUKS"}, f"nvme:{DRIVE}", "belongs to LUKS"),
        ({**DRIVER, f"/lib/modules/{KERNEL}/kernel/nvidia-580/nvidia.ko": ""}, "dkms", "prebuilt"),
        ({}, "driver", "fail: The NVIDIA driver is not loaded"),
    ],
)
def test_findings(host, files, identifier, expected):
    host.add_gpu()
    host.add_drive(1, "AAA")
    host.put(files)
    assert expected in finding(host, identifier)


def test_the_toolchains_misfits_and_the_shim(host):
    include = "/usr/local/cuda/include"
    host.put(
        {
            f"{include}/cuda_runtime_api.h": "#define CUDART_VERSION  13010",
            f"{include}/crt/host_config.h": "#if __GNUC__ > 14",
            f"{include}/crt/math_functions.h": "extern double rsqrt(double x);",
            "/usr/include/features.h": "#define\t__GLIBC_MINOR__\t42",
            **{f"/usr/libexec/gcc/x86_64-linux-gnu/{major}/cc1plus": "" for major in (14, 15)},
        }
    )
    assert "CUDAHOSTCXX=g++-14" in finding(host, "compiler")
    assert finding(host, "cuda-headers").startswith("warn")
    host.tools["dpkg-query"] = lambda *_: "installed"
    host.step("packages", build_tools=True)
    assert finding(host, "cuda-headers").startswith("ok")


def test_p2p_becomes_usable_as_its_needs_are_met(host):
    host.add_gpu()
    host.add_drive(1, "AAA")
    host.put(DRIVER)
    assert data_paths(probed(host))[-1].needs == ["the spare drive bound"]
    host.step("vfio", drives=["AAA"])
    assert data_paths(probed(host))[-1].needs == []
    host.add_drive(2, "BBB", group="")
    host.step("vfio", drives=["BBB"], accept_no_dma_protection=True)
    assert data_paths(probed(host))[-1].needs == ["hugepages"]
    host.put({pool_size_file(2 * MIB): 512})
    assert data_paths(probed(host))[-1].needs == []


def test_a_capture_gives_the_same_verdicts_and_names_nothing(host, tmp_path):
    host.add_gpu()
    host.add_drive(1, "SECRET-SERIAL")
    host.put({"/proc/cmdline": "root=/dev/mapper/secret iommu=pt"})
    host.put({"/proc/self/mountinfo": "1 0 259:111 / /home/secret rw - ext4 /dev/nvme1n1p1 rw"})
    saved = save_capture(probed(host), tmp_path / "capture")
    assert "secret" not in saved.read_text().lower()
    verdicts = [
        [(f.id, f.status) for f in examine(facts)] for facts in (probed(host), read_host(saved.parent))
    ]
    assert verdicts[0] == verdicts[1]


@pytest.mark.parametrize(
    ("capture", "status", "message"),
    [
        (None, 2, "no captured host"),
        ('{"version": 9}', 1, "format version 9"),
        ('{"version": 1}', 1, "damaged"),
    ],
)
def test_a_bad_capture_is_refused(tmp_path, capture, status, message):
    if capture:
        (tmp_path / "ntx-host.json").write_text(capture)
    done = ntx_setup("doctor", "--root", tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert message in done.stderr
