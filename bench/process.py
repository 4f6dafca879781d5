"""Runs a program under a case's RAM limit, and watches its VRAM from outside."""

import contextlib
import contextvars
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ntx.errors import NtxError
from ntx.runtime import nvml

_CGROUPS = Path("/sys/fs/cgroup")
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 10
_TIME_LIMIT = contextvars.ContextVar[float | None]("time_limit", default=None)


@dataclass(frozen=True)
class Outcome:
    stdout: str
    peak_vram: int  # above what was in use before it started
    log: str = ""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """For each program that is run meanwhile."""
    token = _TIME_LIMIT.set(seconds)
    try:
        yield
    finally:
        _TIME_LIMIT.reset(token)


def run_watched(
    command: Sequence[object], model: Path, ram: int | None, variables: Mapping[str, str] | None = None
) -> Outcome:
    """With an empty store, or the experts' usage that one case saves would give the next a head start."""
    with tempfile.TemporaryDirectory() as store:
        environment = {**os.environ, "NTX_STORE": store, **(variables or {})}
        return _run([str(word) for word in command], model, ram, environment)


def _run(words: list[str], model: Path, ram: int | None, environment: Mapping[str, str]) -> Outcome:
    idle = sum(nvml.used_by_card().values())
    end = time.monotonic() + (_TIME_LIMIT.get() or math.inf)
    with _ram_limit(ram, model) as prefix, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                [*prefix, *words], stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=environment
            )
        except OSError as error:
            raise NtxError(f"Cannot start {words[0]}: {error.strerror}.") from None
        peak = idle
        try:
            while (status := process.poll()) is None and time.monotonic() < end:
                peak = max(peak, sum(nvml.used_by_card().values()))
                time.sleep(_POLL_SECONDS)
        finally:
            end_with_children(process)
        out.seek(0)
        log.seek(0)
        stdout, logged = (file.read().decode(errors="replace") for file in (out, log))
    if status != 0:
        how = "ran out of time" if status is None else f"ended with status {status}"
        raise NtxError(f"{' '.join(words)} {how}:\n{logged[-2000:]}")
    return Outcome(stdout, peak - idle, logged)


def end_with_children(process: "subprocess.Popen[bytes]") -> None:
    """With its children, since a server that is left over would hold VRAM through the next case."""
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        psutil.wait_procs(children, _EXIT_SECONDS)  # a signal only starts their end
    process.wait()


@contextlib.contextmanager
def _ram_limit(limit: int | None, model: Path) -> Iterator[list[str]]:
    """Yields the words that start a command inside a cgroup, which counts its page cache too."""
    if limit is None:
        yield []
        return
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    unified = (_CGROUPS / "cgroup.controllers").exists()
    group = (_CGROUPS if unified else _CGROUPS / "memory") / f"ntx-bench-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("memory.max" if unified else "memory.limit_in_bytes")).write_text(str(limit))
            if (swap := group / ("memory.swap.max" if unified else "memory.swappiness")).exists():
                swap.write_text("0")
        except OSError as error:
            raise NtxError(f"This case limits RAM with a cgroup, which needs root: {error}") from None
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
