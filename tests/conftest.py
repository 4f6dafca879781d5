"""Fixtures for every suite. Imports stay inside them: this file is also loaded on bare GPU hosts."""

import functools
import os
import signal

import pytest

# A run that was started in the background ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Beside a GPU, transformers would fetch kernels from the hub in place of its own arithmetic.
os.environ["USE_HUB_KERNELS"] = "0"


def pytest_configure():
    import tests.support.needs  # noqa: F401 (a misspelt need ends the run before it starts)


@pytest.fixture(scope="session")
def smol_dir():
    """The safetensors checkpoint of SmolLM2-135M-Instruct."""
    from tests.support.smol import smol_checkpoint

    return smol_checkpoint()


@pytest.fixture(scope="session")
def smol_gguf():
    """`smol_gguf("q8_0")` is SmolLM2-135M-Instruct as ntx converts it; `size="1.7B"` picks a larger one."""
    from tests.support.smol import smol_converted

    return smol_converted


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    from tests.support.llama_cpp import find_programs

    return find_programs()


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model("qwen3")` is a small random transformers model; see `tests.support.tiny_models`."""
    from tests.support.tiny_models import tiny_model

    return tiny_model


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """Gives a family's tiny model with random weights, by name and quantisation. Tests must not change it."""
    from tests.support.synthetic import write_tiny

    return functools.partial(write_tiny, tmp_path_factory.mktemp("tiny"))
