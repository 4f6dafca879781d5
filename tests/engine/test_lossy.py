"""Calibration, skipping and requantising."""

import json
import shutil

import numpy as np
import pytest

from ntx.errors import UsageError
from ntx.gguf.file import GgufFile
from ntx.lossy.calibration import CalibrationFile, Loss, Price
from ntx.measure.perplexity import cut_windows
from ntx.measure.sequence import logits_from
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import layer_matrices, total_bytes
from ntx.runtime.runner import load_runner
from ntx.runtime.setup import prepare
from ntx.sizes import MIB
from ntx.text.tokenizer import Tokenizer
from tests.cli.process import assert_refused, ntx
from tests.engine.backends import GPU, selecting, worst_error
from tests.engine.random_model import RandomModel, Shape
from tests.support.texts import evaluation_file, evaluation_text

WINDOW = 128
TEXT = ["--text", evaluation_file(), "--chunks", 1, "--ctx", WINDOW]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NTX_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return RandomModel(tmp_path_factory.mktemp("lossy") / "model.gguf", "Q8_0", Shape(layers=4, ffn=4096))


def test_calibration_and_the_price_of_skipping_match_transformers(smol_dir, smol_gguf, tmp_path):
    import torch
    import transformers

    path = smol_gguf("f16")
    (window,) = cut_windows(
        Tokenizer.from_gguf(GgufFile.open(path)).encode(evaluation_text()), WINDOW, 1, None
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(smol_dir, dtype=torch.float32)
    expected = []
    for layer in reference.model.layers:
        layer.register_forward_hook(
            lambda _, given, out: expected.append(float(torch.cosine_similarity(given[0], out, -1).mean()))
        )

    def logprobs():
        with torch.no_grad():
            return (
                reference(torch.tensor([window]), use_cache=False).logits[0, WINDOW // 2 : -1].log_softmax(-1)
            )

    plain = logprobs()
    similarities = json.loads(ntx("calibrate", path, *TEXT, "--json").stdout)["similarities"]
    assert similarities == pytest.approx(expected, abs=1e-3)

    threshold = sorted(similarities)[-4]
    run = ["run", path, "-p", "Hi", "-n", 1, "--skip-threshold", threshold]
    assert "3 layers skipped. The cost is unmeasured" in ntx(*run).stderr
    result = ntx(
        "eval", path, *TEXT, "--sweep", f"1, {threshold}", "--plot", tmp_path / "sweep.png", "--json"
    )
    assert "unmeasured" not in result.stderr
    nothing, three = json.loads(result.stdout)["sweep"]
    assert (nothing["skipped_layers"], nothing["top1"]) == ([], 1) and nothing["kl"] < 1e-5
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")

    layers = reference.model.layers
    reference.model.layers = torch.nn.ModuleList(
        layers[at] for at in range(30) if similarities[at] <= threshold
    )
    lossy = logprobs()
    assert three["kl"] == pytest.approx(float((plain.exp() * (plain - lossy)).sum(-1).mean()), rel=0.02)
    assert three["top1"] == pytest.approx(
        float((plain.argmax(-1) == lossy.argmax(-1)).float().mean()), abs=0.02
    )
    assert (
        f"Measured: perplexity {nothing['perplexity']:.4g} becomes {three['perplexity']:.4g}"
        in ntx(*run).stderr
    )


def test_speed_is_compared_only_where_something_is_left_out(smol_gguf):
    path = smol_gguf("q8_0")
    threshold = sorted(json.loads(ntx("calibrate", path, *TEXT, "--json").stdout)["similarities"])[-2]
    result = ntx("eval", path, *TEXT, "--sweep", f"1,{threshold}")
    nothing, one = result.stdout.splitlines()
    assert result.stderr.count("The lossy options change nothing in this plan.") == 1
    assert nothing.startswith("With nothing left out") and "speed" not in nothing
    assert one.startswith("With 1 layer skipped") and one.endswith("x the decode speed.")


def test_skipped_layers_take_no_memory_and_are_never_read(model, tmp_path):
    path = shutil.copy(model.path, tmp_path)
    gguf = GgufFile.open(path)
    whole = prepare(gguf, RuntimeOptions(device="cpu")).plan
    skipped = layer_matrices(whole.spec.layers[2])
    with open(path, "r+b") as file:  # noqa: PTH123
        for matrix in skipped:
            file.seek(matrix.offset)
            file.write(b"\xff" * matrix.nbytes)  # NaN, which would fail a pass
    gguf = GgufFile.open(path)
    CalibrationFile(gguf).save_similarities((0.5, 0.6, 0.99, 0.7), 1)
    with load_runner(gguf, RuntimeOptions(device="cpu", skip_threshold=0.9), report=False) as runner:
        assert np.isfinite(next(logits_from(runner, [1]))).all()
    assert sum(whole.tier_bytes.values()) - sum(runner.tier_bytes.values()) >= total_bytes(skipped)
    assert runner.plan.kv_bytes == whole.kv_bytes * 3 // 4
    with pytest.raises(UsageError, match="every layer"):
        prepare(gguf, RuntimeOptions(device="cpu", skip_threshold=0.4))


def test_self_drafting_keeps_the_layers_that_matter_most(model):
    gguf = GgufFile.open(model.path)
    CalibrationFile(gguf).save_similarities((0.2, 0.9, 0.95, 0.5), 1)
    plain, own = (
        prepare(gguf, RuntimeOptions(device="cpu", vram=10 * MIB, self_spec=on)) for on in (False, True)
    )
    assert own.draft_layers == (0, 3)
    assert own.plan.tier_bytes["A"] == pytest.approx(plain.plan.tier_bytes["A"], rel=0.03)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_only_streamed_matrices_are_requantised_and_only_once(model, store, backend):
    gguf, device = GgufFile.open(model.path), selecting(backend)[0]
    resident = prepare(gguf, RuntimeOptions(device=device, ctx=64, requant="Q4_K_M"), logit_rows=8)
    assert not resident.loss and not store.exists()

    vram = resident.plan.vram_bytes - 7 * MIB if backend == "cuda" else 8 * MIB
    options = RuntimeOptions(device=device, vram=vram, ctx=64, requant="q4_k")
    with load_runner(gguf, options, logit_rows=8, report=False) as runner:
        logits = np.array(list(logits_from(runner, range(8))))
    matrices = [matrix for layer in runner.spec.layers for matrix in layer_matrices(layer)]
    assert {matrix.type_name for matrix in matrices} == {"Q8_0", "Q4_K"}
    assert all(runner.plan.is_resident(matrix) for matrix in matrices if matrix.type_name == "Q8_0")
    assert 0.04 < worst_error(logits, model.logits(list(range(8)))) < 0.4

    made = runner.spec.paths[-1].stat().st_mtime_ns
    assert prepare(gguf, options).plan.spec.paths[-1].stat().st_mtime_ns == made
    assert f"{model.path}:q4_k" in ntx("list").stdout
    assert ntx("rm", f"{model.path}:q4_k").returncode == 0
    assert model.path.exists() and not runner.spec.paths[-1].exists()


def test_a_plan_counts_requantised_weights_without_writing_them(model, store):
    flags = ("plan", model.path, "--device", "cpu", "--vram", "8M", "--ctx", "64")
    plain, requantised = ntx(*flags), ntx(*flags, "--requant", "q4_k")
    assert (plain.returncode, requantised.returncode) == (0, 0)
    assert "q4_k" in requantised.stdout.lower() and "q4_k" not in plain.stdout.lower()
    assert not store.exists()


def test_calibration_file_of_version_1(model, tmp_path):
    file = CalibrationFile(GgufFile.open(model.path), tmp_path / "saved.json")
    stored = """{"version": 1, "model": "%s", "tokens": 512, "similarities": [0.5, 1],
        "prices": [{"loss": {"skipped_layers": [1], "requant": null, "requantised_share": 0},
                    "perplexity": 9, "plain_perplexity": 8, "kl": 0.1, "top1": 0.9, "tokens": 255}]}"""
    file.path.write_text((stored % file.model).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert file.load().prices == (Price(Loss((1,)), 9, 8, 0.1, 0.9, 255),)
    file.save_similarities((0.1, 0.2), 7)
    assert (file.load().similarities, len(file.load().prices)) == ((0.1, 0.2), 1)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"version": 2}', "format version 2"),
        ('{"version": 1, "model": "other", "tokens": 1, "similarities": [], "prices": []}', "another model"),
        ("My notes", "another kind of file"),
        ("[]", "another kind of file"),
    ],
)
def test_other_files_are_refused_and_kept(smol_gguf, tmp_path, content, complaint):
    path = tmp_path / "calibration.json"
    path.write_text(content)
    assert_refused(ntx("calibrate", smol_gguf("q4_0"), *TEXT, "--calibration", path), 2, complaint)
    assert path.read_text() == content
