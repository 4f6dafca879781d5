"""GLM-5.3-Flash: the delta rule, and in every fourth layer latent attention to what an indexer chooses."""

from dataclasses import replace

from ntx.blocks.balanced_streams import BALANCED_KEYS, BalancedResidual, Gathered
from ntx.blocks.channel_delta import CHANNEL_DELTA_KEYS, ChannelDelta
from ntx.blocks.emitter import Norm
from ntx.blocks.entries import ENTRY_INDEXER_KEYS, Choice, EntryIndexer, Pooler, entry_shape
from ntx.blocks.feed_forward import LIMIT_KEYS, STATED_ROUTING_KEYS, Mlp, Routed, limited_silu, stated_routing
from ntx.blocks.head import Merged
from ntx.blocks.latent_attention import LATENT_KEYS, LatentAttention
from ntx.blocks.reader import YES, Dimensions, Reader
from ntx.blocks.residual import Layer, Residual, Sum
from ntx.families.checkpoints import (
    BALANCED_PLACES,
    DRAFTING_PLACES,
    LATENT_PLACES,
    Settings,
    balanced_settings,
    biased_router_settings,
    decay_rates,
    kinds_by_layer,
    layer_numbers,
    require_usual,
    shared_expert,
    text_part,
)
from ntx.families.family import Family, Preset
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.gguf.metadata import Metadata

_KV_HEADS, _INDEX_EPSILON = "attention.head_count_kv", "attention.layer_norm_epsilon"
_BLOCK, _TAIL, _OWN_INDEXER = (f"attention.indexer.{key}" for key in ("kpool", "kpool_select_tail", "types"))
_DENSE, _SHARED = "leading_dense_block_count", "expert_shared_count"


def _has_indexer(t: Reader, index: int) -> bool:
    own = t.listed(_OWN_INDEXER)
    return index >= min(len(own), t.sizes.layers) or bool(own[index])


def _attends(t: Reader, index: int) -> bool:
    return replace(t, index=index).own_count(_KV_HEADS, least=0) > 0


def _attention(t: Reader) -> LatentAttention:
    (heads, size, keys_seen), block, width = map(t.count, ENTRY_INDEXER_KEYS), t.count(_BLOCK), t.sizes.width
    t.support(not t.count("rope.dimension_count", 0), "RoPE in this architecture")
    t.support(
        bool(t.metadata.get(f"{t.architecture}.{_TAIL}", True)),
        "an indexer that may pass over the latest keys",
    )
    t.require(keys_seen % block == 0, f"its indexer chooses {keys_seen} keys in blocks of {block}")
    attention = replace(LatentAttention.read(t), choice=(choice := Choice(block, keys_seen // block)))
    if not _has_indexer(t, t.index):
        earlier = any(_attends(t, at) and _has_indexer(t, at) for at in range(t.index))
        t.require(earlier, f"layer {t.index} has no indexer, and none comes before it")
        return attention
    keys = Pooler(
        t.linear("index_key", "indexer.attn_k", width, size),
        t.linear("pooled_scores", "indexer_compressor_gate", width, size),
        t.floats("pooled_biases", "indexer_compressor_ape.weight", size, block),
        entry_shape(t, size, block, heads),
        token_norm=Norm(
            t.tensor("index_norm", "indexer.k_norm.weight", size), t.factor(_INDEX_EPSILON) or 1e-6
        ),
        token_bias=t.tensor("index_bias", "indexer.k_norm.bias", size),
    )
    return replace(attention, indexer=EntryIndexer.read(t, t.count("attention.q_lora_rank"), keys, choice))


def _feed_forward(t: Reader) -> Mlp | Sum:
    limited = limited_silu(t, routed=False)
    if t.index < t.count(_DENSE, 0):
        return Mlp.read(t, activation=limited)
    routed = Routed.read(t, stated_routing(t), selection_bias=YES, activation=limited_silu(t, routed=True))
    return Sum(routed, Mlp.read(t, "_shexp", t.count(_SHARED) * t.sizes.ffn_width, activation=limited))


def layer(t: Reader) -> Layer:
    mixer = _attention(t) if _attends(t, t.index) else ChannelDelta.read(t)
    if t.index == t.sizes.layers:  # the head for drafting has one stream
        return Residual(t.norm("attn_norm"), mixer), Residual(t.norm("ffn_norm"), _feed_forward(t))
    return BalancedResidual.read(t, "attn", mixer), BalancedResidual.read(t, "ffn", _feed_forward(t))


def _layer_keys(attends: list[int], drafts: bool) -> Settings:
    marks = attends + [1] * drafts
    return {
        "block_count": len(marks),
        DRAFTING_LAYERS: int(drafts),
        _KV_HEADS: marks,
        "rope.dimension_count": 0,
        _INDEX_EPSILON: 1e-6,
    }


def restated(config: Metadata) -> Settings:
    """To the rest of GGUF, the cache is one head."""
    own = {"head_dim": config.get("kv_lora_rank"), "num_key_value_heads": 1}
    linear = config.get("linear_attn_config")
    names = {
        "head_dim": "head_dim",
        "num_heads": "num_heads",
        "short_conv_kernel_size": "conv_kernel_dim",
        "gate_lower_bound": "lower_bound",
    }
    return own | {
        f"linear_{name}": linear[key]
        for key, name in names.items()
        if isinstance(linear, dict) and key in linear
    }


def settings(config: Metadata) -> Settings:
    layers, kinds = (
        layer_numbers(config),
        ("linear_attention", "indexed_attention", "deepseek_sparse_attention"),
    )
    attends = kinds_by_layer(config, "layer_types", kinds, [kinds[at % 4 == 3] for at in layers])
    usual: list[object] = [
        "dense" if at < config.whole("first_k_dense_replace", 3) else "sparse" for at in layers
    ]
    dense = sum(kinds_by_layer(config, "mlp_layer_types", ("sparse", "dense"), usual))
    require_usual(
        config,
        mlp_layer_types=["dense" if at < dense else "sparse" for at in layers],
        qk_rope_head_dim=0,
        index_kpool_always_select_tail=True,
        linear_num_heads=config.count("num_attention_heads"),
    )
    latent = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim", "q_lora_rank"))
    index = map(config.count, ("index_n_heads", "index_head_dim", "index_topk", "index_kpool"))
    delta = (
        config.count("linear_conv_kernel_dim"),
        config.count("linear_head_dim"),
        config.get("linear_lower_bound"),
    )
    keys = zip(
        (*LATENT_KEYS, *ENTRY_INDEXER_KEYS, _BLOCK, *CHANNEL_DELTA_KEYS),
        (*latent, *index, *delta),
        strict=True,
    )
    return {
        **biased_router_settings(config),
        **balanced_settings(config),
        **{key: value for key, value in keys if value is not None},
        **dict.fromkeys(LIMIT_KEYS, config.positive("swiglu_limit")),
        **_layer_keys([min(at, 1) for at in attends], config.whole("num_nextn_predict_layers", 0) > 0),
        _OWN_INDEXER: list(
            map(bool, kinds_by_layer(config, "indexer_types", ("shared", "full"), ["full" for _ in layers]))
        ),
        _DENSE: dense,
    }


def _preset(
    sizes: Dimensions, period: int, dense: tuple[int, int], head: tuple[int, ...], index: tuple[int, ...]
) -> Preset:
    names = (
        *LATENT_KEYS,
        *ENTRY_INDEXER_KEYS,
        _BLOCK,
        *CHANNEL_DELTA_KEYS,
        *BALANCED_KEYS,
        _DENSE,
        "feed_forward_length",
    )
    keys = dict(zip(names, (512, *head, *index, 4, 128, -5.0, 4, 20, 1e-6, *dense), strict=True))
    layers = _layer_keys([int((at + 1) % period == 0) for at in range(sizes.layers)], drafts=True)
    routing = {_SHARED: 1, "expert_weights_norm": True, "expert_weights_scale": 2.5}
    return Preset(sizes, {**keys, **layers, **routing, **dict.fromkeys(LIMIT_KEYS, 10.0)})


FAMILY = Family(
    "glm5-next",
    layer,
    tiny=_preset(Dimensions(2, 256, 256, 2, 1, 512, 1024, 8, 2), 2, (1, 256), (64, 64, 128), (4, 128, 32, 8)),
    understands=(
        *(
            *STATED_ROUTING_KEYS,
            *LIMIT_KEYS,
            *LATENT_KEYS,
            *ENTRY_INDEXER_KEYS,
            *CHANNEL_DELTA_KEYS,
            *BALANCED_KEYS,
        ),
        *(_INDEX_EPSILON, _BLOCK, _TAIL, _OWN_INDEXER, _DENSE, _SHARED),
    ),
    refuses_other_keys=True,
    uneven=(_KV_HEADS,),
    usual_rope=False,
    ending=lambda t: Merged(Gathered(), t.norm("output_norm")),
    drafts=True,
    model_types=("glm5_next", "glm5_next_text"),
    restated=restated,
    settings=settings,
    stored={
        **LATENT_PLACES,
        **BALANCED_PLACES,
        **DRAFTING_PLACES,
        **shared_expert("mlp.shared_experts"),
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "ssm_a": decay_rates("self_attn.A_log"),
        "ssm_dt.bias": "self_attn.dt_bias",
        "ssm_beta.weight": "self_attn.b_proj.weight",
        "ssm_norm.weight": "self_attn.o_norm.weight",
        **{f"ssm_{at}.weight": f"self_attn.{at}_proj.weight" for at in ("f_a", "f_b", "g_a", "g_b")},
        **{f"ssm_conv1d_{at}.weight": f"self_attn.{at}_conv1d.weight" for at in "qkv"},
        **{f"indexer.k_norm.{at}": f"self_attn.indexer.k_norm.{at}" for at in ("weight", "bias")},
        **{
            f"indexer_compressor_{at}.weight": f"self_attn.indexer.index_kpool_compress_{at}"
            for at in ("ape", "gate")
        },
        "indexer.attn_k.weight": "self_attn.indexer.wk.weight",
        "indexer.attn_q_b.weight": "self_attn.indexer.wq_b.weight",
        "indexer.proj.weight": "self_attn.indexer.weights_proj.weight",
    },
    renamed=text_part,
    presets={
        "glm-5.3-flash": _preset(
            Dimensions(45, 4096, 2048, 64, 1, 512, 154880, 288, 8),
            4,
            (3, 12288),
            (256, 256, 1536),
            (32, 128, 2048, 16),
        )
    },
)
