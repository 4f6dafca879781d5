"""Each of provisioning's parsers, on fresh random input for NTX_FUZZ_SECONDS."""

import os
import time

import pytest

from tests.setup.properties import PROPERTIES, try_examples

pytestmark = pytest.mark.full


@pytest.mark.parametrize("holds", PROPERTIES)
def test_fuzz(holds):
    deadline = time.monotonic() + float(os.environ.get("NTX_FUZZ_SECONDS", 600))
    while True:
        try_examples(holds, 3 * PROPERTIES[holds], derandomize=False)
        if time.monotonic() > deadline:
            break
