"""GLM-4.5 to 4.7: dense layers first, then sigmoid-routed and shared experts. RoPE turns half a head."""

from ntx.blocks.attention import Attention
from ntx.blocks.feed_forward import ROUTING_KEYS, Mlp, Routed, stated_routing
from ntx.blocks.reader import MAYBE, YES, Dimensions, Reader
from ntx.blocks.residual import Layer, Residual, Sum
from ntx.families.checkpoints import (
    DRAFTING_PLACES,
    Settings,
    biased_router_settings,
    drafting_settings,
    rotated_part,
    shared_expert,
    with_drafting_layer,
)
from ntx.families.family import Family, Preset
from ntx.gguf.metadata import Metadata

_USUAL = {
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
    "expert_weights_norm": True,
    "rope.dimension_count": 64,
}
_AIR = _USUAL | with_drafting_layer(46) | {"feed_forward_length": 10944}


def feed_forward(t: Reader) -> Mlp | Routed | Sum:
    if t.index < t.count("leading_dense_block_count", 0):
        return Mlp.read(t)
    routed, shared = Routed.read(t, stated_routing(t), selection_bias=YES), t.count("expert_shared_count", 0)
    return Sum(routed, Mlp.read(t, "_shexp", shared * t.sizes.ffn_width)) if shared else routed


def layer(t: Reader) -> Layer:
    return (
        Residual(t.norm("attn_norm"), Attention.read(t, biases=MAYBE, head_norms=MAYBE)),
        Residual(t.norm("post_attention_norm"), feed_forward(t)),
    )


def settings(config: Metadata) -> Settings:
    turned = {"rope.dimension_count": rotated_part(config, 0.5)}
    return biased_router_settings(config) | drafting_settings(config) | turned


FAMILY = Family(
    "glm4moe",
    layer,
    tiny=Preset(Dimensions(3, 256, 256, 6, 2, 128, 1024, 8, 2), _USUAL | with_drafting_layer(3)),
    understands=(*ROUTING_KEYS, "expert_shared_feed_forward_length"),
    drafts=True,
    model_types=("glm4_moe",),
    settings=settings,
    stored={
        **DRAFTING_PLACES,
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **shared_expert("mlp.shared_experts"),
    },
    presets={"glm-4.5-air": Preset(Dimensions(46, 4096, 1408, 96, 8, 128, 151552, 128, 8), _AIR)},
)
