"""Continuous batching: every pass over the weights carries all the work that is ready."""

from collections import deque
from collections.abc import Generator

from ntx.decode.draft.speculation import Company, Speculation
from ntx.decode.generation import Generation, Update, Vocabulary
from ntx.decode.pages import pages_for
from ntx.decode.request import Request
from ntx.decode.scores import PromptScores
from ntx.decode.state.cache import StateCache
from ntx.errors import EngineError
from ntx.runtime.passes import NO_PARENT, PAGE_SIZE, Draw, PassRunner, Row


class PassError(EngineError):
    """A pass failed. The generations that took part are dropped; those still waiting can go on."""

    def __init__(self, cause: EngineError, generations: list[Generation]) -> None:
        super().__init__(str(cause))
        self.generations = generations


class Scheduler:
    """First come, first served. One thread at a time may call it, except for `prepare`."""

    def __init__(
        self,
        runner: PassRunner,
        vocabulary: Vocabulary,
        parallel: int = 1,
        speculation: Speculation | None = None,
    ) -> None:
        self._speculation = speculation
        self._runner = runner
        self._vocabulary = vocabulary
        self._max_rows = runner.max_rows
        self.pool = StateCache.of(runner)
        self.parallel = self.pool.sequences_within(min(parallel, runner.max_rows, runner.max_logit_rows))
        self.context = min(runner.context, runner.kv_pages * PAGE_SIZE)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # oldest first
        self.passes = 0
        self._last_scores: PromptScores | None = None

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def prepare(self, request: Request) -> Generation:
        """Raises RequestError for a request that this model cannot serve."""
        return Generation(request, self._vocabulary, self.context)

    def add(self, generation: Generation) -> None:
        self.waiting.append(generation)

    def remove(self, generation: Generation) -> None:
        """Frees a generation's place and pages. It may have ended already."""
        if generation in self.running:
            self.running.remove(generation)
            self.pool.release(generation.table, generation.tokens)
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def generate(self, generation: Generation) -> Generator[list[Update], None, None]:
        """Runs one generation by itself, and yields after each pass. Closing the iterator cancels it."""
        self.add(generation)
        try:
            while self.busy:
                yield self.step()
        finally:
            self.remove(generation)

    def step(self) -> list[Update]:
        """Runs one pass. The scheduler must be busy."""
        try:
            self._make_room()
            if self.waiting:
                self._admit()
            updates = self._run_pass()
        except EngineError as error:
            dropped = self.running.copy()
            for generation in dropped:
                self.remove(generation)
            raise PassError(error, dropped) from error
        self.passes += 1
        self.pool.count_pass()
        for update in updates:
            if update.finish_reason:
                self.remove(update.generation)
        return updates

    def _make_room(self) -> None:
        """Gives each generation a slot for its newest token. If pages run out, the youngest waits again."""
        running = self.running
        index = 0
        while index < len(running):
            generation = running[index]
            if len(generation.tokens) <= len(generation.table.pages) * PAGE_SIZE:
                index += 1
            elif self.pool.available:
                self.pool.extend(generation.table)
            else:
                youngest = running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        # Those that wait a pass for a prefix keep their places, and leave this pass's rows to later prompts.
        deferred: list[Generation] = []
        try:
            self._admit_around(deferred)
        finally:
            self.waiting.extendleft(reversed(deferred))

    def _admit_around(self, deferred: list[Generation]) -> None:
        running = self.running
        rows = sum(len(other.tokens) - other.table.filled for other in running)
        while self.waiting and len(running) + len(deferred) < self.parallel and rows < self._max_rows:
            generation = self.waiting[0]
            if self._prefix_is_on_its_way(generation):
                deferred.append(self.waiting.popleft())
                continue
            # Leave a page for each that will grow, or the newcomer would soon be sent back.
            spare = sum(pages_for(other.max_length - 1) > len(other.table.pages) for other in running)
            spare += len(deferred)
            # Counted as running first, so that its pages are freed if copying a prefix fails.
            running.append(self.waiting.popleft())
            if not self._claim(generation, spare):
                self.waiting.appendleft(running.pop())
                return
            if len(generation.tokens) == generation.prompt_length:
                generation.cached_tokens = generation.table.filled
            rows += len(generation.tokens) - generation.table.filled

    def _claim(self, generation: Generation, spare: int) -> bool:
        table, tokens, scores = generation.table, generation.tokens, generation.scores
        if scores and scores.missing:
            for other in filter(None, [self._last_scores, *(each.scores for each in self.running)]):
                scores.learn_from(other)
            self._last_scores = scores
        if not (scores and scores.missing):
            return self.pool.claim(table, tokens, spare, generation.prompt_length)
        # Only the tokens whose scores are known may come from the cache.
        scored = tokens[: scores.missing.start + 1]
        spare += pages_for(len(tokens)) - pages_for(len(scored))
        if not self.pool.claim(table, scored, spare, generation.prompt_length):
            return False
        while len(table.pages) < pages_for(len(tokens)):
            self.pool.extend(table)
        return True

    def _prefix_is_on_its_way(self, generation: Generation) -> bool:
        """Whether another's prefill is about to fill a page that this one could then share."""
        prefilling = [other for other in self.running if len(other.tokens) - other.table.filled > 1]
        if not prefilling:
            return False
        tokens = generation.tokens
        ends = {length(tokens) + PAGE_SIZE for length in (self.pool.shared_length, self.pool.known_length)}
        return any(
            other.table.filled < end < len(tokens) and other.tokens[:end] == tokens[:end]
            for end in ends
            for other in prefilling
        )

    def _run_pass(self) -> list[Update]:
        drafting: list[Generation] = []
        running: list[Generation] = []
        # A prompt that is being scored takes the rows with logits that trees would have had.
        may_draft = self._speculation and not any(at.scores and at.scores.missing for at in self.running)
        for each in self.running:
            drafts = may_draft and len(each.tokens) - each.table.filled == 1
            (drafting if drafts else running).append(each)
        rows: list[Row] = []
        draws: list[Draw] = []
        drawing: list[Generation] = []
        ends: list[int] = []
        # Each generation gets a row, so that no answer stalls behind a long prompt. Prefill gets the rest,
        # and trees what is left then.
        spare_rows = self._max_rows - len(self.running)
        spare_logits = self._runner.max_logit_rows - len(self.running)
        scored_rows: list[tuple[PromptScores, int]] = []
        for sequence, generation in enumerate(running):
            tokens, scores = generation.tokens, generation.scores
            start = generation.table.filled
            last = min(len(tokens) - 1, start + spare_rows)
            scored = range(0)
            if scores and (missing := scores.missing):
                last = min(last, missing.start + spare_logits)
                scored = range(missing.start, min(last + 1, missing.stop))
                spare_logits -= max(0, last - missing.start)
                scored_rows += [(scores, len(rows) + slot - start) for slot in scored]
            if last > start:
                spare_rows -= last - start
                rows += [
                    Row(tokens[at], sequence, at, at, NO_PARENT, at in scored) for at in range(start, last)
                ]
            wants_token = last == len(tokens) - 1
            if wants_token:
                draws.append(generation.next_draw(len(rows)))
                drawing.append(generation)
            rows.append(Row(tokens[last], sequence, last, last, NO_PARENT, wants_token or last in scored))
            ends.append(last + 1)
            self.pool.reserve(generation.table, last + 1)

        work = Company(rows, [generation.table.pages for generation in running], draws)
        if self._speculation and drafting:
            updates, picked = self._speculation.run_round(
                self._runner, self.pool, drafting, self.context, work
            )
        else:
            updates, picked = [], self._runner.forward(*work)
        for scores, row in scored_rows:
            scores.add(self._runner.logits(row))
        for generation, end in zip(running, ends, strict=True):
            generation.table.filled = end
            self.pool.offer(generation.table, generation.tokens)
        return updates + [
            generation.append_drawn(token, self._runner, draw.row)
            for generation, draw, token in zip(drawing, draws, picked, strict=True)
        ]
