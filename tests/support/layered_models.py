"""Tiny checkpoints of the families with loops, scans or pooled keys, laid out as the published ones are."""

import functools
import json
import re
import shutil
from pathlib import Path

from tests.support.cache import cached_path, content_digest, digest
from tests.support.llama_converter import converted_by_llama_cpp
from tests.support.tiny_models import (
    _COMMON,
    _TEMPLATES,
    VOCAB_SIZE,
    TinyModel,
    _train_byte_level,
    checkpoint_digest,
)

_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
# Windows, limits and budgets are so small that each of them matters within a few dozen tokens.
_INKLING = _EXPERTS | {
    "vocab_size": VOCAB_SIZE + 32,
    "unpadded_vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 7,
    "layer_types": ["hybrid" if at % 3 == 2 else "hybrid_sliding" for at in range(7)],
    "num_attention_heads": 2,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 1,
    "sliding_window_size": 17,
    "rel_extent": 24,
    "log_scaling_n_floor": 8,
    "log_scaling_alpha": 0.2,
    "qk_l2_clip_threshold": 12.0,
    "rel_l2_clip_threshold": 4.0,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "final_logit_softcapping": 6.0,
    "route_scale": 2.0,
    "n_layers_per_attn_res_block": 2,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 32, "is_varloop": False},
}
_NEMOTRON = _EXPERTS | {
    "num_hidden_layers": 5,
    "layers_block_type": ["linear_attention", "moe", "linear_attention", "full_attention", "moe"],
    "head_dim": 64,
    "mamba_num_heads": 6,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
_GLM = _EXPERTS | {
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "intermediate_size": 256,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
    "index_n_heads": 12,
    "index_kpool": 8,
    "index_topk": 16,
    "swiglu_limit": 1.5,
    "pad_token_id": None,
    # transformers does not write these. The published config.json has them, and the converter needs that.
    "linear_attn_config": {
        "head_dim": 128,
        "num_heads": 2,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
    "first_k_dense_replace": 1,
    "mla_use_nope": True,
    "num_nextn_predict_layers": 1,
}
_DEEPSEEK_AS_PUBLISHED = {
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 64,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
    },
}
_DEEPSEEK = _EXPERTS | {
    "intermediate_size": 64,
    "num_key_value_heads": 1,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 17,
    "index_n_heads": 12,
    "index_topk": 5,
    "swiglu_limit": 1.5,
}
_TINY_EYES = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 256,
    "projection_intermediate_size": 32,
}

# name: model type, tokenizer, llama.cpp's name for the real one, and what differs from the other tiny models
LAYERED_MODELS = {
    "inkling": ("inkling2_loop_text", "llama3", "inkling2", _INKLING),
    "nemotron": ("nemotron_h", "llama3", "pixtral", _NEMOTRON | {"num_nextn_predict_layers": 1}),
    "nemotron-latent": ("nemotron_h", "llama3", "pixtral", _NEMOTRON | {"moe_latent_size": 96}),
    "glm5": ("glm5_next", "glm4", "glm4", _GLM),
    "deepseek-v4": ("deepseek_v4", "llama3", "joyai-llm", _DEEPSEEK | _DEEPSEEK_AS_PUBLISHED),
}
_USUAL_MODULES = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class LayeredModel(TinyModel):
    def gguf_by_llama_cpp(self, outtype="f32", *flags):
        model_type, _, pre, _ = LAYERED_MODELS[self.family]
        folder = self.folder / "packed" if model_type == "deepseek_v4" else self.folder
        return converted_by_llama_cpp(folder, pre, outtype, *flags)

    @functools.cached_property
    def reference(self):
        import torch

        auto = _auto_class(LAYERED_MODELS[self.family][0])
        return auto.from_pretrained(self.folder, dtype=torch.float32).eval()

    def draft_logits(self, tokens, known):
        """The head's, at each position. After the `known` tokens, it goes on from its own hidden states."""
        import torch

        with torch.no_grad():
            ids = torch.tensor([list(tokens)])
            hidden = self._body(ids[:, :known], use_cache=False).last_hidden_state
            while hidden.shape[1] < len(tokens):
                own = self._run_head(ids[:, : hidden.shape[1] + 1], hidden)
                hidden = torch.cat([hidden, own[:, -1:]], 1)
            return self.reference.lm_head(own)[0].numpy()

    @property
    def _body(self):
        return getattr(self.reference.model, "language_model", self.reference.model)

    def _run_head(self, ids, hidden):
        """transformers has no such head, but it has the modules of which this one's are copies."""
        import torch
        from safetensors.torch import load_file

        stored, layers = load_file(self.folder / "model.safetensors"), self._body.layers

        def weight(*ends):
            return next(
                at.float() for name, at in stored.items() if name.removesuffix(".weight").endswith(ends)
            )

        def normed(values, *ends):
            return torch.rms_norm(values, values.shape[-1:], weight(*ends), 1e-5)

        if self.family == "glm5":
            first, attention, second, experts = (getattr(layers[1], at) for at in _USUAL_MODULES)
        else:
            first, attention, second, experts = (
                layers[3].norm,
                layers[3].mixer,
                layers[4].norm,
                layers[4].mixer,
            )
        before = torch.nn.functional.pad(hidden, (0, 0, 1, 0))
        joined = normed(self._body.get_input_embeddings()(ids), "enorm"), normed(before, "hnorm")
        stream, given = torch.cat(joined, -1) @ weight("eh_proj").T, {}
        with attention.register_forward_pre_hook(
            lambda _, __, options: given.update(options), with_kwargs=True
        ):
            self._body(ids, use_cache=False)  # for the mask
        stream = stream + attention(**given | {"hidden_states": first(stream)})[0]
        return normed(stream + experts(second(stream)), "shared_head.norm", "final_layernorm")


@functools.cache
def layered_model(family):
    key = digest(checkpoint_digest(), content_digest(Path(__file__)))
    build = functools.partial(_build, *LAYERED_MODELS[family])
    return LayeredModel(family, cached_path(f"tiny/{family}", key, build))


def _auto_class(model_type):
    import transformers

    sees = model_type == "glm5_next"  # which exists only with its eyes
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _build(model_type, tokenizer_kind, _, settings, folder):
    import torch
    import transformers

    folder.mkdir()
    tokenizer = _train_byte_level(tokenizer_kind)
    tokenizer.chat_template = _TEMPLATES[tokenizer_kind]
    tokenizer.save_pretrained(folder)
    named_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = json.loads(json.dumps(_COMMON | named_ids | settings))
    if model_type == "glm5_next":
        settings = {"text_config": settings, "vision_config": _TINY_EYES}
    model = _auto_class(model_type).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    random = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        value = _random_weight(model_type, name, torch.randn(weight.shape, generator=random))
        weight.copy_(value.bfloat16().half().bfloat16())  # exact in both
    model.to(torch.bfloat16).save_pretrained(folder)
    if finish := _AS_PUBLISHED.get(model_type):
        finish(folder, json.loads((folder / "config.json").read_text()))


def _random_weight(model_type, name, noise):
    """None is an identity, as transformers' first values are."""
    import torch

    if name.endswith("tid2eid"):  # a token may name an expert twice
        return (noise.abs() * 1000).long() % _EXPERTS["n_routed_experts"]
    if name.endswith(("_ape", "position_bias")):
        return noise
    if name.endswith("A_log"):
        return noise - (2 if model_type == "nemotron_h" else 0)
    if name.endswith("dt_bias"):
        return noise - (0 if model_type == "nemotron_h" else 3)
    if name.endswith(("static_weight", "query", "queries")):
        return noise / 2
    if noise.ndim == 1 or ".norm." in name:
        return 0.3 * noise + (not name.endswith(("bias", "base")))
    value = noise * (2 if "embed" in name or "lm_head" in name else 1.3) / noise.shape[-1] ** 0.5
    if model_type.startswith("inkling") and re.search(
        "experts.down|(q_proj|bias).linear|conv.*proj|gate_proj", name
    ):
        return value / 3  # or rounding the cache to halves moves transformers' own logits by percents
    if model_type == "deepseek_v4" and ".experts." in name:  # as MXFP4 can hold them, with a scale of 1/16
        levels = torch.tensor(_FP4_LEVELS) / 16
        return levels[torch.bucketize(value.abs(), (levels[1:] + levels[:-1]) / 2)] * value.sign()
    return value


def _rewrite(folder, change):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    save_file({name: at.clone() for name, at in change(load_file(path)).items()}, path, {"format": "pt"})


def _within(tensors, prefix, new_prefix):
    return {
        new_prefix + name.removeprefix(prefix): at for name, at in tensors.items() if name.startswith(prefix)
    }


def _joining(tensors, prefix, final_norm):
    import torch

    random, width = torch.Generator().manual_seed(1), _COMMON["hidden_size"]
    own = {
        name: 1 + 0.3 * torch.randn(width, generator=random)
        for name in (f"{prefix}enorm", f"{prefix}hnorm", final_norm)
    }
    own[f"{prefix}eh_proj"] = torch.randn(width, 2 * width, generator=random) / (2 * width) ** 0.5
    return tensors | {f"{name}.weight": at.bfloat16().half().bfloat16() for name, at in own.items()}


def _add_nemotrons_head(folder, config):
    """Its two layers are copies of the model's last two, so transformers has modules that can run them."""

    def change(tensors):
        for own, copied in enumerate((3, 4)):
            tensors |= _within(tensors, f"backbone.layers.{copied}.", f"mtp.layers.{own}.")
        return _joining(tensors, "mtp.layers.0.", "mtp.layers.1.final_layernorm")

    if config["num_nextn_predict_layers"]:
        _rewrite(folder, change)


def _add_glms_head(folder, config):
    """Likewise a copy of layer 1, without its streams."""
    copied, own = (f"model.language_model.layers.{at}." for at in (1, _GLM["num_hidden_layers"]))

    def change(tensors):
        layer = {name: at for name, at in _within(tensors, copied, own).items() if ".hc_" not in name}
        return _joining(tensors | layer, own, f"{own}shared_head.norm")

    _rewrite(folder, change)


def _add_packed_deepseek(folder, config):
    """llama.cpp's converter takes only the published form: other names and keys, and experts in MXFP4."""
    import torch

    def change(tensors):
        packed = {}
        for name, value in tensors.items():
            name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
            name = name.replace("embed_tokens", "embed").replace(".attn.norm.", ".attn.kv_norm.")
            packed[name] = value
            if ".experts." in name:
                codes = torch.bucketize(value.abs().float() * 16, torch.tensor(_FP4_LEVELS)) + 8 * (value < 0)
                packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
                scales = torch.full((len(value), value.shape[1] // 32), 127 - 4, dtype=torch.uint8)
                packed[name.replace(".weight", ".scale")] = scales
        return packed

    copy = shutil.copytree(folder, folder / "packed")
    _rewrite(copy, change)
    (copy / "config.json").write_text(json.dumps(published_deepseek_config(config)))


def published_deepseek_config(config):
    own = ("rope_parameters", "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor")
    return {key: value for key, value in config.items() if key not in own} | _DEEPSEEK_AS_PUBLISHED


_AS_PUBLISHED = {
    "nemotron_h": _add_nemotrons_head,
    "glm5_next": _add_glms_head,
    "deepseek_v4": _add_packed_deepseek,
}
