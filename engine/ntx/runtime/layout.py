"""A model and its plan, in the native engine's terms."""

from dataclasses import replace

from ntx import _native
from ntx.blocks.network import Network
from ntx.blocks.operations import ABSENT, KvShape
from ntx.blocks.weights import Use
from ntx.gguf.file import GgufFile
from ntx.gguf.tensor import TensorInfo
from ntx.plan.experts import ExpertPlan
from ntx.plan.loans import loans_of
from ntx.plan.placement import Split
from ntx.plan.plan import Footprint, Limits, Loan, Plan
from ntx.plan.sharing import Sharing
from ntx.plan.windows import OWN_REACH, running_pages, window_pages
from ntx.runtime.passes import PAGE_SIZE
from ntx.sizes import round_up


def kv_pages(limits: Limits) -> int:
    return round_up(limits.context + limits.extra_tokens, PAGE_SIZE) // PAGE_SIZE


def idle_pages(limits: Limits) -> int:
    return limits.idle_tokens // PAGE_SIZE


def window_frames(state: KvShape, limits: Limits) -> int:
    """The frames of the group's own arena. 0 if it has a part of every page instead."""
    if not state.window or not limits.sequences:
        return 0
    frames = window_pages(state.window, limits.sequences, limits.max_rows, kv_pages(limits))
    return frames if frames < kv_pages(limits) else 0


def _spilled_frames(network: Network, limits: Limits) -> tuple[int, int]:
    """Of the first arena: how many lie in RAM, and how many of those a pass may need."""
    state = next((each for each in network.program.groups if window_frames(each, limits)), None)
    if not state or not limits.sequences or not limits.spills_window:
        return 0, 0
    own = running_pages(state.window, 1, min(OWN_REACH, limits.max_rows))
    needed = running_pages(state.window, limits.sequences, limits.max_rows)
    return window_frames(state, limits) - own, needed - own


def footprint(device: _native.Device, network: Network, limits: Limits) -> Footprint:
    # The embedding's tier is not known yet, and it needs the most buffers in tier C.
    embedding = _matrix(network.embedding, Split(0, 0, network.embedding.rows))
    native = _native.Network(network.program)
    table_row_bytes = max((table.row_bytes for table in network.tensors(Use.TABLE)), default=0)
    *own, borrowed, window_spilled, frame_bytes = _native.footprint(
        device, native, _limits(network, limits), embedding, table_row_bytes
    )
    whole = replace(
        Footprint(*own),
        borrowed=borrowed,
        window_spilled=window_spilled,
        window_borrowed=_spilled_frames(network, limits)[1] * frame_bytes,
    )
    if limits.drops_for_context:
        return replace(whole, kv_spilled=0, kv_unplaced=whole.kv_spilled)
    if not limits.idle_tokens:
        return whole
    spilled = footprint(device, network, replace(limits, idle_tokens=0)).kv_spilled
    return replace(whole, kv_spilled=spilled, kv_idle=whole.kv_spilled - spilled)


def model_layout(gguf: GgufFile, plan: Plan, sharing: Sharing | None = None) -> _native.ModelLayout:
    program = plan.network.program
    layout = _native.ModelLayout()
    layout.network = _native.Network(program)
    layout.limits = _limits(plan.network, plan.limits)
    layout.stream.slot_bytes = plan.rings.slot_bytes
    layout.stream.copy_slots = plan.rings.copy_slots
    layout.stream.read_slots = plan.rings.read_slots
    if plan.experts:
        _set_experts(layout.experts, plan.experts, sharing or Sharing({}))
    matrices = [_matrix(at, plan.placement.get(at, Split(0, 0, at.rows))) for at in program.matrices]
    for tensor, matrix in zip(program.matrices, matrices, strict=True):
        matrix.interleaving = tensor.interleaving
        if scale := gguf.tensors.get(tensor.scale_name):
            matrix.scales = gguf.read_floats(scale).tolist()
    layout.matrices = matrices
    for vector in program.vectors:
        layout.add_vector(gguf.read_floats(vector.tensor) / vector.divisor)
    numbers = {matrix: number for number, matrix in enumerate(program.matrices)}

    def loan(at: Loan) -> _native.Loan:
        return (
            _native.Loan(numbers[at.matrix], ABSENT, 0)
            if at.matrix
            else _native.Loan(ABSENT, at.pool, at.slots)
        )

    by_borrower = loans_of(plan), plan.chunk_loans, plan.state_loans, plan.window_loans
    layout.loans = [[*map(loan, each)] for each in by_borrower]
    layout.drops_chunk_loans = plan.drops_chunk_loans
    return layout


def _limits(network: Network, limits: Limits) -> _native.Limits:
    native = _native.Limits()
    for name in (
        "context",
        "kv_quantized",
        "max_rows",
        "max_logit_rows",
        "own_rows",
        "slice_rows",
        "helper_threads",
        "shared_rows",
        "exact",
        "drops_for_context",
    ):
        setattr(native, name, getattr(limits, name))
    native.device_states, native.host_states, native.guesses = (
        limits.device_states,
        limits.host_states,
        limits.guesses,
    )
    native.kv_pages = kv_pages(limits) + idle_pages(limits)
    native.spilled_pages = limits.spilled_tokens // PAGE_SIZE + idle_pages(limits)
    native.staged_pages = round_up(limits.staged_tokens, PAGE_SIZE) // PAGE_SIZE
    native.window_frames = [window_frames(state, limits) for state in network.program.groups]
    native.spilled_frames = _spilled_frames(network, limits)[0]
    return native


def _set_experts(options: _native.ExpertOptions, plan: ExpertPlan, sharing: Sharing) -> None:
    options.pools = [_native.ExpertPool(pool.layers, pool.slots_a, pool.slots_b) for pool in plan.pools]
    options.transit_bytes = plan.transit_bytes
    options.landing_bytes = plan.landing_bytes
    options.predicted, options.predicted_layers = plan.predicted, plan.predicted_layers
    options.guessed_bytes = plan.guessed_bytes
    options.rates = [_native.SharedRates(rows, at.cpu, at.link) for rows, at in sorted(sharing.rates.items())]
    if plan.usage:
        options.usage_rows, options.usage = plan.usage


def _matrix(tensor: TensorInfo, split: Split) -> _native.MatrixLayout:
    return _native.MatrixLayout(
        tensor.type_id, tensor.width, tensor.rows, tensor.file, tensor.offset, split.a, split.b
    )
