"""The tier config: a TOML file that names a model, its budgets and the server's settings."""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ntx.errors import NtxError, UsageError
from ntx.files import atomic_write, read_text
from ntx.plan.options import RuntimeOptions
from ntx.plan.settings import (
    POWER_SETTINGS,
    RUNTIME_SETTINGS,
    SERVER_SETTINGS,
    Kind,
    PowerSettings,
    ServerSettings,
    Setting,
)
from ntx.sizes import GIB, KIB, MIB, parse_size

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = MIB
SYSTEM_CONFIG = Path("/etc/ntx/config.toml")

_SECTIONS = {"runtime": RUNTIME_SETTINGS, "server": SERVER_SETTINGS, "power": POWER_SETTINGS}
_MODEL = Setting("model", Kind.TEXT, "A GGUF file, a Hugging Face name or ollama:NAME.")
_HARDWARE = Setting("hardware", Kind.TEXTS, "What this file was made for. ntx warns on other hardware.")
_TOP_LEVEL_KEYS = ("version", "model", "hardware", *_SECTIONS)
_TOML_TYPES = {
    Kind.TEXT: (str,),
    Kind.INTEGER: (int,),
    Kind.NUMBER: (int, float),
    Kind.SIZE: (str, int),
    Kind.SWITCH: (bool,),
    Kind.PATH: (str,),
    Kind.TEXTS: (list,),
}


@dataclass(frozen=True)
class Config:
    model: str | None = None
    runtime: RuntimeOptions = field(default_factory=RuntimeOptions)
    server: ServerSettings = field(default_factory=ServerSettings)
    hardware: tuple[str, ...] = ()
    power: PowerSettings = field(default_factory=PowerSettings)


def default_config_paths() -> list[Path]:
    """Where `ntx serve` looks when it is given neither a model nor a file, in order."""
    if named := os.environ.get("NTX_CONFIG"):
        return [Path(named)]
    # The XDG specification has relative paths ignored.
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not folder.is_absolute():
        folder = _expand_home("~/.config")
    return [folder / "ntx" / "config.toml", SYSTEM_CONFIG]


def load_config(path: Path) -> Config:
    try:
        document = tomllib.loads(read_text(path, limit=MAX_CONFIG_BYTES))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path} nests too deeply to be an ntx config file.") from None
    try:
        return _parse(document, path.absolute().parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def write_config(path: Path, config: Config, comment: str = "") -> None:
    """Settings left at their default are written as comments, so that the file lists them all."""
    lines = [f"# {_printable(line)}".rstrip() for line in comment.splitlines()]
    lines += [f"version = {CONFIG_VERSION}", *_describe([_MODEL, _HARDWARE], config, Config())]
    for section, settings in _SECTIONS.items():
        values = getattr(config, section)
        lines += ["", f"[{section}]", *_describe(settings, values, type(values)())]
    try:
        content = "\n".join([*lines, ""]).encode()
    except UnicodeEncodeError:
        raise NtxError(f"{path} cannot hold a path that is not UTF-8. Rename the file it names.") from None
    with atomic_write(path) as file:
        file.write(content)


def _parse(document: Mapping[str, Any], folder: Path) -> Config:
    # Before the keys: a newer file's unknown keys are not misspellings.
    version = document.get("version", CONFIG_VERSION)
    if type(version) is not int or version < 1:
        raise UsageError(f"version must be a whole number. Write: version = {CONFIG_VERSION}")
    if version > CONFIG_VERSION:
        raise UsageError(
            f"this is config version {version}, and this ntx reads up to version {CONFIG_VERSION}. "
            "Upgrade ntx, or write the file again with `ntx plan MODEL --write-config FILE`."
        )
    _refuse_unknown_keys(document, _TOP_LEVEL_KEYS, "")
    model = _convert(_MODEL, document["model"], folder) if "model" in document else None
    runtime = _read_section(document, "runtime", folder)
    runtime["draft"] = _model_beside(runtime.get("draft"), folder)
    return Config(
        _model_beside(model, folder),
        RuntimeOptions(**runtime),
        ServerSettings(**_read_section(document, "server", folder)),
        _convert(_HARDWARE, document.get("hardware", []), folder),
        PowerSettings(**_read_section(document, "power", folder)),
    )


def _model_beside(model: str | None, folder: Path) -> str | None:
    if model and os.path.exists(beside := folder / _expand_home(model)):  # noqa: PTH110 (never raises)
        return str(beside)
    return model or None


def _read_section(document: Mapping[str, Any], section: str, folder: Path) -> dict[str, Any]:
    table = document.get(section, {})
    if not isinstance(table, dict):
        raise UsageError(f"{section} must be a table. Put its keys under a line [{section}].")
    settings = {setting.name: setting for setting in _SECTIONS[section]}
    _refuse_unknown_keys(table, settings, section)
    return {key: _convert(settings[key], value, folder) for key, value in table.items()}


def _refuse_unknown_keys(keys: Iterable[str], known: Collection[str], section: str) -> None:
    homes = {setting.name: name for name, settings in _SECTIONS.items() for setting in settings}
    homes |= dict.fromkeys(_TOP_LEVEL_KEYS, "")
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(key[:100].lower(), homes, n=1, cutoff=0)[0]
            raise UsageError(
                f"unknown key {key[:100]!r} {_place(section)}. "
                f"The nearest known key is {nearest!r} {_place(homes[nearest])}."
            )


def _place(section: str) -> str:
    return f"in [{section}]" if section else "at the top of the file"


def _convert(setting: Setting, value: Any, folder: Path) -> Any:
    if type(value) not in _TOML_TYPES[setting.kind] or (
        isinstance(value, list) and not all(isinstance(item, str) for item in value)
    ):
        raise UsageError(f"{setting.name} must be {setting.kind.value}, not {value!r:.80}.")
    if isinstance(value, str) and "\0" in value:
        raise UsageError(f"{setting.name} holds a NUL character. Remove it.")
    if isinstance(value, int) and value.bit_length() > 64:
        raise UsageError(f"{setting.name} is larger than TOML's numbers may be. Check it.")
    match setting.kind:
        case Kind.SIZE if isinstance(value, str):
            return parse_size(value)
        case Kind.PATH:
            return folder / _expand_home(value)
        case Kind.TEXTS:
            return tuple(value)
    return value


def _expand_home(path: str) -> Path:
    # Path.expanduser raises where the account has no home, as a service's may not.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _describe(settings: Sequence[Setting], values: object, defaults: object) -> Iterator[str]:
    for setting in settings:
        value = getattr(values, setting.name)
        yield f"# {setting.help}"
        if value is None:
            yield f"# {setting.name} ="
        else:
            prefix = "# " if value == getattr(defaults, setting.name) else ""
            yield f"{prefix}{setting.name} = {_toml_value(setting, value)}"


def _toml_value(setting: Setting, value: Any) -> str:
    if setting.kind is Kind.SIZE:
        units = (("G", GIB), ("M", MIB), ("K", KIB), ("", 1))
        value = next(f"{value // scale}{unit}" for unit, scale in units if value % scale == 0)
    elif setting.kind is Kind.PATH:
        value = str(value.absolute())
    # JSON's scalars and lists are TOML's too, except that TOML also wants DEL escaped.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)
