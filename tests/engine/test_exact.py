"""With `exact`, a sequence's logits depend on its tokens and on nothing else."""

import contextlib

import numpy as np
import pytest

from ntx.errors import UsageError
from ntx.families.description import known_families
from ntx.plan.options import RuntimeOptions
from tests.engine.backends import GPU, INT8_TOLERANCE, load, prefill_then_decode, typical_error
from tests.engine.conversation import Conversation
from tests.engine.random_model import TYPES, RandomModel
from tests.engine.test_families import in_all_tiers
from tests.engine.test_kernels import ragged

TOKENS = np.random.default_rng(0).integers(0, 64, 40).tolist()


def logits(path, backend, count, singles, **options):
    with load(path, backend, **{"exact": True, **options}) as runner:
        return prefill_then_decode(runner, TOKENS[:count], singles)


@pytest.mark.parametrize("backend", ["avx2", "avx512-vnni", GPU])
@pytest.mark.parametrize("type_name", TYPES)
def test_no_format_depends_on_the_rows_beside_it(tmp_path, type_name, backend):
    path = RandomModel(tmp_path / "model.gguf", type_name, ragged(type_name)).path
    together = logits(path, backend, 40, 0)
    np.testing.assert_array_equal(logits(path, backend, 40, 20, rows=3), together)
    assert typical_error(together, logits(path, backend, 40, 0, exact=False)) < INT8_TOLERANCE


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("name", [name for name, family in known_families().items() if family.generates])
def test_batches_reuse_drafts_and_budgets_change_no_bit(tiny_gguf, name, backend, kv_type):
    family, path = known_families()[name], tiny_gguf(name, "Q8_0")
    with contextlib.ExitStack() as stack:
        runner, draft, plain = (
            stack.enter_context(load(path, backend, ctx=512, kv_type=kv_type, exact=True, **options))
            for options in ({**in_all_tiers(family), "sequences": 2, "rows": 48}, {"sequences": 2}, {})
        )
        talk = Conversation(runner, draft, answer_tokens=8)
        talk.hold(lengths=(100, 20))
        assert any(each.accepted_tokens for each in talk.generations)
        assert all(each.cached_tokens for each in talk.generations[2:5])
        assert not np.concatenate([talk.errors(generation, plain) for generation in talk.generations]).any()


@pytest.mark.parametrize(
    ("backend", "name"), [("emulated", "llama"), ("emulated", "qwen35moe"), ("reference", "gpt-oss")]
)
def test_chunks_change_no_bit_on_the_slow_back_ends(tiny_gguf, backend, name):
    path = tiny_gguf(name, "Q8_0")
    np.testing.assert_array_equal(logits(path, backend, 18, 1, rows=9), logits(path, backend, 18, 0))


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, family in known_families().items() if family.generates])
def test_chunks_change_no_bit_of_any_family_on_the_emulator(tiny_gguf, name):
    path = tiny_gguf(name, "Q8_0")
    np.testing.assert_array_equal(logits(path, "emulated", 40, 1, rows=37), logits(path, "emulated", 40, 0))


def test_without_it_they_do(tiny_gguf):
    path = tiny_gguf("llama", "Q8_0")
    assert (logits(path, "cpu", 40, 20, exact=False) != logits(path, "cpu", 40, 0, exact=False)).any()


@pytest.mark.parametrize("option", [{"requant": "q4_k"}, {"cpu_share": 50}])
def test_what_depends_on_the_budgets_is_refused(option):
    with pytest.raises(UsageError, match="--exact cannot"):
        RuntimeOptions(exact=True, **option)
