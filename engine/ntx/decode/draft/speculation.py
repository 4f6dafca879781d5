"""One round: draft a tree for each answer, check them all in one pass, and keep what the model drew."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from ntx.decode.draft import verify
from ntx.decode.draft.drafter import Drafter, Order
from ntx.decode.draft.pacing import Pacing, Round
from ntx.decode.draft.tree import Guesses, Tree
from ntx.decode.generation import Generation, Update
from ntx.decode.pages import pages_for
from ntx.decode.state.cache import StateCache
from ntx.runtime.passes import PAGE_SIZE, Draw, PassRunner, Row, guess_limits

MAX_DEPTH = 32
_DRAWN_AHEAD = 3  # of a round, since each draw after the pass costs a trip to the GPU and back


class Company(NamedTuple):
    """The rest of a pass, such as a prompt being read. Its rows come first."""

    rows: Sequence[Row] = ()
    page_tables: Sequence[Sequence[int]] = ()
    draws: Sequence[Draw] = ()


class Speculation:
    def __init__(self, drafters: Sequence[Drafter], pacing: Pacing) -> None:
        """A drafter that runs a model must come first: it grows its tree from a bare root."""
        self._drafters = drafters
        self._pacing = pacing

    def run_round(
        self,
        runner: PassRunner,
        pool: StateCache,
        generations: Sequence[Generation],
        context: int,
        company: Company,
    ) -> tuple[list[Update], list[int]]:
        """Returns the generations' updates, and a token for each of the company's draws.

        Each generation must have a slot for its newest token, and all earlier ones in the cache.
        """
        order = self._pacing.order(len(generations), _room(runner, pool, generations, context, company))
        started = time.perf_counter()
        for generation in generations:
            pool.reserve(generation.table, generation.table.filled + order.size)
            if order.size > 1:
                self.catch_up(generation)
        caught_up = time.perf_counter()
        drafted = [self.draft(generation, order) for generation in generations]
        if guess_limits(runner).in_chains:
            drafted = [tree.likeliest_chain() for tree in drafted]
        checked = self._pacing.cut(drafted)
        drafted_at = time.perf_counter()
        updates, picked = _check(runner, pool, generations, checked, company)
        seconds = (caught_up - started, drafted_at - caught_up, time.perf_counter() - drafted_at)
        if not company.rows:  # or the time would not be the trees' alone
            self._pacing.record(Round(drafted, checked, len(updates) - len(generations), *seconds))
        return updates, picked

    def catch_up(self, generation: Generation) -> None:
        for drafter in self._drafters:
            drafter.catch_up(generation)

    def draft(self, generation: Generation, order: Order) -> Tree:
        """The drafters must have caught up. The model draws the last token of a round itself."""
        depth = min(MAX_DEPTH, generation.max_length - len(generation.tokens) - 1)
        if order.size == 1 or depth == 0:
            return Tree(generation.tokens[-1:], [0], [0], [1.0])
        guesses = Guesses(generation.tokens[-1], depth)
        for drafter in self._drafters:
            drafter.guess(generation, guesses, order)
        return guesses.best(order.size)


def _room(
    runner: PassRunner, pool: StateCache, generations: Sequence[Generation], context: int, company: Company
) -> int:
    """The largest tree that every generation can have."""
    rows = min(runner.max_rows - len(company.rows), runner.max_logit_rows - len(company.draws)) // len(
        generations
    )
    rows = min(rows, 1 + guess_limits(runner).rows // len(generations))
    spare_pages = pool.available // len(generations)
    tables = (generation.table for generation in generations)
    return min(rows, *(min(context, (len(at.pages) + spare_pages) * PAGE_SIZE) - at.filled for at in tables))


def _check(
    runner: PassRunner,
    pool: StateCache,
    generations: Sequence[Generation],
    trees: Sequence[Tree],
    company: Company,
) -> tuple[list[Update], list[int]]:
    rows = list(company.rows)
    first_rows = []
    for sequence, (generation, tree) in enumerate(
        zip(generations, trees, strict=True), len(company.page_tables)
    ):
        first_rows.append(len(rows))
        rows += verify.tree_rows(tree, sequence, generation.table.filled, len(rows))
    page_tables = [*company.page_tables, *(generation.table.pages for generation in generations)]
    # A root's draw depends on no guess, so it goes with the pass, and its mask is computed meanwhile.
    roots = [generation.next_draw(row) for generation, row in zip(generations, first_rows, strict=True)]
    # So do those of the likeliest guesses, which are set aside if the guess is wrong.
    most = _DRAWN_AHEAD // len(trees) if getattr(runner, "draws_on_gpu", False) else 0
    ahead = [
        generation.draws_after(
            [(first_row + node, tree.tokens[node]) for node in tree.likeliest_path()[1 : 1 + most]]
        )
        for generation, tree, first_row in zip(generations, trees, first_rows, strict=True)
    ]
    tokens = iter(runner.forward(rows, page_tables, [*company.draws, *roots, *itertools.chain(*ahead)]))
    picked = [next(tokens) for _ in company.draws]
    for generation in generations:
        generation.drawn = next(tokens)

    updates, moves, accepted = [], [], []
    for generation, tree, first_row, draws in zip(generations, trees, first_rows, ahead, strict=True):
        generation.drawn_ahead = {draw.row: next(tokens) for draw in draws}
        drawn, path = verify.follow(tree, first_row, generation, runner)
        updates += drawn
        moves += verify.compacting_moves(path, generation.table.filled, generation.table.pages)
        if len(path) > 1:
            accepted.append((generation.table, generation.table.filled + path[-1]))
        generation.drafted_tokens += len(tree) - 1
        generation.accepted_tokens += len(path) - 1
    if moves:
        runner.copy_kv(moves)
    pool.accept(accepted)
    for generation in generations:
        generation.table.filled = len(generation.tokens) - 1
        pool.trim(generation.table, pages_for(generation.table.filled))
        pool.offer(generation.table, generation.tokens)
    return updates, picked
