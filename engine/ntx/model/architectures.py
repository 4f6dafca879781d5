"""The table of architectures, and the check that a GGUF file is a whole model of one of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ntx.errors import ModelError
from ntx.model.gguf_file import GgufFile
from ntx.model.metadata import Metadata, StringArray, damaged
from ntx.model.rope import FREQUENCY_DIVISORS, read_rope
from ntx.model.spec import LayerSpec, ModelSpec, Scales, TensorInfo
from ntx.model.tensor_types import SUPPORTED_TYPES

MAX_HEAD_SIZE = 1024
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's general.architecture
    model_types: tuple[str, ...]  # `model_type` in a Hugging Face config.json
    rope_split_halves: bool
    # Optional roles of LayerSpec that this architecture must have, and those that it may have.
    required: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ("dense",)  # or "mixture"
    has_scales: bool = False


_QKV_BIASES = ("query_bias", "key_bias", "value_bias")
_BIASES = (*_QKV_BIASES, "output_bias")
_HEAD_NORMS = ("query_norm", "key_norm")
_MIXTURE = ("mixture",)
# It also clamps its gate, gives every other layer a sliding window, and does not round YaRN's ramp.
GPT_OSS = Architecture(
    "gpt-oss",
    ("gpt_oss",),
    True,
    required=(*_BIASES, "sinks", "router_bias", "gate_bias", "up_bias", "down_bias"),
    kinds=_MIXTURE,
)
ARCHITECTURES = {
    entry.name: entry
    for entry in (
        Architecture(
            "llama", ("llama", "mistral", "mixtral"), False, allowed=_BIASES, kinds=("dense", "mixture")
        ),
        Architecture("qwen2", ("qwen2",), True, allowed=_QKV_BIASES),
        Architecture("qwen3", ("qwen3",), True, required=_HEAD_NORMS, allowed=_QKV_BIASES),
        Architecture("qwen3moe", ("qwen3_moe",), True, required=_HEAD_NORMS, kinds=_MIXTURE),
        Architecture("granitemoe", ("granitemoe",), False, allowed=_BIASES, kinds=_MIXTURE, has_scales=True),
        GPT_OSS,
    )
}


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    experts: int = 0
    active_experts: int = 0

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


class _Role(NamedTuple):
    gguf_name: str
    checkpoint_name: str
    shape: tuple[str, ...]  # attributes of Dimensions, the row width first


_EMBEDDING = _Role("token_embd.weight", "model.embed_tokens.weight", ("width", "vocab_size"))
_OUTPUT_NORM = _Role("output_norm.weight", "model.norm.weight", ("width",))
_OUTPUT = _Role("output.weight", "lm_head.weight", ("width", "vocab_size"))
# The keys are the fields of LayerSpec.
_LAYER_ROLES = {
    "attention_norm": _Role("attn_norm.weight", "input_layernorm.weight", ("width",)),
    "query": _Role("attn_q.weight", "self_attn.q_proj.weight", ("width", "query_width")),
    "key": _Role("attn_k.weight", "self_attn.k_proj.weight", ("width", "kv_width")),
    "value": _Role("attn_v.weight", "self_attn.v_proj.weight", ("width", "kv_width")),
    "attention_output": _Role("attn_output.weight", "self_attn.o_proj.weight", ("query_width", "width")),
    "ffn_norm": _Role("ffn_norm.weight", "post_attention_layernorm.weight", ("width",)),
    "gate": _Role("ffn_gate.weight", "mlp.gate_proj.weight", ("width", "ffn_width")),
    "up": _Role("ffn_up.weight", "mlp.up_proj.weight", ("width", "ffn_width")),
    "down": _Role("ffn_down.weight", "mlp.down_proj.weight", ("ffn_width", "width")),
}
_OPTIONAL_LAYER_ROLES = {
    "query_bias": _Role("attn_q.bias", "self_attn.q_proj.bias", ("query_width",)),
    "key_bias": _Role("attn_k.bias", "self_attn.k_proj.bias", ("kv_width",)),
    "value_bias": _Role("attn_v.bias", "self_attn.v_proj.bias", ("kv_width",)),
    "output_bias": _Role("attn_output.bias", "self_attn.o_proj.bias", ("width",)),
    "query_norm": _Role("attn_q_norm.weight", "self_attn.q_norm.weight", ("head_size",)),
    "key_norm": _Role("attn_k_norm.weight", "self_attn.k_norm.weight", ("head_size",)),
    "sinks": _Role("attn_sinks.weight", "self_attn.sinks", ("heads",)),
    "router_bias": _Role("ffn_gate_inp.bias", "mlp.router.bias", ("experts",)),
    "gate_bias": _Role("ffn_gate_exps.bias", "", ("ffn_width", "experts")),
    "up_bias": _Role("ffn_up_exps.bias", "", ("ffn_width", "experts")),
    "down_bias": _Role("ffn_down_exps.bias", "", ("width", "experts")),
}
# Each family's checkpoints store these in a way of their own; see checkpoint_experts.py.
_MIXTURE_ROLES = {
    "router": _Role("ffn_gate_inp.weight", "", ("width", "experts")),
    "gate": _Role("ffn_gate_exps.weight", "", ("width", "ffn_width", "experts")),
    "up": _Role("ffn_up_exps.weight", "", ("width", "ffn_width", "experts")),
    "down": _Role("ffn_down_exps.weight", "", ("ffn_width", "width", "experts")),
}

# Keys that change the forward pass in ways a ModelSpec cannot say, with the value that changes nothing.
_UNSUPPORTED_FEATURES = {
    "expert_weights_scale": (0, "a factor on its experts' weights"),
    "expert_shared_feed_forward_length": (0, "shared experts"),
    "attention.causal": (True, "attention that is not causal, as in embedding models"),
    "pooling_type": (0, "pooling, as in embedding models"),
    "attention.max_alibi_bias": (0, "ALiBi"),
    "attention.clamp_kqv": (0, "clamped attention inputs"),
    "attn_logit_softcapping": (0, "capped attention scores"),
    "final_logit_softcapping": (0, "capped logits"),
}


@dataclass(frozen=True)
class TensorSlot:
    """A place for one tensor in a model of some architecture and size."""

    role: str
    layer: int | None
    gguf_name: str
    checkpoint_name: str
    shape: tuple[int, ...]
    required: bool

    @property
    def is_matrix(self) -> bool:
        """Whether it may be quantised. All else is held as floats."""
        return len(self.shape) > 1 and self.role != "router" and not self.role.endswith("_bias")


def tensor_slots(architecture: Architecture, dimensions: Dimensions) -> Iterator[TensorSlot]:
    """Every tensor that the model may have, in the order in which a pass uses them."""

    def slot(name: str, role: _Role, layer: int | None, required: bool) -> TensorSlot:
        gguf_prefix, checkpoint_prefix = (
            ("", "") if layer is None else (f"blk.{layer}.", f"model.layers.{layer}.")
        )
        shape = tuple(getattr(dimensions, size) for size in role.shape)
        return TensorSlot(
            name,
            layer,
            gguf_prefix + role.gguf_name,
            checkpoint_prefix + role.checkpoint_name,
            shape,
            required,
        )

    roles = _LAYER_ROLES | (_MIXTURE_ROLES if dimensions.experts else {})
    if architecture is GPT_OSS:
        roles["ffn_norm"] = roles["ffn_norm"]._replace(gguf_name="post_attention_norm.weight")
    yield slot("embedding", _EMBEDDING, None, True)
    for layer in range(dimensions.layers):
        for name, role in roles.items():
            yield slot(name, role, layer, True)
        for name in architecture.required + architecture.allowed:
            yield slot(name, _OPTIONAL_LAYER_ROLES[name], layer, name in architecture.required)
    yield slot("output_norm", _OUTPUT_NORM, None, True)
    yield slot("output", _OUTPUT, None, False)


def find_architecture(gguf: GgufFile) -> Architecture:
    path, metadata = gguf.paths[0], gguf.metadata
    kind = metadata.text("general.type", "model")
    if kind == "adapter" or "adapter.type" in metadata:
        raise ModelError(
            f"{path} is a LoRA adapter, not a model. Merge it into its base model and give that."
        )
    if kind in ("mmproj", "projector", "clip-vision") or metadata.get("general.architecture") == "clip":
        raise ModelError(
            f"{path} is a vision projector, not a model. Give the language model that came with it."
        )
    if kind == "imatrix":
        raise ModelError(f"{path} is an importance matrix, not a model. Give the model that came with it.")
    name = metadata.text("general.architecture")
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{path} has the architecture {name!r:.60}, which ntx cannot run. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    unsupported = dict(_UNSUPPORTED_FEATURES)
    if ARCHITECTURES[name].has_scales:
        unsupported["rope.scaling.finetuned"] = (True, "attention without RoPE")
    else:
        unsupported["attention.scale"] = (0, "its own attention scale")
    if "mixture" not in ARCHITECTURES[name].kinds:
        unsupported["expert_count"] = (0, f"a mixture of experts in the {name} architecture")
    for key, (neutral, feature) in unsupported.items():
        if metadata.get(f"{name}.{key}", neutral) != neutral:
            raise ModelError(
                f"{path} uses {feature}, which ntx cannot run. Use another text-generation model."
            )
    return ARCHITECTURES[name]


def read_dimensions(gguf: GgufFile, architecture: Architecture) -> Dimensions:
    path, metadata, prefix = gguf.paths[0], gguf.metadata, architecture.name
    if not gguf.tensors:
        raise ModelError(f"{path} holds a vocabulary but no weights. Only `ntx tokenize` can use it.")
    width = metadata.count(f"{prefix}.embedding_length")
    heads = metadata.count(f"{prefix}.attention.head_count")
    kv_heads = metadata.count(f"{prefix}.attention.head_count_kv", heads)
    head_size = metadata.count(f"{prefix}.attention.key_length", width // heads)
    if heads % kv_heads or head_size > MAX_HEAD_SIZE:
        raise damaged(path, f"it has {heads} heads of size {head_size} for {kv_heads} key-value heads")
    if metadata.count(f"{prefix}.attention.value_length", head_size) != head_size:
        raise ModelError(
            f"{path} has keys and values of different sizes, which ntx cannot run. Use another model."
        )
    tokens, embedding = metadata.get("tokenizer.ggml.tokens"), gguf.tensors.get(_EMBEDDING.gguf_name)
    vocab_size = len(tokens) if isinstance(tokens, StringArray) else embedding.rows if embedding else 0
    layers, ffn_key = metadata.count(f"{prefix}.block_count"), f"{prefix}.feed_forward_length"
    experts = active = 0
    if "dense" not in architecture.kinds or metadata.get(f"{prefix}.expert_count"):
        experts, active = (metadata.count(f"{prefix}.{key}") for key in ("expert_count", "expert_used_count"))
        if not active <= experts <= MAX_EXPERTS:
            raise damaged(path, f"it uses {active} of {experts} experts, where ntx takes up to {MAX_EXPERTS}")
        if metadata.get(f"{prefix}.expert_feed_forward_length"):
            ffn_key = f"{prefix}.expert_feed_forward_length"
    return Dimensions(
        layers, width, metadata.count(ffn_key), heads, kv_heads, head_size, vocab_size, experts, active
    )


def match_tensors(
    gguf: GgufFile, architecture: Architecture, dimensions: Dimensions
) -> dict[TensorSlot, TensorInfo]:
    """Gives each tensor its slot. One without a slot is refused: ignoring it would give wrong answers."""
    path = gguf.paths[0]
    unclaimed = {name: tensor for name, tensor in gguf.tensors.items() if name != FREQUENCY_DIVISORS}
    matched = {}
    for slot in tensor_slots(architecture, dimensions):
        tensor = unclaimed.pop(slot.gguf_name, None)
        if tensor is None:
            if slot.required:
                raise damaged(path, f"tensor {slot.gguf_name} is missing")
        elif tensor.shape != slot.shape:
            raise damaged(path, f"tensor {tensor.name} has the shape {tensor.shape}, not {slot.shape}")
        else:
            matched[slot] = tensor
    if unclaimed:
        raise ModelError(
            f"{path} has a tensor, {next(iter(unclaimed))!r:.80}, that is no part of the {architecture.name} "
            "architecture as ntx runs it. Use another model."
        )
    return matched


def describe(gguf: GgufFile) -> ModelSpec:
    architecture = find_architecture(gguf)
    dimensions = read_dimensions(gguf, architecture)
    outside_layers: dict[str, TensorInfo] = {}
    layers: dict[int, dict[str, TensorInfo]] = {}
    for slot, tensor in match_tensors(gguf, architecture, dimensions).items():
        if tensor.type_name not in SUPPORTED_TYPES:
            raise ModelError(
                f"{gguf.paths[0]}: tensor {tensor.name} has the tensor type {tensor.type_name}, which ntx "
                f"cannot run. Use a quantisation made of {', '.join(SUPPORTED_TYPES)}."
            )
        (outside_layers if slot.layer is None else layers.setdefault(slot.layer, {}))[slot.role] = tensor
    frequencies, magnitude = read_rope(
        gguf, architecture.name, dimensions.head_size, whole_ramp=architecture is not GPT_OSS
    )
    window = (
        gguf.metadata.count(f"{architecture.name}.attention.sliding_window") if architecture is GPT_OSS else 0
    )
    return ModelSpec(
        name=gguf.metadata.text("general.name", "") or gguf.paths[0].stem,
        architecture=architecture.name,
        paths=gguf.paths,
        width=dimensions.width,
        ffn_width=dimensions.ffn_width,
        heads=dimensions.heads,
        kv_heads=dimensions.kv_heads,
        head_size=dimensions.head_size,
        vocab_size=dimensions.vocab_size,
        trained_context=_usable_context(gguf.metadata, architecture),
        norm_epsilon=gguf.metadata.positive(f"{architecture.name}.attention.layer_norm_rms_epsilon"),
        rope_frequencies=frequencies,
        rope_magnitude=magnitude,
        rope_split_halves=architecture.rope_split_halves,
        embedding=outside_layers["embedding"],
        layers=tuple(LayerSpec(**roles) for roles in layers.values()),
        output_norm=outside_layers["output_norm"],
        output=outside_layers.get("output", outside_layers["embedding"]),
        experts=dimensions.experts,
        active_experts=dimensions.active_experts,
        clamped_gate=architecture is GPT_OSS,
        window=window,
        windowed_layers=tuple(range(0, dimensions.layers, 2)) if window else (),
        scales=_read_scales(gguf.metadata, architecture.name) if architecture.has_scales else Scales(),
    )


def _read_scales(metadata: Metadata, prefix: str) -> Scales:
    def stated(key: str) -> float | None:
        return metadata.positive(f"{prefix}.{key}") if metadata.get(f"{prefix}.{key}") else None

    return Scales(
        stated("embedding_scale") or 1.0,
        stated("attention.scale"),
        stated("residual_scale") or 1.0,
        stated("logit_scale") or 1.0,
    )


def _usable_context(metadata: Metadata, architecture: Architecture) -> int:
    """Mistral's window is not applied: up to its size, attention with it and without it are the same."""
    context = metadata.count(f"{architecture.name}.context_length")
    window_key = f"{architecture.name}.attention.sliding_window"
    ignored = architecture is not GPT_OSS and metadata.get(window_key)
    return min(context, metadata.count(window_key)) if ignored else context
