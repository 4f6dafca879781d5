"""The steps that the roles and the command line share."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from ntx.errors import UsageError
from ntx_setup.changes.changes import Changes, exclusive
from ntx_setup.errors import SetupError
from ntx_setup.probe.platform import probe_platform
from ntx_setup.system import System

# By name, so that a step compiles only the modules it uses: the bundle holds no bytecode.
STEPS = {
    "preflight": "preflight:apply",
    "packages": "packages:apply",
    "iommu": "iommu:apply",
    "nvidia_patch": "nvidia_patch:apply",
    "nvidia_options": "nvidia_options:apply",
    "vfio": "vfio:apply",
    "unbind": "vfio:unbind",
    "hugepages": "hugepages:apply",
    "engine_install": "engine_install:apply",
    "engine": "engine:apply",
    "fleet": "fleet:apply",
    "data_path": "data_path:apply",
    "recovery": "kernel_arguments:note_recovery_steps",
    "verify": "verify:apply",
    "revert": "revert:apply",
}


def resolve(reference: str) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return function


def require_changeable(system: System) -> None:
    if refusal := probe_platform(system).refusal:
        raise SetupError(refusal)
    if not system.is_privileged:
        raise SetupError("This needs root. Run it with sudo, or with `become` and -K under Ansible.")


def run_step(system: System, step: str, options: Mapping[str, Any], *, dry_run: bool = False) -> Changes:
    if step not in STEPS:
        raise UsageError(f"Unknown step {step!r}. Choose one of: {', '.join(STEPS)}.")
    require_changeable(system)
    try:
        with contextlib.nullcontext() if dry_run else exclusive(system):
            changes = Changes(system, dry_run=dry_run)
            resolve(STEPS[step])(changes, **options)
            changes.settle()
    except OSError as error:
        raise SetupError(
            f"{error.filename or step}: {error.strerror}. Mend that and run this again, or revert."
        ) from None
    return changes
