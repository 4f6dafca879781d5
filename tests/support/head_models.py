"""Tiny checkpoints of GLM and DeepSeek with a head for drafting, laid out as the published ones are."""

import functools
import json
import shutil
from pathlib import Path

from tests.support import family_models, layered_models, mixed_layer_models
from tests.support.cache import cached_path, content_digest, digest
from tests.support.llama_converter import converted_by_llama_cpp
from tests.support.tiny_models import _COMMON, TinyModel, checkpoint_digest

_LAYERS, _WIDTH = 3, _COMMON["hidden_size"]
_OWN = f"model.layers.{_LAYERS}."
_V4_BLOCKS = {"compress_ratios": [0, 4, 128, 0]}
# name: llama.cpp's name for the real tokenizer, model type, tokenizer, and settings
HEAD_MODELS = {
    "glm4moe": ("glm4", "glm4_moe", "glm4", mixed_layer_models.MIXED_LAYER_FAMILIES["glm4moe"][-1]),
    "glm-flash": ("glm4", *family_models.FAMILY_MODELS["glm-flash"]),
    "deepseek-v3": ("llama-bpe", *family_models.FAMILY_MODELS["deepseek-v3"]),
    "deepseek-v4": ("joyai-llm", "deepseek_v4", "llama3", layered_models.LAYERED_MODELS["deepseek-v4"][-1]),
}


class HeadModel(TinyModel):
    """transformers has no such model, so its folder `longer` has one whose last layer is the head's."""

    def gguf_by_llama_cpp(self, *options):
        return converted_by_llama_cpp(self.folder, HEAD_MODELS[self.family.removesuffix("-mtp")][0], *options)

    def draft_logits(self, tokens, known):
        """The head's, after the `known` tokens. From the second on, it takes its own hidden states."""
        import torch
        import transformers
        from safetensors.torch import load_file

        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "longer", dtype=torch.float32)
        body, ids, rows = model.model, torch.tensor([list(tokens)]), []
        own = {name: at.float() for name, at in load_file(self.folder / "longer/joining").items()}
        block, given = body.layers[_LAYERS], {}
        block.register_forward_pre_hook(
            lambda _, inputs, options: given.update(options, stream=inputs[0]), with_kwargs=True
        )
        has_streams = hasattr(body, "hc_head")

        def normed(values, name):
            return torch.rms_norm(values, (_WIDTH,), own[name], model.config.rms_norm_eps)

        with torch.no_grad():
            body(ids[:, :known], use_cache=False)
            hidden = given["stream"] if has_streams else body.norm(given["stream"])
            if has_streams:
                body.hc_head.load_state_dict(
                    {f"hc_{at}": own[f"hc_head_{at}"] for at in ("fn", "base", "scale")}
                )
            for length in range(known + 1, len(tokens) + 1):
                body(ids[:, :length], use_cache=False)  # for the mask and the positions
                before = normed(torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1), "hnorm")
                embedded = normed(body.embed_tokens(ids[:, :length]), "enorm")
                embedded = embedded[:, :, None].expand_as(before) if has_streams else embedded
                options = {name: at for name, at in given.items() if name != "stream"}
                stream = block(torch.cat([embedded, before], -1) @ own["eh_proj"].T, **options)[:, -1:]
                last = normed(body.hc_head(stream) if has_streams else stream, "norm")
                hidden = torch.cat([hidden, stream if has_streams else last], 1)
                rows.append(model.lm_head(last)[0, 0])
        return torch.stack(rows).numpy()


@functools.cache
def head_model(name):
    sources = (__file__, family_models.__file__, layered_models.__file__, mixed_layer_models.__file__)
    key = digest(checkpoint_digest(), *(content_digest(Path(each)) for each in sources))
    return HeadModel(f"{name}-mtp", cached_path(f"tiny/{name}-mtp", key, functools.partial(_build, name)))


def _build(name, folder):
    from safetensors.torch import load_file, save_file

    _, model_type, tokenizer, settings = HEAD_MODELS[name]
    settings, longer, own = settings | {"num_hidden_layers": _LAYERS + 1}, folder / "longer", _joining()
    folder.mkdir()
    if is_v4 := model_type == "deepseek_v4":
        layered_models._build(model_type, tokenizer, None, settings | _V4_BLOCKS, longer)
    else:
        family_models._build(model_type, tokenizer, settings, longer)
    shutil.copytree(longer / "packed" if is_v4 else longer, folder, dirs_exist_ok=True)
    save_file(own, longer / "joining")
    tensors = (_as_v4 if is_v4 else _as_v3)(load_file(folder / "model.safetensors"), own)
    save_file(
        {name: at.clone() for name, at in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": _LAYERS, "num_nextn_predict_layers": 1, **(_V4_BLOCKS if is_v4 else {})}
    config |= {key: config[key][:_LAYERS] for key in ("mlp_layer_types", "layer_types") if key in config}
    (folder / "config.json").write_text(json.dumps(config))


def _joining():
    import torch

    random = torch.Generator().manual_seed(1)
    noise = functools.partial(torch.randn, generator=random)
    own = {name: 1 + 0.3 * noise(_WIDTH) for name in ("enorm", "hnorm", "norm")}
    own |= {
        "hc_head_fn": noise(4, 4 * _WIDTH) / 16,
        "hc_head_base": noise(4),
        "hc_head_scale": torch.ones(1) * 1.3,
    }
    steps = torch.randint(-127, 128, (_WIDTH, 2 * _WIDTH), generator=random)
    steps[:, ::32] = 127 * (1 - 2 * (steps[:, ::32] < 0))  # exact in Q8_0, which DeepSeek V4 gets
    return {name: at.bfloat16().half().bfloat16() for name, at in (own | {"eh_proj": steps / 2048}).items()}


def _as_v3(tensors, own):
    layer = {f"{name}.weight": own[name] for name in ("enorm", "hnorm", "eh_proj")} | {
        "shared_head.norm.weight": own["norm"],
        "shared_head.head.weight": tensors["lm_head.weight"],
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
    }
    return tensors | {_OWN + name: at for name, at in layer.items()}


def _as_v4(tensors, own):
    layer = {f"{name}.weight": own[name] for name in ("enorm", "hnorm", "norm")}
    layer |= dict(
        zip(
            ("e_proj.weight", "h_proj.weight"),
            (at.contiguous() for at in own["eh_proj"].chunk(2, 1)),
            strict=True,
        )
    )
    layer |= {name: at for name, at in own.items() if name.startswith("hc_head")}
    moved = {name.replace(f"layers.{_LAYERS}.", "mtp.0."): at for name, at in tensors.items()}
    return moved | {f"mtp.0.{name}": at for name, at in layer.items()}
