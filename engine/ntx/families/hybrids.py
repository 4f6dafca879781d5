"""What the files and checkpoints of families with Gated DeltaNet have in common."""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ntx.families.checkpoints import (
    USUAL_PLACES,
    Derived,
    Either,
    PerExpert,
    Settings,
    Stacked,
    Stored,
    by_layer,
    expert_settings,
    layer_numbers,
    plus_one,
    require_usual,
    rotated_part,
    shared_expert,
    with_drafting_layer,
)
from ntx.families.family import Dialect
from ntx.families.ollama_files import OTHER_SENSES
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.gguf.metadata import Metadata

Floats = NDArray[np.float32]

# They share a head's rotations out among time, height and width, which for text are the same position.
TEXT_ROPE_KEYS = ("rope.dimension_sections",)
SHARED_EXPERT_KEYS = ("expert_count", "expert_shared_feed_forward_length")
_HEAD_SIZE = 128


def _mend_ollamas(metadata: Metadata, _: bool) -> Settings:
    """Its files list the key-value heads by layer, with 0 for the recurrent ones."""
    prefix = metadata["general.architecture"]
    heads = metadata.get(f"{prefix}.attention.head_count_kv")
    if not isinstance(heads, array):
        return {}
    return {
        f"{prefix}.attention.head_count_kv": max(heads, default=0),
        f"{prefix}.attention.recurrent_layers": array("B", [count == 0 for count in heads]),
    }


OLLAMAS_HYBRID = Dialect(
    keys=dict.fromkeys(
        (
            *(f"{name}_token_id" for name in ("image", "vision_start", "vision_end")),
            *("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved", "ssm.v_head_reordered"),
        )
    ),
    tensors={"ssm_dt": "ssm_dt.bias"},
    idle=(*OTHER_SENSES, "mtp."),
    mend=_mend_ollamas,
)


def hybrid_settings(
    layers: int, key_heads: int, value_heads: int, interval: int = 4, shared: int = 0
) -> Settings:
    """For a preset, with a layer for drafting. `shared` is the width of its shared experts."""
    return {
        **with_drafting_layer(layers),
        "context_length": 262144,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": interval,
        "ssm.conv_kernel": 4,
        "ssm.state_size": _HEAD_SIZE,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * _HEAD_SIZE,
        **({"expert_shared_feed_forward_length": shared} if shared else {}),
    }


def checkpoint_settings(config: Metadata) -> Settings:
    layers, size, heads = (
        len(layer_numbers(config)),
        config.count("linear_key_head_dim"),
        config.count("linear_num_value_heads"),
    )
    require_usual(
        config, linear_value_head_dim=size, norm_topk_prob=True, attention_bias=False, mlp_only_layers=[]
    )
    interval = config.count("full_attention_interval", 4)
    kinds = by_layer(
        config, "layer_types", ["linear_attention" if (at + 1) % interval else "" for at in range(layers)]
    )
    drafting = min(1, config.whole("mtp_num_hidden_layers", 0))
    shared = config.whole("shared_expert_intermediate_size", 0)
    own = hybrid_settings(layers, config.count("linear_num_key_heads"), heads, interval, shared)
    del own["context_length"], own["rope.freq_base"]
    return (
        own
        | (expert_settings(config) if shared else {})
        | {
            "block_count": layers + drafting,
            DRAFTING_LAYERS: drafting,
            "attention.recurrent_layers": [kind == "linear_attention" for kind in kinds] + [False] * drafting,
            "rope.dimension_count": rotated_part(config, 0.25),
            "ssm.conv_kernel": config.count("linear_conv_kernel_dim"),
            "ssm.state_size": size,
            "ssm.inner_size": heads * size,
        }
    )


def renamed(name: str, layers: int) -> str | None:
    """The language model may lie within one that also sees, and the head for drafting lies apart."""
    if name.startswith("model.visual."):
        return None
    name = name.replace("model.language_model.", "model.", 1)
    head = name.removeprefix("mtp.").removeprefix("layers.0.")
    return f"model.layers.{layers}.{head}" if name.startswith("mtp.") else name


def _in_turns(values: Floats, keys: Metadata, axis: int = 0) -> Floats:
    """Puts value heads in GGUF's order, in which the key heads take turns."""
    key_heads, heads = keys.count("ssm.group_count"), keys.count("ssm.time_step_rank")
    grouped = values.reshape(*values.shape[:axis], key_heads, heads // key_heads, -1)
    return grouped.swapaxes(axis, axis + 1).reshape(values.shape)


def _values_in_turns(channels: Floats, keys: Metadata) -> Floats:
    first = len(channels) - keys.count("ssm.inner_size")
    return np.concatenate([channels[:first], _in_turns(channels[first:], keys)])


def _recurrent(make: Callable[[Floats, Metadata], Floats], name: str) -> Derived:
    return Derived(f"linear_attn.{name}", make)


def _parted(rows: Floats, keys: Metadata) -> list[Floats]:
    """The queries, keys, values and gates, of a matrix that has all four for each key head in turn."""
    size, key_heads = keys.count("ssm.state_size"), keys.count("ssm.group_count")
    ends = size, 2 * size, 2 * size + keys.count("ssm.inner_size") // key_heads
    return [
        part.reshape(-1, rows.shape[1])
        for part in np.split(rows.reshape(key_heads, -1, rows.shape[1]), ends, 1)
    ]


_NORMS = {name: place for name, place in USUAL_PLACES.items() if name.endswith("norm.weight")} | {
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}
_EXPERTS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}
_COMMON: dict[str, Stored] = {
    **plus_one(_NORMS),
    **{
        f"ffn_{part}_exps.weight": Either(
            Stacked(f"mlp.experts.{name}", index, count), PerExpert(f"mlp.experts.{{}}.{part}_proj.weight")
        )
        for part, (name, index, count) in _EXPERTS.items()
    },
    **shared_expert("mlp.shared_expert"),
    "ffn_gate_inp_shexp.weight": Derived("mlp.shared_expert_gate.weight", lambda row, _: row),
    "ssm_norm.weight": "linear_attn.norm.weight",
    "nextn.eh_proj.weight": "fc.weight",
}
GROUPED_PLACES: dict[str, Stored] = _COMMON | {
    "attn_qkv.weight": _recurrent(
        lambda rows, keys: np.concatenate(_parted(rows, keys)[:3]), "in_proj_qkvz.weight"
    ),
    "attn_gate.weight": _recurrent(lambda rows, keys: _parted(rows, keys)[3], "in_proj_qkvz.weight"),
    "ssm_ba.weight": "linear_attn.in_proj_ba.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
    "ssm_conv1d.weight": _recurrent(lambda taps, _: taps, "conv1d.weight"),
    "ssm_a": _recurrent(lambda logs, _: -np.exp(logs), "A_log"),
    "ssm_dt.bias": "linear_attn.dt_bias",
}
PLACES_IN_TURNS: dict[str, Stored] = _COMMON | {
    "attn_qkv.weight": _recurrent(_values_in_turns, "in_proj_qkv.weight"),
    "attn_gate.weight": _recurrent(_in_turns, "in_proj_z.weight"),
    "ssm_beta.weight": _recurrent(_in_turns, "in_proj_b.weight"),
    "ssm_alpha.weight": _recurrent(_in_turns, "in_proj_a.weight"),
    "ssm_out.weight": _recurrent(lambda rows, keys: _in_turns(rows, keys, axis=1), "out_proj.weight"),
    "ssm_conv1d.weight": _recurrent(_values_in_turns, "conv1d.weight"),
    "ssm_a": _recurrent(lambda logs, keys: -np.exp(_in_turns(logs, keys)), "A_log"),
    "ssm_dt.bias": _recurrent(_in_turns, "dt_bias"),
}
