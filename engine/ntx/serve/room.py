"""Shares one process's budgets out among the models that it loads, and its requests."""

import contextlib
import ctypes
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import psutil

from ntx.decode.scheduler import Scheduler
from ntx.errors import BudgetError
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Plan
from ntx.power.sensors import Sensors, find_sensors
from ntx.runtime.devices import OpenDevice, open_device
from ntx.runtime.holdings import Holdings, assuming
from ntx.runtime.runner import Runner
from ntx.runtime.setup import Setup, prepare
from ntx.runtime.sources import DRIVE_SOURCES
from ntx.serve.allowance import UNBUDGETED_BYTES
from ntx.serve.recipe import Recipe
from ntx.serve.service import Service
from ntx.sizes import GIB, MIB, round_up

_REQUESTS_SHARE_OF_MARGIN = 16 * MIB  # every plan has this to spare
_MOST_SET_ASIDE = 192 * MIB
_TOKENIZER_BYTES_A_TOKEN = 750
_UNNOTICED = 1.02  # a neighbour may make a model stream so much more

Result = TypeVar("Result")
Load = Callable[[], contextlib.AbstractContextManager[tuple[Scheduler, Runner]]]


@dataclass(frozen=True)
class _Tenant:
    setup: Setup
    recipe: Recipe

    @property
    def ram(self) -> int:
        return self.setup.plan.ram_bytes - self.setup.plan.ram_overhead["the program"]

    @property
    def vram(self) -> int:
        plan = self.setup.plan
        return plan.vram_bytes - plan.vram_overhead["CUDA itself"] if plan.host.gpu else 0

    @property
    def arena(self) -> int:
        return 0 if self.setup.plan.host.gpu else self.setup.plan.vram_bytes


class Room(Mapping[str, Load]):
    """How to load each of the service's models. For the thread that loads them."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tenants: dict[str, _Tenant] = {}
        self._program = 0  # the process without a model, or a stored one's tokenizer
        self._counts_cuda = False
        self._gpu: OpenDevice | None = None

    def __getitem__(self, name: str) -> Load:
        return partial(self._loaded, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._service.catalog.listed)

    def __len__(self) -> int:
        return len(self._service.catalog.listed)

    def context_of(self, name: str) -> int:
        """That the model would get. Raises what loading it would, as far as a plan can tell."""
        return self._trial(self._recipe(name), self._kept(name)).plan.limits.context

    def must_leave(self, name: str, loaded: Sequence[str]) -> list[str]:
        """The first of `loaded`, as many as the model needs gone to run as well as it does alone.

        One that embeds or reranks works for a chat model, so it makes do with any room that is left.
        """
        recipe, kept = self._recipe(name), self._kept(name)
        if recipe.opened.texts and self._drive_is_free(recipe, loaded):
            with contextlib.suppress(BudgetError):
                self._trial(recipe, loaded)
                return []
        alone = self._trial(recipe, kept)
        others = [each for each in loaded if each not in kept]
        for count in range(len(others)):
            staying = [*kept, *others[count:]]
            with contextlib.suppress(BudgetError):
                if self._drive_is_free(recipe, staying) and _as_good(self._trial(recipe, staying), alone):
                    return others[:count]
        return others

    def check_device(self) -> None:
        """Raises EngineError after a fault that CUDA will repeat for as long as the process lives."""
        if self._gpu:
            self._gpu.memory()

    @contextlib.contextmanager
    def _loaded(self, name: str) -> Iterator[tuple[Scheduler, Runner]]:
        recipe = self._recipe(name)
        with contextlib.ExitStack() as stack:
            stack.callback(recipe.opened.prompts.close)  # its process was counted with the model

            def load(options: RuntimeOptions) -> tuple[Scheduler, Runner]:
                return stack.enter_context(replace(recipe.opened, options=options).serving(recipe.parallel))

            scheduler, runner = self._first_that_fits(recipe, self._tenants, load)
            self._tenants[name] = _Tenant(runner.setup, recipe)
            if runner.plan.host.gpu:
                self._gpu = runner.setup.device
            try:
                self._settle()
                yield scheduler, runner
            finally:
                del self._tenants[name]
                self._settle()

    def _recipe(self, name: str) -> Recipe:
        service = self._service
        recipe = service.catalog.prepare(name, service.residence.busy).recipe
        assert recipe
        return recipe

    def _kept(self, name: str) -> list[str]:
        """The others that are never unloaded to make room."""
        listed = self._service.catalog.listed
        return [
            each
            for each in self._tenants
            if each != name
            and (self._tenants[each].recipe.keep_loaded or (each in listed and listed[each].texts))
        ]

    def _drive_is_free(self, recipe: Recipe, staying: Collection[str]) -> bool:
        """A bound drive has one reader at a time."""
        in_use = any(self._tenants[name].setup.source.native.name in DRIVE_SOURCES for name in staying)
        return not (in_use and recipe.opened.options.source in DRIVE_SOURCES)

    def _trial(self, recipe: Recipe, staying: Collection[str]) -> Setup:
        def plan(options: RuntimeOptions) -> Setup:
            options = replace(options, source="buffered")  # a bound drive may be in use
            rows = recipe.parallel
            return prepare(recipe.opened.gguf, options, sequences=rows, for_loading=False)

        return self._first_that_fits(recipe, staying, plan)

    def _first_that_fits(
        self, recipe: Recipe, staying: Collection[str], attempt: Callable[[RuntimeOptions], Result]
    ) -> Result:
        self._count_cuda(recipe.opened.options.device)
        release_free_memory()
        usual = self._holdings(staying)
        aside = _set_aside(recipe.opened.options.ram)
        # Last, what requests have left behind is overlooked: it must not keep out a model that once fitted.
        assumptions = [replace(usual, ram=usual.ram + aside)] if aside else []
        assumptions += [usual, replace(usual, unowned_ram=psutil.virtual_memory().total)]
        for options in recipe.choices():
            if options.vram and usual.arena and not self._gpu:
                options = replace(options, vram=max(0, options.vram - usual.arena))
            for holdings in assumptions:
                try:
                    with assuming(holdings):
                        return attempt(options)
                except BudgetError as error:
                    refusal = str(error)
        raise BudgetError(refusal)

    def _count_cuda(self, device: str) -> None:
        """No model gives its RAM back, so that belongs to the program. A plan would open it too late."""
        if device == "cpu" or self._counts_cuda:
            return
        before = psutil.Process().memory_info().rss
        open_device(device, threads=1)
        self._counts_cuda = True
        if self._program:
            self._program += max(0, psutil.Process().memory_info().rss - before)

    def _holdings(self, staying: Collection[str]) -> Holdings:
        stored = self._service.catalog.opened_from_store
        tokenizers = sum(_TOKENIZER_BYTES_A_TOKEN * at.dialect.prompts.tokenizer.vocab_size for at in stored)
        self._program = self._program or max(1, psutil.Process().memory_info().rss - tokenizers)
        stay = [self._tenants[name] for name in staying]
        leave = [tenant for name, tenant in self._tenants.items() if name not in staying]
        arenas = sum(tenant.arena for tenant in self._tenants.values())
        return Holdings(
            ram=round_up(self._program + tokenizers, 8 * MIB) + sum(tenant.ram for tenant in stay),
            unowned_ram=_REQUESTS_SHARE_OF_MARGIN + arenas + sum(tenant.ram for tenant in leave),
            vram=sum(tenant.vram for tenant in stay),
            freed_vram=sum(tenant.vram for tenant in leave),
            arena=sum(tenant.arena for tenant in stay),
        )

    def _settle(self) -> None:
        """Points the sensors at the largest model, and gives requests the RAM that no model takes."""
        service, tenants = self._service, list(self._tenants.values())
        service.residence.kept = [name for name, at in self._tenants.items() if at.recipe.keep_loaded]
        largest = max(tenants, key=lambda at: sum(at.setup.plan.tier_bytes.values()), default=None)
        service.monitor.watch(find_sensors(largest.setup) if largest else Sensors())
        if tenants:
            spare = max(0, tenants[-1].setup.plan.budgets.ram - self._holdings(self._tenants).ram)
            least = 0 if tenants[-1].recipe.opened.options.ram else UNBUDGETED_BYTES
            service.allowance.limit = max(least, _REQUESTS_SHARE_OF_MARGIN + spare)


def release_free_memory() -> None:
    """glibc keeps what large requests have freed, where it counts against the budget."""
    ctypes.CDLL(None).malloc_trim(0)


def _set_aside(ram: int | None) -> int:
    """For requests, where weights would otherwise fill the budget. Without one, the headroom serves."""
    return min(ram // 64, _MOST_SET_ASIDE) if ram and ram >= 2 * GIB else 0


def _as_good(beside: Setup, alone: Setup) -> bool:
    def sizes(plan: Plan) -> tuple[int, ...]:
        limits = plan.limits
        return limits.context, limits.extra_tokens, limits.max_rows, limits.max_logit_rows

    return (
        all(one >= other for one, other in zip(sizes(beside.plan), sizes(alone.plan), strict=True))
        and beside.tree_size >= alone.tree_size
        and beside.plan.pass_bytes["B"] <= _UNNOTICED * alone.plan.pass_bytes["B"]
        and not beside.plan.reads_drive
    )
