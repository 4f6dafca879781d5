"""A repository may hold a model's table of n-grams, or its drafting head, beside the model."""

import pytest

from ntx.convert.synth import blueprint_of, write_random
from ntx.families.description import known_families, read_network
from ntx.gguf.file import GgufFile
from ntx.store.model_name import parse_model_name
from ntx.store.models import resolve_model
from ntx.store.outlines import read_outlines
from ntx.store.quant_names import group_by_quant
from tests.support.hybrid_models import hybrid_model
from tests.support.rewritten_gguf import rewritten


def test_tables_and_heads_are_no_models():
    names = [
        "ple-Q8_0.gguf",
        "M-ngram-Q4_0.gguf",
        "mtp-M-Q8_0.gguf",
        "no-ple-M-Q4_K_M.gguf",
        "Maple-F16.gguf",
    ]
    assert group_by_quant(names) == {"f16": ["Maple-F16.gguf"], "q4_k_m": ["no-ple-M-Q4_K_M.gguf"]}


@pytest.mark.parametrize("flags", [["--no-ple"], []])
def test_table_is_downloaded_only_for_a_model_that_lacks_it(hub, flags):
    model = hybrid_model("qwen4exp")
    hub.repositories["Owner/Model"] = {
        "Model-F16.gguf": model.gguf_by_llama_cpp("f16", *flags).read_bytes(),
        "ple-Model-F16.gguf": model.gguf_by_llama_cpp("f16", "--ple-only").read_bytes(),
    }
    assert len(read_network(GgufFile.open(resolve_model("Owner/Model"))).paths) == 1 + len(flags)
    assert len(hub.transfers) == 1 + len(flags)


@pytest.mark.parametrize(
    ("inside", "beside", "fetched"),
    [(False, "glm4moe", 2), (True, "glm4moe", 1), (False, "deepseek2", 1), (False, None, 1)],
    ids=["lacks it", "has it", "another's", "broken"],
)
def test_head_is_downloaded_only_for_a_model_that_can_use_it(hub, tmp_path, inside, beside, fetched):
    def content(architecture, left_out):
        family = known_families()[architecture]
        write_random(blueprint_of("tiny", family, family.tiny), whole := tmp_path / "whole.gguf", "q4_0")
        part = rewritten(
            whole, tmp_path / "part.gguf", lambda at: None if at.name.startswith(left_out) else at.data
        )
        return part.read_bytes()

    files = hub.repositories["Owner/Model"] = {
        "Model-Q4_0.gguf": content("glm4moe", () if inside else "blk.3."),
        "mtp-Model-Q8_0.gguf": content(beside, ("blk.0.", "blk.1.", "blk.2.")) if beside else b"not a model",
    }
    (outline,) = read_outlines(parse_model_name("Owner/Model"))
    assert outline.download_bytes == sum(map(len, list(files.values())[:fetched]))
    network = read_network(GgufFile.open(resolve_model("Owner/Model")))
    assert len(network.paths) == len(hub.transfers) == fetched
    assert (
        bool(network.draft_head)
        == bool(read_network(outline.opened()).draft_head)
        == (inside or fetched == 2)
    )
