"""The doctor and the steps on the desktops that people own, as file trees."""

import re
from pathlib import Path

import pytest

from ntx.sizes import GIB, MIB
from ntx_setup.changes import nvidia_options
from ntx_setup.checks import examine
from ntx_setup.checks.paths import data_paths
from ntx_setup.direct.topology import describe_topology
from ntx_setup.errors import SetupError
from ntx_setup.probe.host import probe_host
from ntx_setup.probe.pci import DEVICES
from ntx_setup.proposal import propose_binding, propose_for_p2p
from tests.setup.test_wizard import PLAN

GPU = "0000:0a:00.0"
RTX_5090, RTX_4090, RTX_2080_TI = 0x2B85, 0x2684, 0x1E07


def add_card(host, product=RTX_5090, driver="", registry="", **options):
    host.add_gpu(**options)
    host.put({f"{DEVICES}/{GPU}/device": hex(product)})
    if driver:
        host.put({"/proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX {driver}"})
        host.put({"/proc/driver/nvidia/params": f'RegistryDwords: "{registry}"'})


def probed(host, total=32607, reserved=498):
    facts = probe_host(host)
    facts.live.vram[GPU], facts.live.reserved_vram[GPU] = total * MIB, reserved * MIB
    return facts


def findings(facts):
    return {found.id: f"{found.status}: {found.detail} {found.fix}" for found in examine(facts)}


@pytest.mark.parametrize(
    ("total", "reserved", "bar1", "fits"),
    [(32607, 498, 32, True), (32607, 0, 32, False), (16376, 350, 16, False), (24564, 450, 32, True)],
    ids=["5090", "5090 that tells no reserve", "4080", "4090"],
)
def test_the_doctor_the_option_and_the_trial_have_one_rule_for_bar1(host, total, reserved, bar1, fits):
    add_card(host, driver="Open Kernel Module 580.95.05", bar1=bar1 * GIB)
    host.tools["nvidia-smi"] = lambda *_: f"0x2B8510DE, {total}, {reserved or '[N/A]'}\n"

    def succeeds(action):
        try:
            return bool(action())
        except SetupError as refusal:
            assert "BAR1" in str(refusal)
            return False

    assert findings(probed(host, total, reserved))[f"bar1:{GPU}"].startswith("ok") == fits
    assert succeeds(lambda: host.step("nvidia_options", static_bar1=True)) == fits
    assert succeeds(lambda: describe_topology(host, [], GPU, (total - reserved) * MIB)) == fits
    assert any("RMForceStaticBar1=1" in line for line in nvidia_options.write_at_boot(host)) == fits


def test_an_rtx_5090_gets_static_bar1_only_by_force(host):
    host.add_drive(1, "AAA")
    host.step("vfio", drives=["AAA"])
    add_card(host, driver="Open Kernel Module 580.95.05")
    assert data_paths(probed(host))[-1].needs == ["static BAR1"]
    assert "apply --static-bar1" in findings(probed(host))["static-bar1"]
    assert [proposal.is_advised for proposal in propose_for_p2p(probed(host))] == [False]
    add_card(host, driver="Open Kernel Module 580.95.05", registry="RMForceStaticBar1=1")
    assert data_paths(probed(host))[-1].needs == []


@pytest.mark.parametrize(
    ("release", "product", "advised", "not_advised"),
    [
        ("ID=debian", RTX_5090, "`apt install nvidia-open`", "nvidia-open-kernel-dkms"),
        ("ID=debian", RTX_4090, "`apt install nvidia-open`", "nvidia-open-kernel-dkms"),
        ('ID=linuxmint\nID_LIKE="ubuntu debian"', RTX_5090, "nvidia-driver-580-open", "Debian"),
        ("ID=fedora", RTX_5090, "dnf install nvidia-open", "apt"),
        ("ID=endeavouros\nID_LIKE=arch", RTX_5090, "pacman", "apt"),
    ],
)
def test_the_driver_that_is_advised_can_drive_the_card(host, release, product, advised, not_advised):
    add_card(host, product)
    host.put({"/etc/os-release": release})
    advice = findings(probed(host))["driver"]
    assert advised in advice and not_advised not in advice


@pytest.mark.parametrize(
    ("driver", "status"),
    [
        ("Open Kernel Module 550.163.01", "fail"),
        ("Kernel Module 580.95.05", "fail"),
        ("Open Kernel Module 570.86.16", "ok"),
    ],
)
def test_an_rtx_50_needs_a_recent_open_driver(host, driver, status):
    add_card(host, driver=driver)
    assert findings(probed(host))["driver"].startswith(status)


@pytest.mark.parametrize(
    ("driver", "toolkit", "status"),
    [
        ("550.163.01", None, "warn"),
        ("570.144", 12080, "info"),
        ("570.144", 11080, "warn"),
        ("580.95.05", None, ""),
    ],
)
def test_a_driver_that_cannot_run_the_wheel_is_named_with_its_upgrade(host, driver, toolkit, status):
    add_card(host, RTX_4090, driver=f"Open Kernel Module {driver}")
    if toolkit:
        host.put({"/usr/local/cuda/include/cuda_runtime_api.h": f"#define CUDART_VERSION  {toolkit}"})
    said = findings(probed(host)).get("driver-age", "")
    assert said.partition(":")[0] == status
    assert ("`apt install nvidia-open`" in said) == bool(status)


@pytest.mark.parametrize(("product", "is_old"), [(RTX_2080_TI, True), (0x21C4, True), (0x2204, False)])
def test_a_card_that_the_kernels_cannot_use_is_named(host, product, is_old):
    add_card(host, product)
    assert (f"gpu-age:{GPU}" in findings(probed(host))) == is_old


@pytest.mark.parametrize("group", ["9", ""], ids=["IOMMU on", "IOMMU off"])
def test_for_a_drive_behind_vmd_the_cure_is_in_the_bios(host, group):
    host.add_device("0000:00:0e.0", 0x010400, vendor=0x8086, group=group)
    host.symlink(f"{DEVICES}/0000:00:0e.0/driver", "/sys/bus/pci/drivers/vmd")
    folder = host.path(f"{DEVICES}/{host.add_drive(1, 'AAA', group=group)}")
    folder.rename(folder.with_name("10000:e1:00.0"))
    facts, original = probe_host(host), host.files()
    proposal = propose_binding(facts, PLAN, facts.drives[0])
    with pytest.raises(SetupError, match="disable VMD") as refusal:
        host.step("preflight", drives=["AAA"])
    report = " ".join(findings(facts).values())
    for advice in (report, proposal.risk, str(refusal.value)):
        assert "in the BIOS. A Windows" in advice and "IOMMU off" not in advice
    assert "bind-nvme" not in report and not proposal.variables
    assert "VMD off for the spare drive" in data_paths(facts)[2].needs
    assert host.files() == original


@pytest.mark.parametrize("folder", ["/opt/cuda", "/usr/local/cuda-13.0", "/somewhere/cuda"])
def test_the_toolkit_is_found_wherever_the_build_finds_it(host, folder):
    add_card(host)
    host.put({f"{folder}/include/cuda_runtime_api.h": "#define CUDART_VERSION  13000"})
    host.put(
        {f"{folder}/{name}": "" for name in ("include/crt/host_config.h", "lib64/libcufile.so.0", "bin/nvcc")}
    )
    if folder.startswith("/somewhere"):
        host.symlink("/usr/local/bin/nvcc", f"{folder}/bin/nvcc")
    facts = probed(host)
    assert findings(facts)["cuda"].startswith("ok: CUDA 13.0") and facts.has_cufile


def test_the_cache_of_zfs_counts_as_available(host):
    host.put({"/proc/spl/kstat/zfs/arcstats": f"name type data\nc_min   4   {GIB}\nsize   4   {4 * GIB}\n"})
    assert "15.0 GiB available, counting 3.0 GiB" in findings(probe_host(host))["ram"]


def test_the_gpu_of_wsl2_is_seen(host):
    host.put({"/dev/dxg": "", "/usr/lib/wsl/lib/libcuda.so.1": "", "/run/WSL": ""})
    assert findings(probe_host(host))["gpu"].startswith("ok")


def test_a_service_that_has_become_root_may_open_the_node_of_the_former_user(host):
    host.add_drive(1, "AAA")
    host.put({"/m.gguf": "GGUF", "/opt/ntx/bin/ntx": ""})
    host.tools["/opt/ntx/bin/ntx"] = lambda *words: Path(words[-3].partition("=")[2]).touch()
    host.step("vfio", drives=["AAA"])
    unit = "/etc/systemd/system/ntx.service"
    host.step("engine", model="/m.gguf", plan_options={"source": "vfio"})
    assert "chown ntx /dev/vfio/1" in host.commands and "CAP_DAC" not in host.read(unit)
    host.step("engine", model="/m.gguf", plan_options={"source": "p2p"})
    assert re.search(r"User=root\nCapabilityBoundingSet=.*CAP_DAC_OVERRIDE", host.read(unit))
    assert "AAA is given to the user ntx" in host.step("engine", model="/m.gguf", user="other").notes[0]


def shared_group(host):
    host.add_drive(2, "BBB", group="1")


HOSTS = {
    "plain": lambda host: None,
    "Arch": lambda host: host.put({"/etc/os-release": "ID=arch"}),
    "WSL": lambda host: host.put({"/run/WSL": ""}),
    "Silverblue": lambda host: host.put({"/etc/os-release": "ID=fedora", "/run/ostree-booted": ""}),
    "rEFInd": lambda host: host.remove("/usr/sbin/update-grub"),
    "small BAR1": lambda host: host.add_gpu("0000:0b:00.0", bar1=256 * MIB),
    "shared group": shared_group,
    "twin serials": lambda host: host.add_drive(2, "AAA"),
}


@pytest.mark.parametrize("group", ["1", ""], ids=["IOMMU on", "IOMMU off"])
@pytest.mark.parametrize("kind", HOSTS)
def test_no_command_is_advised_that_would_then_refuse(host, kind, group):
    host.add_drive(1, "AAA", group=group)
    add_card(host, driver="Open Kernel Module 570.144")
    host.put({"/usr/local/cuda/include/cuda_runtime_api.h": "#define CUDART_VERSION  12080"})
    host.tools |= {"nvidia-smi": lambda *_: "0x2B8510DE, 32607, 498\n", "dpkg-query": lambda *_: "installed"}
    HOSTS[kind](host)
    steps = {
        "apply --iommu passthrough": ("iommu", {"mode": "passthrough"}),
        "apply --static-bar1": ("nvidia_options", {"static_bar1": True}),
        "apply --build-tools": ("packages", {"build_tools": True}),
        "bind-nvme 0000:01:00.0": ("vfio", {"drives": ["0000:01:00.0"]}),
        "bind-nvme 0000:02:00.0": ("vfio", {"drives": ["0000:02:00.0"]}),
    }
    advised = re.findall(r"`sudo ntx-setup ([^`]*)`", " ".join(findings(probed(host)).values()))
    for step, options in map(steps.__getitem__, advised):
        host.step(step, dry_run=True, **options)
    if kind == "plain":
        assert len(advised) == 3
