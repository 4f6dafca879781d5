"""Models of real shapes with random weights, for timing."""

import itertools
import string
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntx.blocks.network import Network
from ntx.blocks.rope import FREQUENCY_DIVISORS
from ntx.blocks.weights import TOKEN_EXPERTS, Slot
from ntx.convert.blueprint import Blueprint, imagined_tensor
from ntx.convert.gguf_writer import Keys, OutputTensor, float_vector, model_keys, write_gguf
from ntx.convert.quant_mix import choose_type, find_synthetic_mix
from ntx.convert.random_blocks import random_pieces
from ntx.convert.skew import MAX_SKEW, logit_spreads
from ntx.convert.uncached_writer import Bytes
from ntx.errors import UsageError
from ntx.families.description import known_families
from ntx.families.family import Family, Preset
from ntx.gguf.file import GgufFile
from ntx.gguf.tensor import TensorInfo
from ntx.gguf.tensor_types import TensorType
from ntx.text.byte_pairs import BYTE_ALPHABET
from ntx.text.chat_template import TEMPLATE_KEY
from ntx.text.tokenizer import TokenType

# Random attention averages all tokens into one direction, which random routers follow to a few experts.
_MIXTURE_ATTENTION_GAIN = 0.3
_WRITTEN_OPTIONS = ("output", "draft_join", "draft_norm", "convolution_bias", "pooler")
_CONTROL_TOKENS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def presets() -> dict[str, tuple[Family, Preset]]:
    return {
        name: (family, preset)
        for family in known_families().values()
        for name, preset in family.presets.items()
    }


def preset_blueprint(preset: str) -> Blueprint:
    if preset.lower() not in presets():
        raise UsageError(f"There is no preset {preset!r}. Choose one of {', '.join(presets())}.")
    return blueprint_of(f"synthetic-{preset.lower()}", *presets()[preset.lower()])


def blueprint_of(name: str, family: Family, preset: Preset) -> Blueprint:
    keys = model_keys(name, family, preset.sizes, context=131072, norm_epsilon=1e-5)
    own = {"rope.freq_base": 500000.0, **preset.settings}
    keys |= {f"{family.name}.{key}": value for key, value in own.items()}
    return Blueprint(family, keys, Path(name), preset.gains, preset.rope_divisors)


def synthesize(preset: str, out: str | Path, quant: str, skew: float = 0.0) -> None:
    write_random(preset_blueprint(preset), Path(out), quant, skew)


def write_random(blueprint: Blueprint, out: Path, quant: str, skew: float = 0.0) -> None:
    """The same arguments give the same file. `skew` is the exponent of Zipf's law for a mixture's experts."""
    if not 0 <= skew <= MAX_SKEW:
        raise UsageError(f"--skew must be between 0 and {MAX_SKEW:g}, not {skew:g}.")
    if skew and not blueprint.sizes.experts:
        raise UsageError("--skew needs a mixture of experts, such as qwen3-30b-a3b.")
    keys = blueprint.keys | _vocabulary_keys(blueprint.sizes.vocab_size)
    write_gguf(out, keys, random_weights(blueprint, quant, skew), find_synthetic_mix(quant))


def imagined_file(preset: str, quant: str) -> GgufFile:
    blueprint, tensors = preset_blueprint(preset), dict[str, TensorInfo]()
    imagined_network(
        blueprint, quant, lambda slot, kind: tensors.setdefault(slot.name, imagined_tensor(slot, kind))
    )
    return GgufFile.imagined(blueprint.metadata(), tensors)


def imagined_network(
    blueprint: Blueprint, quant: str, note: Callable[[Slot, TensorType], object] = lambda *_: None
) -> Network:
    """What the file would hold, without the file. `note` is told of each tensor."""
    mix, sizes = find_synthetic_mix(quant), blueprint.sizes

    def type_of(slot: Slot) -> TensorType | None:
        if not slot.required and slot.role not in _WRITTEN_OPTIONS:
            return None
        target = choose_type(mix, slot, sizes, tied=False)
        note(slot, target)
        return target

    return blueprint.network(type_of)


def random_weights(blueprint: Blueprint, quant: str, skew: float = 0.0) -> list[OutputTensor]:
    sizes, random, tensors = blueprint.sizes, np.random.default_rng(0), []
    spreads = (
        logit_spreads(sizes.experts, sizes.active_experts, skew)
        if skew
        else np.ones(sizes.experts, np.float32)
    )

    def add(slot: Slot, target: TensorType) -> None:
        gain = _MIXTURE_ATTENTION_GAIN if sizes.experts and slot.role == "attention_output" else 1
        gain = blueprint.gains.get(slot.role, gain)
        if slot.role == "router":
            pieces = _router(slot, random, spreads)
        elif slot.role == TOKEN_EXPERTS:
            pieces = _token_experts(slot, random, sizes.experts)
        elif slot.role in ("convolution", "weigher", "decay_rates", "positions") or (
            slot.exact and not slot.role.endswith("_norm")
        ):
            pieces = _random_floats(slot, random)
        else:
            pieces = random_pieces(slot, target, random, gain)
        tensors.append(OutputTensor(slot.name, slot.shape, target, pieces))

    imagined_network(blueprint, quant, add)
    if blueprint.rope_divisors:
        tensors.append(float_vector(FREQUENCY_DIVISORS, blueprint.rope_divisors))
    return tensors


def _router(slot: Slot, random: np.random.Generator, spreads: NDArray[np.float32]) -> Iterator[Bytes]:
    width, experts = slot.shape
    # Each layer has its own favourites. They are not drawn from `random`, so a skew changes nothing else.
    scales = np.random.default_rng(slot.layer).permutation(spreads) * np.float32(width**-0.5)
    yield (random.standard_normal((experts, width), np.float32) * scales[:, None]).reshape(-1).view(np.uint8)


def _token_experts(slot: Slot, random: np.random.Generator, experts: int) -> Iterator[Bytes]:
    active, tokens = slot.shape
    yield (
        ((random.integers(experts, size=(tokens, 1)) + np.arange(active)) % experts)
        .astype(np.int32)
        .reshape(-1)
        .view(np.uint8)
    )


def _random_floats(slot: Slot, random: np.random.Generator) -> Iterator[Bytes]:
    values = random.standard_normal(slot.shape[::-1], np.float32)
    values = -np.exp(values - 3) if slot.role == "decay_rates" else values * np.float32(slot.shape[0] ** -0.5)
    yield values.reshape(-1).view(np.uint8)


def _vocabulary_keys(vocab_size: int) -> Keys:
    """The 256 bytes, then ever longer runs of letters, with and without a space before them."""
    starts = BYTE_ALPHABET[ord(" ")] + string.ascii_lowercase
    all_words = (
        start + "".join(letters)
        for length in itertools.count(1)
        for start in starts
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(all_words, vocab_size - len(BYTE_ALPHABET) - len(_CONTROL_TOKENS)))
    tokens = [*BYTE_ALPHABET, *words, *_CONTROL_TOKENS]
    ordinary = vocab_size - len(_CONTROL_TOKENS)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.NORMAL)] * ordinary
        + [int(TokenType.CONTROL)] * len(_CONTROL_TOKENS),
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": tokens.index("<|begin_of_text|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|eot_id|>"),
        "tokenizer.ggml.add_bos_token": True,
        TEMPLATE_KEY: _CHAT_TEMPLATE,
    }
