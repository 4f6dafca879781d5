"""Versioned JSON files."""

import json
from typing import Any, cast

from ntx_setup.errors import SetupError
from ntx_setup.system import System

VERSION = 1

RUN_FOLDER = "/run/ntx-setup"  # emptied by a reboot, which is what ends the facts kept there
REBOOT_REASONS = f"{RUN_FOLDER}/reboot.json"
BOUND_DRIVES = f"{RUN_FOLDER}/bound.json"
_SHAPES: dict[str, object] = {
    REBOOT_REASONS: {str: str},
    BOUND_DRIVES: {str: {"serial": str, "model": str, "size": int, "restore": {str: str}}},
}


def fits(value: object, shape: object) -> bool:
    """A shape is a type, [SHAPE] for a list, {str: SHAPE} for a table, or a dict of required fields."""
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, cast(type, shape))
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(fits(item, shape[str]) for item in value.values())
    return all(field in value and fits(value[field], shape[field]) for field in shape)


def damaged(system: System, name: str, sign: str) -> SetupError:
    return SetupError(f"{system.path(name)} is damaged ({sign}). Restore it from a backup, or move it away.")


def load(system: System, name: str, shape: object = dict) -> dict[str, Any]:
    """The file's content without its version; empty if there is no file."""
    text = system.read(name)
    if text is None:
        return {}
    try:
        content = dict(json.loads(text.removeprefix("\ufeff")))
        version = int(content.pop("version"))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise damaged(system, name, f"{type(error).__name__}: {error}") from None
    if version > VERSION:
        raise SetupError(
            f"{system.path(name)} has format version {version}, and this ntx-setup reads up to {VERSION}. "
            "Upgrade ntx."
        )
    if not fits(content, _SHAPES.get(name, shape)):
        raise damaged(system, name, "a field is missing or of the wrong type")
    return content


def dumps(content: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **content}, indent=1) + "\n"


def save(system: System, name: str, content: dict[str, Any], mode: int = 0o644) -> None:
    """Empty content removes the file."""
    if content:
        system.write(name, dumps(content), mode)
    else:
        system.remove(name)
