"""Gives a fake host another boot loader. grubby and kernelstub are models of how they treat arguments."""

import json

from ntx_setup.changes.loaders.systemd_boot import _LOADER_INFO
from ntx_setup.system import encode

ENTRY = "/boot/efi/loader/entries/linux.conf"
KERNELSTUB_ENTRY = "/boot/efi/loader/entries/Pop_OS-current.conf"


def words(line):
    """As the kernel splits its command line, and by other means than ntx_setup."""
    found, in_quotes = [""], False
    for character in line:
        if character in " \t\r\n" and not in_quotes:
            found.append("")
        else:
            found[-1] += character
            in_quotes ^= character == '"'
    return [word for word in found if word]


def use_systemd_boot(host):
    host.put({_LOADER_INFO: b"\6\0\0\0" + "systemd-boot 257".encode("utf-16-le")})


def use_kernelstub(host, line):
    def kernelstub(option):
        options = words(option.removeprefix("--options="))
        host.put({"/etc/kernelstub/configuration": json.dumps({"user": {"kernel_options": options}})})
        host.put({KERNELSTUB_ENTRY: encode(f"options {' '.join(options)}\n")})

    host.put({"/usr/bin/kernelstub": ""})
    host.tools["kernelstub"] = kernelstub
    kernelstub(line)


def use_grubby(host, lines):
    """The first kernel is the default. Returns the words of each, which grubby then changes."""
    entries = {kernel: words(line) for kernel, line in lines.items()}

    def grubby(*flags):
        options = dict(flag.split("=", 1) for flag in flags)
        target = options.get("--info") or options["--update-kernel"]
        kernels = {"ALL": list(entries), "DEFAULT": list(entries)[:1]}.get(target, [target])
        added = words(options.get("--args", ""))
        names = {word.partition("=")[0] for word in added + words(options.get("--remove-args", ""))}
        for kernel in kernels:
            kept = [word for word in entries[kernel] if word.partition("=")[0] not in names]
            entries[kernel] = kept + added
        return "".join(
            f'index=0\nkernel="{kernel}"\nargs="{" ".join(entries[kernel])}"\n' for kernel in kernels
        )

    host.put({"/etc/os-release": 'ID="rocky"\nID_LIKE="rhel centos fedora"\n', "/usr/sbin/grubby": ""})
    host.tools["grubby"] = grubby
    return entries
