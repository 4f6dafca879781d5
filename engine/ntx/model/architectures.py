"""The table of architectures, and the tensors that a model of each has."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_HEAD_SIZE = 1024
MAX_EXPERTS = 1024
EMBEDDING_NAME = "token_embd.weight"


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


_EMBEDDING = _Role(EMBEDDING_NAME, "model.embed_tokens.weight", ("width", "vocab_size"))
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
