"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: latent attention, then routed and shared experts."""

import math
from dataclasses import replace

from ntx.blocks.feed_forward import STATED_ROUTING_KEYS, Mlp, Routed, stated_routing
from ntx.blocks.latent_attention import LATENT_KEYS, LatentAttention
from ntx.blocks.reader import MAYBE, Dimensions, Reader
from ntx.blocks.residual import Layer, Residual, Sum
from ntx.blocks.rope import YARN_SHARPNESS
from ntx.families.checkpoints import (
    DRAFTING_PLACES,
    LATENT_PLACES,
    Settings,
    biased_router_settings,
    drafting_settings,
    layer_numbers,
    require_usual,
    rope_settings,
    shared_expert,
    with_drafting_layer,
)
from ntx.families.family import Dialect, Family, Preset
from ntx.gguf.metadata import Metadata

_RANK, _KEY, _VALUE, _QUERY_RANK = LATENT_KEYS
_DENSE, _SHARED, _TURNED = "leading_dense_block_count", "expert_shared_count", "rope.dimension_count"


def feed_forward(t: Reader) -> Mlp | Routed | Sum:
    if t.index < t.count(_DENSE, 0):
        return Mlp.read(t)
    routed, shared = Routed.read(t, selection_bias=MAYBE), t.count(_SHARED, 0)
    # Files may not name their scores. Only the models with sigmoids have a bias.
    routing = stated_routing(t, sigmoid=bool(routed.selection_bias))
    t.support(routing.sigmoid or routing.groups == 1, "softmax scores in groups of experts")
    routed = replace(routed, routing=routing)
    return Sum(routed, Mlp.read(t, "_shexp", shared * t.sizes.ffn_width)) if shared else routed


def layer(t: Reader) -> Layer:
    # YaRN's factor applies to the whole of a score here, not only to the part that RoPE turns.
    stretch = math.log(max(t.factor("rope.scaling.factor") or 1, 1))
    attention = LatentAttention.read(t, (1 + (t.factor(YARN_SHARPNESS) or 0) * stretch) ** 2)
    return Residual(t.norm("attn_norm"), attention), Residual(t.norm("ffn_norm"), feed_forward(t))


def _head_keys(query_rank: int, still: int, value: int, rank: int = 512, turned: int = 64) -> Settings:
    """To the rest of GGUF, the cache is one head."""
    cache = {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
    }
    return {
        **cache,
        _RANK: rank,
        _KEY: still + turned,
        _VALUE: value,
        _QUERY_RANK: query_rank,
        _TURNED: turned,
    }


def settings(config: Metadata) -> Settings:
    dense, rope = config.whole("first_k_dense_replace", 1), rope_settings(config)
    kinds = ["dense" if at < dense else "sparse" for at in layer_numbers(config)]
    require_usual(
        config, mlp_layer_types=kinds, rope_interleave=True, scoring_func="sigmoid", moe_layer_freq=1
    )
    sizes = map(config.count, ("qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim"))
    own = biased_router_settings(config) | _head_keys(config.whole("q_lora_rank", 0), *sizes)
    if rope.get("mscale_all_dim"):
        require_usual(rope, mscale=rope["mscale_all_dim"])
        own[YARN_SHARPNESS] = 0.1 * rope.positive("mscale_all_dim")
    return own | drafting_settings(config)


def mend_ollamas(metadata: Metadata, is_ollamas: bool) -> Settings:
    """Its files have a head's sizes where others have the cache's, and the reverse."""
    if not is_ollamas:
        return {}
    names = (_QUERY_RANK, "attention.key_length", "attention.value_length", _RANK, _TURNED)
    query_rank, key, value, rank, turned = (metadata.count(f"deepseek2.{name}") for name in names)
    return {
        f"deepseek2.{name}": at
        for name, at in _head_keys(query_rank, key - turned, value, rank, turned).items()
    }


def _preset(
    sizes: Dimensions, dense: int, ffn: int, head: tuple[int, int, int], *, drafts: bool = True
) -> Preset:
    keys = {
        _DENSE: dense,
        _SHARED: 1,
        "feed_forward_length": ffn,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
    }
    return Preset(sizes, keys | _head_keys(*head) | (with_drafting_layer(sizes.layers) if drafts else {}))


FAMILY = Family(
    "deepseek2",
    layer,
    tiny=_preset(Dimensions(3, 256, 256, 3, 1, 576, 1024, 8, 2), 1, 256, (128, 64, 64)),
    understands=(*STATED_ROUTING_KEYS, *LATENT_KEYS, _DENSE, _SHARED, YARN_SHARPNESS),
    refuses_other_keys=True,
    uneven=("attention.value_length",),
    rope_split_halves=False,
    drafts=True,
    ollama=Dialect("glm4moelite", mend=mend_ollamas),
    model_types=("deepseek_v3", "glm4_moe_lite"),
    settings=settings,
    stored={
        **LATENT_PLACES,
        **DRAFTING_PLACES,
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **shared_expert("mlp.shared_experts"),
    },
    presets={
        "glm-4.7-flash": _preset(
            Dimensions(47, 2048, 1536, 20, 1, 576, 154880, 64, 4), 1, 10240, (768, 192, 256)
        ),
        # llama.cpp's converter leaves this one's head for drafting out.
        "deepseek-v3": _preset(
            Dimensions(61, 7168, 2048, 128, 1, 576, 129280, 256, 8), 3, 18432, (1536, 128, 128), drafts=False
        ),
    },
)
