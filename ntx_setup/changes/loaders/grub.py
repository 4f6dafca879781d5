"""GRUB as Debian and Ubuntu set it up.

The settings are shell code in several files, with any quoting. So none of them is edited: a drop-in that is
sourced last works on the values they leave.
"""

import re
import shlex
import textwrap
from collections.abc import Sequence

from ntx_setup import cmdline
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.files import block, put_file, take_back_file, text_before_block
from ntx_setup.changes.loaders.base import Loader
from ntx_setup.errors import SetupError

DROP_IN = "/etc/default/grub.d/zzz-ntx.cfg"
_SETTINGS = "/etc/default/grub"
_GENERATED = "/boot/grub/grub.cfg"
# Recovery entries leave out the second, so our arguments go there.
_VARIABLES = ("GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT")

# GRUB's script ends a command at a newline, a semicolon or a comment, unless it is quoted or escaped.
_BOOT_ENTRY = re.compile(
    r"""^[ \t]*linux(?:efi|16)?[ \t]+\S+((?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<![ \t])#|[^\n;#\\"'])*)""",
    re.MULTILINE | re.DOTALL,
)
_POOL_WORD = '(default.)?hugepagesz?=[0-9A-Za-z:,"]*'  # for grep and Python alike

_PRINT_VARIABLES = r"""
unset GRUB_CMDLINE_LINUX GRUB_CMDLINE_LINUX_DEFAULT
ntx_last_lines=$1
shift
for settings; do . "$settings" >&2; done
eval "$ntx_last_lines" >&2
printf '%s\0%s' "${GRUB_CMDLINE_LINUX-}" "${GRUB_CMDLINE_LINUX_DEFAULT-}"
"""

_EDIT_FUNCTION = r"""# Usage: ntx_edit LINE DROP ADD
# Prints LINE without the words in DROP (WORD#N is the Nth WORD), and with those in ADD.
ntx_edit() {
    line=$1 drop=$2 add=$3 LC_ALL=C awk 'BEGIN {
        rest = ENVIRON["line"]; drop = " " ENVIRON["drop"] " "; add = ENVIRON["add"]
        while (match(rest, /([^ \t\r\n"]|"[^"]*")+/)) {
            word = substr(rest, RSTART, RLENGTH)
            if (word == "--") break
            if (!index(drop, " " word "#" (++seen[word]) " ")) out = out substr(rest, 1, RSTART + RLENGTH - 1)
            rest = substr(rest, RSTART + RLENGTH)
        }
        print out (out != "" && add != "" ? " " : "") add (rest ~ /^--/ ? " " : "") rest
    }'
}
"""

# Dropping words from pools that have changed since could hand a count of 2 MiB pages to the 1 GiB size.
_WHILE_POOLS_STAND = r"""ntx_pools() {{
    printf '%s\n' "$GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT" |
        LC_ALL=C grep -aEo '{pattern}' | tr '\n' ' '
}}
if [ "$(ntx_pools)" = {pools} ]; then
{with_pool}else
    echo "ntx-setup: your hugepage arguments have changed, so ntx's are left out. Apply them again." >&2
{without_pool}fi
"""


class Grub(Loader):
    name = "GRUB"
    console_steps = (
        "hold Shift or tap Esc for the GRUB menu, press e, edit the line that starts with `linux`, "
        "and press Ctrl-X"
    )

    def is_in_use(self) -> bool:
        return self.system.exists(_GENERATED) and self.system.which("update-grub") is not None

    def lines_without_our_edit(self, changes: Changes) -> dict[str, str]:
        return {_SETTINGS: " ".join(self._values())}

    def install(self, changes: Changes, wanted: Sequence[str]) -> None:
        # Taking our edit out reads no settings, so it works however they have been broken since.
        if code := _shell_code(self._values(), wanted) if wanted else "":
            put_file(changes, DROP_IN, block(code), then=("update-grub",))
        else:
            take_back_file(changes, DROP_IN)
        if not cmdline.satisfies(self.generated_arguments(), wanted):
            changes.owe(("update-grub",))

    def generated_arguments(self) -> str:
        entry = _BOOT_ENTRY.search(self.system.value(_GENERATED))
        return entry[1].replace("\\\n", "") if entry else ""

    def _values(self) -> list[str]:
        """The two variables as grub-mkconfig has them when it comes to our block."""
        # A third-party drop-in that sorts after ours is not ours to edit; the check of the result finds it.
        drop_ins = [name for name in self.system.glob(f"{_SETTINGS}.d/[!.]*.cfg") if name < DROP_IN]
        paths = [self.system.path(name) for name in [_SETTINGS, *drop_ins]]
        settings = [str(path) for path in paths if path.is_file()]
        last_lines = text_before_block(self.system.read(DROP_IN) or "")
        done = self.system.attempt("sh", "-c", _PRINT_VARIABLES, "sh", last_lines, *settings)
        if done.returncode or done.stdout.count("\0") != 1:
            raise SetupError(
                f"GRUB's settings cannot be read: {done.stderr.strip() or 'one of the files calls exit'}. "
                f"Mend {_SETTINGS} or its drop-ins, until `sudo update-grub` works."
            )
        return done.stdout.split("\0")


def _shell_code(values: list[str], wanted: Sequence[str]) -> str:
    """Empty if the values need no edit."""
    switches = [argument for argument in wanted if cmdline.parse(argument)[0] not in cmdline.HUGEPAGE_NAMES]
    code, without_pool = _assignments(values, wanted), _assignments(values, switches)
    if code != without_pool:
        code = _WHILE_POOLS_STAND.format(
            pattern=_POOL_WORD,
            pools=shlex.quote("".join(f"{word[0]} " for word in re.finditer(_POOL_WORD, " ".join(values)))),
            with_pool=textwrap.indent(code, "    "),
            without_pool=textwrap.indent(without_pool, "    "),
        )
    return code and _EDIT_FUNCTION + code


def _assignments(values: list[str], wanted: Sequence[str]) -> str:
    lists_of_words = [cmdline.split(value) for value in values]
    edit = cmdline.plan_edit([word for words in lists_of_words for word in words], wanted)
    code, start = "", 0
    for variable, words in zip(_VARIABLES, lists_of_words, strict=True):
        dropped = [
            f"{word}#{words[: position + 1].count(word)}"
            for position, word in enumerate(words)
            if start + position in edit.dropped
        ]
        added = edit.added if variable == _VARIABLES[-1] else []
        if dropped or added:
            lists = shlex.join([" ".join(dropped), " ".join(added)])
            code += f'{variable}=$(ntx_edit "${variable}" {lists})\n'
        start += len(words)
    return code
