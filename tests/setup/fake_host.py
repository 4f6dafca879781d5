"""A host made of files under a temporary folder, with a model of the kernel and of the tools that we call."""

import json
import os
import shutil
import subprocess

from ntx.sizes import GIB, MIB
from ntx_setup.changes.steps import run_step
from ntx_setup.probe.pci import DEVICES
from ntx_setup.system import System

KERNEL = "6.12.1-amd64"
# As grub-mkconfig reads its settings.
MKCONFIG = """for settings; do . "$settings"; done
printf 'menuentry x {\\n\\tlinux\\t/vmlinuz root=/dev/sda1 ro %s %s\\n}\\n' \
"$GRUB_CMDLINE_LINUX" "$GRUB_CMDLINE_LINUX_DEFAULT"
"""


class Killed(BaseException):
    """Stands for SIGKILL: nothing catches it."""


class FakeHost(System):
    """Debian on Intel with GRUB, 16 GiB, and no devices yet."""

    is_privileged = True

    def __init__(self, root):
        super().__init__(root)
        self.commands, self.users, self.active = [], {"root": 0}, set()
        self.signatures, self.refusing_drivers, self.drives = {}, set(), {}
        self.effects_left = None  # the run is killed when this many more writes and commands have been made
        self.tools = {
            "update-grub": self._update_grub,
            "systemctl": self._systemctl,
            "wipefs": lambda *words: json.dumps(
                {"signatures": [{"type": kind} for kind in self.signatures.get(words[-1], [])]}
            ),
            "id": lambda _, user: str(self.users[user]) if user in self.users else 1,
            "useradd": lambda *words: self.users.update({words[-1]: 999}),
            "userdel": lambda user: self.users.pop(user) and None,
            **dict.fromkeys(("blkid", "udevadm", "modprobe", "chown", "runuser", "depmod"), lambda *_: ""),
        }
        self.put(
            {
                "/etc/os-release": 'PRETTY_NAME="Debian 13"\nID=debian\n',
                "/etc/default/grub": 'GRUB_CMDLINE_LINUX_DEFAULT="quiet"\nGRUB_CMDLINE_LINUX=""\n',
                "/usr/sbin/update-grub": "",
                "/proc/sys/kernel/osrelease": KERNEL,
                "/proc/cpuinfo": "vendor_id\t: GenuineIntel\nmodel name\t: Core\nflags\t\t: avx2 pdpe1gb\n",
                "/proc/cmdline": "root=/dev/sda1 ro quiet",
                "/proc/meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {12 << 20} kB\n",
                "/sys/bus/pci/drivers_probe": "",
                "/sys/firmware/acpi/tables/DMAR": "",
                "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": "0\n",
                "/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages": "0\n",
            }
        )
        for folder in ("/run/systemd/system", "/etc/systemd/system/multi-user.target.wants", "/var/lib"):
            self.path(folder).mkdir(parents=True)
        self._update_grub()

    def put(self, files):
        for name, content in files.items():
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_bytes(content if isinstance(content, bytes) else str(content).encode())

    def symlink(self, name, target):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.remove(name)
        self.path(name).symlink_to(os.path.relpath(self.path(target), self.path(name).parent.resolve()))

    def step(self, step, dry_run=False, **options):
        return run_step(self, step, options, dry_run=dry_run)

    def files(self):
        """All that outlasts a reboot."""
        paths = (path for top in ("etc", "boot", "usr", "var", "lib") for path in self.path(top).rglob("*"))
        return {path.relative_to(self.root): path.is_file() and path.read_bytes() for path in paths}

    def boot_entry(self):
        return self.read("/boot/grub/grub.cfg").partition(" ro ")[2].partition("\n")[0].strip()

    def reboot(self):
        self.put({"/proc/cmdline": f"root=/dev/sda1 ro {self.boot_entry()}"})
        shutil.rmtree(self.path("/run/ntx-setup"), ignore_errors=True)
        for address in self.drives:
            self.put({f"{DEVICES}/{address}/driver_override": "(null)"})
            self._attach(address, "nvme")

    def add_device(
        self, address, kind, *, bridges=(), vendor=0x144D, group="", link=(16, 4), best=None, **files
    ):
        folder = "/".join(["/sys/devices/pci0000:00", *bridges, address])
        files |= {"class": hex(kind), "vendor": hex(vendor), "device": "0x2204", "driver_override": "(null)"}
        for name, (speed, lanes) in {"current": link, "max": best or link}.items():
            files |= {f"{name}_link_speed": f"{speed}.0 GT/s PCIe", f"{name}_link_width": lanes}
        self.put({f"{folder}/{name}": content for name, content in files.items()})
        self.symlink(f"{DEVICES}/{address}", folder)
        if group:
            self.put({f"/sys/kernel/iommu_groups/{group}/type": "identity"})
            self.symlink(f"{folder}/iommu_group", f"/sys/kernel/iommu_groups/{group}")

    def add_gpu(self, address="0000:0a:00.0", bar1=32 * GIB, largest=None, start=256 * GIB, **options):
        if largest:
            options["resource1_resize"] = f"{2 * largest // MIB - 64:016x}"
        resource = f"0x0 0x0 0x0\n{start:#018x} {start + bar1 - 1:#018x} 0x0\n"
        self.add_device(address, 0x030000, vendor=0x10DE, resource=resource, **{"link": (16, 16)} | options)

    def add_drive(self, number, serial, *, namespaces=1, multipath=False, **options):
        """nvmeN at 0000:0N:00.0, in IOMMU group N. Each namespace has one partition."""
        address = f"0000:{number:02x}:00.0"
        self.add_device(address, 0x010802, **{"group": str(number), "power/control": "auto"} | options)
        controller = f"{DEVICES}/{address}/nvme/nvme{number}"
        files = {f"{controller}/{name}": text for name, text in (("serial", serial), ("state", "live"))}
        files[f"{controller}/model"] = "Fast 1TB"
        for namespace in range(1, namespaces + 1):
            name = f"nvme{number}n{namespace}"
            files[f"{controller}/{f'nvme{number}c{number}n{namespace}' if multipath else name}/size"] = 0
            for minor, block in enumerate((name, f"{name}p1"), 100 * number + 10 * namespace):
                files |= {f"/sys/class/block/{block}/dev": f"259:{minor}", f"/dev/{block}": ""}
            files |= {f"/sys/class/block/{name}/size": 1 << 31, f"/sys/class/block/{name}p1/partition": 1}
        self.drives[address] = files
        self._attach(address, "nvme")
        return address

    def driver_of(self, address):
        return self.link_name(f"{DEVICES}/{address}/driver")

    def write(self, name, text, mode=0o644):
        self._effect()
        super().write(name, text, mode)

    def poke(self, name, value):
        self._effect()
        if name.endswith("/driver/unbind"):
            self._attach(value, "")
        elif name.endswith("/drivers_probe"):
            driver = self.value(f"{DEVICES}/{value}/driver_override").replace("(null)", "") or "nvme"
            self._attach(value, "" if driver in self.refusing_drivers else driver)
            if self.driver_of(value) == "vfio-pci":
                self.put({f"{DEVICES}/{value}/power/control": "auto"})
        else:
            super().poke(name, value or "(null)")

    def attempt(self, *command, env=None):
        if command[0] == "sh":  # only ever sources this tree's GRUB settings
            return subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
        self._effect()
        self.commands.append(" ".join(command))
        answer = self.tools.get(command[0], lambda *_: 127)(*command[1:])
        if isinstance(answer, int):
            return subprocess.CompletedProcess(command, answer, "", "failed")
        return subprocess.CompletedProcess(command, 0, answer or "", "")

    def _effect(self):
        if self.effects_left is not None:
            self.effects_left -= 1
            if self.effects_left < 0:
                raise Killed

    def _attach(self, address, driver):
        folder = f"{DEVICES}/{address}"
        self.remove(f"{folder}/driver")
        shutil.rmtree(self.path(f"{folder}/nvme"), ignore_errors=True)
        if driver:
            self.put({f"/sys/bus/pci/drivers/{driver}/unbind": ""})
            self.symlink(f"{folder}/driver", f"/sys/bus/pci/drivers/{driver}")
        if driver == "nvme":
            self.put(self.drives[address])
        elif group := self.link_name(f"{folder}/iommu_group"):
            self.put({f"/dev/vfio/{group}": ""})

    def _update_grub(self):
        settings = [
            self.path(name) for name in ["/etc/default/grub", *self.glob("/etc/default/grub.d/*.cfg")]
        ]
        generated = subprocess.run(["sh", "-ec", MKCONFIG, "sh", *settings], capture_output=True)
        if generated.returncode == 0:
            self.put({"/boot/grub/grub.cfg": generated.stdout})
        return generated.returncode or ""

    def _systemctl(self, verb="", *words):
        unit = words[-1] if words else ""
        if verb == "enable":
            target = self.value(f"/etc/systemd/system/{unit}").rpartition("WantedBy=")[2]
            self.symlink(f"/etc/systemd/system/{target}.wants/{unit}", f"/etc/systemd/system/{unit}")
        if verb == "disable" and f"systemd.mask={unit}" not in self.value("/proc/cmdline"):
            for link in self.glob(f"/etc/systemd/system/*.wants/{unit}"):
                self.remove(link)
        if verb == "start":
            self.active.add(unit)
        if verb in ("stop", "disable"):
            self.active.discard(unit)
        return 3 if verb == "is-active" and unit not in self.active else ""
