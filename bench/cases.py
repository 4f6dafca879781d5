"""What is measured. docs/benchmarks.md gives the method."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bench.shapes import cut_blueprint
from ntx.convert.converter import convert
from ntx.convert.quant_mix import SYNTHETIC_MIXES
from ntx.convert.synth import presets, write_random
from ntx.measure.forecast import USUAL_DEPTH
from ntx.sizes import GIB, MIB
from ntx.store.models import resolve_model

CONTEXT = 4096
PREFILL_TOKENS = 2048
LONG_PREFILL_TOKENS = 16384
DEEP_CONTEXT = 32768
REAL_SKEW = 0.9  # fitted to the published hit rates of real mixtures
DESKTOP_THREADS = 6
DESKTOP_LINK = 25
SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Case:
    name: str
    model: str  # a preset of `ntx synth`, or a Hugging Face name
    quant: str
    device: str = "cuda"
    vram: int | None = None
    ram: int | None = None
    decode_tokens: int = 64
    cpu_share: int | None = None
    threads: int | None = None
    link: float | None = None  # GB/s that the link is paced to
    context: int = CONTEXT
    prefill_tokens: int = PREFILL_TOKENS
    kv_type: str = "f16"
    draft: str | None = None  # a preset; the case then times rounds of drafting
    streams: int | None = None  # the case then times so many answers at once
    compared: bool = True  # with llama.cpp
    phases: tuple[str, ...] = ("decode", "prefill")  # for which its settings are searched
    work: Literal["speed", "streams", "chat", "sampling", "agent", "head"] = "speed"
    depths: tuple[int, ...] = (USUAL_DEPTH,)  # of the prompts that decoding follows. The last is compared
    stream_counts: tuple[int, ...] = ()  # for the work "streams"
    skew: float = 0.0  # of a preset's routing
    geforce: bool = False  # ntx's kernels use only what a GeForce has
    trials: int | None = None  # the most loads that the search for llama.cpp's settings may take
    own_ram: int | None = None  # a budget for ntx alone, which leaves a table on the drive as llama.cpp does
    layers: int = 0  # that are kept of a preset that the host cannot hold

    @property
    def is_deep(self) -> bool:
        return self.depths[-1] > CONTEXT

    @property
    def most_streams(self) -> int:
        return self.streams or max(self.stream_counts, default=1)


def _deep(case: Case, name: str) -> Case:
    return replace(case, name=name, context=DEEP_CONTEXT, depths=(USUAL_DEPTH, 8000, 30000))


def _on_a_desktop(case: Case) -> Iterator[Case]:
    desktop = replace(case, name=f"{case.name}-desktop", threads=DESKTOP_THREADS)
    yield desktop
    if case.work == "speed":
        yield replace(desktop, name=f"{case.name}-geforce", link=DESKTOP_LINK, geforce=True, compared=False)


def _long_prompt(case: Case) -> Case:
    return replace(case, name=f"{case.name}-16k", context=DEEP_CONTEXT, prefill_tokens=LONG_PREFILL_TOKENS)


def _agent(case: Case, name: str) -> Case:
    """llama.cpp's trials read what a turn does."""
    return replace(_deep(case, name), work="agent", prefill_tokens=2300)


def _of_a_mixture(paged: Case, half_of_the_rest: int) -> Iterator[Case]:
    """`paged` has 8 GiB of VRAM, and even routing."""
    for case in (paged, replace(paged, name=f"{paged.name}-skew", skew=REAL_SKEW)):
        resident = replace(case, name=f"{case.name}-resident", vram=None, own_ram=None)
        disk = replace(case, name=f"{case.name}-disk", ram=half_of_the_rest, decode_tokens=16)
        deep = replace(_deep(case, f"{case.name}-deep"), phases=("decode",))
        for each in (case, deep, replace(_long_prompt(case), phases=("prefill",))):
            yield from (each, *_on_a_desktop(each))
        yield from (_deep(resident, f"{resident.name}-deep"), _long_prompt(resident))
        yield replace(resident, name=f"{resident.name}-geforce", geforce=True)
        yield from (disk, replace(_long_prompt(disk), compared=False))
        yield replace(case, name=f"{case.name}-streams", work="streams", stream_counts=(8,))
        yield _agent(replace(case, vram=12 * GIB), f"{case.name}-agent")


def _of_a_family(preset: str, half_gib: int, layers: int = 0) -> Iterator[Case]:
    case = _deep(Case("", preset, "q4_k_m", decode_tokens=32, layers=layers), f"{preset}-resident")
    trained = presets()[preset][1].settings.get("context_length")
    if isinstance(trained, int) and trained < case.context:
        case = replace(case, context=trained, depths=(*case.depths[:-1], trained - PREFILL_TOKENS))
    yield replace(case, name=f"{preset}-half", vram=half_gib * GIB)
    if not layers:  # the others fit 24 GiB
        yield case


# The VRAM holds half of the weights, beside a short context and 1 GiB.
_FAMILIES = (
    ("gemma-3-27b", 10),
    ("gemma-4-26b-a4b", 10),
    ("gemma-4-31b", 12),
    ("glm-4.7-flash", 10),
    ("inkling2-mini", 10),
    ("muse-glimmer-30b", 9),
    ("phi-4", 6),
    ("ministral-3-8b", 4),
    ("nemotron-3-nano", 13),
    ("deepseek-v3", 24, 9),
    ("deepseek-v4-flash", 24, 12),
    ("glm-5.3-flash", 24, 13),
)
_RAM = Case("ram", "llama-70b", "q4_k_m", vram=24 * GIB, decode_tokens=16)
_QWEN = Case("qwen3-moe", "qwen3-30b-a3b", "q4_k_m", vram=8 * GIB)
_MIXTRAL = Case("mixtral", "mixtral-8x7b", "q4_k_m", vram=16 * GIB, decode_tokens=32)
_8B = Case("resident-8b-q4", "llama-8b", "q4_k_m")
_RAM_DEEP = replace(_deep(_RAM, "ram-deep"), trials=2)
_QWEN4 = Case("qwen4-moe", "qwen4-35b-a3b", "q4_k_m", vram=8 * GIB, own_ram=24 * GIB)
_AGENT = _agent(replace(_QWEN, skew=REAL_SKEW), "agent")
_27B_DEEP = _deep(Case("", "qwen3.8-27b", "q4_k_m"), "27b-deep")
CASES = (
    _8B,
    Case("resident-8b-q8", "llama-8b", "q8_0"),
    Case("resident-70b", "llama-70b", "q4_k_m", decode_tokens=32),
    _RAM,
    replace(_RAM, name="ram-link-only", cpu_share=0, compared=False),
    replace(_RAM, name="ram-draft", draft="llama-1b", compared=False),
    replace(_RAM, name="ram-25gbs", link=25, threads=8, prefill_tokens=512, compared=False),
    replace(_RAM, name="ram-6.5gbs", link=6.5, threads=8, prefill_tokens=512, compared=False),
    replace(_RAM, name="ram-32k", context=32768, prefill_tokens=32000, kv_type="q8_0", compared=False),
    replace(_RAM, name="ram-streams", streams=32),
    Case("disk", "llama-70b", "q4_k_m", vram=24 * GIB, ram=12 * GIB, decode_tokens=4),
    Case("cpu-q4", SMOL, "q4_k_m", device="cpu", decode_tokens=32),
    Case("cpu-q8", SMOL, "q8_0", device="cpu", decode_tokens=32),
    *_of_a_mixture(_QWEN, 6656 * MIB),
    *_of_a_mixture(_QWEN4, 8 * GIB),
    _MIXTRAL,
    replace(_MIXTRAL, name="mixtral-disk", ram=6912 * MIB, decode_tokens=8),
    Case("granite-disk", GRANITE, "q4_k_m", device="cpu", ram=500 * MIB, context=640, prefill_tokens=512),
    _deep(_8B, "8b-deep"),
    replace(_deep(_8B, "8b-deep-q8-kv"), kv_type="q8_0"),
    replace(_8B, name="8b-streams", work="streams", stream_counts=(2, 4, 8)),
    replace(_8B, name="8b-sampling", work="sampling", decode_tokens=256, compared=False),
    replace(_8B, name="8b-chat", work="chat", decode_tokens=256, compared=False),
    replace(_8B, name="8b-geforce", geforce=True),
    _RAM_DEEP,
    replace(_QWEN, name="qwen3-moe-chat", work="chat", compared=False),
    _AGENT,
    replace(_AGENT, name="agent-even", skew=0.0),
    _27B_DEEP,
    Case("27b-head", "qwen3.8-27b", "q4_k_m", work="head", compared=False),
    Case("27b-12g", "qwen3.8-27b", "q4_k_m", vram=12 * GIB, decode_tokens=32),
    replace(_27B_DEEP, name="27b-12g-deep", vram=12 * GIB, decode_tokens=32),
    replace(_QWEN4, name="qwen4", vram=12 * GIB),
    _deep(replace(_QWEN4, vram=12 * GIB), "qwen4-deep"),
    _deep(Case("", "qwen3.8-flash-next", "iq2_xs", vram=12 * GIB, own_ram=48 * GIB), "flash-next-deep"),
    *(each for case in (_RAM, _RAM_DEEP, _AGENT) for each in _on_a_desktop(case)),
    *(each for family in _FAMILIES for each in _of_a_family(*family)),
    *(Case(f"8b-{quant}", "llama-8b", quant) for quant in SYNTHETIC_MIXES),
    *(Case(f"cpu-{quant}", "llama-1b", quant, device="cpu", decode_tokens=32) for quant in SYNTHETIC_MIXES),
)


@contextlib.contextmanager
def model_file(model: str, quant: str, folder: Path, skew: float = 0.0, layers: int = 0) -> Iterator[Path]:
    """A file that is already in the folder is used and kept. One made here is deleted afterwards."""
    path = (
        folder / f"{Path(model).name}-{quant}{'-skew' * bool(skew)}{f'-{layers}-layers' * bool(layers)}.gguf"
    )
    if path.exists():
        yield path
        return
    try:
        if model in presets():
            write_random(cut_blueprint(model, layers), path, quant, skew)
        else:
            convert(resolve_model(f"{model}:f16"), path, quant)
        yield path
    finally:
        path.unlink(missing_ok=True)
