"""Hugepages, packages and the service, around a stand-in for `ntx plan`."""

import json
from pathlib import Path

import pytest

from ntx.sizes import GIB, MIB
from ntx_setup.changes.engine import CONFIG
from ntx_setup.errors import SetupError
from ntx_setup.probe.memory import pool_size_file

MODEL = "/srv/my model é.gguf"
UNIT = "/etc/systemd/system/ntx.service"


@pytest.fixture
def host(host):
    def plan(*words):
        options = dict(word.split("=", 1) for word in words if "=" in word)
        # Without this option, the plan would leave no room for the server.
        Path(options["--write-config"]).write_text(f"port = {options.get('--port')}\n")
        return json.dumps({"pinned_bytes": host.pinned_bytes})

    host.pinned_bytes = 3 * GIB + 1
    host.put({MODEL: "GGUF", "/opt/ntx/bin/ntx": ""})
    host.tools["/opt/ntx/bin/ntx"] = plan
    return host


@pytest.mark.parametrize(("size", "page_bytes", "pages"), [("2M", 2 * MIB, 1537), ("1GiB", GIB, 4)])
def test_hugepages_are_sized_from_the_plan_once(host, size, page_bytes, pages):
    host.step("hugepages", amount="plan", page_size=size, model=MODEL)
    assert host.number(pool_size_file(page_bytes)) == pages
    assert host.boot_entry() == f"quiet hugepagesz={size[:2]} hugepages={pages}"
    host.pinned_bytes = 0
    assert not host.step("hugepages", amount="plan", page_size=size, model=MODEL).done


def test_a_plan_adds_to_another_programs_pool_and_leaves_room(host):
    host.put({pool_size_file(2 * MIB): 100})
    host.step("hugepages", amount="plan", model=MODEL)
    assert host.number(pool_size_file(2 * MIB)) == 1637
    host.pinned_bytes = 99 * GIB
    host.put({"/proc/meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {15 << 20} kB\n"})
    host.step("hugepages", amount="plan", model=MODEL, plan_options={"ram": "99G"})
    assert 14 * GIB < host.number(pool_size_file(2 * MIB)) * 2 * MIB <= 0.9 * 16 * GIB
    host.step("revert")
    assert host.number(pool_size_file(2 * MIB)) == 100


def test_too_many_hugepages_are_refused_counting_the_other_pool(host):
    host.put({pool_size_file(GIB): 8})
    with pytest.raises(SetupError, match="at most 6552M"):
        host.step("hugepages", amount="7G")


@pytest.mark.parametrize("theirs", ["hugepagesz=1G hugepages=8", "default_hugepagesz=1GB hugepages=0:4,1:4"])
def test_a_pool_that_only_the_next_boot_will_have_counts_too(host, theirs):
    host.put({"/etc/default/grub": f'GRUB_CMDLINE_LINUX="{theirs}"'})
    with pytest.raises(SetupError, match="at most 6552M"):
        host.step("hugepages", amount="7G")


def test_the_pool_that_a_change_of_page_size_gives_back_counts_too(host):
    host.put({pool_size_file(GIB): 8})
    host.step("hugepages", amount="1G", page_size="1G")
    with pytest.raises(SetupError, match="at most 6552M"):
        host.step("hugepages", amount="7G")


def test_a_pool_that_would_starve_running_programs_waits_for_the_reboot(host):
    assert host.step("hugepages", amount="13G").reboot_reasons
    assert host.number(pool_size_file(2 * MIB)) == 0
    assert host.boot_entry() == "quiet hugepagesz=2M hugepages=6656"


def test_numbers_may_come_as_the_strings_of_an_older_ansible(host):
    host.add_drive(1, "AAA")
    host.step("vfio", drives=["AAA"])
    assert host.step("verify", wait_s="600").notes == ["Live: drive AAA bound."]
    host.step("engine", model=MODEL, port="9000")
    assert host.read(CONFIG) == "port = 9000\n"
    assert host.step("revert").done  # the journal took them as numbers


def test_a_change_of_page_size_frees_the_old_pool(host):
    host.step("hugepages", amount="8G")
    host.step("hugepages", amount="8G", page_size="1G")
    assert [host.number(pool_size_file(size)) for size in (2 * MIB, GIB)] == [0, 8]


def test_a_refused_change_of_page_size_keeps_the_old_pool(host):
    host.step("hugepages", amount="2G", page_size="1G")
    host.put({"/etc/default/grub": 'GRUB_CMDLINE_LINUX="hugepagesz=4M hugepages=2 hugepages=2"\n'})
    files = host.files()
    with pytest.raises(SetupError, match="does not clearly belong"):
        host.step("hugepages", amount="128M")
    assert (host.files(), host.number(pool_size_file(GIB))) == (files, 2)


def test_the_service_is_unprivileged_and_is_removed_with_its_user(host):
    original = host.files()
    host.step("engine", model=MODEL, port=9000)
    assert {"User=ntx", "NoNewPrivileges=yes", "CapabilityBoundingSet="} <= set(host.read(UNIT).splitlines())
    assert (host.read(CONFIG), host.active) == ("port = 9000\n", {"ntx.service"})
    assert not host.step("engine", model=MODEL, port=9000).done
    host.step("revert", uninstall=True)
    assert (host.files(), host.active, list(host.users)) == (original, set(), ["root"])
    assert host.exists(MODEL)


def test_a_revert_in_a_boot_that_masks_the_service_leaves_no_link(host):
    host.step("engine", model=MODEL)
    assert host.glob("/etc/systemd/system/*.wants/ntx*")
    host.put({"/proc/cmdline": "quiet systemd.mask=ntx.service\n"})
    host.step("revert")
    assert not host.glob("/etc/systemd/system/*.wants/ntx*")


def test_p2p_is_the_stated_reason_for_root(host):
    assert "BAR1" in host.step("engine", model=MODEL, plan_options={"source": "p2p"}).notes[0]
    assert "User=root\n" in host.read(UNIT)


@pytest.mark.parametrize(("mode", "user"), [("keep", "ntx"), ("off", "root")])
def test_a_bound_drive_needs_root_only_without_the_iommu(host, mode, user):
    host.add_drive(1, "AAA")
    host.step("iommu", mode=mode, accept_no_dma_protection=True)
    host.step("vfio", drives=["AAA"], accept_no_dma_protection=True)
    host.step("engine", model=MODEL)
    assert f"User={user}\n" in host.read(UNIT)


def test_an_unreadable_model_gets_no_service(host):
    host.tools["runuser"] = lambda *words: 1 if words[-1] == MODEL else ""
    with pytest.raises(SetupError, match="cannot read /srv/my model"):
        host.step("engine", model=MODEL)
    assert not host.exists(UNIT)


def test_the_users_config_is_never_lost(host):
    host.put({CONFIG: "theirs\r\n"})
    host.step("engine", model=MODEL)
    host.put({CONFIG: "edited\n"})
    assert not host.step("engine", model=MODEL).done
    host.step("engine", model=MODEL, port=9000)
    host.step("revert")
    assert (host.read(CONFIG), host.read(f"{CONFIG}.ntx-saved")) == ("theirs\r\n", "edited\n")


@pytest.mark.parametrize(
    ("distribution", "headers"), [("ubuntu", "linux-headers-"), ("fedora", "kernel-devel-")]
)
def test_uninstall_removes_only_the_packages_that_we_added_and_nothing_needs(host, distribution, headers):
    installed = {"make"}

    def manager(*words):
        verb = next((word for word in words if word in ("install", "remove")), None)
        names = {word for word in words[words.index(verb) + 1 :] if word[0] != "-"} if verb else set()
        installed.update(names) if verb == "install" else installed.difference_update(names)

    def query(*words):
        if {"--dry-run", "--test"} & set(words):
            return 1 if "dkms" in words else ""
        return "installed" if words[-1] in installed else 1

    host.put({"/etc/os-release": f"ID={distribution}"})
    host.tools |= {"apt-get": manager, "dnf": manager, "dpkg": query, "dpkg-query": query, "rpm": query}
    host.step("packages", build_tools=True, driver_tools=True)
    assert f"{headers}6.12.1-amd64" in installed
    assert not host.step("packages", build_tools=True, driver_tools=True).done
    assert "dkms" in host.step("revert", uninstall=True).notes[0]
    assert installed == {"make", "dkms"}
