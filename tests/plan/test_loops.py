"""Plans for a model whose middle layers run three times."""

import pytest

from ntx.blocks.weights import Use
from ntx.convert.synth import imagined_network, preset_blueprint
from ntx.plan.host import Rates
from ntx.plan.loans import when_full
from ntx.plan.placement import PADDING_A, bytes_by_tier, multiplied_matrices, place, total_bytes
from ntx.plan.prefill import prefill_tok_s
from ntx.sizes import GIB
from tests.plan.test_planner import host, plan_for

LOOPED = imagined_network(preset_blueprint("inkling2-mini"), "q4_k_m")
REPEATED = [matrix for matrix in multiplied_matrices(LOOPED) if LOOPED.runs(matrix) > 1]


def test_repeated_weights_are_held_once_and_read_on_each_run():
    plan = plan_for(LOOPED, host(), ctx=512)
    assert (len(LOOPED.layers), len(LOOPED.by_layer(Use.ROUTED))) == (48, 24)
    held = bytes_by_tier(plan.placement, multiplied_matrices(LOOPED))["A"]
    assert plan.fixed_bytes["A"] - held == sum((LOOPED.runs(at) - 1) * at.nbytes for at in REPEATED) > 0
    experts = total_bytes(LOOPED.tensors(Use.ROUTED))
    assert plan.experts.tier_bytes["A"] == experts
    assert 1.95 < plan.experts.token_bytes["A"] / (experts * 8 / 128) < 2.05


def test_repeated_matrices_get_vram_first():
    placement = place(LOOPED, total_bytes(REPEATED, PADDING_A), 64 * GIB)
    assert {matrix for matrix, split in placement.items() if split.a} == set(REPEATED)
    assert all(placement[matrix].a == matrix.rows for matrix in REPEATED)


def test_repeated_experts_get_vram_first_and_lend_it_last():
    """They are of two sizes, and most of one size but few of the other are repeated."""
    plan = plan_for(LOOPED, host(), vram=11 * GIB, ctx=16384)
    assert len(plan.experts.pools) == 2
    for experts in (plan.experts, when_full(plan).experts):
        for pool in experts.pools:
            assert pool.slots_a >= 128 * sum(experts.runs[layer] > 1 for layer in pool.layers)


def test_a_prompt_is_not_predicted_to_hide_the_link_behind_the_loop():
    """Its experts are in VRAM, and only the next layer's can be copied early."""
    plan = plan_for(LOOPED, host(), vram=14 * GIB, ctx=512)
    assert plan.experts.kinds_of_layer() == [(0.75, 0), (0.25, 1)]

    def seconds(link, products):
        return 512 / prefill_tok_s(plan, Rates(1e15, link), products, 512)

    copying, computing = seconds(1e8, 1e18), seconds(1e15, 1e11)
    assert seconds(1e8, 1e11) == pytest.approx(copying + 0.75 * computing, rel=0.02)
