"""Nemotron 3: each layer is Mamba-2, attention without RoPE, or a mixture of experts without gates."""

import re

from ntx.blocks.attention import Attention
from ntx.blocks.delta_net import SSM_KEYS
from ntx.blocks.feed_forward import SQUARED_RELU, STATED_ROUTING_KEYS, Mlp, Routed, stated_routing
from ntx.blocks.mamba import Mamba
from ntx.blocks.reader import MAYBE, YES, Dimensions, Reader
from ntx.blocks.residual import Layer, Residual, Sum
from ntx.families.checkpoints import (
    DRAFTING_PLACES,
    PerExpert,
    Settings,
    biased_router_settings,
    decay_rates,
    kinds_by_layer,
    require_usual,
    reshaped,
)
from ntx.families.family import Family, Preset
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.gguf.metadata import Metadata, damaged

_KV_HEADS, _INNER = "attention.head_count_kv", "feed_forward_length"
_SHARED, _LATENT, _EPSILON = (
    "expert_shared_feed_forward_length",
    "moe_latent_size",
    "attention.layer_norm_epsilon",
)
_LETTERS = {"M": "linear_attention", "*": "full_attention", "E": "moe"}
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_BOTH = "+"  # the layer for drafting attends, and has experts too


def _mixture(t: Reader) -> Sum:
    t.support(t.own_count(_INNER, least=0) == t.sizes.ffn_width, "experts whose size differs by layer")
    routed = Routed.read(
        t, stated_routing(t), selection_bias=YES, activation=SQUARED_RELU, latent=t.count(_LATENT, 0)
    )
    return Sum(routed, Mlp.read(t, "_shexp", t.count(_SHARED), activation=SQUARED_RELU))


def layer(t: Reader) -> Layer:
    norm, kv_heads = t.norm("attn_norm"), t.own_count(_KV_HEADS, least=0)
    if not kv_heads:
        return (Residual(norm, _mixture(t) if t.own_count(_INNER, least=0) else Mamba.read(t)),)
    t.support(kv_heads == t.sizes.kv_heads, "numbers of key-value heads that differ by layer")
    attending = Residual(norm, Attention.read(t, output_bias=MAYBE, rotates=False))
    return (
        (attending,)
        if t.index < t.sizes.layers
        else (attending, Residual(t.norm("post_attention_norm"), _mixture(t)))
    )


def restated(config: Metadata) -> Settings:
    stated = config.get("layers_block_type") or list(config.text("hybrid_override_pattern"))
    if not isinstance(stated, list):
        raise damaged(config.path, "layers_block_type is not a list")
    kinds = [(_LETTERS | _OLDER_KINDS).get(str(kind), kind) for kind in stated]
    epsilon = config.get("layer_norm_epsilon", 1e-5)
    return {"layers_block_type": kinds, "num_hidden_layers": len(kinds), "rms_norm_eps": epsilon}


def _layer_keys(letters: str, kv_heads: int, inner: int) -> Settings:
    return {
        "block_count": len(letters),
        DRAFTING_LAYERS: letters.count(_BOTH),
        _KV_HEADS: [kv_heads * (letter in ("*", _BOTH)) for letter in letters],
        _INNER: [inner * (letter in ("E", _BOTH)) for letter in letters],
        "rope.scaling.finetuned": False,
    }


def settings(config: Metadata) -> Settings:
    require_usual(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", n_shared_experts=1)
    letters = "".join(
        list(_LETTERS)[at] for at in kinds_by_layer(config, "layers_block_type", list(_LETTERS.values()))
    )
    letters += _BOTH * (config.whole("num_nextn_predict_layers", 0) > 0)
    heads = config.count("mamba_num_heads")
    scan = (
        *map(config.count, ("conv_kernel", "ssm_state_size", "n_groups")),
        heads,
        heads * config.count("mamba_head_dim"),
    )
    own = biased_router_settings(config) | dict(zip(SSM_KEYS, scan, strict=True))
    del own["leading_dense_block_count"]
    return {
        **own,
        **_layer_keys(letters, config.count("num_key_value_heads"), config.count("moe_intermediate_size")),
        **({_LATENT: config.count(_LATENT)} if _LATENT in config else {}),
        _SHARED: config.count("moe_shared_expert_intermediate_size"),
        _EPSILON: config.positive("rms_norm_eps"),
    }


def renamed(name: str, layers: int) -> str:
    """The head for drafting is two layers there, and one here."""
    name = name.replace("mtp.layers.1.norm.", "mtp.layers.1.post_attention_layernorm.")
    name = re.sub(r"^mtp\.layers\.[01]\.", f"model.layers.{layers}.", name)
    return re.sub(r"^backbone\.", "model.", name)


def _preset(sizes: Dimensions, letters: str, groups: int, heads: int, shared: int) -> Preset:
    scan = dict(zip(SSM_KEYS, (4, 128, groups, heads, 64 * heads), strict=True))
    own = {_SHARED: shared, _EPSILON: 1e-5, "expert_weights_norm": True, "expert_weights_scale": 2.5}
    return Preset(sizes, {**_layer_keys(letters, sizes.kv_heads, sizes.ffn_width), **scan, **own})


_NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"

FAMILY = Family(
    "nemotron_h_moe",
    layer,
    tiny=_preset(Dimensions(4, 256, 256, 4, 2, 64, 1024, 8, 2), "ME*E+", groups=2, heads=4, shared=256),
    understands=(*STATED_ROUTING_KEYS, *SSM_KEYS, _SHARED, _LATENT, _EPSILON, "expert_shared_count"),
    refuses_other_keys=True,
    uneven=(_KV_HEADS, _INNER),
    usual_rope=False,
    drafts=True,
    model_types=("nemotron_h",),
    restated=restated,
    settings=settings,
    stored={
        "token_embd.weight": "model.embeddings.weight",
        "output_norm.weight": "model.norm_f.weight",
        "attn_norm.weight": "norm.weight",
        **{f"attn_{at}.weight": f"mixer.{at[0]}_proj.weight" for at in ("q", "k", "v", "output")},
        **{f"ssm_{at}.weight": f"mixer.{at}_proj.weight" for at in ("in", "out")},
        "ssm_conv1d.weight": reshaped("mixer.conv1d.weight"),
        "ssm_conv1d.bias": "mixer.conv1d.bias",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a": decay_rates("mixer.A_log"),
        "ssm_d": reshaped("mixer.D"),
        "ssm_norm.weight": reshaped("mixer.norm.weight"),
        "ffn_gate_inp.weight": "mixer.gate.weight",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        **{
            f"ffn_{at}_exps.weight": PerExpert(f"mixer.experts.{{}}.{at}_proj.weight")
            for at in ("up", "down")
        },
        **{f"ffn_{at}_shexp.weight": f"mixer.shared_experts.{at}_proj.weight" for at in ("up", "down")},
        "ffn_latent_down.weight": "mixer.fc1_latent_proj.weight",
        "ffn_latent_up.weight": "mixer.fc2_latent_proj.weight",
        **DRAFTING_PLACES,
        "nextn.shared_head_norm.weight": "final_layernorm.weight",
    },
    renamed=renamed,
    presets={
        "nemotron-3-nano": _preset(
            Dimensions(52, 2688, 1856, 32, 2, 128, 131072, 128, 6), _NANO, groups=8, heads=64, shared=3712
        )
    },
)
