"""The choice of streams, for models and hosts that are only described."""

from unittest import mock

import pytest

from ntx.convert.synth import imagined_file
from ntx.errors import BudgetError
from ntx.plan import planner
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Footprint
from ntx.plan.planner import Workload, plan_network
from ntx.serve.batch.sizing import Size, choose_size, own_prompt_tokens, size_batch
from ntx.sizes import GIB
from tests.plan.test_planner import BIG, host


def choose(stream_tokens, most=256, kv_tokens=None, *, profile=None, **options):
    def footprint(limits):
        cache = (limits.context + limits.extra_tokens) * 80 * 4096
        return Footprint(cache, 0, limits.max_rows * 28672 * 11, limits.max_rows * 12288)

    def plan(size):
        sized = RuntimeOptions(ctx=planner.SHORT_CONTEXT, kv_tokens=size.kv_tokens, **options)
        return plan_network(BIG, profile or host(), sized, footprint, Workload(size.streams))

    size = choose_size(plan, stream_tokens, most, kv_tokens)
    return size, plan(size)


def test_a_streamed_model_gets_full_passes_but_keeps_half_its_vram():
    assert choose(128, vram=24 * GIB)[0] == Size(256, 32768)
    size, plan = choose(1000, vram=24 * GIB)
    assert size.streams == 32 and plan.kv_bytes <= 12 * GIB


def test_the_cache_does_not_push_weights_onto_the_drive_for_a_loss():
    size, plan = choose(256, vram=24 * GIB, ram=18 * GIB)
    assert size.streams >= 16 and plan.pass_bytes["C"] < 3 * GIB


def test_a_cpu_gets_fewer_streams_and_a_short_file_no_more_than_it_needs():
    assert choose(128, profile=host(vram=0))[0].streams == 32
    assert choose(128, 5, vram=24 * GIB)[0].streams == 5


def test_a_given_cache_bounds_the_streams():
    assert choose(128, kv_tokens=6400, vram=24 * GIB)[0] == Size(50, 6400)


def test_a_model_that_does_not_fit_is_refused_as_ever():
    with pytest.raises(BudgetError, match="--vram"):
        choose(128, vram=GIB)


def test_no_trial_searches_for_the_longest_context():
    gguf, options = imagined_file("llama-1b", "q4_k_m"), RuntimeOptions("cpu", ram=4 * GIB)
    with mock.patch.object(planner, "_with_longest_context") as search:
        assert size_batch(gguf, options, 400, 4) == Size(4, 4 * 416)
    search.assert_not_called()


def test_a_shared_beginning_counts_once():
    prompts = sorted(f"{'rules ' * 500}{number:04} {'word ' * 19}" for number in range(1000))
    assert own_prompt_tokens(prompts, lambda text: len(text.split()), 4096) < 50
