import pytest

from tests.support.small_gguf import CHAT_KEYS, write_small_gguf


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """It answers nonsense at once, and other nonsense to another prompt."""
    return write_small_gguf(tmp_path_factory.mktemp("small") / "small.gguf", CHAT_KEYS)
