"""Each activation of a feed-forward network, in the CPU's vector code as in its plain form."""

import numpy as np
import pytest

from ntx.blocks.feed_forward import LIMIT_KEYS
from ntx.blocks.operations import Compute, Formula
from tests.engine.backends import HALF_TOLERANCE, load, prefill_then_decode, worst_error
from tests.support.synthetic import write_without_choices

TOKENS = np.random.default_rng(0).integers(0, 256, 12).tolist()
CAPS = ("activation.situ_beta", "activation.situ_linear_beta")
# Limits that most values pass, and limits that hardly any comes near.
CASES = [
    ("gemma4", Formula.GELU_PRODUCT, {}),
    ("nemotron_h_moe", Formula.SQUARED_RELU, {}),
    ("inkling2_loop", Formula.CAPPED_PRODUCT, dict(zip(CAPS, (0.1, 0.3), strict=True))),
    ("inkling2_loop", Formula.CAPPED_PRODUCT, dict(zip(CAPS, (8.0, 1e6), strict=True))),
    ("deepseek4", Formula.LIMITED_PRODUCT, dict.fromkeys(LIMIT_KEYS, 0.2)),
]


@pytest.mark.parametrize("backend", ["avx2", "avx512-vnni"])
@pytest.mark.parametrize(("family", "formula", "settings"), CASES)
def test_vector_code_matches_the_plain_form(tmp_path, family, formula, settings, backend):
    path = write_without_choices(tmp_path / "model.gguf", family, settings)
    with load(path, "reference") as plain, load(path, backend) as fast:
        used = [each.formula for each in fast.network.own(Compute)]
        assert formula in [*used, *(each.activation.formula for each in fast.network.program.routed)]
        expected, found = (prefill_then_decode(each, TOKENS, 2) for each in (plain, fast))
    assert worst_error(found, expected) < HALF_TOLERANCE
