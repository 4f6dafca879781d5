"""kernelstub, as on Pop!_OS."""

import json

from ntx_setup.changes.changes import Changes
from ntx_setup.changes.loaders.base import LineLoader
from ntx_setup.changes.loaders.systemd_boot import SystemdBoot, entry_files, entry_options
from ntx_setup.errors import SetupError

_CONFIGURATION = "/etc/kernelstub/configuration"


class Kernelstub(LineLoader):
    name = "kernelstub"
    console_steps = SystemdBoot.console_steps

    def is_in_use(self) -> bool:
        return self.system.exists(_CONFIGURATION) and self.system.which("kernelstub") is not None

    def read_lines(self) -> dict[str, str]:
        try:
            options = json.loads(self.system.value(_CONFIGURATION))["user"]["kernel_options"]
            return {_CONFIGURATION: options if isinstance(options, str) else " ".join(filter(None, options))}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SetupError(f"{_CONFIGURATION} is damaged. Run `sudo kernelstub -p` to see how.") from None

    def write_lines(self, changes: Changes, current: dict[str, str], lines: dict[str, str]) -> None:
        # --add-options skips a repeated word and --delete-options shuffles the rest; either breaks hugepages.
        # An empty value would be ignored, hence the space.
        command = ["kernelstub", f"--options={lines[_CONFIGURATION] or ' '}"]
        changes.run(f"run {' '.join(command)}", *command)

    def generated_arguments(self) -> str:
        entries = entry_files(self.system, "*-current")
        return entry_options(self.system, entries[0]) if entries else ""
