"""How many streams a batch runs at once, and how large a KV cache they get."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from ntx.errors import BudgetError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.library.opened import set_up
from ntx.plan.loans import at_depth
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Plan
from ntx.plan.planner import SHORT_CONTEXT
from ntx.plan.settings import MAX_PARALLEL
from ntx.runtime.passes import PAGE_SIZE
from ntx.sizes import round_up

# Most answers end long before max_tokens. Where they do not, the newest streams wait for room.
USUAL_ANSWER_TOKENS = 256
_TEMPLATE_TOKENS = 16  # that end a prompt
_SAMPLES = 100
_CHARACTERS_A_TOKEN = 16  # at most, in all but odd text
# Rough costs, in reads of the same weights from the compute unit's own memory.
_LINK_COST = 30
_DRIVE_COST = {"cuda": 240, "cpu": 15}
_ROW_COST = {"cuda": 1 / 24, "cpu": 1 / 4}
_NEAR_THE_BEST = 0.9


@dataclass(frozen=True)
class Size:
    streams: int
    kv_tokens: int


def own_prompt_tokens(prompts: Sequence[str], count: Callable[[str], int], context: int) -> int:
    """The mean, without what a prompt shares with the one before it: that is in the cache only once."""
    counts = []
    for index in random.Random(0).sample(range(len(prompts)), min(len(prompts), _SAMPLES)):
        prompt = prompts[index][: context * _CHARACTERS_A_TOKEN]
        shared = commonprefix([prompts[index - 1] if index else "", prompt])  # noqa: RUF071 (no paths)
        counts.append(min(context, count(prompt[len(shared) :])))
    return round(statistics.mean(counts)) + _TEMPLATE_TOKENS


def size_batch(
    gguf: GgufFile,
    options: RuntimeOptions,
    stream_tokens: int,
    most: int = MAX_PARALLEL,
    *,
    fixed: bool = False,
) -> Size:
    """Up to `most` streams of `stream_tokens` each. With `fixed`, only the cache is left to choose."""
    if fixed:
        return Size(most, options.kv_tokens or most * round_up(stream_tokens, PAGE_SIZE))
    # The search for a longer default context takes many plans, and ends with one that is as fast as this.
    context = options.ctx or min(read_network(gguf).trained_context, SHORT_CONTEXT)
    trial = replace(options, ctx=context, source="buffered")  # opening a bound drive takes a while

    def plan(size: Size) -> Plan:
        sized = replace(trial, kv_tokens=size.kv_tokens)
        return set_up(gguf, sized, size.streams, on_trial=True).plan

    return choose_size(plan, stream_tokens, most, options.kv_tokens)


def choose_size(
    plan: Callable[[Size], Plan], stream_tokens: int, most: int, kv_tokens: int | None = None
) -> Size:
    """More streams share each pass, but their cache pushes weights out to a slower tier."""
    each = round_up(stream_tokens, PAGE_SIZE)
    if kv_tokens:
        most = max(1, min(most, kv_tokens // each))
    speeds: dict[Size, float] = {}
    for streams in sorted({min(most, 1 << power) for power in range(most.bit_length() + 1)}):
        size = Size(streams, kv_tokens or streams * each)
        try:
            planned = at_depth(plan(size), size.kv_tokens)
        except BudgetError:
            if not speeds:
                raise
            break
        room = planned.budgets.vram if planned.host.gpu else planned.budgets.ram
        if speeds and planned.limits.max_logit_rows < streams:
            break
        # Only what the streams use counts, not all that a long context allows.
        allowed = planned.limits.context + planned.limits.extra_tokens
        cache = (planned.kv_bytes + planned.growth_bytes) * size.kv_tokens // allowed
        if speeds and size.kv_tokens > SHORT_CONTEXT and not kv_tokens and cache > room // 2:
            break
        speeds[size] = streams / _pass_cost(planned, streams)
    # Streams that add little are not worth their memory, nor the work that a kill would lose.
    return next(size for size, speed in speeds.items() if speed >= _NEAR_THE_BEST * max(speeds.values()))


def _pass_cost(plan: Plan, streams: int) -> float:
    tiers = plan.bytes_for(streams)
    return max(
        sum(tiers.values()) + sum(plan.pass_bytes.values()) * streams * _ROW_COST[plan.device],
        (tiers["B"] + tiers["C"]) * _LINK_COST if plan.host.gpu else 0,
        tiers["C"] * _DRIVE_COST[plan.device],
    )
