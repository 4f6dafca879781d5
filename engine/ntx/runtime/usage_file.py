"""How often each of a mixture's experts is chosen, kept so that the next start loads the right ones."""

import json
import os
import sys

from ntx.errors import NtxError, UsageError
from ntx.files import atomic_write, read_text
from ntx.lossy.calibration import fingerprint
from ntx.model.gguf_file import GgufFile
from ntx.model.shelf import store_root
from ntx.plan.experts import ExpertUsage
from ntx.sizes import MIB

USAGE_VERSION = 1
_LARGEST_FILE = 16 * MIB


class UsageFile:
    """It only saves time, so no trouble with it stops a model."""

    def __init__(self, gguf: GgufFile, expert_count: int) -> None:
        self.path = store_root() / ".experts" / f"{fingerprint(gguf)}.json"
        self._expert_count = expert_count
        self._writable = True

    def load(self) -> ExpertUsage | None:
        if not os.path.lexists(self.path):
            return None
        try:
            document = json.loads(read_text(self.path, limit=_LARGEST_FILE))
            if (version := document["version"]) > USAGE_VERSION:
                raise UsageError(
                    f"{self.path} is usage version {version}, and this ntx reads up to {USAGE_VERSION}."
                )
            usage = ExpertUsage(int(document["rows"]), tuple(map(float, document["shares"])))
            if (
                len(usage.shares) == self._expert_count
                and 0 <= usage.rows < 1 << 62
                and all(0 <= share <= 1 for share in usage.shares)
                and any(usage.shares)
            ):
                return usage
        except NtxError as error:
            self._give_up(error)
            return None
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
            pass
        print(f"{self.path} is damaged, so the experts' usage is learnt again.", file=sys.stderr)
        return None

    def save(self, usage: ExpertUsage) -> None:
        if not self._writable:
            return
        document = {
            "version": USAGE_VERSION,
            "rows": usage.rows,
            "shares": [round(share, 6) for share in usage.shares],
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path) as file:
                file.write(json.dumps(document).encode() + b"\n")
        except (NtxError, OSError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._writable = False
        print(f"The experts' usage is not kept: {error}", file=sys.stderr)
