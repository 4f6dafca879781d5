"""The entry point of `ntx-setup`: gathers the commands."""

from ntx.cli.program import run_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    import typer


def build_app() -> "typer.Typer":
    # Imported here, so that Ctrl-C during the imports is handled like any other.
    import typer

    from ntx_setup.cli import apply, config, doctor, drives, models, status, undo, verify_p2p, wizard

    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in (wizard, doctor, apply, status, drives, models, verify_p2p, config, undo):
        module.register(app)
    return app


def main() -> None:
    run_program("ntx-setup", build_app)
