"""What depends on a drive. When in doubt, the drive counts as used."""

import errno
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ntx_setup import cmdline
from ntx_setup.probe.drives import BLOCKS, Drive
from ntx_setup.system import System, decode, encode

# These stay part of something larger even while nothing has them open.
_MEMBERSHIPS = {
    "LVM2_member": "LVM",
    "crypto_LUKS": "LUKS",
    "zfs_member": "ZFS",
    "btrfs": "btrfs",
    "bcache": "bcache",
    "bcachefs": "bcachefs",
    "swap": "swap",
    "swsuspend": "swap",
}
_TAGS = {
    "UUID": "ID_FS_UUID",
    "LABEL": "ID_FS_LABEL_ENC",
    "PARTUUID": "ID_PART_ENTRY_UUID",
    "PARTLABEL": "ID_PART_ENTRY_NAME",
}


@dataclass(frozen=True)
class Use:
    device: str
    kind: str  # completes "nvme0n1 ...", and names nothing private
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.device} {self.kind}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Usage:
    uses: list[Use] = field(default_factory=list)  # any of these forbids binding
    signatures: list[str] = field(default_factory=list)  # such as "gpt" and "ext4"


class UsageProbe:
    """With thorough, the devices themselves are opened, which needs root. Otherwise udev's word is taken."""

    def __init__(self, system: System, *, thorough: bool) -> None:
        self._system = system
        self._thorough = thorough

    def usage(self, drive: Drive) -> Usage:
        usage = Usage()
        if drive.pci.driver != "nvme":
            return usage
        if drive.state != "live":
            usage.uses.append(Use(drive.pci.address, "cannot be judged", f"its state is {drive.state!r}"))
        for device in drive.block_devices:
            self._judge_block_device(device, usage)
        character_devices = [drive.controller, *(name.replace("nvme", "ng") for name in drive.namespaces)]
        for device in character_devices + drive.block_devices:
            usage.uses += [Use(device, "is held open", user) for user in self.users_of({f"/dev/{device}"})]
        if self._thorough and not usage.uses:
            usage.uses += [use for device in drive.namespaces for use in self._claims(device)]
        return usage

    def users_of(self, files: Collection[str]) -> list[str]:
        return sorted({user for name, user in self._open_files if name in files})

    def _judge_block_device(self, device: str, usage: Usage) -> None:
        system = self._system
        number = system.value(f"{BLOCKS}/{device}/dev")
        properties = _pairs(system.value(f"/run/udev/data/b{number}"), prefix="E:")
        signatures = [properties.get("ID_FS_TYPE", "")]
        if not system.exists(f"{BLOCKS}/{device}/partition"):
            signatures.append(properties.get("ID_PART_TABLE_TYPE", ""))
        if self._thorough:
            properties |= _pairs(system.attempt("blkid", "-p", "-o", "udev", f"/dev/{device}").stdout)
            listing = system.attempt("wipefs", "--no-act", "--json", f"/dev/{device}")
            if listing.returncode:
                usage.uses.append(Use(device, "cannot be judged", listing.stderr.strip()))
            else:
                signatures = [
                    found["type"] for found in json.loads(listing.stdout or "{}").get("signatures", [])
                ]
        for signature in dict.fromkeys(filter(None, signatures)):
            usage.signatures.append(signature)
            if owner := "md" if signature.endswith("_raid_member") else _MEMBERSHIPS.get(signature):
                usage.uses.append(Use(device, "is swap" if owner == "swap" else f"belongs to {owner}"))
        # btrfs mounts carry a made-up device number, so the source's name counts too.
        places = {place for at, source, place in self._mounts if at == number or source == f"/dev/{device}"}
        if places:
            usage.uses.append(Use(device, "is mounted", ", ".join(sorted(places)[:3])))
        if holders := system.names(f"{BLOCKS}/{device}/holders"):
            usage.uses.append(Use(device, "is held by another block device", ", ".join(holders)))
        for source, kind in self._references:
            if self._names_device(source, device, properties) and Use(device, kind) not in usage.uses:
                usage.uses.append(Use(device, kind))

    def _names_device(self, source: str, device: str, properties: dict[str, str]) -> bool:
        source = _unescape(source, rb"\\([0-3][0-7]{2})", 8).partition("\0")[0]
        source = re.sub(r"""^(\w+=)'(.*)'$""", r"\1\2", source.replace('"', ""))
        source = re.sub(r"^/dev/disk/by-(uuid|label|partuuid|partlabel)/", r"\1=", source)
        tag, _, value = source.partition("=")
        if tag.upper() in _TAGS:
            known = properties.get(_TAGS[tag.upper()])
            return known is not None and _unescape(known).lower() == _unescape(value).lower()
        if re.fullmatch(r"[0-9]+:[0-9]+", source):  # resume= also takes a device number
            return source == self._system.value(f"{BLOCKS}/{device}/dev")
        path = f"/dev/disk/by-id/{value}" if tag.upper() == "ID" else source
        return path.startswith("/dev/") and self._system.resolve(path) == f"/dev/{device}"

    def _claims(self, device: str) -> Iterator[Use]:
        """The kernel's own verdict, which also covers mount namespaces that no process lives in."""
        try:
            os.close(os.open(self._system.path(f"/dev/{device}"), os.O_RDONLY | os.O_EXCL))
        except OSError as error:
            kind = "is claimed inside the kernel" if error.errno == errno.EBUSY else "cannot be judged"
            yield Use(device, kind, str(error.strerror))

    @cached_property
    def _processes(self) -> list[str]:
        return [name for name in self._system.names("/proc") if name.isdigit()]

    @cached_property
    def _mounts(self) -> set[tuple[str, str, str]]:
        """Device number, source and mount point, from every mount namespace in sight."""
        namespaces = {self._system.link(f"/proc/{pid}/ns/mnt"): pid for pid in reversed(self._processes)}
        mounts = set()
        for pid in {"self", *namespaces.values()}:
            for line in self._system.value(f"/proc/{pid}/mountinfo").splitlines():
                mount, _, filesystem = (part.split() for part in line.partition(" - "))
                if len(mount) > 4 and len(filesystem) > 1:
                    mounts.add((mount[2], filesystem[1], mount[4]))
        return mounts

    @cached_property
    def _open_files(self) -> list[tuple[str, str]]:
        system = self._system
        found = [
            (system.value(name), name.split("/")[-3]) for name in system.glob(f"{BLOCKS}/*/loop/backing_file")
        ]
        # A busy host has millions of descriptors, which a quick report cannot afford to read.
        for pid in self._processes if self._thorough else []:
            for descriptor in system.names(f"/proc/{pid}/fd"):
                target = system.link(f"/proc/{pid}/fd/{descriptor}")
                if target.startswith(("/dev/", "/sys/")):
                    found.append((target, f"{system.value(f'/proc/{pid}/comm')}, process {pid}"))
        return found

    @cached_property
    def _references(self) -> list[tuple[str, str]]:
        """Each way that a table or the command line names a device, and what that makes it."""
        found = [(row[0], "is swap") for row in self._table("/proc/swaps")]
        for row in self._table("/etc/fstab"):
            extra_devices = re.findall(r"(?:device|logdev|rtdev|journal_path)=([^,]+)", " ".join(row[3:4]))
            found += [(source, "is named in /etc/fstab") for source in [row[0], *extra_devices]]
        for row in self._table("/etc/crypttab"):
            # After the encrypted device come the key and the options, which can name devices of their own.
            sources = [part for column in row[1:] for part in re.split(r",|:|header=", column)]
            found += [(source, "is named in /etc/crypttab") for source in row[1:2] + sources]
        arguments = map(cmdline.parse, cmdline.split(self._system.value("/proc/cmdline")))
        return found + [
            (value, f"is named by {name}=") for name, value in arguments if name in ("root", "resume")
        ]

    def _table(self, name: str) -> list[list[str]]:
        # A label may hold any other kind of space.
        rows = (re.findall(r"[^ \t\r]+", line) for line in self._system.value(name).split("\n"))
        return [row for row in rows if row and not row[0].startswith("#")]


def _pairs(text: str, prefix: str = "") -> dict[str, str]:
    return dict(re.findall(rf"^{prefix}(\w+)=(.*)$", text, re.MULTILINE))


def _unescape(text: str, escape: bytes = rb"\\x([0-9a-f]{2})", base: int = 16) -> str:
    """An escape stands for a byte, and it takes several to make an accented letter."""
    return decode(re.sub(escape, lambda match: bytes([int(match[1], base)]), encode(text)))
