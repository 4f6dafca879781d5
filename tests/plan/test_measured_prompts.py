"""The plan's prefill beside what an H200 did in the benchmarks' cases, at the rates that its probes gave."""

import functools
from dataclasses import replace

import pytest

from bench.cases import CASES
from bench.shapes import cut_blueprint
from ntx import _native
from ntx.convert.synth import imagined_network
from ntx.plan.host import Contention, Rates
from ntx.plan.options import RuntimeOptions
from ntx.plan.planner import Workload, plan_network
from ntx.plan.prefill import prefill_tok_s
from ntx.runtime.layout import footprint
from ntx.sizes import GIB
from tests.plan.test_planner import host


@pytest.mark.parametrize(
    ("name", "products", "tokens", "measured"),
    [
        ("deepseek-v4-flash-half", 1.4e14, 30000, 10273),
        ("glm-5.3-flash-half", 1.78e14, 30000, 11268),
        ("glm-5.3-flash-half", 1.78e14, 512, 1688),
        ("inkling2-mini-half", 1.35e14, 2048, 6064),
        ("gemma-4-26b-a4b-half", 1.61e14, 30000, 14228),
    ],
)
def test_a_prompt_is_predicted_within_a_fifth(name, products, tokens, measured):
    predicted = predict(name, Rates(4.17e12, 53e9), products, tokens, Contention(33e9, 54e9))
    assert predicted == pytest.approx(measured, rel=0.2)


def test_a_fast_cpus_help_is_not_overrated():
    """On an H100, whose host had faster cores."""
    predicted = predict("glm-5.3-flash-half", Rates(3e12, 55e9), 1.83e14, 512, Contention(46e9, 56e9))
    assert predicted == pytest.approx(1695, rel=0.2)


def predict(name, rates, products, tokens, helper):
    case = next(each for each in CASES if each.name == name)
    # The benchmarks leave out the drafting head.
    network = replace(imagined_network(cut_blueprint(case.model, case.layers), case.quant), draft_head=None)
    plan = plan_network(
        network,
        replace(host(80 * GIB, 100 * GIB), device_name="NVIDIA H200"),
        RuntimeOptions(ctx=case.context, vram=case.vram),
        functools.partial(footprint, _native.imagine_card(), network),
        Workload(sequences=1),
    )
    return prefill_tok_s(plan, rates, products, tokens, {16: helper})
