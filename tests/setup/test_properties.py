import pytest

from tests.setup.properties import PROPERTIES, try_examples


@pytest.mark.parametrize("holds", PROPERTIES)
def test_on_seeded_examples(holds):
    try_examples(holds, PROPERTIES[holds], derandomize=True)
