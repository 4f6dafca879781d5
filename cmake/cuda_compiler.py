"""Chooses nvcc, its host compiler and the architectures, by compiling a small program with each candidate.

It prints JSON for cuda.cmake, or with --requirements what pip must install first.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cards import OLDEST_ARCHITECTURE, Cards, find_cards

ARCHITECTURES = (80, 86, 90, 120)  # sm_89 runs the machine code of sm_86
TOOLKITS = ("usr/local/cuda", "opt/cuda", "usr/local/cuda-*")  # sudo drops them from the PATH
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_GCC = 12
_NEWEST_GCC_FOR_CUDA_13_0 = 15
_FROM_PYPI = "cuda-toolkit[nvcc,cudart,cccl]"
_SHIM = Path(__file__).resolve().with_name("glibc_shim")
_TRIAL = """\
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cmath>
#include <span>
#include <string>
__global__ void scale(__half* x) { *x = __float2half(rsqrtf(__half2float(*x))); }
int main() { scale<<<1, 1>>>(nullptr); return std::to_string(cudaGetLastError()).empty(); }
"""
_WAY_OUT = "To build for the CPU alone, give pip `-C cmake.define.NTX_CUDA=OFF`, or make NTX_CUDA=OFF."


class BuildError(Exception):
    """Its message has the cause and the remedy."""


@dataclass(frozen=True)
class Choice:
    nvcc: str = ""  # empty: no CUDA is built
    host_compiler: str = ""  # empty: nvcc's own choice
    flags: tuple[str, ...] = ()
    architectures: tuple[int, ...] = ()
    remark: str = ""


class Search:
    """The arguments are the values of NTX_CUDA and NTX_CUDA_ARCH, and any nvcc that was named to CMake."""

    def __init__(self, mode: str = "AUTO", architecture: str = "", nvcc: str = "") -> None:
        mode, self._architecture = mode.upper() or "AUTO", architecture.lower()
        self._is_off = mode in ("OFF", "NO", "N", "FALSE", "0")
        self._named_nvcc = os.environ.get("CUDACXX") or nvcc
        self._cards = None if self._is_off else find_cards()
        self._is_needed = bool(self._cards) or mode != "AUTO"
        self._is_off |= self._architecture == "native" and not self._is_needed
        self._wanted, self._driver = self._target(self._cards or Cards())
        self._refusals: list[str] = []

    def requirements(self) -> list[str]:
        """NVIDIA's compiler from PyPI, where CUDA is needed and nothing here can build it."""
        if self._is_off or not self._is_needed or self._named_nvcc or self._first_that_works():
            return []
        if self._driver and self._driver < _OLDEST_DRIVER[13]:
            return []
        # The kernels are tested with 13.0.
        is_recent = _gcc_major(os.environ.get("CUDAHOSTCXX") or "g++") > _NEWEST_GCC_FOR_CUDA_13_0
        return [_FROM_PYPI + (">=13.1,<14" if is_recent else "==13.0.*")]

    def choose(self) -> Choice:
        if self._is_off:
            return Choice()
        if choice := self._first_that_works():
            return choice
        causes = " ".join(self._refusals) or "nvcc was not found."
        if not self._is_needed:
            return Choice(remark=f"Building for the CPU alone, on a machine without a usable card. {causes}")
        subject = "There is an NVIDIA card" if self._cards else "NTX_CUDA is on"
        raise BuildError(f"{subject}, but CUDA cannot be built. {causes} {self._remedy()} {_WAY_OUT}")

    def _target(self, cards: Cards) -> tuple[Sequence[int], int | None]:
        """The architectures that nvcc must know, and the driver that must run the result."""
        if self._architecture in ("", "native") or self._is_off:
            return cards.architectures, cards.driver
        if self._architecture == "all":
            return ARCHITECTURES, None
        number = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", self._architecture)
        if not number or int(number[1] + number[2]) < OLDEST_ARCHITECTURE:
            raise BuildError(
                f"NTX_CUDA_ARCH is {self._architecture}. It must be native, all, or one from 80 on: "
                "86 is the RTX 30 series, 89 the 40 series, 120 the 50 series."
            )
        wanted = int(number[1] + number[2])
        return [wanted], cards.driver if wanted in cards.architectures else None

    def _remedy(self) -> str:
        if self._named_nvcc:
            return "Name another nvcc in CUDACXX, or none."
        if self._driver and self._driver < _OLDEST_DRIVER[13]:
            return (
                f"Upgrade the driver from {self._driver} to {_OLDEST_DRIVER[13]} or later, and the build "
                "fetches a compiler; or install a CUDA 12 toolkit, such as Debian's nvidia-cuda-toolkit."
            )
        if _from_pypi():
            return "Install a g++ that this CUDA supports, or a newer CUDA toolkit."
        return f'Install the CUDA toolkit, or NVIDIA\'s compiler: pip install "{_FROM_PYPI}==13.0.*".'

    def _first_that_works(self) -> Choice | None:
        self._refusals = []
        for nvcc in [self._named_nvcc] if self._named_nvcc else _compilers():
            try:
                return _try_compiling(nvcc, self._architectures_of(nvcc))
            except BuildError as refusal:
                self._refusals.append(f"{nvcc} {refusal}.")
        return None

    def _architectures_of(self, nvcc: str) -> tuple[int, ...]:
        release = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version").stdout)
        if not release:
            raise BuildError("does not run")
        if int(release[2]) < min(_OLDEST_DRIVER):
            raise BuildError("is older than CUDA 12")
        oldest_driver = _OLDEST_DRIVER.get(int(release[2]), max(_OLDEST_DRIVER.values()))
        if self._driver and self._driver < oldest_driver:
            raise BuildError(f"is CUDA {release[1]}, which needs driver {oldest_driver} or later")
        known = set(map(int, re.findall(r"\d+", _run(nvcc, "--list-gpu-code").stdout)))
        wanted = self._wanted or [each for each in ARCHITECTURES if each in known] or ARCHITECTURES
        if unknown := [each for each in wanted if each not in known]:
            raise BuildError(f"is CUDA {release[1]}, which does not know sm_{unknown[0]}")
        return tuple(wanted)


def _compilers() -> list[str]:
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    homes += [home for pattern in TOOLKITS for home in sorted(Path("/").glob(pattern), reverse=True)]
    found = [shutil.which("nvcc"), *(shutil.which(home / "bin/nvcc") for home in homes), *_from_pypi()]
    # nvcc finds its toolkit from the name by which it is called, so links are followed.
    return list(dict.fromkeys(os.path.realpath(nvcc) for nvcc in found if nvcc))


def _from_pypi() -> list[str]:
    return [str(nvcc) for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]


def _host_compilers() -> Iterator[str]:
    if named := os.environ.get("CUDAHOSTCXX"):
        yield named
        return
    yield ""
    older = (shutil.which(f"g++-{major}") for major in range(_gcc_major("g++") - 1, _OLDEST_GCC - 1, -1))
    yield from filter(None, older)


def _try_compiling(nvcc: str, architectures: tuple[int, ...]) -> Choice:
    libraries = Path(nvcc).parents[1] / "lib" if Path(nvcc).is_absolute() else None
    # PyPI's toolkit keeps them in lib, and its nvcc looks in lib64.
    link = (f"-L{libraries}",) if libraries and (libraries / "libcudart_static.a").exists() else ()
    problems = []
    with tempfile.TemporaryDirectory(prefix="ntx-nvcc-") as scratch:
        source = Path(scratch, "trial.cu")
        source.write_text(_TRIAL)
        command = [nvcc, "-std=c++20", f"-arch=sm_{architectures[-1]}", str(source), "-o", f"{source}.out"]
        for host in _host_compilers():
            for flags in (link, (*link, "-isystem", str(_SHIM))):
                done = _run(*command, *flags, *(("-ccbin", host) if host else ()))
                if done.returncode == 0:
                    return Choice(shutil.which(nvcc) or nvcc, host, flags, architectures)
                if "exception specification" not in done.stdout:
                    break
            problems.append(done.stdout)
    lines = problems[0].splitlines() or ["it printed nothing"]
    first_error = next((line for line in lines if "error" in line), lines[-1])
    raise BuildError(f"fails on a trial program ({first_error.rpartition('error')[2].strip(' :-.')[:160]})")


def _gcc_major(compiler: str) -> int:
    version = re.match(r"\d+", _run(compiler, "-dumpversion").stdout)
    return int(version[0]) if version else 0


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"LC_ALL": "C"},
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, str(error.strerror))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mode", "--architecture", "--nvcc"):
        parser.add_argument(name, default="")
    parser.add_argument("--requirements", action="store_true")
    given = parser.parse_args()
    try:
        search = Search(given.mode, given.architecture, given.nvcc)
        print("\n".join(search.requirements()) if given.requirements else json.dumps(asdict(search.choose())))
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
