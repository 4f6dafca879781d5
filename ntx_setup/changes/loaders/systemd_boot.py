"""systemd-boot: /etc/kernel/cmdline for future kernels, and the `options` of the entries that exist."""

import re
from functools import partial

from ntx_setup import cmdline
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.loaders.base import LineLoader
from ntx_setup.errors import SetupError
from ntx_setup.probe.platform import running_kernel
from ntx_setup.system import System

_CMDLINE = "/etc/kernel/cmdline"
_LOADER_INFO = "/sys/firmware/efi/efivars/LoaderInfo-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
_PARTITIONS = ("/efi", "/boot/efi", "/boot")
_OPTIONS = re.compile(r"^[ \t]*options[ \t]+([^\r\n]*)", re.MULTILINE)
_SETTING = re.compile(r"^(?!\ufeff?[ \t]*#)\ufeff?([^\r\n]*)", re.MULTILINE)


def entry_files(system: System, pattern: str = "*") -> list[str]:
    return [name for top in _PARTITIONS for name in system.glob(f"{top}/loader/entries/{pattern}.conf")]


def entry_options(system: System, name: str) -> str:
    return " ".join(_OPTIONS.findall(system.value(name)))


class SystemdBoot(LineLoader):
    name = "systemd-boot"
    console_steps = "hold Space for the boot menu, press e, edit the line, and press Enter"

    def is_in_use(self) -> bool:
        booted_by = self.system.peek(_LOADER_INFO)[4:].decode("utf-16-le", "replace")
        return booted_by.startswith("systemd-boot")

    def read_lines(self) -> dict[str, str]:
        """A command line may be spread over several lines of a file, which stay apart."""
        entries = self._our_entries()
        if not entries and not self._images("*"):
            raise SetupError(
                f"systemd-boot has no entry for this system under {', '.join(_PARTITIONS)}. "
                "Mount the EFI partition, and run this again."
            )
        texts = {name: self.system.read(name) or "" for name in [_CMDLINE, *entries]}
        lines = {name: "\n".join(_pattern(name).findall(text)) for name, text in texts.items()}
        return {name: line for name, line in lines.items() if line.strip()}

    def write_lines(self, changes: Changes, current: dict[str, str], lines: dict[str, str]) -> None:
        if not self._our_entries():  # a unified kernel image holds its command line inside it
            kernel = running_kernel(self.system)
            images = [f"/boot/vmlinuz-{kernel}", f"/usr/lib/modules/{kernel}/vmlinuz"]
            changes.owe(
                ("kernel-install", "add", kernel, next(filter(self.system.exists, images), images[0]))
            )
        for name, line in lines.items():
            if line != current[name]:
                text = _with_line(self.system.read(name) or "", _pattern(name), line)
                changes.act(f"write {name}", partial(self.system.write, name, text))

    def generated_arguments(self) -> str:
        if entries := self._our_entries():
            return entry_options(self.system, entries[-1])
        images = self._images(f"*{running_kernel(self.system)}*")
        return _embedded_command_line(self.system.peek(images[0])) if images else ""

    def _images(self, pattern: str) -> list[str]:
        return [name for top in _PARTITIONS for name in self.system.glob(f"{top}/EFI/Linux/{pattern}.efi")]

    def _our_entries(self) -> list[str]:
        """Another system on the same machine has entries here too; ours name the root that we run on."""
        root = [
            word for word in cmdline.split(self.system.value("/proc/cmdline")) if word.startswith("root=")
        ]
        machine = self.system.value("/etc/machine-id")
        return [
            name
            for name in entry_files(self.system)
            if (machine and machine in name + self.system.value(name))
            or (root and root[-1] in cmdline.split(entry_options(self.system, name)))
        ]


def _pattern(name: str) -> re.Pattern[str]:
    return _SETTING if name == _CMDLINE else _OPTIONS


def _with_line(text: str, pattern: re.Pattern[str], line: str) -> str:
    """Deal the pieces of line back to the places they came from."""
    places = list(pattern.finditer(text))
    pieces = line.split("\n")
    pieces[len(places) - 1 :] = [" ".join(pieces[len(places) - 1 :])]
    pieces += [""] * (len(places) - len(pieces))
    for place, piece in reversed(list(zip(places, pieces, strict=True))):
        text = text[: place.start(1)] + piece + text[place.end(1) :]
    return text


def _embedded_command_line(image: bytes) -> str:
    """The .cmdline section of a PE file, found through its 40-byte section header."""
    header = image.find(b".cmdline", 0, 4096)
    if header < 0:
        return ""
    size, offset = (int.from_bytes(image[header + at : header + at + 4], "little") for at in (8, 20))
    return image[offset : offset + size].rstrip(b"\0").decode(errors="replace")
