"""ntx itself, from source and as a wheel, in real root file systems without a CUDA toolkit or a card.

The wheels are built as for a release: in the oldest system, one for each Python, with the same kernels.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.cli.process import run_json
from tests.guest.fat_binary import architectures
from tests.guest.install import copy_sources, root_of, share_settings
from tests.guest.tree import DEBIAN, NEW_UBUNTU, OLD_DEBIAN, bootstrap, cached, digest, run, run_inside
from tests.setup.test_sudo import assert_ansible_gets_through
from tests.support.needs import Need, lacking
from tests.support.small_gguf import write_small_gguf

pytestmark = [pytest.mark.guest, pytest.mark.full]

QUESTION = ["--raw", "-p", "tides", "-n", "4", "--temp", "0"]
# Without optimisation: the point is what each system's headers and compilers accept.
FROM_SOURCE = """
printf '#!/bin/sh\\necho 8.9, 580.95.05' | install -D /dev/stdin /driver/nvidia-smi
python3 -m venv --clear /installed
PATH=/driver:$PATH /installed/bin/pip install -q /checkout \
    --config-settings cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0 \
    --config-settings cmake.define.CMAKE_CUDA_FLAGS_RELEASE=--Ofast-compile=max
"""
INSTALLERS = {
    "pip": "python3 -m venv ~/.local; ~/.local/bin/pip install -q /ntx-*.whl",
    "pipx": "python3 -m venv ~/tools; ~/tools/bin/pip install -q pipx; ~/tools/bin/pipx install /ntx-*.whl",
    "uv": "python3 -m venv ~/tools; ~/tools/bin/pip install -q uv; ~/tools/bin/uv tool install /ntx-*.whl",
}
AS_NOBODY = "HOME=/home/owner setpriv --reuid=nobody --regid=nogroup --clear-groups"


@pytest.fixture(scope="module", params=[NEW_UBUNTU, DEBIAN, OLD_DEBIAN])
def suite(request, guest_tools):
    return request.param


@pytest.fixture(scope="module")
def bare_tree(suite):
    """A system with Python and no compiler."""
    return cached(f"bare-{digest(suite)}", lambda tree: bootstrap(tree, ["python3-venv"], suite=suite))


@pytest.fixture(scope="module")
def wheel(bare_tree, tmp_path_factory):
    version = run_inside(bare_tree, "python3 -c 'import sysconfig; print(sysconfig.get_python_version())'")
    tree = root_of(OLD_DEBIAN)
    python = python_in(tree, version.strip())
    copy_sources(tree / "source")
    run_inside(
        tree, f"make -C /source wheel PYTHON={python} WHEEL_BUILD_DIR=/build/wheel", share_settings(tree)
    )
    (wheel,) = tree.glob("source/dist/*")
    return Path(shutil.copy(wheel, tmp_path_factory.mktemp("wheel")))


def python_in(tree, version):
    """The system's own if it is of that version, or else conda-forge's."""
    if (tree / f"usr/bin/python{version}").exists():
        return f"python{version}"
    prefix = tree / "pythons" / version
    if not (prefix / "bin/python3").exists():
        if not shutil.which("micromamba"):
            lacking(Need.GUESTS, f"needs micromamba, to fetch Python {version}")
        run("micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", f"python={version}")
    return f"/pythons/{version}/bin/python3"


def assert_it_runs(tree, ntx):
    """Returns what it says beside the answer."""
    model = write_small_gguf(tree / "model.gguf")
    model.chmod(0o644)
    output = run_inside(tree, f"{ntx} run /model.gguf --source direct --json {' '.join(QUESTION)} 2> /said")
    assert json.loads(output)["tokens"] == run_json(model, *QUESTION)["tokens"]
    # Only a CUDA back end that has opened can miss the driver.
    refusal = run_inside(tree, f"! {ntx} run /model.gguf --device cuda {' '.join(QUESTION)} 2>&1")
    assert "needs an NVIDIA driver" in refusal
    return (tree / "said").read_text()


def test_the_wheel_holds_every_card_and_liburing(wheel):
    assert "manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        for name in ("libntx_cuda.so", "libntx_nvme_cuda.so"):
            assert architectures(archive.read(f"ntx/{name}")) == {80, 86, 90, 120}
        assert any("liburing" in name for name in archive.namelist())


@pytest.mark.parametrize("installer", INSTALLERS)
def test_the_wheel_needs_no_root_and_no_compiler(bare_tree, wheel, installer):
    tree = bare_tree
    run_inside(tree, "! command -v c++ && ! ldconfig -p | grep liburing")
    run_inside(tree, "rm -rf /ntx-*.whl /home/owner; install -d -o nobody /home/owner")
    shutil.copy(wheel, tree)
    settings = share_settings(tree)
    settings |= {"SSL_CERT_FILE": settings["PIP_CERT"]}
    run_inside(tree, f"{AS_NOBODY} sh -ec '{INSTALLERS[installer]}'", settings)
    assert "with io_uring" in assert_it_runs(tree, f"{AS_NOBODY} /home/owner/.local/bin/ntx")


def test_from_source_it_builds_for_the_card_alone(suite):
    tree = root_of(suite)
    copy_sources(tree / "checkout")
    run_inside(tree, FROM_SOURCE, share_settings(tree))
    (library,) = tree.glob("installed/lib/*/site-packages/ntx/libntx_cuda.so")
    assert architectures(library.read_bytes()) == {89}
    assert_it_runs(tree, "/installed/bin/ntx")


def test_ansible_gets_through_sudo_rs(guest_tools, tmp_path):
    tree = root_of(NEW_UBUNTU)
    run_inside(tree, "id owner || useradd --groups sudo owner; echo owner:secret | chpasswd")
    assert "sudo-rs" in run_inside(tree, "sudo --version 2>&1")
    enter = f'mount -t proc proc {tree}/proc && exec chroot --userspec=owner {tree} sudo -k "$@"'
    assert_ansible_gets_through(tmp_path, f"#!/bin/sh\nexec unshare --mount sh -c '{enter}' sh \"$@\"\n")
