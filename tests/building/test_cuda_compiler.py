"""How the build chooses its compiler, among stand-ins for nvcc and nvidia-smi."""

import importlib
from pathlib import Path

import pytest

CMAKE = Path(__file__).parents[2] / "cmake"
NVCC = """#!/bin/sh
case "$*" in
--version) echo "Cuda compilation tools, release {release}, V{release}.88" ;;
--list-gpu-code) echo {known} ;;
*{needs}*) ;;
*) echo "x.h(1): error: {error}"; exit 2 ;;
esac
"""
KNOWN = "sm_75 sm_80 sm_86 sm_89 sm_90 sm_120"
CLASH = "exception specification is incompatible with that of previous function"
PINNED = ["cuda-toolkit[nvcc,cudart,cccl]==13.0.*"]


class Machine:
    def __init__(self, root):
        self.root = root
        self.program("bin/g++", "#!/bin/sh\necho 15\n")

    def program(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)
        return str(self.root / name)

    def cards(self, *capabilities, driver="580.95.05"):
        self.program("bin/nvidia-smi", "#!/bin/sh\n" + "".join(f"echo {c}, {driver}\n" for c in capabilities))

    def nvcc(self, name="bin/nvcc", release="13.0", known=KNOWN, needs="", error=""):
        """It compiles only if its arguments hold `needs`."""
        return self.program(name, NVCC.format(release=release, known=known, needs=needs, error=error))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CMAKE)
    machine = Machine(tmp_path)
    machine.backend, compiler, cards = map(importlib.import_module, ("ntx_build", "cuda_compiler", "cards"))
    machine.Search, machine.Error = compiler.Search, compiler.BuildError
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX", "NTX_CUDA_ARCH", "CXX", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(compiler, "TOOLKITS", ())
    monkeypatch.setattr(compiler, "sys", type("Sys", (), {"path": [str(tmp_path / "site")]}))
    monkeypatch.setattr(cards, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cards, "_WSL_PROGRAMS", str(tmp_path / "wsl"))
    return machine


@pytest.mark.parametrize(
    ("cards", "asked", "built"),
    [
        (["8.6"], "", (86,)),
        (["12.0", "7.5", "8.9"], "native", (89, 120)),
        (["8.6"], "all", (80, 86, 90, 120)),
        (["8.6"], "sm_89", (89,)),
        ([], "", (80, 86, 90, 120)),
        ([], "native", ()),
        (["6.1"], "native", ()),
    ],
)
def test_a_machine_with_a_card_builds_for_that_card_alone(machine, cards, asked, built):
    machine.nvcc()
    machine.cards(*cards)
    assert machine.Search("AUTO", asked).choose().architectures == built
    assert machine.Search("AUTO", asked).requirements() == []


@pytest.mark.parametrize(
    ("toolkit", "cause"),
    [
        (None, "nvcc was not found"),
        ({"release": "11.8"}, "older than CUDA 12"),
        ({"release": "12.4", "known": "sm_80 sm_90"}, "does not know sm_120"),
        ({"needs": "never", "error": "unsupported GNU version!"}, r"\(unsupported GNU version!\)"),
    ],
)
def test_a_card_without_a_usable_toolkit_gets_nvidias_compiler_and_never_the_cpu(machine, toolkit, cause):
    machine.cards("12.0")
    if toolkit:
        machine.nvcc(**toolkit)
    assert machine.Search().requirements() == PINNED
    with pytest.raises(machine.Error, match=f"There is an NVIDIA card.*{cause}.*pip install.*NTX_CUDA=OFF"):
        machine.Search().choose()
    fetched = machine.nvcc("site/nvidia/cu13/bin/nvcc")
    choice = machine.Search().choose()
    assert (choice.nvcc, choice.architectures) == (fetched, (120,))


def test_a_newer_gcc_gets_a_newer_compiler(machine):
    machine.cards("8.6")
    machine.program("bin/g++", "#!/bin/sh\necho 16\n")
    assert machine.Search().requirements() == ["cuda-toolkit[nvcc,cudart,cccl]>=13.1,<14"]


def test_nothing_is_built_that_the_driver_could_not_run(machine):
    machine.cards("8.9", driver="550.163.01")
    machine.nvcc()
    assert machine.Search().requirements() == []
    with pytest.raises(machine.Error, match=r"needs driver 580.*Upgrade the driver from 550"):
        machine.Search().choose()
    assert machine.Search("ON", "all").choose().nvcc
    machine.nvcc(release="12.4")
    assert machine.Search().choose().architectures == (89,)


@pytest.mark.parametrize(("product", "needs_cuda"), [("0x2b85", True), ("0x1b06", False)])
def test_a_card_whose_driver_is_not_running_counts_too(machine, product, needs_cuda):
    for name, text in {"vendor": "0x10de", "class": "0x030000", "device": product}.items():
        machine.program(f"pci/0000:01:00.0/{name}", text)
    machine.program("bin/nvidia-smi", "#!/bin/sh\necho NVIDIA-SMI has failed; exit 9\n")
    assert machine.Search().requirements() == PINNED * needs_cuda


def test_the_card_of_wsl2_is_found_under_sudo(machine):
    machine.program("wsl/nvidia-smi", "#!/bin/sh\necho 8.9, 591.86\n")
    machine.nvcc()
    assert machine.Search().choose().architectures == (89,)


def test_the_shim_and_an_older_gcc_are_used_only_where_the_trial_needs_them(machine):
    machine.cards("8.6")
    older = machine.program("bin/g++-13", "")
    for needs, error, expected in [
        ("", "", ("", ())),
        ("glibc_shim", CLASH, ("", ("-isystem", str(CMAKE / "glibc_shim")))),
        ("g++-13", "unsupported GNU version", (older, ())),
    ]:
        machine.nvcc(needs=needs, error=error)
        choice = machine.Search().choose()
        assert (choice.host_compiler, choice.flags) == expected


def test_without_a_card_a_broken_toolkit_is_passed_over_and_named(machine):
    machine.nvcc(needs="never", error=CLASH)
    choice = machine.Search().choose()
    assert (choice.nvcc, machine.Search().requirements()) == ("", [])
    assert CLASH in choice.remark
    assert machine.Search("ON").requirements() == PINNED


def test_a_compiler_that_was_named_is_the_only_one_tried(machine, monkeypatch):
    machine.cards("8.6")
    machine.nvcc()
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    with pytest.raises(machine.Error, match="/no/such/nvcc does not run"):
        machine.Search().choose()


@pytest.mark.parametrize("asked", ["75", "ampere", "86;89"])
def test_a_bad_architecture_is_refused(machine, asked):
    with pytest.raises(machine.Error, match="86 is the RTX 30 series"):
        machine.Search("AUTO", asked)


def test_pip_is_asked_for_the_compiler_and_told_one_line_if_nothing_helps(machine, monkeypatch, tmp_path):
    monkeypatch.chdir(CMAKE.parent)
    monkeypatch.setattr(machine.backend.build, "get_requires_for_build_wheel", lambda settings: ["ninja"])
    machine.cards("8.6")
    with pytest.raises(SystemExit, match=r"^ntx: Building needs a C\+\+ compiler.*apt install g\+\+"):
        machine.backend.get_requires_for_build_wheel()
    machine.program("bin/c++", "#!/bin/sh\n")
    assert machine.backend.get_requires_for_build_wheel() == ["ninja", *PINNED]
    for settings in ({"cmake.define.NTX_CUDA": "OFF"}, {"cmake.args": ["-DNTX_CUDA:BOOL=off"]}):
        assert machine.backend.get_requires_for_build_wheel(settings) == ["ninja"]
    with pytest.raises(SystemExit, match=r"^ntx: There is an NVIDIA card[^\n]*$"):
        machine.backend.build_wheel(str(tmp_path))
