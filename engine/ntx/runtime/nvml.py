"""VRAM, power and heat, as the driver's management library counts them: what nvidia-smi shows."""

import functools
import os
from collections.abc import Callable
from typing import Any


@functools.cache
def _library() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def used_by_card() -> dict[str, int]:
    """Keyed as `pci_key` has it. Empty where NVML cannot tell."""
    if not (nvml := _library()):
        return {}
    try:
        return {key: nvml.nvmlDeviceGetMemoryInfo(card).used for key, card in _cards().items()}
    except nvml.NVMLError:
        return {}


def used_by_process(pid: int | None = None) -> int | None:
    """None where NVML does not know the process, as in many containers."""
    if not (nvml := _library()):
        return None
    try:
        processes = [
            each for card in _cards().values() for each in nvml.nvmlDeviceGetComputeRunningProcesses(card)
        ]
    except nvml.NVMLError:
        return None
    return sum(each.usedGpuMemory or 0 for each in processes if each.pid == (pid or os.getpid())) or None


def watts(address: str) -> float | None:
    """What the card at that PCI address draws. None where NVML cannot tell."""
    return _read(address, lambda nvml, card: nvml.nvmlDeviceGetPowerUsage(card) / 1000)


def joules(address: str) -> float | None:
    """Since the driver was loaded. Not every card counts them."""
    return _read(address, lambda nvml, card: nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000)


def celsius(address: str) -> float | None:
    def ask(nvml: Any, card: Any) -> float:
        try:
            return float(nvml.nvmlDeviceGetTemperatureV(card, nvml.NVML_TEMPERATURE_GPU))
        except (AttributeError, nvml.NVMLError):  # older drivers have only the call that CUDA 14 drops
            return float(nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU))

    return _read(address, ask)


def pcie_replays(address: str) -> float | None:
    """Packets that the link had to send again."""
    return _read(address, lambda nvml, card: nvml.nvmlDeviceGetPcieReplayCounter(card))


def pci_key(address: str) -> str:
    """CUDA and NVML write a PCI domain with different numbers of digits."""
    return address.lower()[-len("0000:00:00.0") :]


def _read(address: str, ask: Callable[[Any, Any], float]) -> float | None:
    if not (nvml := _library()):
        return None
    try:
        card = _cards().get(pci_key(address))
        return None if card is None else ask(nvml, card)
    except nvml.NVMLError:
        return None


def _cards() -> dict[str, Any]:
    nvml = _library()
    cards = (nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount()))
    return {pci_key(os.fsdecode(nvml.nvmlDeviceGetPciInfo(card).busId)): card for card in cards}
