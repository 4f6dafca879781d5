"""The words in which a family says how its Hugging Face checkpoints differ from its GGUF files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntx.blocks.balanced_streams import BALANCED_KEYS
from ntx.errors import ModelError
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.gguf.metadata import Metadata, damaged

Settings = dict[str, object]  # GGUF's keys, without the architecture's name
MAX_LAYERS = 1024


@dataclass(frozen=True)
class PerExpert:
    pattern: str  # with {} for the expert's number


@dataclass(frozen=True)
class Stacked:
    """One tensor for all experts, each of which has `parts` matrices in a row."""

    name: str
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Transposed:
    """One tensor for all experts, with the outputs of `parts` matrices in alternate columns."""

    name: str
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Alternating:
    """One tensor for all experts, in which the rows of two matrices take turns."""

    name: str


@dataclass(frozen=True)
class Leading:
    """The first rows of a matrix."""

    name: str


@dataclass(frozen=True)
class Assembled:
    """Made of tensors that all layers share. The function also gets the layer, and GGUF's keys."""

    names: tuple[str, ...]
    make: Callable[[list[NDArray[np.float32]], int, Metadata], NDArray[np.float32]]


@dataclass(frozen=True)
class Derived:
    """Made of a whole tensor. The function also gets GGUF's keys, without the architecture's name."""

    name: str
    make: Callable[[NDArray[np.float32], Metadata], NDArray[np.float32]]


@dataclass(frozen=True)
class Filled:
    """A vector that only GGUF has, with one value throughout. The function gets config.json."""

    value: Callable[[Metadata], float]


@dataclass(frozen=True)
class Either:
    """For what checkpoints of one family store in two ways."""

    first: Stacked
    otherwise: PerExpert


Stored = (
    str | PerExpert | Stacked | Transposed | Alternating | Leading | Assembled | Derived | Filled | Either
)
_PARTS = ("gate", "up", "down")

# By GGUF's name. Those of a layer are without `blk.N` and `model.layers.N`.
USUAL_PLACES: dict[str, Stored] = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "ffn_gate_inp.weight": "mlp.gate.weight",
    **{
        f"attn_{part}.{kind}": f"self_attn.{part[0]}_proj.{kind}"
        for part in ("q", "k", "v", "output")
        for kind in ("weight", "bias")
    },
    **{f"ffn_{part}.weight": f"mlp.{part}_proj.weight" for part in _PARTS},
    **{f"ffn_{part}_exps.weight": PerExpert(f"mlp.experts.{{}}.{part}_proj.weight") for part in _PARTS},
}

# Where each block has a norm after it as well.
SANDWICH_NORMS = {
    "attn_norm.weight": "input_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
}
_OTHER_SENSES = ("visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_projector.")


def plus_one(norms: Mapping[str, object]) -> dict[str, Stored]:
    """For norms whose checkpoints hold how far each weight is from 1."""
    return {name: Derived(str(place), lambda weights, _: weights + 1) for name, place in norms.items()}


def reshaped(name: str) -> Derived:
    return Derived(name, lambda values, _: values)


def decay_rates(name: str) -> Derived:
    return Derived(name, lambda logarithms, _: -np.exp(logarithms))


def _expanding(rows: NDArray[np.float32], keys: Metadata) -> list[NDArray[np.float32]]:
    """For each head, what makes its keys of the latent vector, and what makes its values."""
    by_head = rows.reshape(keys.count("attention.head_count"), -1, keys.count("attention.kv_lora_rank"))
    return np.split(
        by_head, [keys.count("attention.key_length_mla") - keys.whole("rope.dimension_count", 0)], axis=1
    )


LATENT_PLACES: dict[str, Stored] = {
    "attn_q_a.weight": "self_attn.q_a_proj.weight",
    "attn_q_a_norm.weight": "self_attn.q_a_layernorm.weight",
    "attn_q_b.weight": "self_attn.q_b_proj.weight",
    "attn_kv_a_mqa.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "attn_kv_a_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attn_k_b.weight": Derived(
        "self_attn.kv_b_proj.weight", lambda *both: _expanding(*both)[0].swapaxes(1, 2)
    ),
    "attn_v_b.weight": Derived("self_attn.kv_b_proj.weight", lambda *both: _expanding(*both)[1]),
}


BALANCED_PLACES: dict[str, Stored] = {
    f"hc_{block}_{part}.weight": f"hc_{block}_{part}"
    for block in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}
DRAFTING_PLACES: dict[str, Stored] = {
    **{f"nextn.{part}.weight": f"{part}.weight" for part in ("eh_proj", "enorm", "hnorm")},
    "nextn.shared_head_norm.weight": "shared_head.norm.weight",
}


def with_drafting_layer(layers: int) -> Settings:
    return {"block_count": layers + 1, DRAFTING_LAYERS: 1}


def drafting_settings(config: Metadata) -> Settings:
    drafts = config.whole("num_nextn_predict_layers", 0)
    return with_drafting_layer(config.count("num_hidden_layers")) if drafts else {}


def balanced_settings(config: Metadata) -> Settings:
    stated = config.count("hc_mult"), config.count("hc_sinkhorn_iters"), config.positive("hc_eps")
    return dict(zip(BALANCED_KEYS, stated, strict=True))


def kinds_by_layer(
    config: Metadata, key: str, kinds: Sequence[str], usual: list[object] | None = None
) -> list[int]:
    """Each layer's place in `kinds`."""
    stated = by_layer(config, key, usual)
    if not all(kind in kinds for kind in stated):
        raise damaged(config.path, f"its {key} are not all {' or '.join(kinds)}")
    return [kinds.index(str(kind)) for kind in stated]


def text_part(name: str, _: int) -> str | None:
    """The language model may lie within one that also sees or hears."""
    if name.removeprefix("model.").startswith(_OTHER_SENSES):
        return None
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def sliding_layers(config: Metadata, usual: list[bool]) -> list[bool]:
    kinds = ["full_attention", "sliding_attention"]
    return list(map(bool, kinds_by_layer(config, "layer_types", kinds, [kinds[slides] for slides in usual])))


def cap_settings(config: Metadata) -> Settings:
    key = "final_logit_softcapping"
    return {key: config.positive(key)} if config.get(key) else {}


def shared_expert(module: str) -> dict[str, Stored]:
    return {f"ffn_{part}_shexp.weight": f"{module}.{part}_proj.weight" for part in _PARTS}


def expert_settings(config: Metadata) -> Settings:
    count = next(filter(config.__contains__, ("num_experts", "n_routed_experts")), "num_local_experts")
    width = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    return {
        "expert_count": config.count(count),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count(width),
    }


def biased_router_settings(config: Metadata) -> Settings:
    """Of mixtures with dense layers first, shared experts, and sigmoid scores in groups."""
    return expert_settings(config) | {
        "leading_dense_block_count": config.whole("first_k_dense_replace", 1),
        "expert_shared_count": config.whole("n_shared_experts", 1),
        "expert_gating_func": 2,
        "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }


def window_settings(config: Metadata) -> Settings:
    return {"attention.sliding_window": config.count("sliding_window")} if "sliding_window" in config else {}


def layer_numbers(config: Metadata) -> range:
    layers = config.count("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise damaged(config.path, f"it has {layers} layers, where ntx takes up to {MAX_LAYERS}")
    return range(layers)


def by_layer(config: Metadata, key: str, usual: list[object] | None = None) -> list[object]:
    stated, layers = config.get(key, usual), len(layer_numbers(config))
    if not isinstance(stated, list) or len(stated) < layers:
        raise damaged(config.path, f"{key} is not a list with an entry for each layer")
    return stated[:layers]


def head_size(config: Metadata) -> int:
    evenly = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", config.get("qk_rope_head_dim", evenly))


def rope_settings(config: Metadata, layers: str = "full_attention") -> Metadata:
    # transformers 5 has rope_parameters; before it, rope_theta stood beside rope_scaling.
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    stated = stated.get(layers, stated) if isinstance(stated, dict) else stated
    if not isinstance(stated, dict):
        raise damaged(config.path, "its RoPE settings are not a JSON object")
    outside = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return without_nulls(config.path, outside | stated)


def rotated_part(config: Metadata, usual_share: float) -> int:
    share = rope_settings(config).positive("partial_rotary_factor", usual_share)
    dimensions = int(min(share, 2) * head_size(config))
    if share > 1 or dimensions % 2 or not dimensions:
        raise damaged(config.path, f"partial_rotary_factor is {share}, which is no whole number of pairs")
    return dimensions


def without_nulls(path: Path, values: dict[str, object]) -> Metadata:
    settings = Metadata(path)
    settings.update({key: value for key, value in values.items() if value is not None})
    return settings


def require_usual(config: Metadata, **usual: object) -> None:
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise ModelError(
                f"{config.path} has an unusual {key}, which ntx cannot convert. Use another model."
            )
