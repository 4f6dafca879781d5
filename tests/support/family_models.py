"""Tiny checkpoints of the families with norms after blocks, fused matrices or latent attention."""

import functools
import json
from pathlib import Path

from tests.support.cache import cached_path, content_digest, digest
from tests.support.llama_converter import converted_by_llama_cpp
from tests.support.tiny_models import (
    _COMMON,
    _TEMPLATES,
    VOCAB_SIZE,
    TinyModel,
    _train_byte_level,
    _train_sentence_piece,
    checkpoint_digest,
    train_pieces,
)


def _kinds(pattern):
    return [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in pattern]


_GEMMA = {"head_dim": 64, "sliding_window": 17, "tie_word_embeddings": True, "intermediate_size": 256}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
}
_GEMMA4 = _GEMMA | {
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
_SMALL_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": _kinds("ssfsf"),
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_ROUTED_GEMMA4 = {
    "layer_types": _kinds("ssf"),
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 24,
    "long_factor": [1 + pair / 2 for pair in range(24)],
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_SHARP_YARN = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
_LATENT = {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "scoring_func": "sigmoid",  # llama.cpp would guess it from the real model's size
}
_GLIMMER = {
    "head_dim": 64,
    "sliding_window": 17,
    "num_hidden_layers": 4,
    "final_logit_softcapping": 3.0,
    "output_multiplier": 0.7,
    "qk_scale_factor": 1.7,
}
_TINY_EYES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}

# name: model type, tokenizer, and what differs from the other tiny models.
# llama.cpp expects Phi-3's own tokens of any model with "phi3" in its name.
FAMILY_MODELS = {
    "gemma3": (
        "gemma3_text",
        "gemma3",
        _GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 64, "rope_parameters": _GEMMA3_ROPE},
    ),
    "gemma4-small": ("gemma4_text", "gemma4", _GEMMA4 | _SMALL_GEMMA4),
    "gemma4-routed": ("gemma4_text", "gemma4", _GEMMA4 | _ROUTED_GEMMA4),
    "phi-window": (
        "phi3",
        "spm",
        {"hidden_size": 384, "num_key_value_heads": 4, "sliding_window": 17, "pad_token_id": None},
    ),
    "phi-long": (
        "phi3",
        "spm",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16, "pad_token_id": None},
    ),
    "ministral3": (
        "ministral3",
        "llama3",
        {
            "head_dim": 64,
            "max_position_embeddings": 256,
            "rope_parameters": _SHARP_YARN | {"llama_4_scaling_beta": 0.3},
        },
    ),
    "muse-glimmer": ("muse_glimmer", "llama3", _GLIMMER),
    "glm-flash": ("glm4_moe_lite", "glm4", _LATENT),
    "deepseek-v3": (
        "deepseek_v3",
        "llama3",
        _LATENT
        | {
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "n_group": 4,
            "topk_group": 2,
            "max_position_embeddings": 256,
            "rope_parameters": _SHARP_YARN,
        },
    ),
}
_PRE_TOKENIZERS = {"llama3": "llama-bpe", "glm4": "glm4"}
_GEMMA_CONTROLS = {
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<|turn>", "<turn|>", "<|tool_response>"],
}


class FamilyModel(TinyModel):
    def gguf_by_llama_cpp(self, outtype="f32"):
        return converted_by_llama_cpp(
            self.folder, _PRE_TOKENIZERS.get(FAMILY_MODELS[self.family][1], ""), outtype
        )

    @functools.cached_property
    def reference(self):
        import torch

        return (
            _auto_class(FAMILY_MODELS[self.family][0])
            .from_pretrained(self.folder, dtype=torch.float32)
            .eval()
        )


@functools.cache
def family_model(family):
    key = digest(checkpoint_digest(), content_digest(Path(__file__)))
    return FamilyModel(
        family, cached_path(f"tiny/{family}", key, functools.partial(_build, *FAMILY_MODELS[family]))
    )


def _auto_class(model_type):
    import transformers

    return (
        transformers.AutoModelForImageTextToText
        if model_type == "muse_glimmer"
        else transformers.AutoModelForCausalLM
    )


def _build(model_type, tokenizer_kind, settings, folder):
    import torch
    import transformers

    folder.mkdir()
    tokenizer = _tokenizer(tokenizer_kind, folder)
    tokenizer.chat_template = _TEMPLATES.get(tokenizer_kind, _TEMPLATES["spm"])
    tokenizer.save_pretrained(folder)
    named_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = json.loads(json.dumps(_COMMON | named_ids | settings))
    if model_type == "muse_glimmer":  # which exists only with its eyes
        settings = {
            "text_config": settings,
            "vision_config": _TINY_EYES,
            "out_hidden_size": 128,
            "projector_hidden_size": 32,
        }
    model = _auto_class(model_type).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    random = torch.Generator().manual_seed(0)
    buffers = [each for each in model.named_buffers() if each[0].endswith(("bias", "layer_scalar"))]
    for name, weight in [*model.named_parameters(), *buffers]:
        value = _random_weight(model_type, name, torch.randn(weight.shape, generator=random))
        weight.data.copy_(value.bfloat16().half().bfloat16())  # exact in both
    model.to(torch.bfloat16).save_pretrained(folder)


def _random_weight(model_type, name, noise):
    """None is an identity, as transformers' first values are."""
    if noise.ndim > 1:
        return noise * (2 if "embed" in name or "lm_head" in name else 1.3) / noise.shape[-1] ** 0.5
    centred = model_type == "gemma3_text" or (model_type == "muse_glimmer" and "layernorm" in name)
    value = 0.3 * noise + ("bias" not in name and not centred)
    if model_type == "gemma4_text" and "k_norm" in name:
        return value * len(noise) ** -0.5  # as in the trained models, whose scores have no other factor
    if model_type.startswith("gemma") and name == "model.norm.weight":
        return value - 2 * (noise.roll(1) > 0)  # or its head would only repeat the last token
    return value


def _tokenizer(kind, folder):
    if kind in _GEMMA_CONTROLS:
        return _train_gemmas(kind, folder)
    return _train_sentence_piece(folder) if kind == "spm" else _train_byte_level(kind)


def _train_gemmas(kind, folder):
    import transformers

    model, vocab, merges = train_pieces(
        add_dummy_prefix=False,
        control_symbols=["<mask>", *_GEMMA_CONTROLS[kind]],
        **{f"{name}_id": at for at, name in enumerate(("pad", "eos", "bos", "unk"))},
        **{f"{name}_piece": f"<{name}>" for name in ("eos", "bos")},
    )
    if kind == "gemma3":
        (folder / "tokenizer.model").write_bytes(model)
    return transformers.GemmaTokenizer(
        vocab=vocab, merges=merges, add_bos_token=True, extra_special_tokens=_GEMMA_CONTROLS[kind]
    )
