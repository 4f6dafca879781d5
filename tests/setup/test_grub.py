import pytest

from ntx_setup.changes.journal import JOURNAL
from ntx_setup.changes.loaders.grub import DROP_IN
from ntx_setup.errors import SetupError

OURS = "intel_iommu=on iommu=pt"
DEFAULT = "GRUB_CMDLINE_LINUX_DEFAULT"


def configure(host, files):
    host.put(files)
    host.run("update-grub")
    return host.files()


@pytest.mark.parametrize(
    ("settings", "entry"),
    [
        (f"{DEFAULT}='quiet splash'\n", f"quiet splash {OURS}"),
        (f'export {DEFAULT}="quiet"\n', f"quiet {OURS}"),
        (f'{DEFAULT}=a\n{DEFAULT}="${DEFAULT} intel_iommu=off b"\n', f"a b {OURS}"),
        (f'{DEFAULT}="old"\n#{DEFAULT}="no"\n{DEFAULT}="new" # why\n', f"new {OURS}"),
        (f'{DEFAULT}="no newline"', f"no newline {OURS}"),
        (f"""{DEFAULT}='x="a  intel_iommu=off b" y=\\$z'\n""", f'x="a  intel_iommu=off b" y=\\$z {OURS}'),
        (f'GRUB_CMDLINE_LINUX="intel_iommu=off a intel_iommu=off"\n{DEFAULT}=""\n', f"a {OURS}"),
        (f'{DEFAULT}="-- single"\n', f"{OURS} -- single"),
        (f'{DEFAULT}="a intel_iommu=off"\r\n', f"a {OURS}"),
        (f"set -u\n{DEFAULT}='x=\"a;b\" c#d'\nGRUB_CMDLINE_LINUX=\n", f'x="a;b" c#d {OURS}'),
        ("", OURS),
    ],
)
def test_any_settings_are_extended_and_come_back_byte_for_byte(host, settings, entry):
    original = configure(host, {"/etc/default/grub": settings})
    assert host.step("iommu", mode="passthrough").reboot_reasons
    assert host.boot_entry() == entry
    assert host.read("/etc/default/grub") == settings
    assert not host.step("iommu", mode="passthrough").done
    assert not host.step("revert").reboot_reasons
    assert host.files() == original


def test_a_cloud_images_drop_in_does_not_override_us(host):
    configure(host, {"/etc/default/grub.d/50-cloudimg-settings.cfg": f'{DEFAULT}="console=tty1"\n'})
    host.step("iommu", mode="passthrough")
    assert host.boot_entry() == f"console=tty1 {OURS}"


def test_an_entry_that_comes_out_wrong_is_taken_back(host):
    original = configure(host, {"/etc/default/grub.d/zzzz.cfg": f"{DEFAULT}=last\n"})
    with pytest.raises(SetupError, match="later drop-in"):
        host.step("iommu", mode="passthrough")
    host.step("revert")
    assert host.files() == original


def test_only_the_pool_of_our_size_is_replaced(host):
    configure(
        host, {"/etc/default/grub": f'{DEFAULT}="hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=4"\n'}
    )
    host.step("hugepages", amount="128M")
    assert host.boot_entry() == "hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=64"


def test_revert_keeps_later_edits(host):
    host.step("iommu", mode="passthrough")
    host.put({"/etc/default/grub": f"{DEFAULT}=mine\n", DROP_IN: host.read(DROP_IN) + "GRUB_TIMEOUT=9\n"})
    host.step("revert")
    assert (host.boot_entry(), host.read(DROP_IN)) == ("mine", "GRUB_TIMEOUT=9\n")


def test_an_edit_inside_our_block_is_saved(host):
    host.step("iommu", mode="passthrough")
    edited = host.read(DROP_IN).replace("iommu=pt", "iommu=pt mine")
    host.put({DROP_IN: edited})
    assert "ntx-saved" in host.step("revert").notes[0]
    assert (host.boot_entry(), host.read(f"{DROP_IN}.ntx-saved")) == ("quiet", edited)


def test_off_needs_the_opt_in_and_replaces_passthrough(host):
    host.step("iommu", mode="passthrough")
    with pytest.raises(SetupError, match="no DMA protection"):
        host.step("iommu", mode="off")
    assert "no DMA protection" in host.step("iommu", mode=False, accept_no_dma_protection=True).notes[0]
    assert host.boot_entry() == "quiet intel_iommu=off"


def test_amd_gets_no_argument_that_does_not_exist(host):
    host.path("/sys/firmware/acpi/tables/DMAR").rename(host.path("/sys/firmware/acpi/tables/IVRS"))
    configure(host, {"/etc/default/grub": f'{DEFAULT}="amd_iommu=off"\n'})
    host.step("iommu", mode="passthrough")
    assert host.boot_entry() == "iommu=pt"


def test_a_reboot_is_pending_only_while_the_running_kernel_differs(host):
    host.step("iommu", mode="passthrough")
    with pytest.raises(SetupError, match=r"(?s)Not live: kernel arguments.*reboot is pending"):
        host.step("verify")
    assert f"Take out: {OURS}" in host.step("recovery").notes[1]
    host.reboot()
    assert not host.step("iommu", mode="passthrough").reboot_reasons
    assert host.step("verify").notes == [f"Live: kernel arguments {OURS}."]
    assert host.step("revert").reboot_reasons


@pytest.mark.parametrize("value", ["quiet # splash", "nvidia.NVreg_RegistryDwords=A=1;B=2", "a\nb"])
def test_an_entry_that_grub_would_end_before_our_arguments_is_taken_back(host, value):
    configure(host, {"/etc/default/grub": f'{DEFAULT}="{value}"\n'})
    entry = host.read("/boot/grub/grub.cfg")
    with pytest.raises(SetupError, match="came out as"):
        host.step("iommu", mode="passthrough")
    assert (host.read("/boot/grub/grub.cfg"), host.exists(DROP_IN)) == (entry, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f'{DEFAULT}="quiet\n', "settings cannot be read: .*/etc/default/grub"),
        ("exit 0\n", "calls exit"),
        (f'{DEFAULT}="quiet"\r\n\r\n', "fails without our edit too.*Windows line ends"),
        (f"\ufeff{DEFAULT}=quiet\n", "fails without our edit too"),
    ],
)
def test_broken_settings_are_refused_and_the_request_is_forgotten(host, settings, message):
    sound = host.read("/etc/default/grub")
    host.put({"/etc/default/grub": settings})
    with pytest.raises(SetupError, match=message):
        host.step("iommu", mode="off", accept_no_dma_protection=True)
    assert (host.boot_entry(), host.exists(DROP_IN)) == ("quiet", False)
    host.put({"/etc/default/grub": sound})
    host.step("hugepages", amount="128M")
    assert host.boot_entry() == "quiet hugepagesz=2M hugepages=64"


def test_revert_removes_the_drop_in_from_settings_that_were_broken_since(host):
    host.step("iommu", mode="passthrough")
    host.put({"/etc/default/grub": f'{DEFAULT}="mine\n'})
    with pytest.raises(SetupError, match=r"(?s)update-grub.*revert again"):
        host.step("revert")
    assert not host.exists(DROP_IN)
    host.put({"/etc/default/grub": f'{DEFAULT}="mine"\n'})
    host.step("revert")
    assert host.boot_entry() == "mine"


def test_revert_regenerates_the_entry_after_the_drop_in_was_deleted_by_hand(host):
    host.step("iommu", mode="passthrough")
    host.remove(DROP_IN)
    host.step("revert")
    assert host.boot_entry() == "quiet"


def test_lines_beside_a_block_whose_journal_was_lost_are_not_doubled(host):
    host.step("iommu", mode="passthrough")
    host.put({DROP_IN: (text := "GRUB_TIMEOUT=9\n" + host.read(DROP_IN))})
    host.remove(JOURNAL)
    host.step("hugepages", amount="128M")
    host.step("revert")
    assert host.read(DROP_IN) == text


def test_a_pool_that_the_user_changes_later_keeps_its_page_size(host):
    settings = f'{DEFAULT}="default_hugepagesz=1G hugepagesz=2M hugepages=512"\n'
    configure(host, {"/etc/default/grub": settings})
    host.step("iommu", mode="passthrough")
    host.step("hugepages", amount="128M")
    configure(host, {"/etc/default/grub": settings.replace("512", "1024")})
    assert host.boot_entry() == f"default_hugepagesz=1G hugepagesz=2M hugepages=1024 {OURS}"
    host.step("hugepages", amount="128M")
    assert host.boot_entry() == f"default_hugepagesz=1G hugepagesz=2M hugepages=64 {OURS}"


def test_the_users_lines_before_our_block_count_as_settings(host):
    host.step("iommu", mode="passthrough")
    configure(host, {DROP_IN: f'{DEFAULT}="hugepages=9"\n{host.read(DROP_IN)}'})
    host.step("hugepages", amount="128M")
    assert host.boot_entry() == f"hugepagesz=2M hugepages=64 {OURS}"


def test_the_recovery_steps_name_what_we_dropped(host):
    configure(host, {"/etc/default/grub": 'GRUB_CMDLINE_LINUX="iommu=soft"\n'})
    host.step("iommu", mode="passthrough")
    assert "put back: iommu=soft" in host.step("recovery").notes[1]
