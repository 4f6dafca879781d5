"""`ntx serve`: the server."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ntx.cli.loading import OpenedModel
from ntx.cli.options import (
    MODEL_HELP,
    POWER_PANEL,
    Command,
    expand_parameter,
    given_settings,
    read_config,
    runtime_flags,
    setting_flags,
)
from ntx.errors import UsageError
from ntx.plan.config import Config, default_config_paths
from ntx.plan.settings import POWER_SETTINGS, RUNTIME_SETTINGS, SERVER_SETTINGS

_PANEL = "Server"


def register(app: typer.Typer) -> None:
    app.command()(serve)


def _with_config(command: Command) -> Command:
    flags = [
        *setting_flags(SERVER_SETTINGS, _PANEL),
        *runtime_flags(),
        *setting_flags(POWER_SETTINGS, POWER_PANEL),
    ]
    return expand_parameter(command, "config", flags, _flags_over_config)


def _flags_over_config(arguments: dict[str, Any]) -> Config:
    path: Path | None = arguments["config_path"]
    if path is None and arguments["model"] is None:
        path = _find_config()
    config = read_config(path)
    if arguments["model"] is None and config.model is None:
        raise UsageError(f'{path} names no model. Add a line model = "..." at its top, or give MODEL.')
    return Config(
        config.model,
        replace(config.runtime, **given_settings(RUNTIME_SETTINGS, arguments)),
        replace(config.server, **given_settings(SERVER_SETTINGS, arguments)),
        power=replace(config.power, **given_settings(POWER_SETTINGS, arguments)),
    )


def _find_config() -> Path:
    places = default_config_paths()
    for path in places:
        if os.path.lexists(path):
            return path
    raise UsageError(
        f"No MODEL was given, and there is no config file at {' or '.join(map(str, places))}. "
        "Give MODEL, or write a config with `ntx plan MODEL --write-config FILE`."
    )


@_with_config
def serve(
    config: Config,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Default: the config file's.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--api-key",
            metavar="KEY",
            help="The key that clients must send. Other users can see flags; prefer NTX_API_KEY or a file.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    from ntx.serve.access import AccessPolicy
    from ntx.serve.listener import Endpoint

    settings = config.server
    if api_key is None and settings.api_key_file is None:
        api_key = os.environ.get("NTX_API_KEY") or None
    endpoint = Endpoint.resolve(settings.host, settings.port)
    policy = AccessPolicy.of(settings, api_key, loopback=endpoint.is_loopback)
    with endpoint.listen() as listener:
        opened = _open_models(model or config.model or "", config)

        from ntx.serve import server
        from ntx.serve.dialect import Dialect
        from ntx.serve.service import ServedModel, Service

        service = Service(
            [ServedModel(name, Dialect(each.prompts)) for name, each in opened.items()],
            settings,
            config.power,
        )
        loads = {
            name: partial(each.serving, settings.parallel, service.monitor) for name, each in opened.items()
        }
        server.serve(service, policy, listener, settings, loads)


def _open_models(first: str, config: Config) -> dict[str, OpenedModel]:
    """By their names in the API. What belongs to one model, such as its draft, applies only to the first."""
    opened = {
        _printable(config.server.model_name or _public_name(first)): OpenedModel.open(first, config.runtime)
    }
    shared = replace(
        config.runtime, draft=None, self_spec=False, skip_threshold=None, requant=None, calibration=None
    )
    for entry in config.server.also:
        name, named, model = entry.partition("=")
        if not named or os.path.lexists(entry):
            name, model = _public_name(entry), entry
        if not name or _printable(name) in opened:
            raise UsageError(f"Each model needs a name of its own, and {entry!r} has none. Write NAME=MODEL.")
        opened[_printable(name)] = OpenedModel.open(model, shared)
    return opened


def _public_name(model: str) -> str:
    """Clients need not learn where the file lies."""
    return Path(model).absolute().name.removesuffix(".gguf") if os.path.lexists(model) else model


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
