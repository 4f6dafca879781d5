"""Drafters on the native back ends."""

import json
import subprocess
import sys

import numpy as np
import pytest
from ntx.model.architectures import Dimensions
from ntx.model.synth import write_random_model

from ntx.decode.draft.lookup import LookupDrafter
from ntx.decode.draft.models import ModelDrafter, SelfDrafter
from ntx.decode.draft.pacing import FixedSize
from ntx.decode.draft.speculation import Speculation
from ntx.decode.request import AnswerSettings, Request
from ntx.decode.sampling import SamplingSettings
from ntx.decode.scheduler import Scheduler
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from
from ntx.plan.config import load_config
from ntx.runtime.passes import NO_PARENT, Row
from ntx.text.tokenizer import Tokenizer
from tests.cli.process import assert_refused, environment, ntx
from tests.decode.fakes import ByteVocabulary
from tests.engine.backends import DEVICES, GPU, HALF_TOLERANCE, load, worst_error
from tests.engine.random_model import RandomModel, Shape
from tests.support.texts import evaluation_file


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return RandomModel(tmp_path_factory.mktemp("drafting") / "model.gguf", "F16", Shape())


@pytest.mark.parametrize("backend", DEVICES)
def test_tree_grown_over_several_passes(model, backend):
    prefix, pages = list(range(1, 31)), [[3, 1, 0]]
    root = len(prefix) - 1
    steps = [{30: (40, ()), 31: (41, ())}, {32: (42, (31,)), 33: (43, (30,))}, {34: (44, (31, 32))}]
    tokens, logits, paths = {}, [], []
    with load(model.path, backend) as runner:
        runner.forward([Row(token, 0, at, at) for at, token in enumerate(prefix)], pages)
        for step in steps:
            rows = []
            for slot, (token, above) in step.items():
                tokens[slot] = token
                paths.append([*prefix, *(tokens[each] for each in above), token])
                rows.append(Row(token, 0, len(paths[-1]) - 1, slot, NO_PARENT, True, (root, *above)))
            runner.forward(rows, pages)
            logits += [runner.logits(row) for row in range(len(rows))]
        with pytest.raises(ValueError, match="ancestors"):
            runner.forward([Row(1, 0, 31, 31, NO_PARENT, True, (29, 31))], pages)
    assert (
        worst_error(np.array(logits), np.array([model.logits(path)[-1] for path in paths])) < HALF_TOLERANCE
    )


@pytest.mark.parametrize("backend", DEVICES)
def test_likeliest_tokens_and_their_probabilities(model, backend):
    with load(model.path, backend) as runner:
        logits = list(logits_from(runner, list(range(40)), 5))
        found = runner.likeliest(6, 0.5, 0.0)
        assert runner.likeliest(6, 0.5, found[0][2][1])[0] == found[0][:3]
    for row, guesses in zip(logits, found, strict=True):
        weights = np.exp((row - row.max()) / 0.5)
        best = np.argsort(-row, kind="stable")[:6]
        assert [token for token, _ in guesses] == best.tolist()
        assert [chance for _, chance in guesses] == pytest.approx(weights[best] / weights.sum(), rel=0.01)


@pytest.mark.parametrize("backend", DEVICES)
def test_pass_through_some_layers(model, backend):
    rows = [Row(token, 0, at, at, NO_PARENT, at == 2) for at, token in enumerate([5, 6, 7])]
    with load(model.path, backend) as runner:
        runner.forward(rows, [[0]])
        whole = runner.logits(2)
        runner.forward_layers(rows, [[0]], range(model.shape.layers))
        assert (runner.logits(2) == whole).all()
        runner.forward_layers(rows, [[0]], [0])
        assert worst_error(runner.logits(2), whole) > 0.1
    with load(model.path, backend, tiers=(1, 1, 1)) as runner:
        with pytest.raises(ValueError, match="not resident"):
            runner.forward_layers(rows, [[0]], [0])
        assert feed(runner, [5, 6, 7]) == whole.argmax()


@pytest.mark.parametrize("backend", DEVICES[1:])
def test_gpu_measures_layers_as_the_cpu_does(model, backend):
    rows = [Row(token, 0, token, token) for token in range(20)]
    with load(model.path, "cpu") as plain, load(model.path, backend, tiers=(1, 1, 1)) as streamed:
        assert streamed.measure_layers(rows, [[0]]) == pytest.approx(
            plain.measure_layers(rows, [[0]]), abs=1e-3
        )


@pytest.mark.parametrize("backend", DEVICES)
def test_rounds_across_the_tiers(model, backend):
    vocabulary, size = ByteVocabulary(), model.shape.vocab
    prompt = list(range(1, 28))
    with (
        load(model.path, backend, tiers=(1, 1, 1), cpu_share=50) as runner,
        load(model.path, backend) as draft,
    ):
        speculation = Speculation([ModelDrafter(draft, size, size)], FixedSize(40))
        scheduler = Scheduler(runner, vocabulary, 1, speculation)
        generation = scheduler.prepare(Request(prompt, AnswerSettings(SamplingSettings(temperature=0), 12)))
        list(scheduler.generate(generation))
    logits = model.logits(generation.tokens[:-1])[len(prompt) - 1 :]
    assert (logits.max(-1) - logits[np.arange(12), generation.tokens[len(prompt) :]]).max() < 0.01
    assert generation.accepted_tokens >= 5


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("kind", ["draft", "self", "lookup"])
def test_greedy_answer_of_a_real_model_is_the_plain_one(smol_gguf, kind, backend):
    path = smol_gguf("q4_0")
    tokenizer = Tokenizer.from_gguf(GgufFile.open(path))
    prompt = tokenizer.encode(
        "".join(f"The room has the number {at}, and its key hangs by the door.\n" for at in (1, 2))
        + "The room"
    )
    size = tokenizer.vocab_size
    tiers = None if kind == "self" else (1, 1, 1)
    with load(path, backend, tiers=tiers, exact=True) as runner, load(path, backend, kv_type="q8_0") as draft:
        drafter = {
            "draft": ModelDrafter(draft, size, size),
            "self": SelfDrafter(runner, [layer for layer in range(30) if layer not in (13, 15, 17)], size),
            "lookup": LookupDrafter(),
        }[kind]
        scheduler = Scheduler(runner, tokenizer, 1, Speculation([drafter], FixedSize(24)))
        generation = scheduler.prepare(Request(prompt, AnswerSettings(SamplingSettings(temperature=0), 48)))
        list(scheduler.generate(generation))
        plain = [*prompt, feed(runner, prompt)]
        while len(plain) < len(generation.tokens):
            plain.append(feed(runner, plain[-1:], len(plain) - 1))
    assert generation.tokens == plain
    assert generation.accepted_tokens >= 8


def test_run_gives_the_same_text_with_every_drafter(smol_gguf, tmp_path):
    path, calibration = smol_gguf("f16"), ["--calibration", tmp_path / "calibration.json"]
    asked = [
        "run",
        path,
        "-p",
        "Count from 1 to 9, three times.",
        "-n",
        24,
        "--seed",
        3,
        "--json",
        "--exact",
        "--vram",
        "200M",
    ]
    assert_refused(ntx(*asked, "--self-spec", *calibration), 2, "ntx calibrate")
    assert (
        ntx(
            "calibrate", path, "--text", evaluation_file(), "--chunks", 1, "--ctx", 128, *calibration
        ).returncode
        == 0
    )
    plain = json.loads(ntx(*asked).stdout)
    assert (plain["tokens_per_pass"], plain["drafted_tokens"]) == (1, 0)
    for flags in (["--draft", smol_gguf("q4_0")], ["--self-spec", *calibration], ["--lookup"]):
        result = ntx(*asked, *flags)
        drafted = json.loads(result.stdout)
        assert "Drafting with" in result.stderr
        assert drafted["tokens"] == plain["tokens"]
        assert drafted["passes"] + drafted["accepted_tokens"] == len(plain["tokens"]) - 1
        assert drafted["drafted_tokens"] > 0 or flags == ["--lookup"]


def test_draft_model_comes_out_of_the_same_budget(smol_gguf):
    def plan(*flags):
        return ntx(
            "plan", smol_gguf("f16"), "--what-if", "vram=1G", "--vram", "800M", "--ctx", 512, "--json", *flags
        )

    alone, together = (json.loads(plan(*flags).stdout) for flags in ([], ["--draft", smol_gguf("q4_0")]))
    assert together["vram_bytes"] <= together["vram_budget"]
    assert alone["tier_bytes"]["A"] - together["tier_bytes"]["A"] > smol_gguf("q4_0").stat().st_size
    assert_refused(plan("--draft", smol_gguf("f16"), "--vram", "600M"), 1, "has to stay in VRAM")


def test_setup_config_finds_a_draft_model_where_it_pays(tmp_path):
    def write(name, layers, vocab=512):
        write_random_model(name, Dimensions(layers, 256, 4096, 4, 2, 64, vocab), tmp_path / name, "q8_0")

    def configured(*flags):
        command = [
            sys.executable,
            "-c",
            "from ntx_setup.cli import main; main()",
            "config",
            tmp_path / "large.gguf",
        ]
        command += ["--device", "cpu", "--ctx", "64", "--output", tmp_path / "config.toml", *flags]
        subprocess.run(command, check=True, env=environment(NTX_STORE=str(tmp_path / "store")))
        return load_config(tmp_path / "config.toml").runtime

    write("large.gguf", 8)
    write("stranger.gguf", 1, vocab=768)
    streamed = configured("--vram", "8M")
    assert (streamed.draft, streamed.lookup) == (None, True)
    write("small.gguf", 1)
    assert configured("--vram", "8M").draft == str(tmp_path / "small.gguf")
    assert not configured().drafts


def test_draft_model_with_another_vocabulary_is_refused(smol_gguf, tiny_model):
    assert_refused(
        ntx("run", smol_gguf("q4_0"), "-p", "Hi", "--draft", tiny_model("llama3").gguf()),
        1,
        "vocabularies differ",
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--draft", "x", "--self-spec"], "not both"),
        (["--lookup", "--draft-budget", 1025], "between 2 and 1024"),
        (["--skip-threshold", "nan"], "similarity"),
        (["--requant", "q1"], "q4_k"),
    ],
)
def test_wrong_speed_options(model, flags, complaint):
    assert_refused(ntx("plan", model.path, *flags), 2, complaint)
