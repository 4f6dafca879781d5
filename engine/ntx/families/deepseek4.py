"""DeepSeek V4: a short window and pooled keys beyond it. In its first layers, tokens have fixed experts."""

import re
from dataclasses import replace

from ntx.blocks.balanced_streams import BALANCED_KEYS, BalancedResidual, Gathered, StreamWeights
from ntx.blocks.compressed_attention import COMPRESSED_KEYS, CompressedAttention
from ntx.blocks.entries import ENTRY_INDEXER_KEYS
from ntx.blocks.feed_forward import (
    LIMIT_KEYS,
    SOFTPLUS_GATING,
    STATED_ROUTING_KEYS,
    Mlp,
    Routed,
    limited_silu,
    stated_routing,
)
from ntx.blocks.head import Merged
from ntx.blocks.operations import Rope
from ntx.blocks.reader import MAYBE, NO, YES, Dimensions, Reader
from ntx.blocks.residual import Layer, Sum
from ntx.blocks.rope import base_frequencies, yarn_frequencies
from ntx.blocks.weights import TOKEN_EXPERTS
from ntx.families.checkpoints import (
    BALANCED_PLACES,
    PerExpert,
    Settings,
    balanced_settings,
    by_layer,
    expert_settings,
    kinds_by_layer,
    layer_numbers,
    require_usual,
    rotated_part,
    with_drafting_layer,
    without_nulls,
)
from ntx.families.family import Family, Preset
from ntx.gguf.metadata import Metadata, damaged

_BLOCKS, _POOLED_BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_FIXED_LAYERS, _SHARED, _TURNED = "hash_layer_count", "expert_shared_count", "rope.dimension_count"
_KINDS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def _rope(t: Reader, *, pools: bool) -> Rope:
    """Only the layers that pool keys see far, so only theirs is stretched, with no factor on the scores."""
    turned, base = t.count(_TURNED), t.positive(_POOLED_BASE if pools else "rope.freq_base")
    t.require(
        turned <= t.sizes.head_size and turned % 2 == 0 and base > 1,
        f"RoPE has base {base} and {turned} dimensions",
    )
    scaling, frequencies = (
        t.metadata.text(f"{t.architecture}.rope.scaling.type", "none"),
        tuple(base_frequencies(base, turned)),
    )
    t.support(
        scaling in ("none", "yarn") and not t.factor("rope.scaling.attn_factor"), "an unusual scaling of RoPE"
    )
    if pools and scaling == "yarn":
        frequencies = yarn_frequencies(
            t.metadata, t.architecture, frequencies, base, t.positive("rope.scaling.factor")
        )
    return Rope(frequencies, 1.0, split_halves=False)


def _mixture(t: Reader) -> Sum:
    sizes, fixed = t.sizes, t.index < t.count(_FIXED_LAYERS, 0)
    routed = Routed.read(
        t, stated_routing(t), selection_bias=NO if fixed else YES, activation=limited_silu(t, routed=True)
    )
    if fixed:
        table = t.floats(TOKEN_EXPERTS, "ffn_gate_tid2eid.weight", sizes.active_experts, sizes.vocab_size)
        routed = replace(routed, token_experts=table)
    t.maybe(MAYBE, "image_bias", "exp_probs_b_vl.bias", sizes.experts)  # routes only the tokens of images
    return Sum(
        routed,
        Mlp.read(t, "_shexp", t.count(_SHARED) * sizes.ffn_width, activation=limited_silu(t, routed=False)),
    )


def layer(t: Reader) -> Layer:
    blocks = t.listed(_BLOCKS)
    t.require(len(blocks) > t.index, f"{_BLOCKS} does not fit its layers")
    t.support(t.index < t.sizes.layers or not blocks[t.index], "pooled keys in its layer for drafting")
    attention = CompressedAttention.read(t, blocks[t.index], _rope(t, pools=blocks[t.index] > 0))
    return BalancedResidual.read(t, "attn", attention), BalancedResidual.read(t, "ffn", _mixture(t))


def restated(config: Metadata) -> Settings:
    """transformers saves other keys than those that were published."""
    ropes, own = config.get("rope_parameters"), Settings()
    if isinstance(ropes, dict) and isinstance(pooled := ropes.get("compress"), dict):
        require_usual(without_nulls(config.path, pooled), attention_factor=1.0)
        own["rope_scaling"] = {
            key: at for key, at in pooled.items() if key not in ("rope_theta", "attention_factor")
        }
    if "compress_ratios" not in config:
        require_usual(config, compress_rates={kind: block for kind, block in _KINDS.items() if block})
        own["compress_ratios"] = [
            list(_KINDS.values())[at] for at in kinds_by_layer(config, "layer_types", list(_KINDS))
        ]
    if "num_hash_layers" not in config:
        own["num_hash_layers"] = fixed = sum(kinds_by_layer(config, "mlp_layer_types", ("moe", "hash_moe")))
        require_usual(
            config, mlp_layer_types=["hash_moe" if at < fixed else "moe" for at in layer_numbers(config)]
        )
    return own


def settings(config: Metadata) -> Settings:
    require_usual(config, scoring_func="sqrtsoftplus")
    blocks = by_layer(config, "compress_ratios")
    if not all(type(block) is int and block in _KINDS.values() for block in blocks):
        raise damaged(config.path, "its compress_ratios are not all 0, 4 or 128")
    names = (
        "q_lora_rank",
        "sliding_window",
        "o_groups",
        "o_lora_rank",
        "index_n_heads",
        "index_head_dim",
        "index_topk",
    )
    return {
        **expert_settings(config),
        **balanced_settings(config),
        **dict(zip((*COMPRESSED_KEYS, *ENTRY_INDEXER_KEYS), map(config.count, names), strict=True)),
        **dict.fromkeys(LIMIT_KEYS, config.positive("swiglu_limit")),
        _BLOCKS: blocks,
        _POOLED_BASE: config.positive("compress_rope_theta"),
        _TURNED: config.whole("qk_rope_head_dim", 0) or rotated_part(config, 0.125),
        _FIXED_LAYERS: config.whole("num_hash_layers", 0),
        _SHARED: config.count("n_shared_experts"),
        "embedding_length_out": config.count("hidden_size") * config.count("hc_mult"),
        "expert_gating_func": SOFTPLUS_GATING,
        "expert_weights_norm": bool(config.get("norm_topk_prob", True)),
        "expert_weights_scale": config.positive("routed_scaling_factor"),
    }


def renamed(name: str, _: int) -> str | None:
    """To the published names, with the usual prefix. transformers saves a few under others."""
    name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace("embed_tokens.", "embed.")
    name = re.sub(r"\.attn\.norm\.", ".attn.kv_norm.", name)
    return None if name.startswith(("mtp.", "vision.", "aligner.", "image_")) else f"model.{name}"


def _preset(
    sizes: Dimensions, blocks: list[int], fixed: int, attention: tuple[int, ...], index: tuple[int, ...]
) -> Preset:
    names = *COMPRESSED_KEYS, *ENTRY_INDEXER_KEYS, *BALANCED_KEYS, *LIMIT_KEYS
    keys = dict(zip(names, (*attention, *index, 4, 20, 1e-6, 10.0, 10.0), strict=True))
    routing = {
        _SHARED: 1,
        "expert_gating_func": SOFTPLUS_GATING,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
    }
    layers = {**with_drafting_layer(sizes.layers), _BLOCKS: [*blocks, 0], _FIXED_LAYERS: fixed}
    return Preset(sizes, {**keys, **routing, **layers, _TURNED: 64, _POOLED_BASE: 160000.0})


_ATTENTION = {
    "q_a": "wq_a",
    "q_a_norm": "q_norm",
    "q_b": "wq_b",
    "kv": "wkv",
    "kv_a_norm": "kv_norm",
    "output_a": "wo_a",
    "output_b": "wo_b",
}
_POOLER = {"kv": "wkv.weight", "gate": "wgate.weight", "norm": "norm.weight", "ape": "ape"}
_PARTS = {"gate": "w1", "down": "w2", "up": "w3"}

FAMILY = Family(
    "deepseek4",
    layer,
    tiny=_preset(
        Dimensions(3, 256, 256, 2, 1, 512, 1024, 8, 2), [0, 4, 128], 1, (128, 40, 2, 64), (4, 128, 8)
    ),
    understands=(
        *(*STATED_ROUTING_KEYS, *LIMIT_KEYS, *COMPRESSED_KEYS, *ENTRY_INDEXER_KEYS, *BALANCED_KEYS),
        *(_BLOCKS, _POOLED_BASE, _FIXED_LAYERS, _SHARED, "embedding_length_out"),
    ),
    refuses_other_keys=True,
    usual_rope=False,
    ending=lambda t: Merged(
        Gathered(StreamWeights.read(t, "output_hc", only_reads=True)), t.norm("output_norm")
    ),
    drafts=True,
    model_types=("deepseek_v4",),
    restated=restated,
    settings=settings,
    stored={
        "token_embd.weight": "model.embed.weight",
        "output.weight": "model.head.weight",
        **BALANCED_PLACES,
        **{f"output_hc_{at}.weight": f"model.hc_head_{at}" for at in ("fn", "base", "scale")},
        **{f"{at}_norm.weight": f"{at}_norm.weight" for at in ("attn", "ffn")},
        **{f"attn_{at}.weight": f"attn.{name}.weight" for at, name in _ATTENTION.items()},
        **{f"attn_compressor_{at}.weight": f"attn.compressor.{name}" for at, name in _POOLER.items()},
        **{
            f"indexer_compressor_{at}.weight": f"attn.indexer.compressor.{name}"
            for at, name in _POOLER.items()
        },
        "attn_sinks.weight": "attn.attn_sink",
        "indexer.attn_q_b.weight": "attn.indexer.wq_b.weight",
        "indexer.proj.weight": "attn.indexer.weights_proj.weight",
        "ffn_gate_inp.weight": "ffn.gate.weight",
        "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
        "exp_probs_b.bias": "ffn.gate.bias",
        **{
            f"ffn_{at}_exps.weight": PerExpert(f"ffn.experts.{{}}.{name}.weight")
            for at, name in _PARTS.items()
        },
        **{f"ffn_{at}_shexp.weight": f"ffn.shared_experts.{name}.weight" for at, name in _PARTS.items()},
    },
    renamed=renamed,
    unused=("ffn.gate.bias", "ffn.gate.bias_vl"),
    presets={
        "deepseek-v4-flash": _preset(
            Dimensions(43, 4096, 2048, 64, 1, 512, 129280, 256, 6),
            [0, 0, *[4, 128] * 20, 4],
            3,
            (1024, 128, 8, 1024),
            (64, 128, 512),
        )
    },
)
