"""A plan in words and as JSON."""

import dataclasses
from collections.abc import Iterator, Mapping

from ntx.figures import format_figure
from ntx.plan.host import Rates
from ntx.plan.loans import borrowed_by, borrowed_by_window, when_full
from ntx.plan.plan import Plan
from ntx.plan.sharing import Sharing
from ntx.plan.speed import Estimate, advice
from ntx.sizes import format_size

PATH_NAMES = {
    "compute": "the compute unit's memory",
    "link": "the PCIe link",
    "drive": "the drive",
    "ram": "the CPU and the link together",
}
_BAR_WIDTH = 60


def unit_name(plan: Plan) -> str:
    return plan.host.device_name if plan.host.gpu else f"{plan.host.device_name}, {_threads(plan)}"


def _threads(plan: Plan) -> str:
    return f"{plan.host.threads} thread{'s' * (plan.host.threads > 1)}"


def _place_names(gpu: bool) -> dict[str, str]:
    return {"A": "in VRAM" if gpu else "in RAM that stands for VRAM", "B": "in RAM", "C": "on the drive"}


def weights_line(tier_bytes: Mapping[str, int], *, gpu: bool) -> str:
    places = [f"{format_size(size)} {_place_names(gpu)[tier]}" for tier, size in tier_bytes.items() if size]
    return f"all {places[0]}" if len(places) == 1 else ", ".join(places)


def placement_lines(plan: Plan, sharing: Sharing) -> Iterator[str]:
    yield f"{plan.network.name} on {unit_name(plan)}, context {plan.limits.context}"
    yield f"Weights: {weights_line(plan.tier_bytes, gpu=bool(plan.host.gpu))}"
    if plan.unplaced_kv_bytes:
        yield f"Beyond {plan.resident_tokens} tokens in use, the context moves weights to the drive."
    elif plan.spilled_bytes:
        lends = when_full(plan).kv_bytes > plan.kv_bytes
        beyond = "the context takes VRAM from the weights" if lends else "the context is read from RAM"
        yield f"Beyond {plan.resident_tokens} tokens in use, {beyond}."
    if plan.pass_bytes["B"] and (share := sharing.share(1)):
        yield f"The CPU computes {share:.0%} of the weights in RAM where they lie, on {_threads(plan)}."
    if sharing.rates and plan.pass_bytes["B"]:
        yield "An expert in RAM is computed by the CPU or copied to the GPU, whichever is sooner."


def detail_lines(plan: Plan) -> Iterator[str]:
    yield tier_bar(plan.tier_bytes)
    places = _place_names(bool(plan.host.gpu))
    yield "Tiers: " + ", ".join(f"{tier} is {places[tier]}" for tier, size in plan.tier_bytes.items() if size)
    for name, used, budget, overhead in (
        ("VRAM", plan.vram_bytes, plan.budgets.vram, plan.vram_overhead),
        ("RAM", plan.ram_bytes, plan.budgets.ram, plan.ram_overhead),
    ):
        if budget:
            parts = {"weights": used - sum(overhead.values()), **overhead}
            listed = ", ".join(f"{part} {format_size(size)}" for part, size in parts.items() if size)
            yield f"{name}: {format_size(used)} of {format_size(budget)} ({listed})"
    if experts := plan.experts:
        basis = (
            f"from {experts.usage.rows:,} earlier tokens" if experts.usage else "if all are equally likely"
        )
        yield f"Experts, {basis}: {hits_line(experts.hit_rates, experts.token_bytes)}"
    yield from plan.budgets.notes
    borrowed = borrowed_by(plan, plan.limits.max_rows) + borrowed_by_window(plan, plan.limits.max_rows)
    loan = f", for which the weights lend {format_size(borrowed)} of VRAM" if borrowed else ""
    slices = f" in slices of {plan.limits.slice_rows}" if plan.limits.slice_rows else ""
    yield f"Prefill chunk: {plan.limits.max_rows} tokens{slices}{loan}"
    if plan.state_loans:
        own, each = plan.limits.device_states, format_size(max(lent.nbytes for lent in plan.state_loans))
        yield (
            f"Answers at once with their recurrent state in VRAM: {own + len(plan.state_loans)}. "
            f"Beyond {own}, experts lend {each} for each."
        )


def hits_line(hit_rates: Mapping[str, float], token_bytes: Mapping[str, int]) -> str:
    tiers = (f"{tier} {rate:.0%} ({format_size(token_bytes[tier])})" for tier, rate in hit_rates.items())
    return f"a token finds them in {', '.join(tiers)}"


def tier_bar(tier_bytes: Mapping[str, int]) -> str:
    """A letter for each sixtieth of the weights, and at least one for a tier in use."""
    total = sum(tier_bytes.values())
    cells = {tier: max(1, round(_BAR_WIDTH * size / total)) for tier, size in tier_bytes.items() if size}
    cells[max(cells, key=cells.__getitem__)] += _BAR_WIDTH - sum(cells.values())
    return "[" + "|".join(tier * count for tier, count in cells.items()) + "]"


def rates_line(rates: Rates) -> str:
    names = PATH_NAMES | {"kernels": "the kernels on this model's formats"}
    measured = (f"{names[path]} {rate / 1e9:.1f} GB/s" for path, rate in vars(rates).items() if rate)
    return "Measured: " + ", ".join(measured)


def speed_line(plan: Plan, speed: Estimate) -> str:
    lift = advice(plan, speed.bottleneck)
    return f"{format_figure(speed.tok_s)} tokens/s, bound by {PATH_NAMES[speed.bottleneck]}. {lift}"


def plan_fields(plan: Plan) -> dict[str, object]:
    experts = plan.experts
    return {
        **(
            {"expert_hit_rates": experts.hit_rates, "expert_bytes_per_token": experts.token_bytes}
            if experts
            else {}
        ),
        "device": plan.device,
        "device_name": plan.host.device_name,
        "threads": plan.host.threads,
        "files": [str(path.absolute()) for path in plan.network.paths],
        "context": plan.limits.context,
        "trained_context": plan.network.trained_context,
        "mtp": plan.network.draft_head is not None,
        "prefill_chunk": plan.limits.max_rows,
        "tier_bytes": plan.tier_bytes,
        "table_bytes": plan.table_bytes,
        "pinned_bytes": plan.pinned_bytes,
        "kv_bytes": plan.kv_bytes,
        "spilled_tokens": plan.limits.spilled_tokens,
        "vram_bytes": plan.vram_bytes,
        "vram_budget": plan.budgets.vram,
        "ram_bytes": plan.ram_bytes,
        "ram_budget": plan.budgets.ram,
    }


def speed_fields(plan: Plan, speed: Estimate, rates: Rates, sharing: Sharing) -> dict[str, object]:
    return {
        "predicted_tok_s": speed.tok_s,
        "bottleneck": speed.bottleneck,
        "advice": advice(plan, speed.bottleneck),
        "rates": dataclasses.asdict(rates),
        "cpu_share": sharing.share(1),
    }
