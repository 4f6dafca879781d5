"""The planner is pure, so it is tested on models and hosts that are only described."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx import _native
from ntx.blocks.reader import Dimensions
from ntx.blocks.weights import EVERY_PASS, Use
from ntx.convert.synth import blueprint_of, imagined_file
from ntx.errors import BudgetError
from ntx.families.description import known_families, read_network
from ntx.families.family import Preset
from ntx.gguf.tensor_types import SUPPORTED_TYPES
from ntx.plan.budgets import VRAM_HEADROOM
from ntx.plan.fitting import LOAD_BUFFERS
from ntx.plan.host import Contention, GpuMemory, HostProfile, Rates
from ntx.plan.loans import at_depth, borrowed_by, during_pass, loans_of, when_full
from ntx.plan.options import RuntimeOptions
from ntx.plan.plan import Footprint
from ntx.plan.planner import Workload, plan_network
from ntx.plan.report import detail_lines
from ntx.plan.sharing import SHARED_ROW_COUNTS, balanced_sharing
from ntx.plan.speed import advice, predict, roofline
from ntx.sizes import GIB, KIB, MIB, format_size


def described(layers=80, width=8192, ffn=28672, vocab=128256, tied=False):
    def type_of(slot):
        if not slot.required and (tied or slot.role != "output"):
            return None
        return SUPPORTED_TYPES["Q4_K" if slot.is_matrix else "F32"]

    preset = Preset(Dimensions(layers, width, ffn, 64, 8, width // 64, vocab))
    return blueprint_of("Big", known_families()["llama"], preset).network(type_of)


def host(vram=80 * GIB, ram=120 * GIB, hugepages=0):
    gpu = GpuMemory(vram, 500 * MIB) if vram else None
    return HostProfile("test", gpu, 8, ram, 200 * MIB, hugepages)


def plan_for(network, profile, ctx=4096, sequences=None, **options):
    def footprint(limits):
        token = len(network.layers) * network.embedding.width // 2
        kv = (limits.context - limits.spilled_tokens) * token, limits.spilled_tokens * token
        ffn_width = network.tensors(Use.FEED_FORWARD, Use.ROUTED)[0].shape[1]
        row, own_rows = ffn_width * 11 * max(1, network.active_experts), limits.own_rows or limits.max_rows
        waiting = (limits.max_rows - limits.rows_at_once) * network.lasting_row_bytes
        borrowed = (limits.rows_at_once - own_rows) * row + waiting
        work = own_rows * row, limits.rows_at_once * 12288
        states = (count * network.recurrent_bytes for count in (limits.device_states, limits.host_states))
        whole = Footprint(*kv, *work, *states, kv_idle=limits.idle_tokens * token, borrowed=borrowed)
        return (
            dataclasses.replace(whole, kv_spilled=0, kv_unplaced=kv[1]) if limits.drops_for_context else whole
        )

    return plan_network(
        network, profile, RuntimeOptions(ctx=ctx, **options), footprint, Workload(1, sequences)
    )


BIG = described()
sizes = st.integers(20, 37).flatmap(lambda power: st.integers(1 << power, 2 << power))
specs = st.builds(
    described,
    st.integers(1, 12),
    st.sampled_from([512, 2048, 8192]),
    st.sampled_from([768, 11008, 28672]),
    st.integers(100, 160000),
    st.booleans(),
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    specs,
    st.just(0) | sizes,
    sizes,
    st.just(0) | sizes,
    st.none() | sizes,
    st.none() | sizes,
    st.integers(1, 40000),
)
def test_a_plan_is_never_over_budget(spec, free_vram, free_ram, hugepages, vram, ram, ctx):
    profile = host(free_vram, free_ram, hugepages)
    try:
        plan = plan_for(spec, profile, vram=vram, ram=ram, ctx=ctx)
    except BudgetError as refusal:
        assert "needs" in str(refusal)
        return
    for matrix, split in plan.placement.items():
        assert min(split) >= 0
        assert sum(split) == matrix.rows
        assert 8 * matrix.row_bytes + 8192 <= plan.rings.slot_bytes
    assert plan.ram_bytes <= min(ram or 1 << 60, profile.ram_held + free_ram + hugepages)
    assert sum(plan.ram_overhead.values()) <= profile.ram_held + free_ram
    if profile.gpu:
        assert plan.vram_bytes <= min(vram or 1 << 60, profile.gpu.held + free_vram)
    else:
        assert plan.vram_bytes <= (vram or 0)
        assert plan.vram_bytes + plan.ram_bytes <= profile.ram_held + free_ram + hugepages
    full = when_full(plan)
    assert full.vram_bytes <= plan.vram_bytes + 4 * KIB * len(plan.placement)
    assert full.tier_bytes["C"] == plan.tier_bytes["C"]
    assert not {loan.matrix for loan in plan.chunk_loans} & {loan.matrix for loan in loans_of(plan)}
    reading = during_pass(full, plan.limits.max_rows)
    displaced = full.tier_bytes["A"] - reading.tier_bytes["A"]
    assert reading.tier_bytes["C"] == plan.tier_bytes["C"] + displaced * bool(plan.pass_bytes["C"])
    moved = reading.pass_bytes
    assert plan.rings.read_slots or not moved["C"]
    assert plan.rings.copy_slots or not (profile.gpu and moved["B"] + moved["C"])


def test_a_model_that_fits_streams_nothing():
    plan = plan_for(BIG, host())
    assert not plan.streams
    assert plan.tier_bytes["B"] == plan.tier_bytes["C"] == plan.pinned_bytes == 0


def test_without_a_budget_the_desktop_keeps_its_headroom():
    plan = plan_for(BIG, host(vram=23 * GIB))
    assert 22 * GIB - 300 * MIB < plan.vram_bytes - 500 * MIB <= 23 * GIB - VRAM_HEADROOM
    assert "1.0 GiB of the free VRAM" in plan.budgets.notes[0]


def test_every_stretch_of_layers_has_its_share_of_each_tier():
    plan = plan_for(BIG, host(), vram=23 * GIB, ram=12 * GIB)
    assert plan.limits.max_rows >= 1024
    for tier, name in enumerate("ABC"):
        by_layer = [
            sum(plan.placement[m][tier] * m.row_bytes for m in layer)
            for layer in BIG.by_layer(*EVERY_PASS).values()
        ]
        for first in range(0, 80, 4):
            assert sum(by_layer[first : first + 4]) == pytest.approx(sum(by_layer) / 20, rel=0.15), name


def test_refusal_names_the_sizes_and_the_remedy():
    with pytest.raises(BudgetError, match=r"needs 1\.9 GiB of VRAM.*KV cache 1\.2 GiB.*has 1\.0 GiB.*--ctx"):
        plan_for(BIG, host(), vram=GIB)


def test_a_long_context_spills_to_ram_and_leaves_the_weights_in_vram():
    short, long = (plan_for(BIG, host(), vram=24 * GIB, ctx=ctx) for ctx in (4096, 32768))
    assert long.ram_overhead["spilled KV cache"] == 7 * short.kv_bytes
    assert long.tier_bytes["A"] == pytest.approx(short.tier_bytes["A"], rel=0.01)
    assert plan_for(BIG, host(), ctx=32768).limits.spilled_tokens == 0
    # Where it would push weights to the drive, it takes no RAM if VRAM can hold it.
    assert plan_for(BIG, host(), vram=24 * GIB, ram=12 * GIB, ctx=32768).spilled_bytes == 0
    assert plan_for(BIG, host(), vram=8 * GIB, ram=12 * GIB, ctx=32768).limits.spilled_tokens > 0


def test_weights_have_a_chunks_vram_between_prompts_and_wait_in_ram():
    plan = plan_for(BIG, host(), vram=24 * GIB)
    lent = borrowed_by(plan, 2048)
    assert plan.limits.max_rows == 2048 and not borrowed_by(plan, 256)
    assert lent == plan.ram_overhead["weights that a prompt displaces"] >= (2048 - 256) * 28672 * 11
    assert plan.vram_overhead["workspace"] < lent / 4
    assert during_pass(plan, 2048).pass_bytes["B"] == pytest.approx(plan.pass_bytes["B"] + lent, abs=MIB)


def test_beside_a_drive_they_wait_there_and_take_no_ram():
    plan = plan_for(BIG, host(), vram=24 * GIB, ram=12 * GIB)
    reading, lent = during_pass(plan, 2048), borrowed_by(plan, 2048)
    assert "weights that a prompt displaces" not in plan.ram_overhead
    assert plan.limits.max_rows >= 2048 and plan.vram_overhead["workspace"] < lent / 4
    assert reading.pass_bytes["B"] == plan.pass_bytes["B"]
    assert reading.pass_bytes["C"] == pytest.approx(plan.pass_bytes["C"] + lent, abs=128 * MIB)


@pytest.mark.parametrize("ram", [12, 22], ids=["it reads the drive anyway", "RAM only just holds the rest"])
def test_nor_does_an_unused_context_keep_weights_on_the_drive(ram):
    short, long = (plan_for(BIG, host(), vram=24 * GIB, ram=ram * GIB, ctx=ctx) for ctx in (4096, 32768))
    assert long.pass_bytes["C"] == pytest.approx(short.pass_bytes["C"], abs=128 * MIB)
    assert long.rings.read_slots and not long.spilled_bytes
    assert long.ram_bytes == pytest.approx(long.budgets.ram, rel=0.01)
    for depth in (8000, 32768):
        deep = at_depth(long, depth)
        needed = max(0, depth - long.resident_tokens) * short.kv_bytes // 4096
        assert deep.resident_tokens >= depth and deep.ram_bytes == long.ram_bytes
        assert needed <= deep.pass_bytes["C"] - long.pass_bytes["C"] < needed + 256 * MIB
    assert plan_for(BIG, host(), vram=24 * GIB, ram=ram * GIB, ctx=None).limits.drops_for_context is False


def test_keys_in_use_take_the_room_of_weights():
    plan = plan_for(BIG, host(), vram=24 * GIB, ctx=32768)
    assert at_depth(plan, 4096).pass_bytes == plan.pass_bytes
    deep, token = at_depth(plan, 30000), plan.kv_bytes // 4096
    assert deep.resident_tokens >= 30000
    assert deep.pass_bytes["B"] - plan.pass_bytes["B"] == pytest.approx((30000 - 4096) * token, rel=0.02)
    rates = Rates(3e12, 50e9)
    slowdown = predict(plan, rates).tok_s / predict(plan, rates, depth=30000).tok_s
    assert slowdown == pytest.approx(deep.pass_bytes["B"] / plan.pass_bytes["B"], rel=0.01)


def test_slow_kernels_lower_the_prediction_but_not_the_roofline():
    plan, memory = plan_for(BIG, host()), Rates(3e12)
    slow, fast = (dataclasses.replace(memory, kernels=rate) for rate in (1e12, 4e12))
    assert predict(plan, fast) == predict(plan, memory)
    assert 0.85 < predict(plan, slow).tok_s * plan.pass_bytes["A"] / 1e12 < 1
    assert roofline(plan, slow) == roofline(plan, memory)


@pytest.mark.parametrize(("depth", "measured"), [(512, 236), (8000, 218), (30000, 176)])
def test_latent_attention_is_predicted_as_an_h200_ran_it(depth, measured):
    network = read_network(imagined_file("glm-4.7-flash", "q4_k_m"))
    plan = plan_for(dataclasses.replace(network, draft_head=None), host(), ctx=32768)
    predicted = predict(plan, Rates(4143e9, kernels=3542e9), depth=depth)
    assert predicted.tok_s == pytest.approx(measured, rel=0.1)


def test_a_table_is_not_among_what_more_vram_would_hold():
    network = read_network(imagined_file("qwen4-35b-a3b", "q4_k_m"))
    plan = plan_for(network, host(), vram=12 * GIB, ram=24 * GIB)
    streamed = plan.experts.tier_bytes["B"] + plan.fixed_bytes["B"]
    looked_up = plan.placement[network.embedding].b * network.embedding.row_bytes
    assert plan.tier_bytes["C"] > 0
    assert advice(plan, "ram").startswith(f"{format_size(streamed + looked_up)} more VRAM")


@pytest.mark.parametrize(
    ("sequences", "ram", "in_vram"),
    [(1, 24, 1), (8, 24, 8), (16, 24, 12), (8, 8, 2)],
    ids=["one", "eight", "too many", "beside a drive"],
)
def test_experts_lend_to_the_states_of_further_answers(sequences, ram, in_vram):
    network = read_network(imagined_file("qwen4-35b-a3b", "q4_k_m"))
    plan = plan_for(network, host(), 32768, sequences, vram=8 * GIB, ram=ram * GIB)
    assert plan.limits.device_states + len(plan.state_loans) == in_vram
    assert all(loan.nbytes >= network.recurrent_bytes for loan in plan.state_loans)
    assert plan.ram_bytes <= ram * GIB
    assert (f"recurrent state in VRAM: {in_vram}." in "".join(detail_lines(plan))) == (in_vram > 2)
    loans = (*plan.state_loans, *plan.chunk_loans, *loans_of(plan))
    for number, pool in enumerate(plan.experts.pools):
        assert sum(loan.slots for loan in loans if loan.pool == number) <= pool.slots_a


@pytest.mark.parametrize(("ram", "context"), [(120 * GIB, 131072), (30 * GIB, 49152), (12 * GIB, 4096)])
def test_default_context_is_the_longest_that_costs_a_short_chat_nothing(ram, context):
    def harms(ctx):
        short, plan = (plan_for(BIG, host(), each, vram=24 * GIB, ram=ram) for each in (4096, ctx))
        return (
            when_full(plan).tier_bytes["C"] > short.tier_bytes["C"]
            or plan.pass_bytes["B"] > 1.02 * short.pass_bytes["B"]
        )

    assert plan_for(BIG, host(), None, vram=24 * GIB, ram=ram).limits.context == context
    assert not harms(context)
    assert context == BIG.trained_context or harms(context + 4096)


def test_default_context_leaves_ram_for_the_models_of_other_cards():
    two_cards = dataclasses.replace(host(vram=24 * GIB, ram=64 * GIB), cards=2)
    assert 28 * GIB < plan_for(BIG, two_cards, None).ram_bytes <= 30.1 * GIB
    assert plan_for(BIG, two_cards, None, ram=50 * GIB).ram_bytes > 48 * GIB


@pytest.mark.parametrize("vram", [24 * GIB, 80 * GIB])
def test_a_server_keeps_idle_prefixes_in_a_quarter_of_the_spare_ram(vram):
    alone, serving = (plan_for(BIG, host(vram), 32768, sequences) for sequences in (1, 16))
    assert not alone.limits.idle_tokens
    assert serving.ram_overhead["idle prefixes"] == pytest.approx(
        (alone.budgets.ram - alone.ram_bytes) / 4, 0.01
    )
    assert serving.pass_bytes["B"] <= 1.02 * alone.pass_bytes["B"]
    assert serving.resident_tokens == alone.resident_tokens
    assert plan_for(BIG, host(vram), 4096, 16).limits.idle_tokens == 3 * 4096
    assert not plan_for(BIG, host(vram), 4096, 16, kv_tokens=4096).limits.idle_tokens


def test_reserved_hugepages_hold_tier_b():
    assert plan_for(BIG, host(ram=4 * GIB), vram=24 * GIB).pass_bytes["C"] > 0
    assert plan_for(BIG, host(ram=4 * GIB, hugepages=20 * GIB), vram=24 * GIB).pass_bytes["C"] == 0


def test_a_wasteful_plan_does_not_lower_its_roofline():
    rates = Rates(3e12, 50e9)
    wasteful, worse = (
        plan_for(BIG, HostProfile("test", GpuMemory(70 * GIB, held * GIB), 8, 120 * GIB, 0), vram=24 * GIB)
        for held in (2, 7)
    )
    assert predict(worse, rates).tok_s < 0.8 * predict(wasteful, rates).tok_s
    assert roofline(worse, rates).tok_s == roofline(wasteful, rates).tok_s


def test_cpu_shares_tier_b_only_where_the_link_is_the_bottleneck():
    assert plan_for(BIG, host(), vram=24 * GIB).limits.helper_threads == 8
    for options in ({}, {"vram": 24 * GIB, "ram": 12 * GIB}, {"vram": 24 * GIB, "cpu_share": 0}):
        assert plan_for(BIG, host(), **options).limits.helper_threads == 0


def test_cpu_and_link_finish_together():
    rates = {1: Contention(60e9, 20e9), 4: Contention(20e9, 20e9), 16: Contention(0.5e9, 25e9)}
    sharing = balanced_sharing(plan_for(BIG, host(), vram=24 * GIB), rates)
    assert [sharing.share(rows) for rows in (1, 2, 4, 5, 17)] == [0.75, 0.5, 0.5, 0, 0]


def test_the_link_takes_more_for_the_time_that_the_cpu_waits():
    plan, rates = plan_for(BIG, host(), vram=24 * GIB), {1: Contention(60e9, 20e9)}
    third = plan.pass_bytes["B"] / 20e9 / 3
    assert [balanced_sharing(plan, rates, seconds).share(1) for seconds in (third, 4 * third)] == [0.5, 0]


def test_the_cpus_share_grows_with_what_the_context_displaces():
    plan, rates = plan_for(BIG, host(), vram=24 * GIB), {1: Contention(60e9, 20e9)}
    in_ram = plan.pass_bytes["B"]
    sharing = balanced_sharing(plan, rates, in_ram / 20e9 / 3)
    assert [sharing.share(1, lent) for lent in (0, in_ram, 3 * in_ram)] == [0.5, 0.625, 0.6875]


def test_constants_match_the_native_engine():
    assert (LOAD_BUFFERS, SHARED_ROW_COUNTS[-1]) == (_native.LOADERS, _native.MAX_SHARED_ROWS)
