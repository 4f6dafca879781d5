"""Which weights leave VRAM for a growing context or a long pass, and the plan as it then stands.

A plan is made for a short context. The rest of the KV cache waits in RAM, and trades places with weights once
it is in use: each of its bytes is read by every token, and unlike a weight it cannot be fetched ahead. Where
RAM has no room for it, it has no place at all until then, and the weights go to the drive.

It is also made for short passes. A prompt's chunk takes the room for its activations from other weights.
And it is made for few answers at once. A further one's recurrent state trades places with experts.
The frames of a sliding window do so with any weights, for a long pass as for further answers.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ntx.blocks.weights import Use
from ntx.gguf.tensor import TensorInfo
from ntx.plan.placement import READ_BLOCK, Split
from ntx.plan.plan import Footprint, Loan, Plan
from ntx.plan.windows import OWN_REACH
from ntx.sizes import MIB, round_up

EXPERT_LOAN_BYTES = 48 * MIB  # a few hundred tokens' worth, so that loans are rare but none idles much VRAM
_STATE_SHARE = 8  # of the experts' VRAM, at most: the context cannot borrow that part
_GOLDEN = 0.6180339887


def loans_of(plan: Plan) -> list[Loan]:
    """To the context, in their order. They fit a spilled cache's RAM, or cover one that has none."""
    loans, room = [], plan.growth_bytes
    left = _after(plan, plan.chunk_loans + plan.window_loans + plan.state_loans)
    offers = _on_offer(left, room, plan.never_lent) if room else ()
    if plan.limits.drops_for_context:
        return [*_first(offers, room)]
    for loan in offers:
        if loan.nbytes <= room:
            loans.append(loan)
            room -= loan.nbytes
    return loans


def can_drop_for_context(plan: Plan) -> bool:
    loans = loans_of(plan)
    comes_back = plan.rings.read_slots or not any(loan.matrix for loan in loans)
    return bool(comes_back and 0 < plan.unplaced_kv_bytes <= _total(loans))


def with_chunk_loans(plan: Plan, borrowed: int, kept: Collection[TensorInfo] = ()) -> Plan | None:
    """With loans of at least so many bytes, and their place in RAM. None if too little can be lent."""
    loans = _first(_on_offer(plan, borrowed, kept), borrowed)
    lending, lent = replace(plan, chunk_loans=loans), _total(loans)
    if lent < borrowed:
        return None
    if lending.drops_chunk_loans:
        return None if plan.experts and any(loan.matrix for loan in loans) else lending
    return replace(lending, ram_overhead={**plan.ram_overhead, "weights that a prompt displaces": lent})


def with_window_loans(plan: Plan, footprint: Footprint, kept: Collection[TensorInfo] = ()) -> Plan | None:
    """None if too little can be lent, or only more than the spilled frames have room for in RAM."""
    wanted = footprint.window_borrowed
    loans = _first(_on_offer(_after(plan, plan.chunk_loans), wanted, kept), wanted)
    return replace(plan, window_loans=loans) if wanted <= _total(loans) <= footprint.window_spilled else None


def with_state_loans(plan: Plan, state_bytes: int) -> Plan:
    """A state in RAM crosses the link twice in every pass, and the least likely experts seldom do."""
    left = _after(plan, plan.chunk_loans + plan.window_loans).experts
    if not left or not left.transit_bytes or plan.reads_drive:
        return plan
    spare = [pool.slots_a for pool in left.pools]
    room, loans = left.tier_bytes["A"] // _STATE_SHARE, []
    for _ in range(plan.limits.device_states, plan.limits.sequences or 1):
        number = max(range(len(spare)), key=lambda at: spare[at] * left.pools[at].slot_bytes)
        nbytes = round_up(state_bytes, left.pools[number].slot_bytes)
        slots = nbytes // left.pools[number].slot_bytes
        if nbytes > room or slots > spare[number]:
            break
        loans.append(Loan(nbytes, pool=number, slots=slots))
        room, spare[number] = room - nbytes, spare[number] - slots
    held = plan.ram_overhead["checkpoints"] + _total(loans) - len(loans) * state_bytes
    return replace(plan, state_loans=tuple(loans), ram_overhead={**plan.ram_overhead, "checkpoints": held})


def at_depth(plan: Plan, tokens: int) -> Plan:
    """With so many tokens in use. What they borrow counts as KV cache in VRAM, and no longer as spilled."""
    spilled, growth, drops = plan.limits.spilled_tokens, plan.growth_bytes, plan.limits.drops_for_context
    if not growth or tokens <= plan.resident_tokens:
        return plan
    loans = _first(loans_of(plan), (tokens - plan.resident_tokens) * growth // spilled)
    lent = min(_total(loans), growth)
    return replace(
        _after(plan, loans, dropping=drops),
        limits=replace(plan.limits, spilled_tokens=spilled - lent * spilled // growth),
        kv_bytes=plan.kv_bytes + lent,
        vram_overhead={**plan.vram_overhead, "KV cache": plan.kv_bytes + lent},
        ram_overhead={**plan.ram_overhead, "spilled KV cache": 0 if drops else growth - lent},
        unplaced_kv_bytes=growth - lent if drops else 0,
    )


def when_full(plan: Plan) -> Plan:
    return at_depth(plan, plan.limits.context + plan.limits.extra_tokens)


def with_most_on_drive(plan: Plan) -> Plan:
    return when_full(plan) if plan.limits.drops_for_context else plan


def borrowed_by(plan: Plan, rows: int) -> int:
    """About what a pass of so many rows borrows."""
    own, at_once = plan.limits.own_rows, plan.limits.rows_at_once
    if not 0 < own < rows:
        return 0
    lasting = plan.network.lasting_row_bytes
    by_a_slice = _total(plan.chunk_loans) - lasting * (plan.limits.max_rows - at_once)
    return by_a_slice * (min(rows, at_once) - own) // (at_once - own) + lasting * max(0, rows - at_once)


def borrowed_by_window(plan: Plan, rows: int) -> int:
    """About what its frames borrow for a pass of so many rows of one sequence."""
    window = next((state for state in plan.network.states if state.window), None)
    if not window or not plan.window_loans:
        return 0
    return round(max(0, rows - OWN_REACH) * plan.token_state_bytes[window])


def during_pass(plan: Plan, rows: int) -> Plan:
    """Where the weights lie during a pass of so many rows."""
    loans = _first(plan.chunk_loans, borrowed_by(plan, rows))
    lending = _after(plan, loans, dropping=plan.drops_chunk_loans)
    return _after(lending, _first(plan.window_loans, borrowed_by_window(plan, rows)))


def _total(loans: Iterable[Loan]) -> int:
    return sum(loan.nbytes for loan in loans)


def _first(loans: Iterable[Loan], wanted: int) -> tuple[Loan, ...]:
    """As many as it takes for so many bytes."""
    taken = []
    for loan in loans:
        if wanted <= 0:
            break
        taken.append(loan)
        wanted -= loan.nbytes
    return tuple(taken)


def _after(plan: Plan, loans: Collection[Loan], *, dropping: bool = False) -> Plan:
    if not loans:
        return plan
    placement, pools = dict(plan.placement), list(plan.experts.pools if plan.experts else ())
    for loan in loans:
        if loan.matrix:
            a, b, c = placement[loan.matrix]
            placement[loan.matrix] = Split(0, b, a + c) if dropping else Split(0, a + b, c)
        else:
            pool = pools[loan.pool]
            pools[loan.pool] = pool._replace(
                slots_a=pool.slots_a - loan.slots, slots_b=pool.slots_b + (0 if dropping else loan.slots)
            )
    return replace(
        plan, placement=placement, experts=plan.experts and replace(plan.experts, pools=tuple(pools))
    )


def _on_offer(plan: Plan, wanted: int, kept: Collection[TensorInfo]) -> Iterator[Loan]:
    return itertools.chain(_expert_loans(plan, wanted), _matrix_loans(plan, kept))


def _expert_loans(plan: Plan, wanted: int) -> list[Loan]:
    """Each pool shrinks at the same pace, and first by the slots that no repeated layer claims."""
    if not plan.experts or not plan.experts.transit_bytes:
        return []
    paced = []
    for number, pool in enumerate(plan.experts.pools):
        step = max(1, min(EXPERT_LOAN_BYTES, wanted // 8) // pool.slot_bytes)
        unclaimed = plan.experts.unclaimed_slots(pool)
        for turn, count in enumerate((unclaimed, pool.slots_a - unclaimed)):
            for first in range(0, count, step):
                slots = min(step, count - first)
                paced.append((turn + first / count, Loan(slots * pool.slot_bytes, pool=number, slots=slots)))
    return [loan for _, loan in sorted(paced, key=lambda entry: entry[0])]


def _matrix_loans(plan: Plan, kept: Collection[TensorInfo]) -> Iterator[Loan]:
    """Any first part of them is spread evenly over the layers, so that transfers have work to hide behind."""
    spread = (
        matrix
        for use in ((Use.FEED_FORWARD, Use.MIXER) if plan.rings.copy_slots else ())
        for _, matrix in sorted(enumerate(plan.network.tensors(use)), key=lambda at: at[0] * _GOLDEN % 1)
    )
    for matrix in sorted(spread, key=plan.network.runs):
        if (rows := plan.placement[matrix].a) and matrix not in kept:
            yield Loan(round_up(rows * matrix.row_bytes, READ_BLOCK), matrix)
