"""From the MODEL argument to a loaded model, with all that is cheap to check done before the weights."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ntx.plan.options import RuntimeOptions
from ntx.progress import note

if TYPE_CHECKING:
    from ntx.decode.prompts import PromptEncoder
    from ntx.decode.scheduler import Scheduler
    from ntx.decode.texts import Task, TextEncoder
    from ntx.gguf.file import GgufFile
    from ntx.power.monitor import Monitor
    from ntx.runtime.runner import Runner
    from ntx.runtime.setup import Setup
    from ntx.store.modelfile import Modelfile

# Two models that were planned at once would both count on the same free memory.
_LOADING = threading.RLock()


def set_up(gguf: "GgufFile", options: RuntimeOptions, parallel: int, *, on_trial: bool = False) -> "Setup":
    """The device, the source and the plan, for `parallel` answers at once. A trial is never loaded."""
    from ntx.runtime.setup import prepare

    return prepare(gguf, options, sequences=parallel, for_server=on_trial, for_loading=not on_trial)


@dataclass(frozen=True)
class OpenedModel:
    """Imports wait until they are needed, so that `ntx --help` and the other commands start quickly."""

    gguf: "GgufFile"
    prompts: "PromptEncoder"
    options: RuntimeOptions
    longest_context: int  # the planner may settle on less
    modelfile: "Modelfile | None" = None
    task: "Task" = "generate"
    texts: "TextEncoder | None" = None  # for the other tasks

    @staticmethod
    def open(name: str, options: RuntimeOptions, *, for_any_task: bool = False) -> "OpenedModel":
        from ntx.decode.defaults import manifest_defaults
        from ntx.decode.opening import Opening
        from ntx.decode.prompts import PromptEncoder
        from ntx.decode.texts import TextEncoder, task_of
        from ntx.families.description import read_network
        from ntx.store.modelfile import read_modelfile
        from ntx.store.models import open_model

        gguf = open_model(name)
        network, modelfile = read_network(gguf), read_modelfile(name)
        if not for_any_task:
            network.require_logits()
        trained = network.trained_context
        options = replace(options, ctx=modelfile.context(options.ctx, trained))
        prompts = PromptEncoder(gguf, options.chat_template, options.thinking_budget)
        prompts.opening = Opening(modelfile.system, modelfile.messages)
        prompts.sampling_defaults |= manifest_defaults(modelfile.parameters) | options.sampling
        opened = OpenedModel(gguf, prompts, options, options.ctx or trained, modelfile)
        if not network.pooling:
            return opened
        texts = TextEncoder(gguf.metadata, network, prompts.tokenizer)
        # Documents would push the chats' prefixes off the drive.
        return replace(
            opened,
            options=replace(options, prefix_cache=None, lookup=False),
            task=task_of(network),
            texts=texts,
        )

    def load(self, parallel: int = 1) -> "Runner":
        """What the process holds at this moment counts against the RAM budget, so call it last."""
        from ntx.runtime.runner import Runner
        from ntx.runtime.sharing import choose_sharing

        with _LOADING:
            setup = set_up(self.gguf, self.options, parallel)
            sharing = choose_sharing(setup)
            for line in setup.summary(sharing):
                note(line)
            return Runner(setup, sharing, report=True, keeps_usage=True, keeps_prefixes=True)

    def scheduler(self, runner: "Runner", parallel: int = 1) -> "Scheduler":
        from ntx.decode.draft.assembly import speculation_of
        from ntx.decode.pooling import PoolingScheduler
        from ntx.decode.scheduler import Scheduler

        if self.texts:
            return PoolingScheduler(runner, self.prompts.tokenizer)
        return Scheduler(runner, self.prompts.tokenizer, parallel, speculation_of(runner))

    @contextlib.contextmanager
    def serving(
        self, parallel: int, monitor: "Monitor | None" = None
    ) -> Iterator[tuple["Scheduler", "Runner"]]:
        from ntx.power.sensors import Sensors, find_sensors

        with self.load(parallel) as runner, contextlib.ExitStack() as stack:
            if monitor:
                monitor.watch(find_sensors(runner.setup))
                stack.callback(monitor.watch, Sensors())  # or a thermometer would keep its drive open
            yield self.scheduler(runner, parallel), runner
