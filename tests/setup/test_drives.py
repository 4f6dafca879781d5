import pytest
import yaml

from ntx.errors import UsageError
from ntx_setup.changes import vfio
from ntx_setup.errors import SetupError
from ntx_setup.probe.pci import DEVICES
from ntx_setup.probe.platform import NOIOMMU_SWITCH

FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"
PARTITION = "nvme1n2p1"
UDEV = {
    "/run/udev/data/b259:121": "E:ID_FS_UUID=ab-12\nE:ID_FS_LABEL_ENC=my\\x20data\nE:ID_PART_ENTRY_UUID=77\n"
}


@pytest.fixture
def host(host):
    host.add_drive(1, "AAA", namespaces=2, multipath=True)
    host.add_drive(2, "BBB")
    return host


@pytest.mark.parametrize(
    "name", ["AAA", "aaa", "nvme1", "/dev/nvme1n2", FIRST, "01:00.0", "/dev/disk/by-id/x"]
)
def test_any_name_binds_that_drive_alone(host, name):
    host.symlink("/dev/disk/by-id/x", "/dev/nvme1n1")
    host.step("vfio", drives=[name])
    assert (host.driver_of(FIRST), host.driver_of(SECOND)) == ("vfio-pci", "nvme")
    assert host.value(f"{DEVICES}/{FIRST}/power/control") == "on"
    assert not host.step("vfio", drives=[name]).done
    host.step("unbind", name=name)
    assert host.driver_of(FIRST) == "nvme"
    assert host.value(f"{DEVICES}/{FIRST}/power/control") == "auto"
    host.reboot()
    assert vfio.bind_at_boot(host) == []


@pytest.mark.parametrize(
    ("name", "message"), [(PARTITION, "is a partition"), ("sda", "serial BBB"), ("", "No NVMe")]
)
def test_a_wrong_name_is_explained(host, name, message):
    with pytest.raises(UsageError, match=message):
        host.step("vfio", drives=[name])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"/proc/self/mountinfo": "1 0 259:121 / /data rw - ext4 /dev/x rw"}, r"is mounted \(/data\)"),
        ({"/proc/7/mountinfo": f"1 0 0:40 / /box rw - btrfs /dev/{PARTITION} rw"}, r"is mounted \(/box\)"),
        ({"/proc/swaps": f"Filename Type\n/dev/{PARTITION} partition"}, "is swap"),
        ({f"/sys/class/block/{PARTITION}/holders/dm-0": ""}, "dm-0"),
        ({"/sys/class/block/loop0/loop/backing_file": f"/dev/{PARTITION}"}, r"held open \(loop0\)"),
        ({"/etc/fstab": '\ufeffUUID="AB-12" /x ext4 noauto\r\n', **UDEV}, "fstab"),
        ({"/etc/fstab": "\n  LABEL=my\\040data /x ext4", **UDEV}, "fstab"),
        ({"/etc/fstab": "/dev/disk/by-partuuid/77 /x ext4", **UDEV}, "fstab"),
        ({"/etc/fstab": f"/dev/sda2 /x xfs noatime,logdev=/dev/{PARTITION}"}, "fstab"),
        ({"/etc/crypttab": f"plain /dev/{PARTITION} /dev/urandom swap"}, "crypttab"),
        ({"/proc/cmdline": "resume=UUID=ab-12", **UDEV}, "resume="),
        ({"/proc/cmdline": "resume=259:121"}, "resume="),
        ({f"{DEVICES}/{FIRST}/nvme/nvme1/state": "resetting"}, "cannot be judged"),
    ],
)
def test_a_drive_in_use_is_refused_whatever_is_confirmed(host, files, reason):
    host.put(files)
    host.symlink("/proc/7/ns/mnt", "/another-namespace")
    original = host.files()
    with pytest.raises(SetupError, match=reason):
        host.step("vfio", drives=["BBB", "AAA"], confirmed_serials=["AAA"], accept_no_dma_protection=True)
    assert (host.driver_of(FIRST), host.driver_of(SECOND), host.files()) == ("nvme", "nvme", original)


@pytest.mark.parametrize(
    "signature", ["LVM2_member", "crypto_LUKS", "linux_raid_member", "zfs_member", "btrfs", "bcache", "swap"]
)
def test_a_member_is_refused_even_while_inactive(host, signature):
    host.signatures[f"/dev/{PARTITION}"] = [signature]
    with pytest.raises(SetupError, match="No option overrides"):
        host.step("vfio", drives=["AAA"], confirmed_serials=["AAA"])


def test_a_drive_held_open_is_refused_and_the_holder_named(host):
    host.put({"/proc/42/comm": "dd", "/proc/42/fd/.keep": ""})
    host.path("/proc/42/fd/3").symlink_to("/dev/ng1n2")
    with pytest.raises(SetupError, match="dd, process 42"):
        host.step("vfio", drives=["AAA"])


def test_a_comment_or_another_drive_in_fstab_is_no_use(host):
    host.put({"/etc/fstab": f"#/dev/{PARTITION} /x ext4\n/dev/nvme2n1p1 / ext4\nLABEL= /y ext4\n"})
    assert host.step("vfio", drives=["AAA"]).done


def test_data_needs_this_drives_serial(host):
    host.signatures["/dev/nvme1n1"] = ["gpt"]
    with pytest.raises(vfio.SerialNeededError, match="gpt"):
        host.step("vfio", drives=["nvme1"], confirmed_serials=["BBB"])
    host.step("vfio", drives=["nvme1"], confirmed_serials=["AAA"])
    host.reboot()
    assert "bound" in vfio.bind_at_boot(host)[0]


def test_boot_finds_a_drive_that_changed_places_with_its_twin(host):
    host.step("vfio", drives=[FIRST])
    host.add_drive(1, "BBB")
    host.add_drive(2, "AAA")
    host.reboot()
    vfio.bind_at_boot(host)
    assert (host.driver_of(FIRST), host.driver_of(SECOND)) == ("nvme", "vfio-pci")
    assert not host.step("vfio", drives=[FIRST]).done


def test_boot_leaves_a_drive_that_was_formatted_since(host):
    host.step("vfio", drives=["AAA"])
    host.reboot()
    host.signatures["/dev/nvme1n1"] = ["ntfs"]
    with pytest.raises(SetupError, match="ntfs"):
        vfio.bind_at_boot(host)
    assert host.driver_of(FIRST) == "nvme"


def test_two_drives_with_one_serial_are_refused(host):
    host.add_drive(2, "AAA")
    with pytest.raises(SetupError, match="no serial of its own"):
        host.step("vfio", drives=[FIRST])
    with pytest.raises(UsageError, match="names both"):
        host.step("vfio", drives=["AAA"])


def test_a_failed_bind_puts_the_driver_back(host):
    original = host.files()
    host.refusing_drivers.add("vfio-pci")
    with pytest.raises(SetupError, match="back with the nvme driver"):
        host.step("vfio", drives=["AAA"])
    assert (host.driver_of(FIRST), host.value(f"{DEVICES}/{FIRST}/driver_override")) == ("nvme", "(null)")
    assert host.files() == original


def test_a_stale_override_is_cleared_by_unbind(host):
    host.poke(f"{DEVICES}/{FIRST}/driver_override", "vfio-pci")
    host.poke(f"{DEVICES}/{FIRST}/driver/unbind", FIRST)
    with pytest.raises(SetupError, match=f"unbind-nvme {FIRST}"):
        host.step("vfio", drives=[FIRST])
    host.step("unbind", name=FIRST)
    assert host.driver_of(FIRST) == "nvme"


def test_a_stale_override_on_a_drive_that_the_kernel_still_has_is_replaced(host):
    host.poke(f"{DEVICES}/{FIRST}/driver_override", "pci-stub")
    host.step("vfio", drives=["AAA"])
    assert host.driver_of(FIRST) == "vfio-pci"
    host.step("revert")
    assert (host.driver_of(FIRST), host.value(f"{DEVICES}/{FIRST}/driver_override")) == ("nvme", "(null)")


def test_a_controller_numbered_like_another_drives_namespaces_is_no_name(host):
    """With native multipath, namespaces are numbered by their subsystem."""
    for address, own, other in ((FIRST, 1, 2), (SECOND, 2, 1)):
        folder = host.path(f"{DEVICES}/{address}/nvme")
        (folder / f"nvme{own}").rename(folder / f"nvme{other}")
    with pytest.raises(UsageError, match=r"controller of .*serial BBB.*looks like .*serial AAA"):
        host.step("vfio", drives=["nvme1"])
    host.step("vfio", drives=["nvme1n1"])
    assert (host.driver_of(FIRST), host.driver_of(SECOND)) == ("vfio-pci", "nvme")


def test_drives_may_be_listed_as_ansible_hands_them_over(host):
    third = host.add_drive(3, "2134801234")
    host.signatures["/dev/nvme1n1"] = ["gpt"]
    with pytest.raises(UsageError, match="Put it in quotes"):
        host.step("preflight", drives=yaml.safe_load(f"[{FIRST}]"))
    host.step("vfio", drives="AAA, BBB", confirmed_serials="AAA")
    host.step("vfio", drives=yaml.safe_load("[2134801234]"))
    assert {host.driver_of(address) for address in (FIRST, SECOND, third)} == {"vfio-pci"}


def test_a_shared_group_is_explained_with_the_slot_first(host):
    host.add_drive(3, "CCC", group="1")
    with pytest.raises(SetupError, match=r"group 1 with 0000:03:00.0 \(nvme\).*another M.2 slot.*IOMMU off"):
        host.step("vfio", drives=["AAA"])


@pytest.mark.parametrize("driver", ["vfio-pci", "uio_pci_generic"])
def test_without_an_iommu_only_the_opt_in_binds(host, driver):
    address = host.add_drive(3, "CCC", group="")
    if driver == "vfio-pci":
        host.put({NOIOMMU_SWITCH: "N"})
    with pytest.raises(SetupError, match="no DMA protection"):
        host.step("vfio", drives=["CCC"])
    host.step("vfio", drives=["CCC"], accept_no_dma_protection=True)
    assert (host.driver_of(address), host.value(NOIOMMU_SWITCH) == "Y") == (driver, driver == "vfio-pci")
    host.step("revert")
    assert (host.driver_of(address), host.value(NOIOMMU_SWITCH) == "Y") == ("nvme", False)


def test_a_drive_waits_for_an_iommu_that_the_same_run_turns_on(host):
    address = host.add_drive(3, "CCC", group="")
    assert "next boot" in host.step("vfio", drives=["CCC"], iommu_mode="passthrough", dry_run=True).notes[0]
    host.step("iommu", mode="passthrough")
    host.step("vfio", drives=["CCC"])
    assert host.driver_of(address) == "nvme"
    host.add_drive(3, "CCC")
    host.reboot()
    vfio.bind_at_boot(host)
    assert host.driver_of(address) == "vfio-pci"


def test_an_iommu_lost_at_boot_does_not_drop_protection_silently(host):
    host.step("vfio", drives=["AAA"])
    host.remove(f"{DEVICES}/{FIRST}/iommu_group")
    host.reboot()
    with pytest.raises(SetupError, match="The IOMMU is off"):
        vfio.bind_at_boot(host)
    assert host.driver_of(FIRST) == "nvme"


def test_an_open_device_is_not_pulled_away_and_the_rest_is_reverted(host):
    host.step("iommu", mode="passthrough")
    host.step("vfio", drives=["AAA"])
    host.put({"/proc/42/comm": "ntx", "/proc/42/fd/.keep": ""})
    host.path("/proc/42/fd/3").symlink_to("/dev/vfio/1")
    with pytest.raises(SetupError, match="ntx, process 42"):
        host.step("revert")
    assert (host.driver_of(FIRST), host.boot_entry()) == ("vfio-pci", "quiet")
    host.remove("/proc/42/fd/3")
    host.step("revert")
    assert host.driver_of(FIRST) == "nvme"
