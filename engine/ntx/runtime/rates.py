"""Measures the paths that a plan uses. The probes borrow the model's memory, so they run before it loads."""

import os
from collections.abc import Sequence

from ntx import _native
from ntx.blocks.weights import EVERY_PASS, Use
from ntx.gguf.tensor import TensorInfo
from ntx.plan.host import Contention, Rates
from ntx.plan.loans import with_most_on_drive
from ntx.plan.placement import as_used, total_bytes
from ntx.plan.plan import Plan
from ntx.runtime.setup import Setup
from ntx.sizes import GIB, MIB

# Requests in flight and their size. Drives differ in which suits them, and the best counts.
DRIVE_PATTERNS = ((64, MIB), (8, 8 * MIB))
_KERNEL_SECONDS = 0.12
_PRODUCT_ROWS = {"cuda": 16384, "cpu": 1024}  # enough to keep the unit busy
_PRODUCT_TOKENS = 2048
# A format is timed on a matrix that outgrows a GPU's cache, if the model has enough of it.
_FORMAT_WIDTH, _FORMAT_BYTES, _LEAST_FORMAT_BYTES = 4096, 256 * MIB, 64 * MIB
_FORMAT_SECONDS = 0.02


class Probes:
    """Measures a thing once, however many plans ask for it. They must share one drive."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._rates: dict[str, dict[str, float]] = {}  # by device, since a shape may leave a GPU unused
        self._contention: dict[object, dict[int, Contention]] = {}
        self._products: dict[object, float] = {}
        self._formats: dict[int, float] = {}

    def rates(self, setup: Setup) -> Rates:
        """Those of the paths that this plan uses."""
        used, known = _paths_used(setup.plan), self._rates.setdefault(setup.plan.device, {})
        if not known.keys() >= set(used):
            measured = vars(measure_rates(setup, self._seconds))
            known |= {path: measured[path] for path in used if path not in known}
        kernels = self._kernel_rate(setup) if setup.plan.host.gpu else None
        return Rates(**{path: known[path] for path in used}, kernels=kernels)

    def _kernel_rate(self, setup: Setup) -> float | None:
        """Over the formats that a token reads, by their bytes."""
        network, read, seconds = setup.plan.network, 0.0, 0.0
        routed = network.active_experts / network.experts if network.experts else 0
        for uses, share in ((EVERY_PASS, 1), ((Use.ROUTED,), routed)):
            for type_id, matrices in _common_formats(as_used(network, *uses)).items():
                if type_id not in self._formats:
                    self._formats[type_id] = measure_format(setup, matrices[0])
                read += share * total_bytes(matrices)
                seconds += share * total_bytes(matrices) / self._formats[type_id]
        return read / seconds if seconds else None

    def contention(self, setup: Setup, row_counts: Sequence[int]) -> dict[int, Contention]:
        plan = setup.plan
        key = (plan.device, _commonest_matrix(plan).type_id, plan.limits.helper_threads, *row_counts)
        if key not in self._contention:
            self._contention[key] = measure_contention(setup, row_counts)
        return self._contention[key]

    def products(self, setup: Setup) -> float:
        plan = setup.plan
        key = (plan.device, _largest_matrix(plan).type_id, _product_tokens(plan))
        if key not in self._products:
            self._products[key] = measure_products(setup)
        return self._products[key]


def measure_rates(setup: Setup, seconds: float) -> Rates:
    """Each path takes about `seconds`."""
    plan, device = setup.plan, setup.device.native
    used = _paths_used(plan)
    ram = _ram_to_borrow(plan)
    link = drive = together = None
    if plan.host.gpu:
        vram = _vram_to_borrow(plan)
        compute = _native.device_memory_rate(device, min(GIB, vram), min(seconds, 0.2))
        if "link" in used:
            link = _native.link_rate(device, min(256 * MIB, ram, vram), seconds)
        if "ram" in used:
            together = measure_ram(setup, seconds)
    else:
        compute, _ = _native.ram_rates(None, plan.host.threads, ram, seconds)
    if "drive" in used:
        drive = measure_drive(setup, 2 * seconds)  # its rate wavers the most
    return Rates(compute, link, drive, together)


def measure_ram(setup: Setup, seconds: float) -> float:
    """What the CPU's threads and the link read together."""
    plan = setup.plan
    size = min(_ram_to_borrow(plan), _vram_to_borrow(plan))
    return sum(_native.ram_rates(setup.device.native, plan.limits.helper_threads, size, seconds))


def _paths_used(plan: Plan) -> list[str]:
    tiers, gpu = with_most_on_drive(plan).pass_bytes, plan.host.gpu
    uses = {
        "compute": True,
        "link": gpu and tiers["B"] + tiers["C"] + plan.spilled_bytes,
        "drive": tiers["C"],
        "ram": gpu and plan.limits.helper_threads,
    }
    return [path for path, used in uses.items() if used]


def measure_drive(setup: Setup, seconds: float) -> float:
    if setup.source.probe:
        return setup.source.probe(seconds)
    path = os.fsencode(max(setup.plan.network.paths, key=lambda part: part.stat().st_size))
    ram = _ram_to_borrow(setup.plan)
    patterns = [(max(1, min(depth, ram // size)), size) for depth, size in DRIVE_PATTERNS]
    # Timed afresh: the better of two trials flatters a drive that wavers, and so does a burst after a rest.
    _, depth, size = max(
        (_native.drive_rate(path, depth, size, seconds / 2), depth, size) for depth, size in patterns
    )
    return _native.drive_rate(path, depth, size, seconds)


def measure_contention(setup: Setup, row_counts: Sequence[int]) -> dict[int, Contention]:
    """The CPU's kernels on this model's commonest format, with the link busy too if there is a GPU."""
    plan = setup.plan
    gate = _commonest_matrix(plan)
    device, buffer = None, _ram_to_borrow(plan)
    if plan.host.gpu:
        device, buffer = setup.device.native, min(buffer, 4 * _vram_to_borrow(plan))
    rates = _native.kernel_rates(
        device,
        plan.limits.helper_threads or plan.host.threads,
        gate.type_id,
        gate.width,
        row_counts,
        buffer,
        _KERNEL_SECONDS,
    )
    return {rows: Contention(*pair) for rows, pair in zip(row_counts, rates, strict=True)}


def measure_products(setup: Setup) -> float:
    """Weights times values a second, on the largest matrix of a layer, in a chunk of a prompt."""
    plan = setup.plan
    matrix = _largest_matrix(plan)
    outputs, rows = min(matrix.rows, _PRODUCT_ROWS[plan.device]), _product_tokens(plan)
    device = setup.device.native
    return _native.product_rate(device, matrix.type_id, matrix.width, outputs, rows, _KERNEL_SECONDS)


def measure_format(setup: Setup, matrix: TensorInfo) -> float:
    """Bytes a second in this matrix's format, times one row on a GPU."""
    plan = setup.plan
    assert plan.host.gpu
    weight_bytes = matrix.nbytes / (matrix.width * matrix.rows)
    room = min(_FORMAT_BYTES, max(MIB, (plan.vram_bytes - plan.host.gpu.held) // 2))
    outputs = int(room / weight_bytes / _FORMAT_WIDTH)
    device = setup.device.native
    return weight_bytes * _native.product_rate(
        device, matrix.type_id, _FORMAT_WIDTH, outputs, 1, _FORMAT_SECONDS
    )


def _common_formats(matrices: Sequence[TensorInfo]) -> dict[int, list[TensorInfo]]:
    by_type: dict[int, list[TensorInfo]] = {}
    for matrix in matrices:
        by_type.setdefault(matrix.type_id, []).append(matrix)
    return {key: each for key, each in by_type.items() if total_bytes(each) >= _LEAST_FORMAT_BYTES}


def _product_tokens(plan: Plan) -> int:
    return min(_PRODUCT_TOKENS, plan.limits.max_rows)


def _commonest_matrix(plan: Plan) -> TensorInfo:
    layers = list((plan.network.by_layer(Use.ROUTED) or plan.network.by_layer(Use.FEED_FORWARD)).values())
    return layers[len(layers) // 2][0]


def _largest_matrix(plan: Plan) -> TensorInfo:
    return max(plan.network.tensors(Use.MIXER, Use.FEED_FORWARD), key=lambda at: at.width * at.rows)


def _ram_to_borrow(plan: Plan) -> int:
    # More than any CPU's cache, with a quarter again for the link's buffer.
    return max(MIB, min(GIB, (plan.ram_bytes - plan.host.ram_held) * 3 // 4))


def _vram_to_borrow(plan: Plan) -> int:
    assert plan.host.gpu
    return max(MIB, plan.vram_bytes - plan.host.gpu.held)
