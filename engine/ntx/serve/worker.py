"""The thread that runs passes, and the jobs through which the event loop reaches it."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue

from ntx.decode.generation import Generation, Update
from ntx.decode.scheduler import PassError, Scheduler
from ntx.errors import NtxError
from ntx.plan.settings import PowerSettings
from ntx.power.monitor import Monitor
from ntx.serve.errors import ApiError


class Job:
    """The generations of one HTTP request. It lives on the event loop."""

    def __init__(self, generations: Sequence[Generation], on_first_token: Callable[[], None]) -> None:
        self.generations = generations
        self._on_first_token: Callable[[], None] | None = on_first_token
        self.loop = asyncio.get_running_loop()
        self.unfinished = len(generations)
        self._updates: list[Update] = []
        self._error: NtxError | None = None
        self._changed = asyncio.Event()

    def deliver(self, item: Update | NtxError) -> None:
        if isinstance(item, NtxError):
            self._error = item
        elif item.finish_reason and (constraint := item.generation.constraint) and constraint.failure:
            self._error = ApiError.of(constraint.failure)
        else:
            self._updates.append(item)
            if self._on_first_token:
                self._on_first_token()
                self._on_first_token = None
        self._changed.set()

    async def next_updates(self) -> list[Update]:
        """Waits for at least one, so call it only while some generation is unfinished."""
        while not self._updates:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        updates, self._updates = self._updates, []
        self.unfinished -= sum(update.finish_reason is not None for update in updates)
        return updates


class Worker:
    """Owns the scheduler: other threads send it work through a queue that is read between passes."""

    def __init__(
        self,
        scheduler: Scheduler,
        on_pass: Callable[[Sequence[Update]], None],
        on_failure: Callable[[str], None],
        monitor: Monitor | None = None,
    ) -> None:
        self._monitor = monitor or Monitor(PowerSettings(), on_failure)
        self._rest_until = 0.0
        self._on_pass = on_pass
        self._scheduler = scheduler
        self._on_failure = on_failure
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[Generation, Job] = {}
        self.failed_passes = 0  # in a row
        self.pass_began: float | None = None  # by time.monotonic, while one is under way
        self.thread = threading.Thread(target=self._run, name="ntx-decode", daemon=True)

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._remove, job))

    def stop(self) -> None:
        """Returns when the pass under way has ended."""
        self._commands.put(None)
        self.thread.join()

    def _run(self) -> None:
        while True:
            busy = self._scheduler.busy
            if not busy:
                self._monitor.fall_idle()
            try:
                command = self._commands.get(
                    timeout=max(0, self._rest_until - time.monotonic()) if busy else None
                )
            except Empty:
                command = self._watched_step
            if command is None:
                self._monitor.fall_idle()
                return
            command()

    def _watched_step(self) -> None:
        self._monitor.before_pass()
        self.pass_began = time.monotonic()
        updates = self._step()
        self.pass_began = None
        rest = self._monitor.after_pass(len(updates), len({update.generation for update in updates}))
        self._rest_until = time.monotonic() + rest

    def _step(self) -> list[Update]:
        try:
            updates = self._scheduler.step()
        except PassError as error:
            self.failed_passes += 1
            self._on_failure(str(error))
            for job in {self._jobs[generation] for generation in error.generations}:
                self._remove(job)
                job.loop.call_soon_threadsafe(job.deliver, ApiError.of(error))
            return []
        self._on_pass(updates)
        if updates:
            self.failed_passes = 0
            deliveries = [(self._jobs[update.generation], update) for update in updates]
            # One wake-up of the event loop for the whole pass.
            deliveries[0][0].loop.call_soon_threadsafe(_deliver, deliveries)
        return updates

    def _add(self, job: Job) -> None:
        for generation in job.generations:
            self._jobs[generation] = job
            self._scheduler.add(generation)

    def _remove(self, job: Job) -> None:
        for generation in job.generations:
            self._jobs.pop(generation, None)
            self._scheduler.remove(generation)


def _deliver(deliveries: list[tuple[Job, Update]]) -> None:
    for job, update in deliveries:
        job.deliver(update)
