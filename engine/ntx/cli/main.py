"""The entry point of `ntx`: gathers the commands, and turns failures into a message and an exit code."""

import io
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

from ntx import __version__
from ntx.errors import NtxError

if TYPE_CHECKING:
    import typer


def build_app() -> "typer.Typer":
    # Imported here, so that Ctrl-C during the imports is handled like any other.
    import typer

    from ntx.cli import batch, chat, fleet, measure, models, quality, run, serve

    app = typer.Typer(
        help="Run language models that are too big for your GPU.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they can show local variables, and so prompts and keys
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(wanted: bool) -> None:
        if wanted:
            print(f"ntx {__version__}")
            raise typer.Exit

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        pass

    for commands in (run, chat, serve, batch, fleet, measure, quality, models):
        commands.register(app)
    return app


def main() -> None:
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot show
    try:
        try:
            build_app()(prog_name="ntx")
        finally:
            # A closed pipe or a full disk shows here, where it can be handled, and not at exit.
            sys.stdout.flush()
    except NtxError as error:
        _exit(error.exit_code, str(error))
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _exit(1)
    except MemoryError:
        _exit(1, "Out of memory. Close other programs, or lower --ram or --ctx.")
    except OSError as error:
        cause = error.strerror or str(error)
        _exit(1, f"{error.filename}: {cause}." if error.filename else f"{cause}.")


def _replace_closed_streams() -> None:
    """After `>&-` Python has no stream, and the next file opened would take its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def _exit(code: int, message: str = "") -> None:
    if message:
        print(f"ntx: {message}", file=sys.stderr)
    # Output that could not be written would be tried again, noisily, at exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(code)
