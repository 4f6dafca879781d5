"""What a plan should reach: on this host, from probes, or on an imagined one."""

from collections.abc import Sequence
from dataclasses import dataclass

from ntx import _native
from ntx.errors import UsageError
from ntx.gguf.file import GgufFile
from ntx.measure.depth import made_for_depth
from ntx.plan.host import Contention, Rates
from ntx.plan.loans import at_depth
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Plan
from ntx.plan.planner import Workload
from ntx.plan.prefill import prefill_tok_s
from ntx.plan.sharing import SHARED_ROW_COUNTS, Sharing, sharing_for
from ntx.plan.speed import Estimate, predict, roofline
from ntx.plan.what_if import Machine
from ntx.runtime.devices import open_device
from ntx.runtime.planning import open_draft, plan_with_options
from ntx.runtime.rates import Probes
from ntx.runtime.setup import Setup
from ntx.sizes import MIB

USUAL_DEPTH = 512
_DESKTOP_THREADS = 8
_PROGRAM_BYTES = 200 * MIB


@dataclass(frozen=True)
class Forecast:
    rates: Rates
    sharing: Sharing
    predicted: Estimate
    roofline: Estimate
    depth: int = 0  # the tokens of the prompt that decoding follows
    prefill_tok_s: float = 0.0  # of that prompt


def forecast(setup: Setup, probe_seconds: float, depth: int | None = None) -> Forecast:
    return forecasts(setup, probe_seconds, [depth])[0]


def forecasts(setup: Setup, probe_seconds: float | Probes, depths: Sequence[int | None]) -> list[Forecast]:
    """One for each depth, from the same probes."""
    plan = setup.plan
    checked = [_depth_within(plan, depth) for depth in depths]
    probes = probe_seconds if isinstance(probe_seconds, Probes) else Probes(probe_seconds)
    rates = probes.rates(setup)
    sharing = sharing_for(plan, setup.options.cpu_share, lambda: probes.contention(setup, SHARED_ROW_COUNTS))
    uses_cpu = sharing.share(1) or sharing.spilled_kv or not plan.host.gpu
    single = sharing.rates.get(1) or (probes.contention(setup, [1])[1] if uses_cpu else None)
    products = probes.products(setup)
    return [_expected(plan, rates, sharing, single, products, depth) for depth in checked]


def imagine(
    gguf: GgufFile, options: RuntimeOptions, machine: Machine, depth: int | None = None
) -> tuple[Plan, Forecast]:
    """A projection: nothing is measured."""
    threads = options.threads or _DESKTOP_THREADS
    host = machine.profile(threads, _PROGRAM_BYTES)
    device = _native.imagine_card() if host.gpu else open_device("cpu", 1).native
    draft = open_draft(gguf, options)
    plan = made_for_depth(
        lambda tried: plan_with_options(gguf, draft, tried, device, host, Workload(sequences=1)).plan,
        lambda made: made,
        options,
        depth,
    )
    return plan, project(plan, options, machine, depth)


def project(plan: Plan, options: RuntimeOptions, machine: Machine, depth: int | None) -> Forecast:
    threads = plan.host.threads
    single = machine.contention(threads)
    sharing = sharing_for(plan, options.cpu_share, lambda: {1: single})
    helps = not (plan.experts and plan.host.gpu) or sharing.rates
    depth, products = _depth_within(plan, depth), machine.products(threads)
    return _expected(plan, machine.rates, sharing, single if helps else None, products, depth)


def _expected(
    plan: Plan, rates: Rates, sharing: Sharing, single: Contention | None, products: float, depth: int
) -> Forecast:
    lent = at_depth(plan, depth).fixed_bytes["B"] - plan.fixed_bytes["B"]
    decoding = predict(plan, rates, single, sharing.share(1, lent), depth)
    prefill = prefill_tok_s(plan, rates, products, depth, sharing.rates)
    return Forecast(rates, sharing, decoding, roofline(plan, rates, depth=depth), depth, prefill)


def _depth_within(plan: Plan, depth: int | None) -> int:
    context = plan.limits.context
    if depth and depth > context:
        raise UsageError(f"--depth {depth} does not fit in a context of {context} tokens. Raise --ctx.")
    return depth or min(USUAL_DEPTH, context)
