"""From a model, a host and budgets to a plan that is sure to fit."""

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from ntx.blocks.network import Network
from ntx.blocks.weights import Use
from ntx.errors import BudgetError, UsageError
from ntx.plan.budgets import settle_budgets
from ntx.plan.chunks import (
    CHUNK_ROWS,
    LINK_TO_DRIVE,
    SLICED_CHUNK_ROWS,
    borrowing,
    chunks_for_streaming,
    chunks_without_streaming,
    with_chunk_in_spare_vram,
)
from ntx.plan.fitting import Fitter
from ntx.plan.host import HostProfile
from ntx.plan.loans import when_full, with_most_on_drive
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import Groups, multiplied_matrices
from ntx.plan.plan import Footprint, Limits, Plan
from ntx.plan.recurrent import state_counts
from ntx.plan.windows import window_pages
from ntx.sizes import MIB, round_up

SHORT_CONTEXT = 4096  # this much of the KV cache has VRAM of its own, and a default context is no shorter
_AGENT_CONTEXT = 32768
_KV_GROUP = _PAGE_SIZE = 32
_SMALLEST_SHARED_TIER = 512 * MIB
# In a longer pass, hardly an expert has few enough rows for a CPU. Its input needs RAM that no weight wants.
_LONGEST_SHARED_PASS, _RAM_FOR_LONG_SHARES = 4096, 512 * MIB
_UNNOTICED = 1.02  # a longer default context may make a short chat stream so much more
# With its idle prefixes, a server's KV cache holds up to so much.
_CACHED_CONTEXTS, _CACHED_TOKENS = 4, 131072
_IDLE_RAM_SHARE = 4
_FEWEST_IDLE_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    """What the passes will be like, and what else has to be in memory."""

    logit_rows: int = 1
    sequences: int | None = None  # the most at once. Only with a number do windows hold just their window
    longest_chunk: int = SLICED_CHUNK_ROWS[0]
    keep_whole: Groups = ()
    draft: Plan | None = None  # of a second model, which comes out of the same budgets
    may_stream: bool = True
    guesses: int = 0  # the most that await checking


def plan_network(
    network: Network,
    host: HostProfile,
    options: RuntimeOptions,
    footprint: Callable[[Limits], Footprint],
    workload: Workload = Workload(),
) -> Plan:
    """Prefers a plan that streams nothing, then one with long prefill chunks. Raises BudgetError."""
    if options.ctx and options.ctx > network.trained_context:
        raise UsageError(
            f"{network.name} has a context of {network.trained_context} tokens, "
            f"so --ctx cannot be {options.ctx}."
        )
    if options.kv_type == "q8_0" and any(state.head_size % _KV_GROUP for state in network.states):
        raise UsageError(f"--kv-type q8_0 needs a head size that is a multiple of {_KV_GROUP}. Use f16.")
    budgets = settle_budgets(host, options)
    measure, stores = functools.cache(footprint), bool(options.prefix_cache)
    fitter = Fitter(network, host, budgets, measure, workload.keep_whole, workload.draft, stores)
    search = _Search(fitter, options, workload)
    if network.pooling:  # its texts are short, and a chat model beside it has better use for the room
        return search.plan(options.ctx or min(network.trained_context, SHORT_CONTEXT))
    plan = search.plan(options.ctx) if options.ctx else _with_longest_context(search, network.trained_context)
    if host.gpu and (workload.sequences or 1) > 1 and not options.kv_tokens:
        plan = _with_idle_room(search, plan)
    return with_chunk_in_spare_vram(fitter, plan, workload.longest_chunk)


def _with_idle_room(search: "_Search", plan: Plan) -> Plan:
    """Some of the spare RAM keeps the prefixes of other chats, where VRAM has none for them."""
    limits = plan.limits
    wanted = min(_CACHED_CONTEXTS * limits.context, _CACHED_TOKENS) - limits.context
    size = search.fitter.footprint(replace(limits, idle_tokens=max(0, wanted))).kv_idle
    room = max(0, _own_ram(search, plan) - plan.ram_bytes) // _IDLE_RAM_SHARE
    if size and (tokens := min(wanted, wanted * room // size)) >= _FEWEST_IDLE_TOKENS:
        with contextlib.suppress(BudgetError):
            roomy = replace(search.with_chunks_up_to(limits.max_rows), idle_tokens=tokens).plan(
                limits.context
            )
            # Pinned RAM takes a little VRAM for its page tables.
            if _is_as_fast(roomy, plan) and roomy.resident_tokens >= plan.resident_tokens / _UNNOTICED:
                return roomy
    return plan


def _own_ram(search: "_Search", plan: Plan) -> int:
    return plan.budgets.ram // (1 if search.options.ram else plan.host.cards)


def _is_as_fast(plan: Plan, other: Plan) -> bool:
    return (
        _on_drive(plan) <= _on_drive(other)
        and plan.pass_bytes["B"] <= _UNNOTICED * other.pass_bytes["B"]
        and plan.limits.max_rows >= other.limits.max_rows
    )


def _with_longest_context(search: "_Search", trained: int) -> Plan:
    """The longest that moves no weight to the drive, slows no short chat, and spares other cards' RAM."""
    short = _with_whole_windows(search, search.plan(min(trained, SHORT_CONTEXT)), trained)
    own_ram, longest = _own_ram(search, short), search.workload.longest_chunk

    @functools.cache
    def harmless(context: int, chunk: int) -> Plan | None:
        try:
            plan = search.with_chunks_up_to(chunk).plan(context)
        except BudgetError:
            return None
        fits = plan.ram_bytes <= own_ram or not plan.spilled_bytes
        return plan if fits and _is_as_fast(plan, short) else None

    contexts = range(2 * SHORT_CONTEXT, trained, SHORT_CONTEXT)
    if trained <= SHORT_CONTEXT:
        return short
    # The context has the first claim, and a longer chunk gets what that leaves.
    chunk, context = short.limits.max_rows, trained
    if not harmless(trained, chunk):
        count = bisect.bisect(contexts, False, key=lambda context: not harmless(context, chunk))
        if not count:
            return short
        context = contexts[count - 1]
    return harmless(context, longest) or harmless(context, chunk) or short


def _with_whole_windows(search: "_Search", short: Plan, trained: int) -> Plan:
    """A wide window's frames cost the same at any useful context, so they are not held against a long one."""
    window, limits = max((state.window for state in short.network.states), default=0), short.limits
    pages = window_pages(window, limits.sequences, limits.max_rows) if window and limits.sequences else 0
    context = min(trained, round_up(pages * _PAGE_SIZE + 1, SHORT_CONTEXT))
    with contextlib.suppress(BudgetError):
        if context > limits.context and _on_drive(longer := search.plan(context)) <= _on_drive(short):
            return longer
    return short


def _on_drive(plan: Plan) -> int:
    """At most. Without a table, which loses little by lying there."""
    plan = with_most_on_drive(plan)
    return plan.tier_bytes["C"] - plan.table_bytes["C"]


@dataclass(frozen=True)
class _Search:
    fitter: Fitter
    options: RuntimeOptions
    workload: Workload
    idle_tokens: int = 0

    def with_chunks_up_to(self, rows: int) -> "_Search":
        return replace(self, workload=replace(self.workload, longest_chunk=rows))

    def plan(self, context: int) -> Plan:
        workload, fitter = self.workload, self.fitter
        near, far = state_counts(fitter.network, fitter.host, fitter.budgets, workload.sequences or 1)
        chunks = [min(rows, context, workload.longest_chunk) for rows in CHUNK_ROWS]
        choices = [
            Limits(
                context,
                rows,
                min(rows, workload.logit_rows),
                kv_quantized=self.options.kv_type == "q8_0",
                extra_tokens=max(0, (self.options.kv_tokens or 0) - context),
                sequences=workload.sequences,
                device_states=near,
                host_states=far,
                guesses=workload.guesses if fitter.network.recurrent_bytes else 0,
                idle_tokens=self.idle_tokens,
                exact=self.options.exact,
            )
            for rows in dict.fromkeys([context] if fitter.network.sees_both_ways else chunks)
        ]
        for limits in chunks_without_streaming(fitter, choices):
            if plan := self._resident(limits):
                return plan
        chunked = chunks_for_streaming(fitter, choices) if workload.may_stream else ()
        for limits in map(self._with_window_spilled, chunked):
            plan, spilling = self._streaming(limits), self._spilling(limits)
            spilled = self._streaming(spilling) if spilling != limits else None
            # A context that is seldom full should keep weights neither out of VRAM nor out of RAM.
            if spilled and not (plan and spilled.pass_bytes["C"]):
                plan = spilled
            elif plan and spilling != limits and not self.idle_tokens:
                plan = self._streaming(replace(spilling, drops_for_context=True)) or plan
            if plan:
                plan = borrowing(fitter, plan, min(context, workload.longest_chunk), self._streaming)
                plan = self._with_ram_filled(plan)
                return self._streaming(self._ready_for_depth(plan)) or plan
        raise self.fitter.refusal(self._spilling(choices[-1]))

    def _resident(self, limits: Limits) -> Plan | None:
        """A plan that streams nothing, at least while the context is short."""

        def attempt(limits: Limits, lends: bool = False) -> Plan | None:
            plan = self.fitter.attempt(limits, lends and not self.fitter.network.experts, False, lends=lends)
            stays = plan and not plan.pass_bytes["C"] and not (plan.pass_bytes["B"] and plan.has_tier_a)
            return plan if stays else None

        spilling = self._spilling(limits)
        if (whole := attempt(limits)) or spilling == limits or not self.workload.may_stream:
            return whole

        def filled(limits: Limits, lends: bool) -> Plan | None:
            if not (plan := attempt(limits, lends)):
                return None
            plan = attempt(self._ready_for_depth(plan), lends) or plan
            return attempt(self._ready_for_depth(_with_spare_room_used(plan)), lends) or plan

        # Lending needs room for weights to pass through. Without it, a long context is read from RAM.
        plan = filled(spilling, True) or filled(spilling, False)
        # A spilled window costs each prompt a loan, which only a context that would soon lack VRAM repays.
        window = None if plan and plan.resident_tokens >= _AGENT_CONTEXT else self._spilling_window(spilling)
        return (window and filled(window, True)) or plan

    def _spilling_window(self, limits: Limits) -> Limits | None:
        """Decoding needs few of its frames. None unless the others take a noticeable part of a card."""
        fitter, spilling = self.fitter, replace(limits, spills_window=True)
        least = (_UNNOTICED - 1) * fitter.budgets.vram
        return spilling if fitter.host.gpu and fitter.footprint(spilling).window_spilled > least else None

    def _with_window_spilled(self, limits: Limits) -> Limits:
        """Not beside a drive, where its frames would take RAM from the weights."""
        spilling = self._spilling_window(limits)
        plan = spilling and self._streaming(self._spilling(spilling))
        return spilling if spilling and plan and not plan.reads_drive else limits

    def _spilling(self, limits: Limits) -> Limits:
        spilled = limits.context + limits.extra_tokens - SHORT_CONTEXT
        return replace(limits, spilled_tokens=spilled) if self.fitter.host.gpu and spilled > 0 else limits

    def _streaming(self, limits: Limits) -> Plan | None:
        network, copies = self.fitter.network, self.fitter.budgets.vram > 0
        attempt = functools.partial(self.fitter.attempt, limits, lends=limits.spilled_tokens > 0)
        # Experts need no rings.
        plan = attempt(copies=False, reads=False) if network.experts else None
        if plan and all(map(plan.is_resident, multiplied_matrices(network))):
            return plan
        if limits.slice_rows:  # a ring brings each matrix once in a pass
            return None
        if copies and (plan := attempt(copies, reads=False)) and not plan.fixed_bytes["C"]:
            return plan
        return attempt(copies, reads=True)

    def _with_ram_filled(self, plan: Plan) -> Plan:
        """Only experts can move into spare RAM later. Other weights go there now, for a context to grow."""
        if not plan.unplaced_kv_bytes or plan.experts or plan.pass_bytes["C"]:
            return plan
        spilled = plan.limits.spilled_tokens
        left = spilled - (plan.budgets.ram - plan.ram_bytes) * spilled // plan.unplaced_kv_bytes
        return self._streaming(replace(plan.limits, spilled_tokens=max(_PAGE_SIZE, left))) or plan

    def _ready_for_depth(self, plan: Plan) -> Limits:
        """Its limits, with what it needs once the KV cache is full."""
        full = when_full(plan)
        # In a mixture, the thread that drives the GPU has no time to sleep.
        threads = max(1, plan.host.threads - bool(plan.experts))
        helps = not self.options.exact and any(_shares_ram(at, self.options.cpu_share) for at in (plan, full))
        limits = replace(
            plan.limits, helper_threads=threads * helps, staged_tokens=full.limits.spilled_tokens
        )
        has_room = not plan.reads_drive and plan.budgets.ram - plan.ram_bytes >= _RAM_FOR_LONG_SHARES
        return replace(limits, shared_rows=_LONGEST_SHARED_PASS) if plan.experts and has_room else limits


def _with_spare_room_used(plan: Plan) -> Plan:
    """VRAM that no weight of a pass wants goes to the KV cache."""
    embedding, spilled = plan.network.embedding, plan.limits.spilled_tokens
    looked_up = (
        plan.placement[embedding].a * embedding.row_bytes * (embedding in plan.network.tensors(Use.LOOKED_UP))
    )
    # A ring's size follows the room, so a little is left.
    spare = (plan.budgets.vram - plan.vram_bytes + looked_up) * 63 // 64
    left = max(1, spilled - spare * spilled // max(1, plan.spilled_bytes))
    spilled_bytes = {"spilled KV cache": plan.spilled_bytes * left // spilled}
    return replace(
        plan,
        limits=replace(plan.limits, spilled_tokens=left),
        ram_overhead={**plan.ram_overhead, **spilled_bytes},
    )


def _shares_ram(plan: Plan, asked_percent: int | None) -> bool:
    """Unasked, only where the link is the bottleneck, and a pass is long enough to repay the hand-overs."""
    tiers = plan.pass_bytes
    streamed = tiers["B"] if (plan.experts.transit_bytes if plan.experts else plan.rings.copy_slots) else 0
    if asked_percent is not None:
        return asked_percent > 0 and streamed + plan.spilled_bytes > 0
    if plan.experts and streamed:
        return bool(plan.host.gpu)
    least = max(_SMALLEST_SHARED_TIER, LINK_TO_DRIVE * tiers["C"])
    return bool(plan.host.gpu) and streamed + plan.spilled_bytes >= least
