"""Which NVIDIA driver a card needs, and where each distribution has one."""

from ntx_setup.probe.pci import PciDevice
from ntx_setup.probe.platform import Platform

OLDEST_BLACKWELL_DRIVER = 570
_NVIDIAS_REPOSITORY = "add NVIDIA's CUDA repository (https://developer.nvidia.com/cuda-downloads)"
DEBIAN_IS_TOO_OLD = (
    "Debian's own driver (550 in Debian 13) cannot drive the RTX 50 series, nor run CUDA 13: for those, "
    f"{_NVIDIAS_REPOSITORY} and run `apt install nvidia-open`"
)


def is_blackwell(gpu: PciDevice) -> bool:
    """Or later. Only the open flavour drives these."""
    return gpu.product >= 0x2900


def is_before_ampere(gpu: PciDevice) -> bool:
    return gpu.product < 0x2000 or 0x2100 <= gpu.product < 0x2200  # the GTX 16 series came after the A100


def how_to_install(platform: Platform) -> str:
    """A driver of the open flavour that drives every card and runs CUDA 13. Completes "Install ...: "."""
    if platform.distribution == "ubuntu":
        return "`apt install nvidia-driver-580-open`, or a later one that `ubuntu-drivers list` shows"
    if platform.distribution == "debian":
        return f"{_NVIDIAS_REPOSITORY} and run `apt install nvidia-open`, as Debian's own is too old"
    if platform.family == "redhat":
        return f"{_NVIDIAS_REPOSITORY} and run `dnf install nvidia-open`"
    if platform.distribution == "arch":
        return "`pacman -S nvidia-open-dkms`"
    return "your distribution's package of NVIDIA's open kernel modules, 580 or later"
