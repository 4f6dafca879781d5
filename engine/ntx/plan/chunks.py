"""How many of a prompt's tokens a pass takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from ntx.plan.fitting import Fitter
from ntx.plan.loans import EXPERT_LOAN_BYTES, during_pass, when_full, with_most_on_drive
from ntx.plan.plan import Limits, Plan

CHUNK_ROWS = (2048, 1024, 512, 256, 128, 64, 32)
BORROWING_CHUNK_ROWS = (8192, 4096)  # only in VRAM that the weights lend, or that is to spare
LONGEST_WHOLE_ROWS = 16384  # and only where each chunk reads the drive, or brings experts
SLICED_CHUNK_ROWS = (32768, 16384, 8192, 4096)  # there, a mixture can take each layer in slices
_SLICE_ROWS = (8192, 4096, 2048, 1024)
_WORTH_SLICING = 0.8  # of the transfers for a token. The link hides less well behind computing than the drive
LINK_TO_DRIVE = 8  # about how much faster a link is than a drive
_OWN_ROWS = 256  # streams, trees and short turns take no loan
_WORKSPACE_SHARE = 12  # of a budget, at most
# By whether the drive is read: the share that a chunk may borrow, and how much more a token may stream for
# what the chunk keeps for good.
_BORROWED_SHARE, _CHUNK_COST = {False: 4, True: 2}, {False: 1.02, True: 1.06}
# About so many rows must meet a weight for a GPU to take as long over it as the link does.
_ROWS_TO_HIDE_LINK = 2048
_ROWS_TO_FILL_TILES = 512  # of an expert. With fewer, much of its last tile is padding


def chunks_without_streaming(fitter: Fitter, choices: list[Limits]) -> list[Limits]:
    # A CPU gains nothing from longer chunks, whose activations fall out of its caches.
    for_cpu = max(256, 1 << (choices[0].max_logit_rows - 1).bit_length())
    longest = CHUNK_ROWS[0] if fitter.host.gpu else for_cpu
    return [each for each in choices if 128 <= each.max_rows <= longest] or choices[:1]


def chunks_for_streaming(fitter: Fitter, choices: list[Limits]) -> Iterator[Limits]:
    """A longer chunk streams the weights fewer times, but its activations push weights out."""
    budget = fitter.budgets.vram if fitter.host.gpu else fitter.budgets.ram
    for limits in choices:
        if fitter.footprint(limits).workspace <= budget // _WORKSPACE_SHARE and _spares_ram(fitter, limits):
            yield limits
    yield choices[-1]


def with_chunk_in_spare_vram(fitter: Fitter, plan: Plan, longest: int) -> Plan:
    """An expert meets few of a chunk's rows, so a resident mixture gains from more, if nothing gives way."""
    network, limits = fitter.network, plan.limits
    is_resident = not (plan.pass_bytes["B"] or plan.pass_bytes["C"] or limits.spilled_tokens)
    if not (fitter.host.gpu and network.experts and is_resident and limits.max_rows == CHUNK_ROWS[0]):
        return plan
    useful = min(longest, limits.context, _ROWS_TO_FILL_TILES * network.experts // network.active_experts)
    for rows in (each for each in BORROWING_CHUNK_ROWS if each <= useful):
        longer = fitter.attempt(replace(limits, max_rows=rows), copies=False, reads=False)
        if longer and longer.placement == plan.placement and longer.tier_bytes == plan.tier_bytes:
            return longer
    return plan


def borrowing(fitter: Fitter, plan: Plan, longest: int, fit: Callable[[Limits], Plan | None]) -> Plan:
    """The weights get the VRAM of a chunk's activations until a prompt needs it. So the chunk can grow."""
    rows, own_rows = plan.limits.max_rows, max(_OWN_ROWS, plan.limits.max_logit_rows)
    if not fitter.host.gpu or fitter.network.pooling:
        return plan
    reads, deep = plan.reads_drive, with_most_on_drive(plan)

    def attempt(max_rows: int, slice_rows: int = 0, *, any_share: bool = False) -> Plan | None:
        limits = replace(plan.limits, max_rows=max_rows, own_rows=own_rows, slice_rows=slice_rows)
        if limits.rows_at_once <= own_rows:
            return None
        modest = fitter.footprint(limits).borrowed <= fitter.budgets.vram // _BORROWED_SHARE[reads]
        return fit(limits) if (modest or any_share) and _spares_ram(fitter, limits) else None

    same = min(attempt(rows) or plan, plan, key=_token_cost)

    def longer_plans(
        chunks: Iterable[int], slice_rows: int = 0, *, any_share: bool = False
    ) -> Iterator[Plan]:
        for chunk in dict.fromkeys(min(each, longest) for each in chunks):
            gains = chunk > (slice_rows or rows) and _waits_for_weights(deep, chunk // 2)
            longer = attempt(chunk, slice_rows, any_share=any_share) if gains else None
            if longer and _token_cost(longer) <= _CHUNK_COST[reads] * _token_cost(same):
                yield longer

    usual = longer_plans((*[LONGEST_WHOLE_ROWS] * reads, *BORROWING_CHUNK_ROWS, *CHUNK_ROWS))
    # A window's frames grow with the chunk too, so its share alone does not bound what it takes.
    whole = next((each for each in usual if not each.window_loans or _leaves_enough(each, same)), same)
    if not whole.experts or whole.streams:
        return whole
    if not reads:
        # The link is mostly idle between two layers' experts, so each crossing that is saved counts in full.
        chunks = [at for at in (LONGEST_WHOLE_ROWS, *BORROWING_CHUNK_ROWS) if at > whole.limits.max_rows]
        longer = longer_plans(chunks, any_share=True)
        return next((each for each in longer if _leaves_enough(each, whole)), whole)
    best, least = whole, _WORTH_SLICING * _prompt_cost(with_most_on_drive(whole))
    for slice_rows in _SLICE_ROWS:
        if _link_bytes(deep, slice_rows) / slice_rows >= least:
            break
        sliced = next(longer_plans(SLICED_CHUNK_ROWS, slice_rows), None)
        if not sliced:
            continue
        deep_sliced = with_most_on_drive(sliced)
        if _keeps_two_layers(deep_sliced) and (cost := _prompt_cost(deep_sliced)) < least:
            best, least = sliced, cost
    return best


def _leaves_enough(plan: Plan, other: Plan) -> bool:
    """What a chunk may borrow, the context and further answers cannot. A little always stays spilled."""
    spilled, before = (when_full(each).spilled_bytes for each in (plan, other))
    return spilled <= before + EXPERT_LOAN_BYTES and len(plan.state_loans) >= len(other.state_loans)


def _link_bytes(plan: Plan, rows: int) -> int:
    tiers = plan.bytes_for(rows)
    return tiers["B"] + tiers["C"]


def _prompt_cost(plan: Plan) -> float:
    """For a token of a long prompt: the drive is read for each chunk, and the link crossed for each slice."""
    chunk, at_once = plan.limits.max_rows, plan.limits.rows_at_once
    lending = during_pass(plan, chunk)
    return LINK_TO_DRIVE * lending.bytes_for(chunk)["C"] / chunk + _link_bytes(lending, at_once) / at_once


def _keeps_two_layers(plan: Plan) -> bool:
    """RAM has to hold one's experts for all its slices, while the drive brings the next one's."""
    experts = plan.network.experts
    return all(
        pool.slots_b >= min(2 * experts, len(pool.layers) * experts - pool.slots_a)
        for pool in (plan.experts.pools if plan.experts else ())
    )


def _spares_ram(fitter: Fitter, limits: Limits) -> bool:
    return fitter.footprint(limits).host <= fitter.budgets.ram // _WORKSPACE_SHARE


def _as_link_bytes(tiers: Mapping[str, int]) -> int:
    return tiers["B"] + LINK_TO_DRIVE * tiers["C"]


def _token_cost(plan: Plan) -> int:
    return _as_link_bytes(plan.pass_bytes)


def _waits_for_weights(plan: Plan, rows: int) -> bool:
    """Whether a pass of so many rows takes longer to get its weights than to multiply by them."""
    return rows * sum(plan.pass_bytes.values()) < _ROWS_TO_HIDE_LINK * _as_link_bytes(plan.bytes_for(rows))
