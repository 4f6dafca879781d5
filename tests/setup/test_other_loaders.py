import struct

import pytest

from ntx_setup.errors import SetupError
from tests.setup.fake_host import KERNEL
from tests.setup.loader_models import ENTRY, KERNELSTUB_ENTRY, use_grubby, use_kernelstub, use_systemd_boot

THEIRS = "root=/dev/sda1 intel_iommu=off hugepagesz=1G hugepages=64 quiet"
EDITED = "root=/dev/sda1 hugepagesz=1G hugepages=64 quiet hugepagesz=2M hugepages=64 intel_iommu=on iommu=pt"


def provision(host):
    return host.step("iommu", mode="passthrough").done + host.step("hugepages", amount="128M").done


@pytest.fixture
def host(host):
    host.put({"/proc/meminfo": f"MemTotal: {128 << 20} kB\nMemAvailable: {32 << 20} kB\n"})
    return host


@pytest.fixture
def systemd_boot(host):
    use_systemd_boot(host)
    return host


def test_systemd_boot_edits_our_entries_and_the_default_for_new_kernels(systemd_boot):
    host, other = systemd_boot, "/boot/efi/loader/entries/other.conf"
    host.put({"/etc/kernel/cmdline": f"# mine\n{THEIRS}", ENTRY: f"title L\r\noptions\t{THEIRS}\r\n"})
    host.put({other: "options root=/dev/sdb1\n"})
    original = host.files()
    provision(host)
    assert host.read("/etc/kernel/cmdline") == f"# mine\n{EDITED}"
    assert host.read(ENTRY) == f"title L\r\noptions\t{EDITED}\r\n"
    assert host.read(other) == "options root=/dev/sdb1\n"
    assert not provision(host)
    host.step("revert")
    assert host.files() == original


@pytest.mark.parametrize("second", ["intel_iommu=off", "intel_iommu=off quiet", "quiet"])
def test_options_on_several_lines_come_back(systemd_boot, second):
    host = systemd_boot
    host.put({ENTRY: f"options root=/dev/sda1\noptions {second}\noptions rw\ninitrd /initrd\n"})
    original = host.files()
    provision(host)
    assert "intel_iommu=off" not in host.read(ENTRY)
    assert not provision(host)
    host.step("revert")
    assert host.files() == original


def test_revert_keeps_later_arguments_and_cleans_a_new_kernels_entry(systemd_boot):
    host, new = systemd_boot, "/boot/efi/loader/entries/new.conf"
    host.put({"/etc/kernel/cmdline": f"{THEIRS}\n", ENTRY: f"options {THEIRS}\n"})
    provision(host)
    host.put({ENTRY: f"options {EDITED} mine\n", new: f"options {EDITED}\n"})
    host.step("revert")
    assert (host.read(ENTRY), host.read(new)) == (f"options {THEIRS} mine\n", f"options {THEIRS}\n")


def test_a_unified_image_is_rebuilt_and_checked(systemd_boot):
    host = systemd_boot
    host.put({"/etc/kernel/cmdline": f"{THEIRS}\n", f"/efi/EFI/Linux/id-{KERNEL}.efi": "old"})

    def kernel_install(*_):
        line = host.peek("/etc/kernel/cmdline")
        section = struct.pack("<8sIIII", b".cmdline", len(line), 0, 512, 512).ljust(512, b"\0")
        host.put({f"/efi/EFI/Linux/id-{KERNEL}.efi": section + line})

    host.tools["kernel-install"] = lambda *_: ""
    with pytest.raises(SetupError, match="came out as"):
        provision(host)
    assert host.value("/etc/kernel/cmdline") == THEIRS
    host.tools["kernel-install"] = kernel_install
    provision(host)
    assert EDITED.encode() in host.peek(f"/efi/EFI/Linux/id-{KERNEL}.efi")


def test_kernelstub(host):
    use_kernelstub(host, THEIRS)
    original = host.files()
    provision(host)
    assert host.value(KERNELSTUB_ENTRY) == f"options {EDITED}"
    assert not provision(host)
    host.step("revert")
    assert host.files() == original


def test_grubby_keeps_the_other_pool_and_each_entrys_own_arguments(host):
    entries = use_grubby(host, {"/boot/new": THEIRS, "/boot/rescue": "ro rescue"})
    provision(host)
    assert sorted(entries["/boot/new"]) == sorted(EDITED.split())
    assert "hugepagesz=1G hugepages=64 hugepagesz=2M hugepages=64" in " ".join(entries["/boot/new"])
    assert "hugepagesz=1G" not in entries["/boot/rescue"]
    assert not provision(host)
    host.step("revert")
    assert sorted(entries["/boot/new"]) == sorted(THEIRS.split())
    assert entries["/boot/rescue"] == ["ro", "rescue"]


def test_an_unknown_loader_is_told_what_to_add(host):
    host.remove("/usr/sbin/update-grub")
    with pytest.raises(SetupError, match="Add `intel_iommu=on iommu=pt`"):
        provision(host)


def test_an_efi_partition_that_is_not_mounted_does_not_end_the_revert(systemd_boot):
    host = systemd_boot
    host.put({"/etc/kernel/cmdline": THEIRS, ENTRY: f"options {THEIRS}\n"})
    original = host.files()
    provision(host)
    host.path("/boot/efi").rename(host.path("/unmounted"))
    with pytest.raises(SetupError, match="Mount the EFI partition"):
        host.step("revert")
    host.path("/unmounted").rename(host.path("/boot/efi"))
    host.step("revert")
    assert host.files() == original


def test_an_open_quote_is_refused_before_any_change(systemd_boot):
    host = systemd_boot
    host.put({ENTRY: 'options root=/dev/sda1 acpi_osi="Windows 2020\n'})
    original = host.files()
    with pytest.raises(SetupError, match=f"{ENTRY} has a quote that is never closed"):
        provision(host)
    assert host.files() == original
