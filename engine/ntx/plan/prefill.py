"""How fast a plan reads a prompt."""

import itertools
from collections.abc import Iterable, Mapping

from ntx.blocks.operations import Compute, Convolve, Delta, KvShape
from ntx.blocks.weights import Use
from ntx.plan.host import Contention, Rates
from ntx.plan.loans import at_depth, borrowed_by_window, during_pass
from ntx.plan.placement import as_used
from ntx.plan.plan import Plan
from ntx.plan.speed import is_in_slices, kernel_count, state_reads

# Of attention, beside products with weights. Those a GeForce takes as integers, which is faster than halves.
_ON_A_CPU, _ON_A_GEFORCE = 0.5, 0.7
_ON_OTHER_CARDS = {False: 0.95, True: 0.72}  # by whether keys are quantised
# Of the speed for smaller heads, by whether keys serve as values, and for heads without a bias by distance.
_IN_SLICES, _BIASED = {True: 0.6, False: 0.47}, 0.3
_LISTED = 0.18  # each row ranks and gathers keys of its own
_UNHIDDEN = 0.1  # of the shorter of streaming and computing. A ring is too short to even out their paces
_KERNEL_SECONDS = 10e-6  # in which a GPU fills and drains
_PASS_EFFICIENCY = 0.85  # the rest goes to norms, conversions and the host
# On a GPU, a long pass pads each expert's rows to a tile, and waits in each layer for the host to group them.
_PADDING_ROWS = 32
_GROUPING_SECONDS, _CHOICE_SECONDS = 180e-6, 0.15e-6
_DELTA_SECONDS = 0.35e-6  # for a row in a recurrent layer on a GPU, which takes its rows one after another
_ELEMENTWISE_EFFICIENCY = 0.4
_EXPERT_COPY_EFFICIENCY = 0.9  # each expert is a copy of its own
_MOST_CPU_ROWS = 128  # of an expert that the CPU takes
_CPU_EFFICIENCY = 0.8  # its probe only multiplies. In a pass it also fetches, quantises and gates the rows

Helpers = Mapping[int, Contention]


def prefill_tok_s(
    plan: Plan, rates: Rates, products: float, tokens: int, helpers: Helpers | None = None
) -> float:
    """`products` is how many times a second the compute unit multiplies a weight by a value.

    With `helpers`, the CPU takes some of a mixture's experts, at these rates for so many rows of each.
    """
    # What trades places with weights crosses the link both ways, and the next chunk waits for that.
    of_context = plan.spilled_bytes - at_depth(plan, tokens).spilled_bytes
    traded = 2 * (of_context + borrowed_by_window(plan, min(tokens, plan.limits.max_rows)))
    reading = sum(
        _chunk_seconds(
            during_pass(at_depth(plan, end), end - start), rates, products, helpers or {}, start, end
        )
        for start, end in _cut(0, tokens, plan.limits.max_rows)
    )
    return tokens / (reading + (traded / rates.link if rates.link else 0))


def _cut(start: int, end: int, most: int) -> Iterable[tuple[int, int]]:
    return itertools.pairwise([*range(start, end, most), end])


def _chunk_seconds(
    plan: Plan, rates: Rates, products: float, helpers: Helpers, start: int, end: int
) -> float:
    slices = list(_cut(start, end, plan.limits.rows_at_once))
    from_drive = plan.bytes_for(end - start)["C"] / rates.drive if rates.drive else 0
    spilled = sum(state_reads(plan, first).spilled for first, _ in slices) / rates.link if rates.link else 0
    return (
        max(sum(_slice_seconds(plan, rates, products, helpers, *each) for each in slices), from_drive)
        + spilled
    )


def _slice_seconds(
    plan: Plan, rates: Rates, products: float, helpers: Helpers, start: int, end: int
) -> float:
    network, rows, tiers = plan.network, end - start, plan.bytes_for(end - start)
    weights = sum(at.width * at.rows for at in as_used(network, Use.MIXER, Use.FEED_FORWARD))
    if network.experts:
        routed = sum(at.width * at.rows for at in as_used(network, Use.ROUTED))
        weights += routed * network.active_experts // network.experts
    attended = sum(
        layers
        * 2
        * (state.readers or state.heads)
        * state.head_size
        * state.seen((start + end) / 2)
        / _kind_efficiency(plan, state)
        for state, layers in network.states.items()
    )
    multiplying = rows * (weights + attended / _attention_efficiency(plan)) / products
    computing = max(multiplying, sum(tiers.values()) / rates.compute) / _PASS_EFFICIENCY
    if plan.host.gpu:
        computing += rows * _row_seconds(plan, rates) + kernel_count(plan) * _KERNEL_SECONDS
    over_link = (tiers["B"] + tiers["C"]) / rates.link if rates.link else 0
    if not (plan.experts and plan.host.gpu):
        return max(computing, over_link) + _UNHIDDEN * min(computing, over_link)
    chosen = routed * network.active_experts / network.experts / products / _PASS_EFFICIENCY
    in_experts = (rows + plan.experts.touched(rows) * _PADDING_ROWS) * chosen
    grouping = network.routed_layers * (_GROUPING_SECONDS + rows * _CHOICE_SECONDS)
    between = computing - rows * chosen + grouping
    if not over_link or not rates.link:
        return between + in_experts
    over_link /= _EXPERT_COPY_EFFICIENCY
    # The link can only fill the transit area from a layer's last copy until the next one has emptied it.
    transit = network.routed_layers * plan.experts.transit_bytes
    emptying = in_experts * min(1, transit / sum(plan.experts.bytes_for(rows).values()))
    ahead = min(between + emptying, transit / rates.link)
    # The CPU cannot start before a layer has chosen, so it shares only what the link has not brought by then.
    left = _left_to_link(plan, helpers, rows)
    return sum(
        runs * between + max(runs * in_experts, runs * emptying + left * (misses * over_link - runs * ahead))
        for runs, misses in plan.experts.kinds_of_layer()
    )


def _left_to_link(plan: Plan, helpers: Helpers, rows: int) -> float:
    """Its part of the experts in RAM."""
    each = rows / plan.experts.touched(rows) if plan.experts else rows
    if not helpers or rows > plan.limits.shared_rows or each > _MOST_CPU_ROWS:
        return 1
    measured = min((at for at in helpers if at >= each), default=max(helpers))
    rates = helpers[measured]
    return rates.link / (rates.link + _CPU_EFFICIENCY * rates.cpu * min(1, measured / each))


def _kind_efficiency(plan: Plan, state: KvShape) -> float:
    if plan.host.gpu and state.biased:
        return _BIASED
    if plan.host.gpu and (state.listed or state.readers):
        return _LISTED
    return _IN_SLICES[state.latent] if is_in_slices(plan, state) else 1


def _attention_efficiency(plan: Plan) -> float:
    """An imagined card stands for a GeForce."""
    if not plan.host.gpu:
        return _ON_A_CPU
    name = plan.host.device_name
    is_other = name.startswith("NVIDIA") and "GeForce" not in name
    return _ON_OTHER_CARDS[plan.limits.kv_quantized] if is_other else _ON_A_GEFORCE


def _row_seconds(plan: Plan, rates: Rates) -> float:
    """Of the operations that multiply no matrix."""
    network = plan.network
    values = sum(2 * each.parts * max(at.size for at in each.operands) for each in network.own(Compute))
    values += sum(2 * network.program.tracks[each.track].width for each in network.own(Convolve))
    rules = len(network.own(Delta))
    return rules * _DELTA_SECONDS + 4 * values / rates.compute / _ELEMENTWISE_EFFICIENCY
