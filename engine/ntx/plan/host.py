"""What the planner knows of the host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuMemory:
    free: int
    held: int  # by this process already: its CUDA context, and any other model
    desktop_claim: int = 0  # what a desktop on this card may yet take, beyond what others hold now


@dataclass(frozen=True)
class HostProfile:
    device_name: str
    gpu: GpuMemory | None  # None on the CPU back end
    threads: int
    ram_free: int  # what can be had without swapping, within any cgroup limit
    ram_held: int
    hugepages_free: int = 0  # bytes; reserved, so not part of ram_free
    memlock: int | None = None  # None: no limit
    has_swap: bool = False
    drive_writes_vram: bool = False
    cards: int = 1  # each may be given a model of its own, out of the same RAM
    pinnable_ram: int | None = None  # about the most that the GPU's driver will pin; None: all


@dataclass(frozen=True)
class Rates:
    """Bytes per second. A path that a plan does not use may be left unmeasured."""

    compute: float  # weights read by the compute unit from its own memory
    link: float | None = None
    drive: float | None = None
    ram: float | None = None  # the CPU reading RAM and the link copying it, at once and added up
    kernels: float | None = None  # a GPU multiplying this model's formats by one row


@dataclass(frozen=True)
class Contention:
    """Bytes of weights per second, while the CPU's kernels and the link both draw on RAM."""

    cpu: float
    link: float
