"""A window's frames wait in RAM, and trade places with weights while a pass needs them."""

import functools
from dataclasses import replace

import pytest

from bench.shapes import cut_blueprint
from ntx.convert.synth import blueprint_of, imagined_network, write_random
from ntx.decode.scheduler import Scheduler
from ntx.families.description import known_families
from ntx.gguf.file import GgufFile
from ntx.plan.loans import during_pass, when_full
from ntx.plan.options import RuntimeOptions
from ntx.plan.planner import Workload, plan_network
from ntx.plan.sharing import Sharing
from ntx.runtime.devices import open_device
from ntx.runtime.layout import footprint
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import GIB, MIB
from tests.engine.backends import GPU, load, selecting
from tests.engine.conversation import Conversation, Vocabulary
from tests.engine.test_mixtures import caches
from tests.engine.test_prefix_cache import FIRST, SECOND, ask, process, text
from tests.plan.test_planner import host

LENDERS = {"gemma3": {"tiers": (1, 0, 0)}, "gpt-oss": {"experts": caches(60, 8)}}
LIMITS = {"ctx": 1024, "rows": 128, "sequences": 2}
ON_A_CARD = [pytest.param("emulated", marks=pytest.mark.full), GPU]


def written(folder, name, settings=(), **sizes):
    family, path = known_families()[name], folder / f"{name}.gguf"
    preset = family.tiny._replace(
        sizes=replace(family.tiny.sizes, **sizes), settings={**family.tiny.settings, **dict(settings)}
    )
    write_random(blueprint_of("windowed", family, preset), path, "Q8_0")
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Deep enough that a frame is about as large as a matrix or an expert."""
    folder = tmp_path_factory.mktemp("windows")
    return {name: written(folder, name, layers=8) for name in LENDERS}


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("name", LENDERS)
def test_spilled_frames_change_no_token_or_probability(models, name, backend, drafts):
    def run(window_loans):
        with (
            load(models[name], backend, **LIMITS, **LENDERS[name], window_loans=window_loans) as runner,
            load(models[name], backend, **LIMITS) as draft,
        ):
            talk = Conversation(runner, draft if drafts else None, answer_tokens=20)
            talk.hold(lengths=(450, 70))
        assert all(each.cached_tokens for each in talk.generations[2:])
        return [(update.token, update.logprobs) for update in talk.updates]

    assert run(None) == run(False) == run(True)


@pytest.mark.parametrize("backend", ["cpu", *ON_A_CARD])
@pytest.mark.parametrize("name", LENDERS)
def test_a_prompt_borrows_and_the_first_token_of_its_answer_gives_back(models, name, backend):
    options = {**LIMITS, **LENDERS[name], "own_rows": 32, "window_loans": True}
    with load(models[name], backend, **options) as runner:
        talk, loans = Conversation(runner, answer_tokens=2), []
        forward = runner.forward

        def watched(*arguments):
            tokens = forward(*arguments)
            loans.append(runner._loaded().loans_out()[3])
            return tokens

        runner.forward = watched
        talk.ask([text(0, 256)])
    assert max(loans) > 0 == loans[-1]


@pytest.mark.parametrize("backend", ["emulated", GPU])
def test_frames_are_saved_and_restored_wherever_they_lie(tiny_gguf, tmp_path, backend):
    path, options = tiny_gguf("gemma3", "F16"), {"backend": backend, "ctx": 1024, "rows": 128}
    stayed = process(path, None, FIRST, SECOND, **options)
    assert stayed[0] == 128
    assert process(path, tmp_path, FIRST, **options, window_loans=False)[0] == 0
    assert process(path, tmp_path, SECOND, **options, window_loans=False) == stayed


@pytest.mark.parametrize("backend", ON_A_CARD)
def test_a_planned_window_spills_within_its_budget_and_changes_no_bit(tmp_path, monkeypatch, backend):
    path = written(
        tmp_path, "gemma3", {"attention.sliding_window": 1024}, layers=18, ffn_width=2048, kv_heads=4
    )
    device, environment = selecting(backend)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = RuntimeOptions(device=device, ctx=8192, cpu_share=0)
    whole = prepare(GgufFile.open(path), options, sequences=1)
    tight = prepare(GgufFile.open(path), replace(options, vram=whole.plan.vram_bytes - 30 * MIB), sequences=1)
    assert tight.plan.window_loans and not whole.plan.limits.spills_window

    def answer(setup):
        capacity = setup.device.native.capacity
        free = capacity()[0]
        with Runner(setup, Sharing({})) as runner:
            found = ask(Scheduler(runner, Vocabulary(), 1), text(0, 20 if backend == "emulated" else 3000))
            assert free - capacity()[0] <= setup.plan.vram_bytes - setup.plan.host.gpu.held
        return found

    limits = replace(whole.plan.limits, max_rows=tight.plan.limits.max_rows)
    assert answer(tight) == answer(replace(whole, plan=replace(whole.plan, limits=limits)))


def planned(preset, sequences=1, ctx=32768, **options):
    network = imagined_network(cut_blueprint(preset, 0), "q4_k_m")
    measure = functools.partial(footprint, open_device("cpu", 1).native, network)
    options = RuntimeOptions(ctx=ctx, **options)
    return plan_network(network, host(), options, measure, Workload(sequences=sequences))


@pytest.mark.parametrize("sequences", [1, 4])
def test_decoding_keeps_vram_for_one_window_alone(sequences):
    """Gemma 4 31B's frames are 25 MiB each. It has 166 for one answer, and a window spans 33."""
    plan = planned("gemma-4-31b", sequences, vram=16 * GIB)
    assert plan.limits.max_rows == 2048
    assert plan.kv_bytes == 35 * 25 * MIB + 4096 * 80 * 1024
    assert during_pass(plan, 2048).pass_bytes["B"] - plan.pass_bytes["B"] > 62 * 25 * MIB
    assert when_full(plan).spilled_bytes < 100 * MIB


def test_a_card_that_holds_the_weights_keeps_them_at_depth():
    plan = planned("gemma-4-31b", vram=23 * GIB)
    assert plan.window_loans and plan.limits.max_rows == 2048
    assert when_full(plan).pass_bytes["B"] < 100 * MIB


def test_prompts_pay_for_no_loan_where_an_agents_context_fits_anyway():
    plan = planned("gemma-3-27b", ctx=131072, vram=23 * GIB)
    assert 32768 < plan.resident_tokens < 131072 and not plan.limits.spills_window


def test_no_frame_spills_where_all_fits_or_the_drive_is_read():
    resident, on_drive = planned("gemma-4-31b"), planned("gemma-4-31b", vram=12 * GIB, ram=6 * GIB)
    assert on_drive.pass_bytes["C"] > 0 == resident.pass_bytes["B"]
    assert not resident.limits.spills_window and not on_drive.limits.spills_window


def test_a_mixtures_chunk_is_not_kept_short_by_its_frames():
    plan = planned("gemma-4-26b-a4b", vram=10 * GIB)
    assert plan.window_loans and plan.limits.max_rows >= 4096
    assert when_full(plan).spilled_bytes < 100 * MIB
