"""The kernel arguments that the roles ask for, gathered into one edit of the boot loader's settings."""

from collections.abc import Sequence

from ntx_setup import cmdline
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.journal import Record
from ntx_setup.changes.loaders import LOADERS, detect_loader
from ntx_setup.changes.loaders.base import Loader
from ntx_setup.errors import SetupError

KEY = "kernel-arguments of the boot loader"


def wanted_arguments(record: Record) -> list[str]:
    topics = record.get("topics", {})
    return [argument for topic in sorted(topics) for argument in topics[topic]]


def request(changes: Changes, topic: str, arguments: Sequence[str]) -> bool:
    """Replace what was asked for under this topic. Returns whether the running kernel already has it."""
    previous = changes.recall(KEY)
    loader = _find_loader(changes)
    if loader is None:
        raise SetupError(
            f"No boot loader that ntx-setup can edit was found (it knows {', '.join(LOADERS)}). "
            f"Add `{' '.join(arguments)}` to the kernel command line yourself, and leave this setting out."
        )
    record = {"loader": loader.name, "topics": previous.get("topics", {}) | {topic: list(arguments)}}
    for place, line in loader.lines_without_our_edit(changes).items():
        if obstacle := cmdline.obstacle(line, wanted_arguments(record)):
            raise SetupError(f"The command line from {place} {obstacle}: `{line.strip()}`. Mend that first.")
    changes.record(KEY, record)
    try:
        _install(changes, loader, wanted_arguments(record))
    except SetupError:
        loader.install(changes, wanted_arguments(previous))
        if previous:
            changes.record(KEY, previous)
        else:
            changes.forget(KEY)
        try:
            changes.settle()
        except SetupError as error:
            raise SetupError(
                f"{error}\nIt fails without our edit too, which has been taken back. Mend that before you "
                "reboot (look for Windows line ends in the settings, or a full /boot), and run this again."
            ) from None
        raise
    return cmdline.satisfies(changes.system.value("/proc/cmdline"), arguments)


def users_lines(changes: Changes) -> list[list[str]]:
    """The words of each command line that the next boot would get without our edit."""
    loader = _find_loader(changes)
    return [cmdline.split(line) for line in loader.lines_without_our_edit(changes).values()] if loader else []


def undo(changes: Changes, subject: str, record: Record) -> None:
    loader = _recorded_loader(changes, record)
    loader.install(changes, [])
    changes.settle()
    running = cmdline.split(changes.system.value("/proc/cmdline"))
    remaining = [] if changes.dry_run else cmdline.split(loader.generated_arguments())
    for topic, arguments in record["topics"].items():
        stale = [argument for argument in arguments if argument in running and argument not in remaining]
        changes.set_reboot_reason(topic, f"the running kernel still has {' '.join(stale)}" if stale else "")


def note_recovery_steps(changes: Changes) -> None:
    if changes.reboot_reasons:
        changes.notes.append(f"A reboot is needed: {'; '.join(changes.reboot_reasons.values())}.")
        changes.notes.append(_recovery_steps(changes))


def _find_loader(changes: Changes) -> Loader | None:
    record = changes.recall(KEY)
    return _recorded_loader(changes, record) if record else detect_loader(changes.system)


def _recorded_loader(changes: Changes, record: Record) -> Loader:
    if record["loader"] not in LOADERS:
        raise SetupError(f"The journal names an unknown boot loader, {record['loader']!r}. Upgrade ntx.")
    return LOADERS[record["loader"]](changes.system)


def _recovery_steps(changes: Changes) -> str:
    record = changes.recall(KEY)
    steps = ["If the machine does not come back, go to its console:"]
    if record:
        wanted, words = wanted_arguments(record), next(iter(users_lines(changes)), [])
        console_steps = _recorded_loader(changes, record).console_steps
        steps.append(f"- At power-on, {console_steps}. Take out: {' '.join(wanted)}")
        # Some boards start only with the likes of iommu=soft. None needs its hugepages to start.
        dropped = [words[position] for position in sorted(cmdline.plan_edit(words, wanted).dropped)]
        if switches := [word for word in dropped if cmdline.parse(word)[0] not in cmdline.HUGEPAGE_NAMES]:
            steps.append(f"- On the same line, put back: {' '.join(switches)}")
    if changes.journal.of_kind("unit"):
        units = " ".join(f"systemd.mask={unit}" for unit in changes.journal.of_kind("unit"))
        steps.append(f"- To keep ntx's units from starting, add to the kernel command line: {units}")
    if len(steps) == 1:
        steps.append("- Choose the previous kernel or the recovery entry in the boot menu.")
    else:
        steps.append("- Once it is up, run `sudo ntx-setup revert`, or revert.yml.")
    return "\n".join(steps)


def _install(changes: Changes, loader: Loader, wanted: list[str]) -> None:
    loader.install(changes, wanted)
    changes.settle()
    if not changes.dry_run and not cmdline.satisfies(generated := loader.generated_arguments(), wanted):
        raise SetupError(
            f"{loader.name}'s boot entry came out as `{generated.strip()}`, which does not give "
            f"`{' '.join(wanted)}`, so the edit was taken back. Something overrides the settings: look for a "
            "later drop-in, a hand-written entry, or a `;`, `#`, `--` or line break among the arguments."
        )
