"""Reading the host: control groups, the card, and sizes as people type them."""

import pytest

from ntx.errors import UsageError
from ntx.runtime import cgroups, devices
from ntx.sizes import GIB, MIB, parse_size


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_tightest_unified_group_counts_and_its_cache_is_free(tmp_path):
    root = tree(
        tmp_path,
        {
            "proc/self/cgroup": "0::/user.slice/ntx.service",
            "sys/fs/cgroup/user.slice/ntx.service/memory.max": "max",
            "sys/fs/cgroup/user.slice/ntx.service/cpu.max": "max 100000",
            "sys/fs/cgroup/user.slice/memory.max": 8 * GIB,
            "sys/fs/cgroup/user.slice/memory.current": 5 * GIB,
            "sys/fs/cgroup/user.slice/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}",
            "sys/fs/cgroup/user.slice/cpu.max": "350000 100000",
        },
    )
    assert (cgroups.memory_left(root), cgroups.cpu_limit(root)) == (6 * GIB, 3)


def test_legacy_groups_as_a_container_sees_them(tmp_path):
    root = tree(
        tmp_path,
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 512 * MIB,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    )
    assert (cgroups.memory_left(root), cgroups.cpu_limit(root)) == (1536 * MIB, None)


def test_no_groups_no_limits(tmp_path):
    assert (cgroups.memory_left(tmp_path), cgroups.cpu_limit(tmp_path)) == (None, None)


@pytest.mark.parametrize(("kind", "told"), [("0x030000", True), ("0x030200", True), ("0x040300", False)])
def test_a_cpu_build_that_sees_a_card_says_how_to_get_the_toolkit(tmp_path, monkeypatch, kind, told):
    monkeypatch.setattr(devices, "PCI_DEVICES", tree(tmp_path, {"card/vendor": "0x10de", "card/class": kind}))
    monkeypatch.setenv("NTX_CUDA_LIBRARY", str(tmp_path / "card" / "absent.so"))
    device = devices.open_device("auto", 1)
    assert device.native.is_host
    assert ("NVIDIA card" in device.note and "CUDA toolkit" in device.note) == told


@pytest.mark.parametrize(
    ("text", "size"),
    [("24G", 24 * GIB), ("24GiB", 24 * GIB), ("512m", 512 * MIB), (" 1.5 gb", 1536 * MIB), ("0", 0)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "24X", "1e9", "2 4G", "nan", "9" * 20 + "T"])
def test_not_sizes(text):
    with pytest.raises(UsageError, match="not a size"):
        parse_size(text)
