"""What `ntx plan` and `ntx bench` say, on a small random model."""

import dataclasses
import itertools
import json
from collections import defaultdict

import pytest

from ntx.blocks.weights import EVERY_PASS
from ntx.decode.sampling import SamplingSettings
from ntx.errors import UsageError
from ntx.gguf.file import GgufFile
from ntx.measure import bench
from ntx.measure.answer import TimedAnswer, textless_scheduler
from ntx.measure.sequence import feed
from ntx.plan.host import Rates
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import as_used, total_bytes
from ntx.plan.report import rates_line, tier_bar
from ntx.plan.what_if import parse_machine
from ntx.power.sensors import Sensors
from ntx.runtime import rates
from ntx.runtime.rates import measure_products
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import GIB
from ntx.text.tokenizer import Tokenizer
from tests.cli.process import assert_refused, environment, ntx
from tests.engine.backends import DEVICES, GPU, load
from tests.engine.random_model import RandomModel, Shape
from tests.support.synthetic import small_chat_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return RandomModel(tmp_path_factory.mktemp("measuring") / "model.gguf", "Q8_0", Shape(ffn=2048))


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_trace_accounts_for_every_weight_of_a_pass(model, backend):
    with load(model.path, backend, tiers=(1, 1, 1), cpu_share=50) as runner:
        events = runner.trace(lambda: feed(runner, [1]))
    moved = defaultdict(int)
    for event in events:
        moved[event.track.rstrip(" 12")] += event.size
    assert moved["compute"] + moved["CPU share"] == sum(runner.plan.pass_bytes.values())
    assert moved["CPU share"] == pytest.approx(runner.plan.pass_bytes["B"] / 2, rel=0.02)
    assert moved["link"] > moved["drive"] > 0
    assert sum(event.name == "attention" for event in events) == model.shape.layers


def test_every_rate_that_can_be_measured_is_named_in_the_report():
    count = len(dataclasses.fields(Rates))
    line = rates_line(Rates(*(1e9 * (1 + at) for at in range(count))))
    assert all(f" {1 + at}.0 GB/s" in line for at in range(count))


def test_a_gpus_rate_is_that_of_the_formats_by_their_bytes(tmp_path, monkeypatch):
    random = RandomModel(tmp_path / "model.gguf", ("Q4_K", "Q8_0"), Shape(layers=1))
    monkeypatch.setattr(rates, "_LEAST_FORMAT_BYTES", 0)
    monkeypatch.setattr(rates, "_FORMAT_BYTES", 1 << 16)
    with load(random.path, "emulated") as runner:
        setup, matrices = runner.setup, as_used(runner.network, *EVERY_PASS)
    assert rates.measure_format(setup, matrices[0]) > 0
    monkeypatch.setattr(rates, "measure_format", lambda setup, matrix: 1e9 * matrix.type_id)
    seconds = sum(matrix.nbytes / (1e9 * matrix.type_id) for matrix in matrices)
    assert rates.Probes(0.01).rates(setup).kernels == pytest.approx(total_bytes(matrices) / seconds)


@pytest.mark.parametrize("backend", DEVICES)
def test_products_can_be_timed_without_a_model(model, backend):
    with load(model.path, backend, rows=20) as runner:
        assert measure_products(runner.setup) > 0


def test_bench_writes_a_timeline(model, tmp_path):
    path = tmp_path / "trace.json"
    flags = ["--device", "cpu", "--threads", 1, "--vram", "3M", "--pace-link", 2, "-p", 8, "-n", 1]
    result = ntx("bench", model.path, *flags, "--trace", path)
    assert "of the roofline" in result.stdout, result.stderr
    entries = json.loads(path.read_text())["traceEvents"]
    tracks = {entry["args"]["name"]: entry["tid"] for entry in entries if entry["ph"] == "M"}
    assert set(tracks) == {"compute", "link"}
    for track in tracks.values():
        slices = [entry for entry in entries if entry["ph"] == "X" and entry["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))


def test_timed_answer_keeps_to_a_schema_and_begins_it_again(tmp_path):
    path, schema = small_chat_model(tmp_path), tmp_path / "schema.json"
    schema.write_text('{"enum": ["yes", "no"]}', encoding="utf-8-sig")
    gguf = GgufFile.open(path)
    answer = TimedAnswer.of(gguf, SamplingSettings(seed=1), schema)
    with load(path, "cpu") as runner:
        scheduler = textless_scheduler(runner)
        steps = scheduler.generate(scheduler.prepare(answer.request([1], 30)))
        drawn = [update.token for updates in steps for update in updates]
    tokenizer = Tokenizer.from_gguf(gguf)
    runs = itertools.groupby(drawn, tokenizer.end_ids.__contains__)
    texts = [tokenizer.decode(list(tokens)) for ended, tokens in runs if not ended]
    assert len(texts) > 4 and set(texts[:-1]) == {'"yes"', '"no"'}


def test_bench_takes_a_sampler_and_a_schema(tmp_path):
    schema = tmp_path / "schema.json"
    command = ["bench", small_chat_model(tmp_path), "--device", "cpu", "-p", 8, "-n", 4, "--schema", schema]
    schema.write_text('{"type": "string"}')
    result = ntx(*command, "--temp", 0.7, "--presence-penalty", 1.5, "--json")
    assert json.loads(result.stdout)["decode_tok_s"] > 0
    schema.write_text('{"type": "string"')
    assert_refused(ntx(*command), 2, "schema.json is not JSON")


def test_bench_samples_each_depth_after_a_prompt_of_its_own(model, monkeypatch):
    passes, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda *work: passes.append(work) or forward(*work))
    monkeypatch.setattr(bench, "_PROBE_SECONDS", 0.02)
    monkeypatch.setattr(bench, "find_sensors", lambda _: Sensors())
    setup = prepare(GgufFile.open(model.path), RuntimeOptions("cpu", ctx=128, threads=1), sequences=1)
    result = bench.run_benchmark(setup, 40, 2, depths=[70, 10])
    assert [at.depth for at in result.depths] == [10, 70]
    assert (result.depth, result.decode_tok_s) == (70, result.depths[1].decode_tok_s)
    assert {draw.temperature for *_, draws in passes for draw in draws} == {0.7}
    # No prompt is found in the cache, and each answer is decoded where its prompt ends.
    assert {len(rows) for _, rows, *_ in passes} == {1, 10, 40, 70}
    decoded = [rows[0].position for _, rows, *_ in passes if len(rows) == 1]
    assert decoded == [0, *range(10, 14), *range(70, 74)]


def test_what_if_follows_the_hardware(model):
    def plan(machine):
        return json.loads(ntx("plan", model.path, "--ctx", 64, "--what-if", machine, "--json").stdout)

    roomy = plan("vram=1G")
    assert (roomy["projection"], roomy["device"], roomy["tier_bytes"]["B"]) == (True, "cuda", 0)
    tight = roomy["vram_bytes"] - roomy["tier_bytes"]["A"] // 2
    slow, fast = (
        json.loads(ntx("plan", model.path, "--ctx", 64, "--vram", tight, "--what-if", link, "--json").stdout)
        for link in ("pcie=3x4", "pcie=4x8")
    )
    assert slow["bottleneck"] == "link"
    assert fast["predicted_tok_s"] == pytest.approx(4 * slow["predicted_tok_s"], rel=0.01)
    assert plan("vram=0")["device"] == "cpu"
    assert_refused(ntx("plan", model.path, "--what-if", "gpu=3090"), 2, "vram=24G")


def test_a_preset_is_planned_at_a_depth_without_a_file(tmp_path):
    def plan(*flags):
        return ntx(
            "plan", "Qwen3-30B-A3B", "--what-if", "vram=10G", *flags, env=environment(HOME=str(tmp_path))
        )

    short, deep = (json.loads(plan("--json", *flags).stdout) for flags in ([], ["--depth", 30000]))
    assert (short["depth"], deep["depth"], deep["context"]) == (512, 30000, 131072)
    assert 0.4 * short["predicted_tok_s"] < deep["predicted_tok_s"] < 0.8 * short["predicted_tok_s"]
    assert deep["predicted_prefill_tok_s"] > 10 * deep["predicted_tok_s"]
    assert_refused(plan("--ctx", 4096, "--depth", 30000), 2, "--depth 30000", "4096")
    assert_refused(plan("--requant", "q4_0"), 2, "is a preset")
    assert not list(tmp_path.iterdir())


def test_machine_as_people_write_it():
    machine = parse_machine(["VRAM=16GiB, pcie=Gen3 x16", "drives=3.5+7GB/s,"])
    assert (machine.vram, machine.drives) == (16 * GIB, 10.5)
    assert machine.link == pytest.approx(12.6, abs=0.05)
    for wrong in ("pcie=4x3", "drives=0", "drives=nan", "ram", "ram-speed=fast"):
        with pytest.raises(UsageError):
            parse_machine([wrong])


def test_bar_shows_even_a_sliver():
    assert tier_bar({"A": 2000, "B": 1000, "C": 1}) == "[" + "A" * 39 + "|" + "B" * 20 + "|C]"
