"""Plans a model together with what its options add or leave out: a draft model, layers, bits."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ntx import _native
from ntx.blocks.network import Network
from ntx.blocks.weights import EVERY_PASS, Use
from ntx.errors import BudgetError, UsageError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.gguf.tensor import TensorInfo
from ntx.lossy.calibration import CalibrationFile, Loss
from ntx.lossy.prices import price_line
from ntx.lossy.requant import find_copy, layer_weights, requantised, shrinks
from ntx.lossy.skipping import layers_above, skipping_layers
from ntx.plan.drafting import DRAFT_CHUNK_ROWS, nodes_per_step, self_draft_layers, tree_size_for
from ntx.plan.host import HostProfile
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import Groups, total_bytes
from ntx.plan.plan import Plan
from ntx.plan.planner import SHORT_CONTEXT, Workload, plan_network
from ntx.runtime.draft_model import check_vocabularies
from ntx.runtime.layout import footprint
from ntx.runtime.usage_file import UsageFile
from ntx.sizes import format_size


@dataclass(frozen=True)
class Arrangement:
    plan: Plan
    draft_plan: Plan | None = None
    draft_layers: tuple[int, ...] = ()  # of `plan.network`, for self-drafting
    tree_size: int = 1
    loss: Loss = Loss()  # noqa: RUF009 (frozen)
    price: str = ""  # of the loss, in words
    usage_file: UsageFile | None = None

    @property
    def lacks_copy(self) -> bool:
        """Whether the plan counts on requantised matrices that have not been written yet."""
        network = self.plan.network
        return any(weight.tensor.file >= len(network.paths) for weight in network.weights)


def open_draft(gguf: GgufFile, options: RuntimeOptions) -> GgufFile | None:
    if not options.draft:
        return None
    from ntx.store.models import open_model

    draft = open_model(options.draft)
    check_vocabularies(gguf, draft)
    return draft


def plan_with_options(
    gguf: GgufFile,
    draft: GgufFile | None,
    options: RuntimeOptions,
    device: _native.Device,
    host: HostProfile,
    workload: Workload,
) -> Arrangement:
    """It writes no file."""
    network = read_network(gguf)
    if network.pooling:
        if options.draft or options.self_spec or options.lossy:
            raise UsageError(f"{network.name} writes no text. Leave out the drafting and lossy options.")
        options, workload = replace(options, lookup=False), Workload()
    if network.draft_head and not (options.no_mtp or options.draft or options.self_spec):
        with contextlib.suppress(BudgetError):
            made = _arrange(network, gguf, draft, options, device, host, workload)
            if all(
                map(made.plan.is_resident, [made.plan.network.output, *_drafting_matrices(made.plan.network)])
            ):
                return made
    return _arrange(replace(network, draft_head=None), gguf, draft, options, device, host, workload)


def _drafting_matrices(network: Network) -> list[TensorInfo]:
    return network.by_layer(*EVERY_PASS).get(len(network.layers), [])


def _arrange(
    network: Network,
    gguf: GgufFile,
    draft: GgufFile | None,
    options: RuntimeOptions,
    device: _native.Device,
    host: HostProfile,
    workload: Workload,
) -> Arrangement:
    loss, importance = Loss(), []
    if network.recurrent_bytes and options.self_spec:
        raise UsageError(
            f"--self-spec cannot skip the recurrent layers of {network.name}. "
            "Use its MTP head, --draft or --lookup."
        )
    if options.self_spec and not network.layers_stand_alone:
        raise UsageError(
            f"--self-spec cannot skip layers of {network.name}, which take inputs or keys from elsewhere. "
            "Use --draft or --lookup."
        )
    if network.experts and options.self_spec:
        raise UsageError(
            f"--self-spec works on whole layers, and {network.name} is a mixture of experts. "
            "Use --draft or --lookup."
        )
    calibration = CalibrationFile(gguf, options.calibration) if options.lossy or options.self_spec else None
    if calibration and (options.self_spec or options.skip_threshold is not None):
        wanted_by = "--self-spec" if options.self_spec else "--skip-threshold"
        similarities = calibration.similarities(len(network.layers), wanted_by)
        loss = Loss(layers_above(similarities, options.skip_threshold or 1))
        network = skipping_layers(network, loss.skipped_layers)
        kept = [each for index, each in enumerate(similarities) if index not in loss.skipped_layers]
        importance = sorted(range(len(kept)), key=kept.__getitem__) if options.self_spec else []

    size = tree_size_for(network, options, bool(host.gpu))
    draft_plan = _plan_draft(read_network(draft), network, options, device, host, size) if draft else None
    workload = replace(
        workload, logit_rows=max(workload.logit_rows, size), draft=draft_plan, guesses=size - 1
    )

    def planned(network: Network, keep_whole: Groups) -> Plan:
        measure = functools.partial(footprint, device, network)
        return plan_network(network, host, options, measure, replace(workload, keep_whole=keep_whole))

    drafting = _drafting_matrices(network)
    keep_whole = [*([drafting] if drafting else []), *_to_keep_whole(network, importance, options)]
    plan = planned(network, keep_whole)
    if options.requant:
        matrices = layer_weights(network)
        streamed = {at for at in matrices if _moves(plan, at) and shrinks(at, options.requant)}
        if streamed:
            share = sum(at.width * at.rows for at in streamed) / sum(at.width * at.rows for at in matrices)
            loss = replace(loss, requant=options.requant, requantised_share=round(share, 4))
            network = requantised(network, find_copy(gguf, options.requant), options.requant, streamed)
            plan = planned(network, [group for group in keep_whole if streamed.isdisjoint(group)])

    draft_layers, layers = self_draft_layers(plan, importance), network.by_layer(*EVERY_PASS)
    never_lent = frozenset([*drafting, *(matrix for index in draft_layers for matrix in layers[index])])
    plan = replace(plan, never_lent=never_lent)
    if options.self_spec and not draft_layers:
        raise BudgetError(
            f"--self-spec needs the head and a layer of {network.name} to stay in {_home(host, options)}, "
            f"{format_size(total_bytes([network.output, *layers[0]]))} beside all else. "
            "Raise the budget, or use --lookup."
        )
    price = price_line(loss, calibration.load().prices) if calibration and options.lossy else ""
    usage_file = None
    if plan.experts and not loss and not gguf.is_imagined:  # skipping changes the routing
        usage_file = UsageFile(gguf, len(network.by_layer(Use.ROUTED)) * network.experts)
        plan = replace(plan, experts=replace(plan.experts, usage=usage_file.load()))
    size = min(size, plan.limits.max_logit_rows)
    return Arrangement(plan, draft_plan, draft_layers, size, loss, price, usage_file)


def _moves(plan: Plan, matrix: TensorInfo) -> bool:
    """Where some experts are paged, any may be."""
    if matrix in plan.placement or not plan.experts:
        return not plan.is_resident(matrix)
    tiers = plan.experts.tier_bytes
    return tiers["C"] > 0 or (tiers["B"] > 0 and plan.has_tier_a)


def _to_keep_whole(network: Network, importance: Sequence[int], options: RuntimeOptions) -> Groups:
    """A layer can only draft if none of it is streamed, and a matrix has only one format."""
    if options.self_spec:
        layers = network.by_layer(*EVERY_PASS)
        return [layers[index] for index in importance]
    return [[matrix] for matrix in network.tensors(Use.MIXER, Use.FEED_FORWARD)] if options.requant else []


def _plan_draft(
    network: Network,
    target: Network,
    options: RuntimeOptions,
    device: _native.Device,
    host: HostProfile,
    size: int,
) -> Plan:
    network.require_logits()
    network = replace(network, draft_head=None)
    if network.guesses_in_chains:
        raise UsageError(
            f"{network.name} cannot grow trees, so it is no draft model. Choose another for --draft."
        )
    context = min(options.ctx or min(target.trained_context, SHORT_CONTEXT), network.trained_context)
    # On the CPU it is computed where it lies in RAM, and leaves the arena to the model.
    own = replace(
        options, ctx=context, vram=options.vram if host.gpu else 0, cpu_share=0, kv_type="f16", exact=False
    )
    try:
        workload = Workload(
            nodes_per_step(size), longest_chunk=DRAFT_CHUNK_ROWS, may_stream=False, guesses=size - 1
        )
        return plan_network(network, host, own, functools.partial(footprint, device, network), workload)
    except BudgetError:
        home = _home(host, own)
        raise BudgetError(
            f"The draft model {network.name} has to stay in {home}, and does not fit there with a context of "
            f"{context}. Choose a smaller one, lower --ctx, or raise --{home.lower()}."
        ) from None


def _home(host: HostProfile, options: RuntimeOptions) -> str:
    return "VRAM" if host.gpu or options.vram else "RAM"
