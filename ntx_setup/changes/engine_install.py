"""ntx itself, in a virtual environment of its own."""

import hashlib
import os
import shutil
from functools import partial

from ntx_setup.changes import engine
from ntx_setup.changes.changes import Changes
from ntx_setup.changes.journal import Record
from ntx_setup.changes.planning import ENGINE_FOLDER
from ntx_setup.changes.units import is_active, lasting_python
from ntx_setup.probe.toolchain import CUDA_HEADER_SHIM
from ntx_setup.system import System, encode

_KEY = f"software {ENGINE_FOLDER}"
_LINKS = {f"/usr/local/bin/{name}": f"{ENGINE_FOLDER}/bin/{name}" for name in ("ntx", "ntx-setup")}


def apply(changes: Changes, *, package: str) -> None:
    """package is whatever pip takes: a wheel or a checkout on the host, or a URL."""
    if not package:
        return
    system = changes.system
    # Only a digest is kept, since a URL can hold a token.
    identity = hashlib.sha256(
        (package.endswith(".whl") and system.peek(package)) or encode(package)
    ).hexdigest()
    record = changes.recall(_KEY) or {"is_ours": not system.exists(ENGINE_FOLDER), "links": []}
    if record.get("installed") == identity and system.exists(f"{ENGINE_FOLDER}/bin/ntx"):
        return
    links = sorted({*record["links"], *(link for link in _LINKS if not system.exists(link))})
    changes.record(_KEY, record | {"links": links})
    changes.act(
        f"install ntx in {ENGINE_FOLDER}", partial(_install, system, lasting_python(changes), package)
    )
    if is_active(changes, engine.UNIT):
        changes.owe(("systemctl", "try-restart", engine.UNIT))
    changes.record(_KEY, record | {"links": links, "installed": identity})


def undo(changes: Changes, folder: str, record: Record) -> None:
    system = changes.system
    for link in record["links"]:
        if system.link(link) == _LINKS.get(link):
            changes.act(f"remove {link}", partial(system.remove, link))
    if record["is_ours"] and system.exists(folder):
        changes.act(f"remove {folder}", partial(_remove_environment, system, folder))


def _install(system: System, python: str, package: str) -> None:
    folder = system.path(ENGINE_FOLDER)
    flags = {"NVCC_PREPEND_FLAGS": f"-isystem {CUDA_HEADER_SHIM}"} if system.exists(CUDA_HEADER_SHIM) else {}
    previous_umask = os.umask(0o022)  # the service's user must be able to run it
    try:
        if not (folder / "bin/pip").exists():
            system.run(python, "-m", "venv", str(folder))
        pip = [str(folder / "bin/pip"), "install", "--quiet"]
        if (folder / "bin/ntx").exists():  # a new build may carry the old version number
            system.run(*pip, "--force-reinstall", "--no-deps", "--", package, env=flags)
        system.run(*pip, "--", package, env=flags)
    finally:
        os.umask(previous_umask)
    for link, target in _LINKS.items():
        if not system.exists(link):
            system.path(link).symlink_to(target)


def _remove_environment(system: System, folder: str) -> None:
    """Only what venv and pip made: a model kept beside them stays."""
    for name in ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore"):
        path = system.path(f"{folder}/{name}")
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if not system.names(folder):
        system.path(folder).rmdir()
