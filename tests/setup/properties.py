"""What must hold for any input to our parsers. test_properties.py tries a few, and test_fuzz.py many."""

import contextlib
import itertools
import json
import shlex
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ntx.errors import NtxError
from ntx.sizes import GIB, MIB
from ntx_setup import cmdline
from ntx_setup.changes import vfio
from ntx_setup.changes.journal import JOURNAL
from ntx_setup.checks import examine
from ntx_setup.checks.paths import data_paths
from ntx_setup.errors import SetupError
from ntx_setup.probe.capture import CAPTURE, read_host, save_capture
from ntx_setup.probe.drive_use import UsageProbe
from ntx_setup.probe.drives import find_drive
from ntx_setup.probe.host import probe_host
from ntx_setup.probe.pci import DEVICES
from ntx_setup.stored import BOUND_DRIVES, REBOOT_REASONS
from ntx_setup.system import encode
from tests.setup import loader_models
from tests.setup.fake_host import KERNEL, FakeHost
from tests.setup.loader_models import words

PASSTHROUGH = ["intel_iommu=on", "iommu=pt"]
SMALL_PAGES, LARGE_PAGES = ["hugepagesz=2M", "hugepages=64"], ["hugepagesz=1G", "hugepages=2"]
_SWITCHES = (
    *("intel_iommu=off", "intel-iommu=on", "intel_iommu=off,igfx_off", 'intel_iommu="off"'),
    *("iommu=pt", "iommu=soft", "amd_iommu=off", "iommu.passthrough=0"),
)
_POOLS = (
    *(f"hugepagesz={size}" for size in ("2M", "2048k", "2MiB", "0x200000", "1G", "1GB", "4M")),
    *(f"hugepages={count}" for count in ("2", "3", "64", "0:1,1:2")),
    *("default_hugepagesz=1G", "default_hugepagesz=2M", "hugepagesz=1G hugepages=3"),
    *("hugepagesz=2M hugepages=5", "default_hugepagesz=1G hugepagesz=1G hugepages=4"),
)
_QUOTED = ('acpi_osi="Windows 2020"', 'x="a intel_iommu=off b"', '"y=a  hugepages=9"', 'z="a;b #c"')
_MARKS = "az09=,.:/%$*?!&~\\`(é\udce9\u3000"


def _lines(*kinds, spaces=(" ", "  ", "\t")):
    word = st.one_of(*map(st.sampled_from, (_SWITCHES, _POOLS, ("quiet", "rw"), *kinds)))
    word |= st.lists(st.sampled_from(_MARKS), max_size=5).map(lambda marks: f"k={''.join(marks)}z")
    pairs = st.lists(st.tuples(st.sampled_from(spaces), word), max_size=7)
    return pairs.map(lambda pairs: "".join(space + word for space, word in pairs)[1:])


_ANY_LINE = _lines(_QUOTED, ("--",), spaces=(" ", "  ", "\t", "\n", "\r\n"))
_WANTED = st.sampled_from([PASSTHROUGH, ["intel_iommu=off"], SMALL_PAGES, LARGE_PAGES + PASSTHROUGH])
_STEPS = st.lists(
    st.sampled_from(
        [
            ("iommu", {"mode": "passthrough"}, PASSTHROUGH),
            ("iommu", {"mode": "off", "accept_no_dma_protection": True}, ["intel_iommu=off"]),
            ("hugepages", {"amount": "128M"}, SMALL_PAGES),
            ("hugepages", {"amount": "2G", "page_size": "1G"}, LARGE_PAGES),
        ]
    ),
    min_size=1,
    max_size=3,
)
_JUNK = st.sampled_from([None, True, -1, 1e999, 2.5, "", "x", [], [[]], ["x"], [1], {}, {"x": {}}, {"x": 1}])


@contextlib.contextmanager
def _new_host():
    with tempfile.TemporaryDirectory() as folder:
        host = FakeHost(Path(folder))
        host.put({"/proc/meminfo": f"MemTotal: {1 << 30} kB\nMemAvailable: {1 << 29} kB\n"})
        yield host


def _foreign(line):
    ours = (*_SWITCHES, "intel_iommu=", "hugepages")
    return [word for word in words(line) if not word.startswith(ours)]


def _pools(line):
    return cmdline.reserved_pages(words(line))


def _assert_edited(before, after, wanted):
    """The kernel will do as we want, and all else as it did."""
    assert _foreign(after) == _foreign(before)
    assert _pools(after) == _pools(before) | _pools(" ".join(wanted))
    for_kernel = list(itertools.takewhile("--".__ne__, words(after)))
    arguments = [word.replace('"', "").replace("-", "_").partition("=") for word in for_kernel]
    for name, _, value in (word.partition("=") for word in wanted if "iommu" in word):
        options = {option for key, _, listed in arguments if key == name for option in listed.split(",")}
        assert options - {"igfx_off"} == {value}


def _provision(host, step, options):
    """Returns False if the step refuses a muddle of hugepage arguments, which must change nothing."""
    files = host.files()
    try:
        host.step(step, **options)
    except SetupError as refusal:
        assert "does not clearly belong" in str(refusal)
        assert host.files() == files
        return False
    assert not host.step(step, **options).done
    return True


def _provision_and_revert(host, steps, booted_line):
    """Returns the files as they were before and as they are after."""
    before, files, topics = booted_line(), host.files(), {}
    for step, options, wanted in steps:
        if _provision(host, step, options):
            topics[step] = wanted
        _assert_edited(before, booted_line(), [word for wanted in topics.values() for word in wanted])
    host.step("revert")
    return files, host.files()


def command_line(draw):
    line, wanted = draw(_ANY_LINE), draw(_WANTED)
    edited = cmdline.edit_line(line, wanted)
    assert cmdline.undo_edit(edited, line, wanted) == line
    if not cmdline.obstacle(line, wanted):
        _assert_edited(line, edited, wanted)
        assert cmdline.satisfies(edited, wanted)
        assert cmdline.edit_line(edited, wanted) == edited


def command_line_of_any_text(draw):
    pieces = st.sampled_from([*_SWITCHES, *_POOLS, *' \t\n"=-,:']) | st.text(max_size=3)
    line, later = (draw(st.lists(pieces).map("".join)) for _ in range(2))
    wanted = draw(_WANTED)
    edited = cmdline.edit_line(line, wanted)
    assert cmdline.undo_edit(edited, line, wanted) == line
    undone = cmdline.undo_edit(later, line, wanted)
    if '"' not in line + later:
        assert set(words(undone)) <= {*words(f"{line} {later}"), *wanted}


def command_line_changed_since(draw):
    """An undo keeps the user's newer words, and never turns a count of small pages into one of large."""
    line, wanted = draw(_lines()), draw(_WANTED)
    head, tail = draw(_lines()), draw(_lines())
    changed = f"{head} {cmdline.edit_line(line, wanted)} {tail}"
    undone = cmdline.undo_edit(changed, line, wanted)
    assert _foreign(undone) == _foreign(changed)
    if GIB not in cmdline.hugepage_pools(wanted):
        assert _pools(undone).get(GIB, 0) <= _pools(changed).get(GIB, 0)


def _grub_file(draw):
    """A real shell runs this, so every value is quoted and no line is a command."""
    statements = []
    for _ in range(draw(st.integers(0, 3))):
        name = draw(st.sampled_from(["GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT"]))
        line = draw(_lines(_QUOTED))
        escaped = line.translate({ord(mark): f"\\{mark}" for mark in '\\"$`'})
        forms = [shlex.quote(line), f'"{escaped}"', f'"${name} {escaped}"', f'"{escaped} \\\n${{{name}}}"']
        start = draw(st.sampled_from(["", "export ", "  ", "\n", "GRUB_TIMEOUT=5; ", f'#{name}="no"\n']))
        end = draw(st.sampled_from(["", " # it's mine", ";", "\t"]))
        statements.append(f"{start}{name}={draw(st.sampled_from(forms))}{end}")
    return encode("\n".join(statements) + draw(st.sampled_from(["", "\n"])))


def grub(draw):
    with _new_host() as host:
        host.put({"/etc/default/grub": _grub_file(draw)})
        if draw(st.booleans()):
            host.put({"/etc/default/grub.d/50-cloudimg-settings.cfg": _grub_file(draw)})
        host.run("update-grub")
        before, after = _provision_and_revert(host, draw(_STEPS), host.boot_entry)
        assert after == before


def systemd_boot(draw):
    end = draw(st.sampled_from(["\n", "\r\n"]))
    lines = ["root=/dev/sda1", *draw(st.lists(_lines(_QUOTED, ("--",)), max_size=2))]
    lines = draw(st.permutations(lines))
    remarks = st.sampled_from(["", end, f"# options iommu=soft{end}", f'  # it is "mine{end}'])

    def text(prefix):
        body = "".join(f"{draw(remarks)}{prefix}{line}{end}" for line in lines) + draw(remarks)
        return encode(body.removesuffix(draw(st.sampled_from(["", end]))))

    def booted_line():
        rows = [row.strip(" \t\r") for row in host.read(loader_models.ENTRY).split("\n")]
        entry = " ".join(row.removeprefix("options") for row in rows if row.startswith("options"))
        rows = host.read("/etc/kernel/cmdline").split("\n")
        default = " ".join(row for row in rows if not row.lstrip().startswith("#"))
        assert words(default) == words(entry)
        return entry

    with _new_host() as host:
        loader_models.use_systemd_boot(host)
        host.put({loader_models.ENTRY: text("options "), "/etc/kernel/cmdline": text("")})
        before, after = _provision_and_revert(host, draw(_STEPS), booted_line)
        assert after == before


def kernelstub(draw):
    with _new_host() as host:
        loader_models.use_kernelstub(host, draw(_lines(_QUOTED, ("--",))))
        entry = loader_models.KERNELSTUB_ENTRY
        before, after = _provision_and_revert(host, draw(_STEPS), lambda: host.read(entry)[len("options") :])
        assert after == before


def grubby(draw):
    """grubby can only append, so the words come back, but not always their order."""
    lines = {"/boot/new": draw(_lines(_QUOTED)), "/boot/old": draw(_lines(_QUOTED))}
    with _new_host() as host:
        entries = loader_models.use_grubby(host, lines)
        kernel = draw(st.sampled_from(list(lines)))
        for step, options, _ in draw(_STEPS):
            _provision(host, step, options)
            assert sorted(_foreign(" ".join(entries[kernel]))) == sorted(_foreign(lines[kernel]))
        host.step("revert")
        assert sorted(entries[kernel]) == sorted(words(lines[kernel]))
        assert _pools(" ".join(entries[kernel])) == _pools(lines[kernel])


def _damage(draw, text):
    """JSON with one value replaced or one field gone, or cut short."""
    if draw(st.integers(0, 9)) == 9:
        return text[: draw(st.integers(0, len(text) - 2))]
    content = json.loads(text)
    places = [([content], 0)]
    for parent, key in places:  # grows as it is walked
        child = parent[key]
        keys = child if isinstance(child, dict) else range(len(child)) if isinstance(child, list) else ()
        places += [(child, key) for key in keys]
    parent, key = places[draw(st.integers(1, len(places) - 1))]
    if draw(st.booleans()):
        parent[key] = draw(_JUNK)
    else:
        del parent[key]
    return json.dumps(content)


def stored_files(draw):
    """A damaged journal, or another file of ours, is refused or coped with, and the user's settings stay."""
    with _new_host() as host:
        host.add_drive(1, "AAA")
        names = [JOURNAL, JOURNAL, BOUND_DRIVES, REBOOT_REASONS, vfio.SETTINGS]
        if draw(st.booleans()):
            loader_models.use_kernelstub(host, "quiet iommu=soft")
            names.append("/etc/kernelstub/configuration")
        host.step("iommu", mode="passthrough")
        host.step("hugepages", amount="128M")
        host.step("vfio", drives=["AAA"])
        name, settings = draw(st.sampled_from(names)), host.read("/etc/default/grub")
        host.put({name: _damage(draw, host.read(name))})
        for action in (
            lambda: examine(probe_host(host)),
            lambda: host.step("recovery"),
            lambda: host.step("vfio", drives=["AAA"], dry_run=True),
            lambda: name == vfio.SETTINGS and vfio.bind_at_boot(host),
            lambda: host.step("revert"),
        ):
            with contextlib.suppress(NtxError):
                action()
        assert host.read("/etc/default/grub") == settings


def drive_tables(draw):
    """Whatever else fstab and crypttab hold, a line that names the drive is found, however it is spelt."""
    label = draw(st.text("aZ é\u3000\u2028=#", min_size=1, max_size=6))
    in_udev, in_table = label.replace(" ", "\\x20"), label.replace(" ", "\\040")
    source = draw(
        st.sampled_from(
            [
                *(f"LABEL={quote}{in_table}{quote}" for quote in ("", '"', "'")),
                "LABEL=" + "".join(f"\\{byte:03o}" for byte in label.encode()),
                f"/dev/disk/by-label/{in_udev}",
                "/dev//nvme1n1p1",
            ]
        )
    )
    pieces = st.sampled_from(["/dev/", "UUID=", "\\000", "\\777", "\\x", " ", "\n", "#"]) | st.text(
        max_size=3
    )
    head, tail = (draw(st.lists(pieces).map("".join)) for _ in range(2))
    table, row = draw(st.sampled_from([("fstab", f"{source}\t/x ext4"), ("crypttab", f"x {source} none")]))
    with _new_host() as host:
        host.add_drive(1, "AAA")
        host.put({"/run/udev/data/b259:111": f"E:ID_FS_LABEL_ENC={in_udev}\nE:ID_FS_TYPE=ext4"})
        host.put({f"/etc/{table}": f"{head}\n{row}\r\n{tail}"})
        uses = UsageProbe(host, thorough=True).usage(find_drive(host, "AAA")).uses
        assert f"nvme1n1p1 is named in /etc/{table}" in map(str, uses)


def _furnish(host):
    host.add_device("0000:00:1c.0", 0x060400, config=bytes(256) + b"\x0d\0\1\0\x1f\0\x1d\0")
    host.add_drive(1, "AAA", bridges=["0000:00:1c.0"], **{"nvme/nvme1/hwmon1/temp1_input": 40000})
    host.add_gpu(bar1=256 * MIB, largest=32 * GIB)
    tree, include = "/usr/src/nvidia-570.86", "/usr/local/cuda/include"
    files = {
        "/proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module 570.86",
        "/proc/driver/nvidia/params": 'RegistryDwords: "RMForceStaticBar1=1;a=2"',
        "/proc/self/cgroup": "0::/a/b\n4:memory:/c",
        "/proc/self/limits": "Max locked memory  65536  65536  bytes",
        "/proc/self/mountinfo": "1 0 259:111 / /data rw - ext4 /dev/nvme1n1p1 rw",
        "/run/udev/data/b259:111": "E:ID_FS_TYPE=ext4\nE:ID_FS_LABEL_ENC=a\\x20b",
        "/etc/fstab": "LABEL=a\\040b /data ext4 device=/dev/sdb",
        f"{tree}/dkms.conf": 'PACKAGE_NAME="nvidia"',
        f"{tree}/nvidia/nv.c": 'MODULE_LICENSE("Dual MIT/GPL")',
        f"{tree}/nvidia/os-mlock.c": "int nv_follow_pfn(void)\n{ /* a */ follow_pte(a);\n}",
        f"/lib/modules/{KERNEL}/build/Module.symvers": "0\tfollow_pfnmap_start\t",
        f"{include}/cuda_runtime_api.h": "#define CUDART_VERSION 13010",
        f"{include}/crt/host_config.h": "#if __GNUC__ > 14",
    }
    host.put(files | {"/var/lib/dkms/nvidia/570.86/source": ""})
    attributes = [name for name in host.glob(f"{DEVICES}/*/*") if host.path(name).is_file()]
    return [*files, *attributes, "/etc/os-release", *host.glob("/proc/c*"), "/proc/meminfo"]


def doctor(draw):
    """Whatever /proc, /sys and /etc hold, there is a report. A damaged capture gets one, or is refused."""
    with _new_host() as host:
        names = _furnish(host)
        for name in draw(st.lists(st.sampled_from(names), max_size=6)):
            content = host.peek(name)
            start, end = sorted(draw(st.integers(0, len(content))) for _ in range(2))
            filling = draw(st.binary(max_size=8) | st.sampled_from([b"0", b"-1", b"f" * 40, b"9" * 30]))
            host.put({name: content[:start] + filling + content[end:]})
        facts = probe_host(host)
        assert examine(facts) and data_paths(facts)
        save_capture(facts, host.root)
        host.put({CAPTURE: _damage(draw, host.read(CAPTURE))})
        with contextlib.suppress(NtxError):
            facts = read_host(host.root)
            assert examine(facts) and data_paths(facts)


# With the number of examples that the default suite has time for.
PROPERTIES = {
    command_line: 300,
    command_line_of_any_text: 50,
    command_line_changed_since: 200,
    grub: 30,
    systemd_boot: 30,
    kernelstub: 15,
    grubby: 15,
    stored_files: 15,
    drive_tables: 20,
    doctor: 10,
}


def try_examples(holds, count, *, derandomize):
    """A failure prints all that was drawn."""

    @settings(
        max_examples=count,
        derandomize=derandomize,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )
    @given(st.data())
    def check(data):
        holds(data.draw)

    check()
