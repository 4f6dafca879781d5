"""NVIDIA's compiler from PyPI, in real root file systems without a CUDA toolkit.

One small kernel stands in for ntx's own, which keeps this quick, and a script for the driver's nvidia-smi.
"""

import shutil
import tomllib
import zipfile

import pytest

from tests.guest.fat_binary import architectures
from tests.guest.install import PROJECT, root_of, share_settings
from tests.guest.tree import DEBIAN, NEW_UBUNTU, OLD_DEBIAN, run_inside

pytestmark = [pytest.mark.guest, pytest.mark.full]

SOURCES = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.26)
project(small LANGUAGES CXX)
set(NTX_CUDA AUTO CACHE STRING "")
find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/cuda.cmake)
add_library(small MODULE kernel.cu runtime.cpp)
target_link_libraries(small PRIVATE ntx_cuda_headers)
install(TARGETS small DESTINATION .)
""",
    "kernel.cu": """#include <cmath>
__global__ void scale(float* x) { *x = rsqrtf(*x); }
constexpr int kBuilt[] = {__CUDA_ARCH_LIST__};
#pragma GCC visibility push(default)
extern "C" int only_architecture() { return sizeof(kBuilt) == sizeof(int) ? kBuilt[0] : 0; }
""",
    "runtime.cpp": """#include <cuda_runtime.h>
extern "C" int runtime() { int version = 0; cudaRuntimeGetVersion(&version); return version; }
""",
}
INSTALL = """
chmod +x /small/bin/nvidia-smi
[ -x /env/bin/pip ] || python3 -m venv /env
PATH=/small/bin:$PATH /env/bin/pip install -q --target /small/installed /small 2>&1
"""
ASK = """import ctypes
small = ctypes.CDLL('/small/installed/libsmall.so')
print(small.only_architecture(), small.runtime())"""


def write_project(tree, driver):
    folder = tree / "small"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(PROJECT / "cmake", folder / "cmake", ignore=shutil.ignore_patterns("__pycache__"))
    ours = tomllib.loads((PROJECT / "pyproject.toml").read_text())["build-system"]
    settings = f"""[build-system]
requires = {ours["requires"][:1]}
build-backend = "{ours["build-backend"]}"
backend-path = {ours["backend-path"]}
[project]
name = "ntx"
version = "1"
"""
    (folder / "bin").mkdir()
    files = SOURCES | {"pyproject.toml": settings, "bin/nvidia-smi": f"#!/bin/sh\necho 8.9, {driver}\n"}
    for name, text in files.items():
        (folder / name).write_text(text)


def install_with_driver(tree, driver):
    write_project(tree, driver)
    run_inside(tree, INSTALL, share_settings(tree))


@pytest.mark.parametrize("suite", [NEW_UBUNTU, DEBIAN, OLD_DEBIAN])
def test_a_driver_and_gcc_are_enough_to_build_for_the_card(guest_tools, suite):
    tree = root_of(suite)
    install_with_driver(tree, "580.95.05")
    assert run_inside(tree, f'python3 -c "{ASK}"').split() == ["890", "13000"]


def test_a_driver_that_is_too_old_ends_the_build_with_the_remedy(guest_tools):
    with pytest.raises(RuntimeError, match="Upgrade the driver from 550") as failure:
        install_with_driver(root_of(NEW_UBUNTU), "550.163.01")
    assert "CMake Error" not in str(failure.value) and "Traceback" not in str(failure.value)


def test_the_wheels_script_builds_for_every_card_on_a_machine_without_one(guest_tools):
    tree = root_of(NEW_UBUNTU)
    write_project(tree, "")
    shutil.copy(PROJECT / "scripts/wheel.sh", tree / "small")
    run_inside(tree, "cd /small; ./wheel.sh", share_settings(tree))
    (wheel,) = tree.glob("small/dist/ntx-*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert architectures(archive.read("libsmall.so")) == {80, 86, 90, 120}
