"""Plans for mixtures that are only described."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx.blocks.reader import Dimensions
from ntx.convert.synth import blueprint_of
from ntx.errors import BudgetError
from ntx.families.description import known_families
from ntx.families.family import Preset
from ntx.gguf.file import GgufFile
from ntx.gguf.tensor_types import SUPPORTED_TYPES
from ntx.plan.experts import ExpertUsage
from ntx.plan.host import Contention, Rates
from ntx.plan.loans import at_depth, borrowed_by, during_pass, when_full
from ntx.plan.prefill import prefill_tok_s
from ntx.runtime.usage_file import UsageFile
from ntx.sizes import GIB
from tests.plan.test_planner import host, plan_for, sizes
from tests.support.small_gguf import write_small_gguf


def mixture(layers=48, ffn=768, experts=128, active=8):
    """Every other layer has wider blocks in `down`, as in Q4_K_M."""

    def type_of(slot):
        wide = slot.role == "down" and slot.layer % 2
        kind = ("Q6_K" if wide else "Q4_K") if slot.is_matrix else "F32"
        return SUPPORTED_TYPES[kind] if slot.required or slot.role == "output" else None

    preset = Preset(Dimensions(layers, 2048, ffn, 64, 8, 32, 128256, experts, active))
    return blueprint_of("Big", known_families()["qwen3moe"], preset).network(type_of)


QWEN = mixture()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.builds(
        mixture, st.integers(1, 9), st.sampled_from([256, 14336]), st.sampled_from([8, 60]), st.integers(1, 8)
    ),
    st.just(0) | sizes,
    sizes,
    st.none() | sizes,
)
def test_a_plan_is_within_its_budgets_and_can_reach_every_expert(spec, free_vram, free_ram, vram):
    try:
        plan = plan_for(spec, host(free_vram, free_ram), vram=vram, ctx=512)
    except BudgetError as refusal:
        assert "needs" in str(refusal)
        return
    assert plan.vram_bytes <= plan.budgets.vram
    assert plan.ram_bytes <= plan.budgets.ram
    assert plan.rings.read_slots or not plan.fixed_bytes["C"]
    for pool in during_pass(when_full(plan), plan.limits.max_rows).experts.pools:
        assert pool.slots_a >= 0
        if pool.slots_a < len(pool.layers) * spec.experts:
            assert pool.slots_b > 0
            assert plan.experts.transit_bytes >= 2 * pool.slot_bytes * plan.has_tier_a


def test_one_that_fits_has_no_cache():
    plan = plan_for(QWEN, host(24 * GIB))
    assert plan.experts.hit_rates == {"A": 1, "B": 0, "C": 0}
    assert plan.pinned_bytes == plan.experts.transit_bytes == plan.limits.helper_threads == 0


def test_only_a_drive_that_writes_vram_and_holds_experts_gets_room_there():
    def landing(ram, direct):
        plan = plan_for(QWEN, replace(host(), drive_writes_vram=direct), vram=8 * GIB, ram=ram)
        assert plan.vram_bytes <= plan.budgets.vram
        return plan.experts.landing_bytes

    assert landing(6 * GIB, True) > 0
    assert landing(6 * GIB, False) == landing(32 * GIB, True) == 0


def test_attention_stays_in_vram_and_ram_holds_only_the_other_experts():
    plan = plan_for(QWEN, host(), vram=8 * GIB)
    assert not plan.streams and plan.fixed_bytes["B"] == plan.tier_bytes["C"] == 0
    assert plan.vram_bytes > 7.98 * GIB
    assert plan.pinned_bytes < 1.02 * plan.tier_bytes["B"]
    assert plan.limits.helper_threads == 7
    assert plan_for(QWEN, host(), vram=8 * GIB, cpu_share=0).limits.helper_threads == 0


@pytest.mark.parametrize(("vram", "rows"), [(8, 16384), (14, 8192), (16, 4096), (17, 2048)])
def test_a_chunk_grows_while_it_would_wait_for_the_link(vram, rows):
    assert plan_for(QWEN, host(), vram=int(vram * GIB), ctx=32768).limits.max_rows == rows


@pytest.mark.parametrize(
    ("model", "ctx", "rows"),
    [(QWEN, 32768, 8192), (QWEN, 4096, 4096), (mixture(experts=8, active=2), 32768, 2048)],
)
def test_a_resident_mixtures_chunk_grows_until_each_expert_has_many_rows(model, ctx, rows):
    plan = plan_for(model, host(), vram=23 * GIB, ctx=ctx)
    assert plan.limits.max_rows == rows
    assert not plan.chunk_loans and not plan.limits.spilled_tokens and not plan.tier_bytes["B"]


def test_a_resident_mixtures_chunk_takes_no_vram_from_weights_or_context():
    roomy = plan_for(QWEN, host(), vram=23 * GIB, ctx=32768)
    tight = plan_for(QWEN, host(), vram=roomy.vram_bytes - 1, ctx=32768)
    assert tight.limits.max_rows == 4096
    assert (tight.tier_bytes, tight.kv_bytes) == (roomy.tier_bytes, roomy.kv_bytes)


def test_ram_keeps_the_experts_that_a_chunk_displaces_unless_it_is_short_anyway():
    roomy, short = (plan_for(QWEN, host(), vram=8 * GIB, ram=ram * GIB, ctx=8192) for ram in (32, 6))
    assert roomy.limits.max_rows == short.limits.max_rows == 8192
    assert during_pass(roomy, 8192).tier_bytes["C"] == 0
    assert "weights that a prompt displaces" not in short.ram_overhead
    dropped = during_pass(short, 8192).tier_bytes["C"] - short.tier_bytes["C"]
    assert dropped == pytest.approx(borrowed_by(short, 8192), rel=0.02)


@pytest.mark.parametrize(
    ("ram", "ctx", "rows", "slice_rows"),
    [(32, 32768, 16384, 0), (8, 16384, 16384, 0), (11, 32768, 16384, 0), (6, 32768, 32768, 8192)],
    ids=["no drive", "one pass holds the context", "little on the drive", "much on the drive"],
)
def test_a_chunk_is_longest_where_each_reads_the_drive(ram, ctx, rows, slice_rows):
    limits = plan_for(QWEN, host(), vram=8 * GIB, ram=ram * GIB, ctx=ctx).limits
    assert (limits.max_rows, limits.slice_rows) == (rows, slice_rows)


def test_experts_that_a_context_displaces_fill_the_ram_before_any_is_left_to_the_drive():
    short, long = (plan_for(QWEN, host(), vram=8 * GIB, ram=13 * GIB, ctx=ctx) for ctx in (4096, 65536))
    assert long.limits.drops_for_context
    assert long.pass_bytes == pytest.approx(short.pass_bytes, rel=0.02)
    assert at_depth(long, 8192).pass_bytes["C"] == 0 < when_full(long).pass_bytes["C"]
    assert long.ram_bytes == pytest.approx(long.budgets.ram, rel=0.01)


def test_no_slices_where_ram_cannot_keep_a_layer_for_them():
    wide = mixture(layers=8, ffn=4096)
    plans = [plan_for(wide, host(), vram=8 * GIB, ram=ram * GIB, ctx=32768) for ram in (4, 8)]
    assert all(plan.pass_bytes["C"] for plan in plans)
    assert [bool(plan.limits.slice_rows) for plan in plans] == [False, True]


def test_rows_beyond_a_slice_borrow_only_for_the_residual_stream():
    plan = plan_for(QWEN, host(), vram=8 * GIB, ram=6 * GIB, ctx=32768)
    assert borrowed_by(plan, 32768) == sum(loan.nbytes for loan in plan.chunk_loans)
    assert borrowed_by(plan, 32768) - borrowed_by(plan, 8192) == 24576 * 4 * 2048
    assert borrowed_by(plan, 4224) == borrowed_by(plan, 8192) // 2


@pytest.mark.parametrize(("slow", "crossings"), [("drive", 1), ("link", 4)])
def test_a_sliced_prompt_is_predicted_to_read_once_and_to_cross_the_link_for_each_slice(slow, crossings):
    plan = plan_for(QWEN, host(), vram=8 * GIB, ram=6 * GIB, ctx=32768)
    tiers = during_pass(when_full(plan), 32768).bytes_for(32768)
    moved = tiers["C"] + tiers["B"] * (slow == "link")
    rates = Rates(**{"compute": 1e15, "link": 1e15, "drive": 1e15, slow: 1e7})
    seconds = 32768 / prefill_tok_s(plan, rates, 1e18, 32768)
    assert seconds == pytest.approx(crossings * moved / 1e7, rel=0.12)  # copies of experts lose a tenth


def test_the_cpu_shares_long_passes_unless_ram_is_short():
    roomy, short = (plan_for(QWEN, host(), vram=8 * GIB, ram=ram * GIB).limits for ram in (32, 6))
    assert (roomy.shared_rows, short.shared_rows) == (4096, 256)


@pytest.mark.parametrize(("tokens", "gain"), [(256, 2), (1024, 1.25), (4096, 1)])
def test_the_cpu_is_predicted_to_help_less_as_experts_get_more_rows(tokens, gain):
    plan, rates = plan_for(QWEN, host(), vram=8 * GIB, ctx=4096), Rates(1e15, 1e7)
    helpers = {1: Contention(5e7, 1e7), 16: Contention(1.25e7, 1e7)}  # of which a pass gets four fifths
    alone, helped = (prefill_tok_s(plan, rates, 1e18, tokens, each) for each in (None, helpers))
    assert helped / alone == pytest.approx(gain, rel=0.01)


def test_known_usage_raises_the_expected_hits():
    experts = plan_for(QWEN, host(), vram=8 * GIB, ram=6 * GIB).experts
    assert experts.hit_rates["A"] == pytest.approx(
        experts.tier_bytes["A"] / sum(experts.tier_bytes.values()), rel=0.02
    )
    half_used = replace(experts, usage=ExpertUsage(100, [0.125, 0] * (48 * 64)))
    assert half_used.hit_rates["A"] == pytest.approx(2 * experts.hit_rates["A"])
    assert half_used.hit_rates["C"] == 0 < experts.hit_rates["C"]


def test_a_long_prompt_reads_the_rare_experts_whatever_the_usage():
    plan = plan_for(QWEN, host(), vram=8 * GIB, ram=6 * GIB)
    skewed = replace(plan.experts, usage=ExpertUsage(100, [0.12, 0.005] * (48 * 64)))
    on_drive = skewed.tier_bytes["C"]
    assert skewed.bytes_for(1)["C"] == pytest.approx(0.005 * on_drive)
    assert skewed.bytes_for(2)["C"] == pytest.approx((1 - 0.995**2) * on_drive)
    assert replace(plan, experts=skewed).bytes_for(2048) == pytest.approx(plan.bytes_for(2048), rel=1e-3)


@pytest.mark.parametrize("shares", [[0, 0], [5e-324, 0], [0.5], [2, 0]])
def test_stored_usage_that_no_run_could_give_is_dropped(tmp_path, capsys, shares):
    stored = UsageFile(GgufFile.open(write_small_gguf(tmp_path / "model.gguf")), 2)
    stored.path = tmp_path / "usage.json"
    stored.path.write_text(json.dumps({"version": 1, "rows": 10, "shares": shares}))
    assert stored.load() is None
    assert "learnt again" in capsys.readouterr().err
