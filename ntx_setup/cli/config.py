"""`ntx-setup config`."""

import functools
import os
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ntx.cli.options import ModelArgument, with_runtime_options
from ntx.errors import BudgetError, NtxError
from ntx.files import atomic_write
from ntx.plan.config import SYSTEM_CONFIG, Config, default_config_paths, load_config, write_config
from ntx.plan.options import RuntimeOptions
from ntx.plan.settings import ServerSettings
from ntx.sizes import MIB
from ntx_setup import serving

if TYPE_CHECKING:
    from ntx.gguf.file import GgufFile
    from ntx.runtime.setup import Setup

_PROBE_SECONDS = 0.5


def register(app: typer.Typer) -> None:
    app.command("config")(config)


@with_runtime_options
def config(
    model: ModelArgument,
    options: RuntimeOptions,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write. Default: where `ntx serve` looks.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to serve on. Default: as it was.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to serve on. Default: as it was.")] = None,
) -> None:
    """Measure this host, and write the tier config that `ntx serve` runs from."""
    from ntx.cli.measure import config_of, describe_plan
    from ntx.measure.forecast import forecast
    from ntx.store.models import open_model

    path = output or _default_path()
    old = _old_config(path)
    server = replace(
        old.server,
        host=old.server.host if host is None else host,
        port=old.server.port if port is None else port,
    )
    gguf = open_model(model)
    options, remarks = _prefer_the_drives(gguf, options)
    setup, advice = _with_drafting(gguf, options, server)
    print("Measuring this host.", file=sys.stderr)
    lines = [*describe_plan(setup, forecast(setup, _PROBE_SECONDS)), _describe_host(setup), *remarks, *advice]
    lines += _describe_serving(setup, is_for_the_service=path == SYSTEM_CONFIG)

    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)  # whatever root's umask, the service must get in
    previous = path.read_bytes() if path.is_file() else None
    if previous is not None:
        with atomic_write(f"{path}.previous") as file:
            file.write(previous)
    write_config(path, replace(config_of(setup, server), power=old.power), "\n".join(lines))
    if previous is None:
        path.chmod(0o644)
    kept = f", and kept the old one as {path.name}.previous" * (previous is not None)
    found = next(filter(os.path.lexists, default_config_paths()), None)
    command = "ntx serve" if found == path else f"ntx serve --config {path}"
    print(*lines, f"Wrote {path}{kept}. Start the server with: {command}", sep="\n")


def _default_path() -> Path:
    places = default_config_paths()
    return SYSTEM_CONFIG if os.geteuid() == 0 and SYSTEM_CONFIG in places else places[0]


def _old_config(path: Path) -> Config:
    """Measuring again must not open a port, or drop a key or a limit on heat."""
    try:
        return load_config(path) if os.path.lexists(path) else Config()
    except NtxError as error:
        print(f"The old server settings are not carried over. {error}", file=sys.stderr)
        return Config()


def _prefer_the_drives(gguf: "GgufFile", options: RuntimeOptions) -> tuple[RuntimeOptions, list[str]]:
    """Whoever wrote a model to a drive means it to be read there, even if its file measured faster."""
    from ntx.drive.source import find_on_bound_drives
    from ntx.runtime.sources import DRIVE_SOURCES
    from ntx.runtime.verified import load_verified

    try:
        verified = load_verified() if options.source == "auto" else None
        ranking = verified.fastest_first if verified else []
        if "vfio" not in ranking or ranking[0] in DRIVE_SOURCES:
            return options, []
        find_on_bound_drives(gguf.paths)
    except NtxError:  # `auto` will say why
        return options, []
    remark = f'The source is vfio because the model is on a bound drive. "{ranking[0]}" measured faster.'
    return replace(options, source="vfio"), [remark]  # unlike p2p, it works for a service without root


def _with_drafting(
    gguf: "GgufFile", options: RuntimeOptions, server: ServerSettings
) -> tuple["Setup", list[str]]:
    from ntx.runtime.draft_advice import advise_drafting
    from ntx.runtime.setup import prepare
    from ntx.store.models import list_models

    candidates = sorted(gguf.paths[0].absolute().parent.glob("*.gguf"))
    if os.geteuid() == 0:
        # The service runs as another user, who can reach the model's folder but not root's store.
        candidates = [path for path in candidates if path.is_file() and path.stat().st_mode & stat.S_IROTH]
        candidates = [path for path in candidates if not path.is_symlink()]
    else:
        candidates += [listing.path for listing in list_models() if listing.path]
    planned = functools.partial(prepare, gguf, for_server=True, sequences=server.parallel)
    setup = planned(options)
    advised, remark = advise_drafting(gguf, setup.plan, options, candidates)
    if advised == options:
        return setup, [remark] * bool(remark)
    del setup  # drafting needs another plan, which must find the device and the drives free
    try:
        return planned(advised), [remark] * bool(remark)
    except BudgetError:
        return planned(options), ["Drafting is off: the budgets have no room for it."]


def _describe_serving(setup: "Setup", *, is_for_the_service: bool) -> list[str]:
    from ntx.plan.report import plan_fields
    from ntx_setup.changes.users import SERVICE_HOME

    plan, options = plan_fields(setup.plan), setup.options
    folder = options.prefix_cache_dir and options.prefix_cache_dir.absolute()
    lines = [
        *serving.describe_table(plan),
        *(() if options.ctx else serving.describe_context(plan)),
        serving.describe_prefix_cache(options.prefix_cache, str(folder or "the server's store")),
    ]
    if is_for_the_service and options.prefix_cache and folder and not folder.is_relative_to(SERVICE_HOME):
        lines.append(
            f"ntx.service may write only in {SERVICE_HOME}. To open that folder to it, run "
            "`sudo ntx-setup apply` with --model and the same two flags."
        )
    return lines


def _describe_host(setup: "Setup") -> str:
    """Every path, whether or not this plan uses it."""
    from ntx import _native
    from ntx.runtime.rates import measure_contention, measure_drive

    host, buffer = setup.plan.host, 256 * MIB
    rates = {
        "link": _native.link_rate(setup.device.native, buffer // 4, _PROBE_SECONDS) if host.gpu else 0,
        "RAM": _native.ram_rates(None, host.threads, buffer, _PROBE_SECONDS)[0],
        "CPU kernels": measure_contention(setup, [1])[1].cpu,
        f"drive by {setup.source.native.name}": measure_drive(setup, _PROBE_SECONDS),
    }
    return "This host: " + ", ".join(f"{name} {rate / 1e9:.2f} GB/s" for name, rate in rates.items() if rate)
