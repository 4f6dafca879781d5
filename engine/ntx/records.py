"""The small JSON files with a version that ntx keeps for itself."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ntx.errors import UsageError
from ntx.files import atomic_write, read_text, write_error
from ntx.sizes import MIB

_LARGEST_FILE = 16 * MIB
_Record = TypeVar("_Record")


class DamagedRecordError(UsageError):
    pass


def load_record(
    path: Path, version: int, parse: Callable[[dict[str, Any]], _Record], remedy: str
) -> _Record | None:
    """None if there is no file. `parse` may assume its fields: what it trips over is damage."""
    if not os.path.lexists(path):
        return None
    try:
        document = json.loads(read_text(path, limit=_LARGEST_FILE))
        if (found := document["version"]) > version:
            raise UsageError(
                f"{path} has format version {found}, and this ntx reads up to version {version}. Upgrade ntx."
            )
        return parse(document)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        raise DamagedRecordError(f"{path} is damaged, or is another kind of file. {remedy}") from None


def save_record(path: Path, version: int, fields: Mapping[str, Any], *, mode: int | None = None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from error
    with atomic_write(path) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        file.write(json.dumps({"version": version, **fields}, indent=1).encode() + b"\n")
