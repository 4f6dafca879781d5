from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ntx_setup import cmdline
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.journal import Record
from ntx_setup.system import System


class Loader(ABC):
    name: ClassVar[str]
    console_steps: ClassVar[str]  # how to edit the command line for one boot

    def __init__(self, system: System) -> None:
        self.system = system

    @abstractmethod
    def is_in_use(self) -> bool: ...

    @abstractmethod
    def lines_without_our_edit(self, changes: Changes) -> dict[str, str]:
        """Each command line as the user's own settings give it, by the place that holds it."""

    @abstractmethod
    def install(self, changes: Changes, wanted: Sequence[str]) -> None:
        """Make wanted the whole of our edit. Nothing wanted takes the edit out again."""

    @abstractmethod
    def generated_arguments(self) -> str:
        """The command line in the entry that will be booted."""


class LineLoader(Loader):
    """A loader without drop-ins, whose command lines are edited where they stand."""

    _KEY = "command-lines before our edit"

    @abstractmethod
    def read_lines(self) -> dict[str, str]:
        """Each command line, by the place that holds it."""

    @abstractmethod
    def write_lines(self, changes: Changes, current: dict[str, str], lines: dict[str, str]) -> None: ...

    def same(self, line: str, other: str) -> bool:
        return line == other

    def lines_without_our_edit(self, changes: Changes) -> dict[str, str]:
        return self._originals(changes.recall(self._KEY), self.read_lines())

    def install(self, changes: Changes, wanted: Sequence[str]) -> None:
        record, current = changes.recall(self._KEY), self.read_lines()
        originals = self._originals(record, current)
        lines = {place: cmdline.edit_line(line, wanted) for place, line in originals.items()}
        differing = [place for place in lines if not self.same(current[place], lines[place])]
        if differing:
            # Until the write has ended, either the earlier edit or the new one may be in place.
            edits = [list(wanted), *record.get("edits", [])]
            changes.record(self._KEY, {"originals": originals, "edits": edits})
            for place in differing:
                changes.show(place, current[place] + "\n", lines[place] + "\n")
            self.write_lines(changes, current, lines)
        if not wanted:
            changes.forget(self._KEY)
        elif differing or record:
            changes.record(self._KEY, {"originals": originals, "edits": [list(wanted)]})

    def _originals(self, record: Record, lines: dict[str, str]) -> dict[str, str]:
        return {place: self._original(record, place, line) for place, line in lines.items()}

    def _original(self, record: Record, place: str, line: str) -> str:
        if not record.get("originals"):
            return line
        originals, edits = record["originals"], record["edits"]
        # The entry of a kernel installed since then has inherited our edit from the first place.
        original: str = originals.get(place, next(iter(originals.values())))
        if any(self.same(line, cmdline.edit_line(original, wanted)) for wanted in edits):
            return original
        for wanted in edits:
            line = cmdline.undo_edit(line, original, wanted)
        return line
