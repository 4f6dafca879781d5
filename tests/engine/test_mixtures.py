"""Mixtures of experts: the same logits from every cache, and a cache that does what it says."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ntx.blocks.reader import Dimensions
from ntx.blocks.weights import Use
from ntx.convert.synth import blueprint_of, write_random
from ntx.errors import EngineError
from ntx.families.description import known_families
from ntx.families.family import Preset
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from
from ntx.plan.experts import ExpertUsage
from ntx.plan.host import Contention
from ntx.plan.options import RuntimeOptions
from ntx.runtime.passes import NO_PARENT, Row
from ntx.runtime.runner import load_runner
from ntx.runtime.setup import prepare
from tests.cli.process import SMALL, assert_refused, environment, ntx, run_json
from tests.engine.backends import (
    DEVICES,
    GPU,
    HALF_TOLERANCE,
    INT8_TOLERANCE,
    KERNEL_SETS,
    load,
    prefill_then_decode,
    typical_error,
    worst_error,
)
from tests.engine.routing import beside_transformers
from tests.engine.test_tiers import truncated
from tests.support.hybrid_models import hybrid_model
from tests.support.synthetic import write_without_choices
from tests.support.tiny_models import VOCAB_SIZE

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 70).tolist()


def write_mixture(folder, layers, experts, active=4, skew=0.0):
    preset, path = Preset(Dimensions(layers, 256, 32, 4, 2, 64, 4096, experts, active)), folder / "model.gguf"
    write_random(blueprint_of("tiny", known_families()["qwen3moe"], preset), path, "Q8_0", skew)
    return path


def caches(on_device, in_ram, wave=1, **changes):
    """So many slots in each pool. With a `wave` of 0, a CPU computes on RAM in place."""

    def change(plan):
        pools = tuple(pool._replace(slots_a=on_device, slots_b=in_ram) for pool in plan.pools)
        return replace(
            plan, pools=pools, transit_bytes=2 * wave * max(pool.slot_bytes for pool in pools), **changes
        )

    return change


RESIDENT = caches(36, 0)
CACHES = {
    "ram": caches(0, 36, wave=3),
    "vram over ram": caches(9, 30),
    "all three": caches(6, 8, wave=2, predicted=2, predicted_layers=2),
    "one layer's active experts": caches(0, 4, predicted=4),
    "one slot each": caches(1, 1, predicted=3, predicted_layers=3),
}


def run(path, backend, experts, **options):
    with load(path, backend, experts=experts, **options) as runner:
        count = 8 if backend == "emulated" else 50
        return prefill_then_decode(runner, TOKENS[:count], count // 2), runner.expert_counts


def repeat_a_token(runner, times, token=5):
    """Each pass's logits, and its hit rate in VRAM."""
    answers, hits = [], []
    for _ in range(times):
        before = runner.expert_counts
        answers.append(next(logits_from(runner, [token])))
        hits.append(runner.expert_counts.since(before).hit_rates["A"])
    return answers, hits


@pytest.fixture(scope="module")
def qwen(tiny_model):
    """Three layers of twelve experts, four of which a token chooses."""
    return tiny_model("qwen3-moe").gguf("q8_0")


@pytest.fixture(scope="module", params=DEVICES)
def resident(request, qwen):
    return request.param, run(qwen, request.param, RESIDENT)[0]


@pytest.mark.parametrize("backend", KERNEL_SETS)
@pytest.mark.parametrize(("family", "quant"), [("gpt-oss", "q8_0"), ("granite-moe", "f16")])
def test_kernels_match_transformers(tiny_model, family, quant, backend):
    """The prompt is long enough for an expert's rows to be multiplied at once, and to leave the window."""
    model, tokens = tiny_model(family), TOKENS[: 70 if family == "gpt-oss" else 12]
    tolerance = HALF_TOLERANCE if quant == "f16" else 2 * INT8_TOLERANCE
    with load(model.gguf(quant), backend) as runner:
        logits, expected = beside_transformers(runner, model, tokens, 5, near_tie=2 * tolerance)
    # Rounding the weights to Q8_0 alone moves one position by 16%, even for kernels in floats.
    error = worst_error if quant == "f16" else typical_error
    for part in (slice(0, 7), slice(-12, -5), slice(-5, None)):
        assert error(logits[part], expected[part]) < tolerance


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_window_counts_a_trees_ancestors_not_its_slots(tmp_path, backend):
    path, trunk, branch = (
        write_without_choices(tmp_path / "model.gguf", "gpt-oss"),
        TOKENS[:60],
        TOKENS[60:66],
    )
    rows = [Row(branch[0], 0, 60, 60, NO_PARENT, True)]
    for depth, token in enumerate(branch[1:], 1):
        parent = len(rows) - 1
        for sibling in (1, 2, 3, token):
            rows.append(Row(sibling, 0, 60 + depth, 60 + len(rows), parent, True))
    with load(path, backend) as runner:
        expected = np.array(list(logits_from(runner, trunk + branch, 60)))
        feed(runner, trunk)
        runner.forward(rows, [list(range(runner.kv_pages))])
        logits = np.array([runner.logits(4 * depth) for depth in range(6)])
    assert worst_error(logits, expected) < HALF_TOLERANCE


@pytest.mark.parametrize("cache", CACHES)
def test_cache_size_changes_no_bit(qwen, resident, cache):
    backend, expected = resident
    logits, counts = run(qwen, backend, CACHES[cache], jitter_us=300)
    np.testing.assert_array_equal(logits, expected)
    assert (counts.drive_bytes > 0) == (counts.uses_c > 0) == ("ram" not in cache)
    assert counts.link_bytes > 0


@pytest.mark.parametrize("backend", DEVICES)
def test_a_long_pass_gives_the_same_bits_while_the_next_layer_is_sent_early(qwen, backend):
    def prefill(experts):
        with load(qwen, backend, experts=experts, jitter_us=300) as runner:
            feed(runner, TOKENS[:18])
            return runner.logits(17)

    np.testing.assert_array_equal(prefill(caches(6, 20, wave=2)), prefill(RESIDENT))


def test_the_link_carries_the_next_layers_experts_before_it_has_chosen(qwen):
    with load(qwen, "cpu", experts=caches(0, 36, wave=3)) as runner:
        events = sorted(runner.trace(lambda: feed(runner, TOKENS)), key=lambda event: event.start)
        slot_bytes = runner.plan.experts.pools[0].slot_bytes
    names = [event.name for event in events if event.name in ("router", "expert", "experts")]
    sizes = [event.size for event in events if event.name in ("router", "expert", "experts")]
    routers = [at for at, name in enumerate(names) if name == "router"]
    # The slots of a wave adjoin, so each wave is one copy.
    assert [names[at - 3 : at] for at in routers[1:]] == [["experts", "expert", "expert"]] * 2
    assert [sizes[at - 2 : at] for at in routers[1:]] == [[3 * slot_bytes] * 2] * 2


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_a_device_that_finds_its_own_experts_reports_the_same_routes(qwen, backend):
    """The third pass of a shape is replayed from a graph."""
    seen = []
    for experts in (RESIDENT, CACHES["ram"]):
        with load(qwen, backend, experts=experts) as runner:
            passes = [
                (feed(runner, [token], at), runner.routes().tolist()) for at, token in enumerate(TOKENS[:4])
            ]
            seen.append((passes, runner.expert_usage(), sum(runner.expert_counts.uses.values())))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("slots", [1, 4, 20])
def test_cpu_computes_in_place_beside_streamed_attention(qwen, slots):
    logits, counts = run(
        qwen, "cpu", caches(0, slots, wave=0, predicted=2), tiers=(0, 1, 1), slots=0, jitter_us=300
    )
    np.testing.assert_array_equal(logits, run(qwen, "cpu", RESIDENT)[0])
    assert counts.link_bytes == 0 < counts.drive_bytes


@pytest.mark.parametrize("cache", ["ram", "all three", "one slot each"])
def test_cpu_and_link_share_the_experts_in_ram(qwen, resident, cache):
    backend, expected = resident
    logits, counts = run(qwen, backend, CACHES[cache], rates=Contention(2e9, 1e9), jitter_us=300)
    assert typical_error(logits, expected) <= (0 if backend == "cpu" else INT8_TOLERANCE)
    if cache == "ram":
        assert counts.cpu_bytes > 0 < counts.link_bytes


def test_the_faster_path_gets_the_work(qwen):
    def decoding(rates):
        with load(qwen, "cpu", experts=CACHES["ram"], rates=rates) as runner:
            prefill_then_decode(runner, TOKENS[:3], 3)
            return runner.expert_counts

    assert decoding(Contention(1e10, 1e6)).link_bytes == 0
    assert decoding(Contention(1e6, 1e10)).cpu_bytes == 0


def test_the_cpu_helps_with_a_short_prompt_but_not_with_its_busy_experts(qwen):
    def prefill(tokens, rates):
        with load(qwen, "cpu", experts=CACHES["ram"], rates=rates, ctx=512) as runner:
            feed(runner, tokens)
            return runner.logits(len(tokens) - 1), runner.expert_counts

    eager = Contention(1e12, 1e6)
    (shared, counts), (copied, _) = prefill(TOKENS[:48], eager), prefill(TOKENS[:48], None)
    np.testing.assert_array_equal(shared, copied)
    assert counts.cpu_bytes > 0 < counts.link_bytes
    assert prefill(TOKENS * 4, eager)[1].cpu_bytes == 0


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=pytest.mark.full), GPU])
def test_the_cpu_helps_with_the_rare_experts_of_a_long_prompt(tmp_path, backend):
    """Its experts have more rows than a short pass, and together more places than it has room for."""
    path = write_mixture(tmp_path, layers=3, experts=64)
    tokens = np.random.default_rng(1).integers(0, 4096, 700).tolist()

    def prefill(rates, in_ram=192, shared_rows=4096):
        options = {"experts": caches(6, in_ram, wave=4), "rates": rates, "shared_rows": shared_rows}
        with load(path, backend, ctx=1024, rows=1024, jitter_us=200, **options) as runner:
            return list(logits_from(runner, tokens)), runner.expert_counts

    copied, alone = prefill(None)
    for rates in (Contention(1e12, 1e6), Contention(5e10, 1e9)):
        shared, counts = prefill(rates)
        assert typical_error(np.array(shared), np.array(copied)) <= (
            0 if backend == "cpu" else INT8_TOLERANCE
        )
        assert 0 < counts.link_bytes < 0.7 * alone.link_bytes and counts.cpu_bytes > 0
    assert prefill(rates, shared_rows=256)[1].cpu_bytes == prefill(rates, in_ram=100)[1].cpu_bytes == 0


def test_the_link_is_not_sent_ahead_what_the_cpu_would_do_sooner(tmp_path):
    path = write_mixture(tmp_path, layers=3, experts=32)
    with load(
        path, "cpu", experts=caches(0, 96, wave=16), rates=Contention(1e12, 1e6), shared_rows=4096
    ) as runner:
        feed(runner, TOKENS)
        assert runner.expert_counts.link_bytes == 0 < runner.expert_counts.cpu_bytes


def test_a_chunk_reads_each_expert_once(qwen):
    with load(qwen, "cpu", experts=caches(0, 1)) as runner:
        feed(runner, TOKENS)
        (pool,) = runner.plan.experts.pools
        used = sum(len(np.unique(layer)) for layer in runner.routes())
        assert used - 1 <= runner.expert_counts.drive_bytes / pool.expert_bytes <= used
        assert runner.expert_counts.link_bytes == used * pool.slot_bytes


def test_a_chunk_evicts_nothing_that_it_has_yet_to_use_and_reads_ahead(tmp_path):
    """Only its first reads, 16 under way and two waves, can find no slot that it has done with."""
    path = write_mixture(tmp_path, layers=8, experts=32)
    with load(path, "cpu", experts=caches(0, 128)) as runner:
        for prompt in np.random.default_rng(1).integers(0, 4096, (5, 70)).tolist():
            before = runner.expert_counts
            feed(runner, prompt)
            assert runner.expert_counts.since(before).uses_c <= 8 * 32 - 128 + 16 + 2
        assert runner.expert_counts.predicted_uses > 0


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_experts_that_stay_in_use_rise_to_the_device(qwen, backend):
    with load(qwen, backend, experts=caches(12, 6), jitter_us=200) as runner:
        answers, hits = repeat_a_token(runner, 40)
    assert hits[0] < 0.7
    assert hits[-1] == 1
    np.testing.assert_array_equal(answers[-1], answers[0])


@pytest.mark.parametrize("skew", [0, 0.9])
def test_experts_are_promoted_only_where_that_pays(tmp_path, skew):
    """A quarter of the experts fit. The tokens are random, so only a skew makes one likelier than another."""
    path = write_mixture(tmp_path, layers=2, experts=64, skew=skew)
    with load(path, "cpu", experts=caches(32, 100, wave=4)) as runner:
        for token in range(300):
            if token == 200:
                warm = runner.expert_counts
            feed(runner, [token])
        counts, (pool,) = runner.expert_counts.since(warm), runner.plan.experts.pools
    moves = counts.link_bytes / pool.slot_bytes - counts.uses_b
    assert moves < 0.04 * counts.uses_b or skew
    assert counts.hit_rates["A"] > 0.5 or not skew


def test_a_large_cache_keeps_nearly_what_hindsight_would(tmp_path):
    """It has too many slots to go through for each read."""
    layers, experts, slots = 8, 128, 400
    path = write_mixture(tmp_path, layers, experts, skew=0.9)
    chosen = np.zeros((layers, experts))
    with load(path, "cpu", experts=caches(0, slots, wave=0, predicted=0)) as runner:
        for token in range(600):
            feed(runner, [token])
        warm = runner.expert_counts
        for token in range(600, 1200):
            feed(runner, [token])
            np.add.at(chosen, (np.arange(layers)[:, None], runner.routes()[:, 0]), 1)
        hits = runner.expert_counts.since(warm).hit_rates["B"]
    assert hits > 0.95 * np.sort(chosen, axis=None)[-slots:].sum() / chosen.sum()


def test_saved_usage_decides_what_is_loaded(qwen):
    with load(qwen, "cpu") as runner:
        feed(runner, [5])
        shares = np.zeros((3, 12))
        np.put_along_axis(shares, runner.routes()[:, 0], 1, axis=1)
    with load(qwen, "cpu", experts=caches(12, 1, usage=ExpertUsage(100, shares.ravel().tolist()))) as runner:
        assert runner.plan.experts.hit_rates["A"] == 1
        feed(runner, [5])
        assert runner.expert_counts.hit_rates["A"] == 1


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_experts_that_are_not_aligned_in_the_file(qwen, tmp_path, backend):
    source = gguf.GGUFReader(qwen)
    for padding in range(1, 17):
        writer = gguf.GGUFWriter(path := tmp_path / f"{padding}.gguf", "qwen3moe")
        writer.add_custom_alignment(8)
        writer.add_name("x" * padding)
        for key, field in source.fields.items():
            if key.startswith("qwen3moe."):
                writer.add_key_value(key, field.contents(), field.types[0])
        for tensor in source.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        if GgufFile.open(path).tensors["blk.0.ffn_up_exps.weight"].offset % 16:
            break
    else:
        pytest.fail("no file was misaligned")
    np.testing.assert_array_equal(run(path, backend, CACHES["all three"])[0], run(qwen, backend, RESIDENT)[0])


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_failed_read_fails_the_pass_and_leaves_no_wrong_expert(qwen, tmp_path, backend):
    path = shutil.copy2(qwen, tmp_path / "copy.gguf")
    with load(path, backend, experts=CACHES["all three"]) as runner:
        expected = prefill_then_decode(runner, TOKENS[:20], 4)
        with truncated(path), pytest.raises(EngineError, match="was changed"):
            feed(runner, TOKENS[:20])
        np.testing.assert_array_equal(prefill_then_decode(runner, TOKENS[:20], 4), expected)


@pytest.mark.parametrize("backend", DEVICES)
def test_router_that_gives_nan_is_an_error(qwen, tmp_path, backend):
    path = shutil.copy(qwen, tmp_path / "spoilt.gguf")
    router = GgufFile.open(path).tensors["blk.1.ffn_gate_inp.weight"]
    with path.open("r+b") as file:
        file.seek(router.offset + 7 * router.row_bytes)
        file.write(b"\xff" * 4)
    with load(path, backend) as runner, pytest.raises(EngineError, match="NaN"):
        feed(runner, [1, 2])


def test_usage_survives_a_restart_and_damage(qwen, tmp_path):
    env = environment(NTX_STORE=str(tmp_path))
    first = run_json(qwen, "-p", "Hello", "-n", 12, "--temp", 0, "--lookup", env=env)
    (saved,) = tmp_path.rglob(".experts/*.json")
    rows = json.loads(saved.read_text())["rows"]
    assert f"from {rows} earlier tokens" in ntx("plan", qwen, *SMALL, env=env).stdout

    saved.write_text("{")
    assert run_json(qwen, "-p", "Hello", "-n", 12, "--temp", 0, env=env)["tokens"] == first["tokens"]
    assert json.loads(saved.read_text())["rows"] > 12

    saved.write_text(newer := '{"version": 2}')
    assert "format version 2" in ntx("run", qwen, *SMALL, "-p", "Hello", "-n", 1, env=env).stderr
    assert saved.read_text() == newer


def test_bench_tells_where_experts_were_found(qwen):
    result = ntx("bench", qwen, *SMALL, "--vram", "3500K", "-p", 32, "-n", 8, "--json")
    found = json.loads(result.stdout)["experts"]
    assert 0 < found["hit_rates"]["A"] < sum(found["hit_rates"].values()) == pytest.approx(1)
    assert found["bytes_per_token"]["link"] > 0


def test_drafting_with_its_own_layers_is_refused(qwen):
    assert_refused(ntx("run", qwen, *SMALL, "-p", "Hi", "--self-spec"), 2, "mixture of experts")


@pytest.mark.parametrize("flags", [(), ("--fuse-gate-up-exps",)])
def test_experts_are_requantised_only_where_they_are_paged(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("NTX_STORE", str(tmp_path))
    file = GgufFile.open(hybrid_model("qwen35moe").gguf_by_llama_cpp("f16", *flags))
    whole = RuntimeOptions("cpu", ctx=64, no_mtp=True, requant="q8_0")
    with load_runner(file, whole, logit_rows=20, report=False) as runner:
        assert not runner.setup.loss
        expected = prefill_then_decode(runner, TOKENS[:20], 2)
    arena = prepare(file, replace(whole, vram=1 << 30)).plan
    paged = replace(whole, vram=arena.vram_bytes - arena.experts.tier_bytes["A"] // 2)
    with load_runner(file, paged, logit_rows=20, report=False) as runner:
        assert {tensor.type_name for tensor in runner.network.tensors(Use.ROUTED)} == {"Q8_0"}
        assert {tensor.type_name for tensor in runner.network.tensors(Use.MIXER)} == {"F16"}
        assert "q8_0" in runner.setup.price
        assert 0 < typical_error(prefill_then_decode(runner, TOKENS[:20], 2), expected) < INT8_TOLERANCE


def test_a_prompt_displaces_hardly_any_expert_that_it_has_yet_to_use(tmp_path):
    path = tmp_path / "model.gguf"
    sizes = Preset(Dimensions(12, 128, 256, 2, 1, 64, 512, 8, 2))
    write_random(blueprint_of("deep", known_families()["qwen3moe"], sizes), path, "Q8_0")
    with load(path, "cpu", rows=256, tiers=(1, 0, 0), experts=caches(48, 24)) as runner:
        feed(runner, range(256))
        assert runner.expert_counts.uses_a == 48
        assert runner.expert_counts.uses_c <= 24 + 2  # two in RAM make room for the first reads
