"""Checks that a GGUF file is a whole model of a known family, and describes it."""

from array import array
from dataclasses import replace
from pathlib import Path

from ntx.blocks.draft_head import DraftHead
from ntx.blocks.network import Network
from ntx.blocks.operations import Rope
from ntx.blocks.pooling import Pooling
from ntx.blocks.reader import MAYBE, YES, Dimensions, Find, Reader
from ntx.blocks.rope import ROPE_TENSORS, YARN_SHARPNESS, read_rope
from ntx.blocks.weights import TOKEN_EXPERTS, Slot
from ntx.errors import ModelError
from ntx.families.family import Family
from ntx.families.family import known_families as known_families
from ntx.families.ollama_files import adopt
from ntx.gguf.file import GgufFile
from ntx.gguf.head_file import DRAFTING_LAYERS, JOIN_NAME, is_head, own_layers
from ntx.gguf.metadata import Metadata, StringArray, damaged
from ntx.gguf.table_file import TABLE_NAME, lacks_table, missing_table
from ntx.gguf.tensor import TensorInfo
from ntx.gguf.tensor_types import INTEGERS, SUPPORTED_TYPES

MAX_HEAD_SIZE = 1024
MAX_EXPERTS = 1024
EMBEDDING_NAME = "token_embd.weight"
_WINDOW = "attention.sliding_window"
# Keys that change a pass, with the value that changes nothing. Only a family that understands one may set it.
_FEATURES = {
    "expert_count": (0, "a mixture of experts in this architecture"),
    "expert_weights_scale": (0, "a factor on its experts' weights"),
    "expert_shared_feed_forward_length": (0, "shared experts"),
    "attention.causal": (True, "attention that is not causal, as in embedding models"),
    "pooling_type": (0, "pooling, as in embedding models"),
    "attention.scale": (0, "its own attention scale"),
    "attention.max_alibi_bias": (0, "ALiBi"),
    "attention.clamp_kqv": (0, "clamped attention inputs"),
    "attn_logit_softcapping": (0, "capped attention scores"),
    "final_logit_softcapping": (0, "capped logits"),
}
_COMMON_KEYS = {
    *(
        "block_count",
        "context_length",
        "embedding_length",
        "feed_forward_length",
        "vocab_size",
        DRAFTING_LAYERS,
    ),
    *(
        "expert_used_count",
        "expert_feed_forward_length",
        "rope.dimension_count",
        "rope.freq_base",
        "rope.scale_linear",
    ),
    *(
        f"attention.{key}"
        for key in ("head_count", "head_count_kv", "key_length", "value_length", "layer_norm_rms_epsilon")
    ),
    *(
        f"rope.scaling.{key}"
        for key in (
            "type",
            "factor",
            "attn_factor",
            "original_context_length",
            "finetuned",
            "yarn_beta_fast",
            "yarn_beta_slow",
        )
    ),
    *_FEATURES,
}
_ROTATED_WEIGHTS = "prism.hadamard."
_NO_ROPE: tuple[tuple[float, ...], float] = (), 1.0


def find_family(gguf: GgufFile) -> Family:
    adopt(gguf)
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
    if list(gguf.tensors) == [TABLE_NAME]:
        raise ModelError(
            f"{path} is a model's table of n-grams. Give the model, which finds it in its folder."
        )
    if is_head(gguf.tensors):
        raise ModelError(
            f"{path} is a model's head for drafting (MTP). Give the model, which finds it in its folder."
        )
    if gguf.tensors and lacks_table(metadata, gguf.tensors):
        raise missing_table(path)
    name = metadata.text("general.architecture")
    family = known_families().get(name)
    if family is None:
        raise ModelError(
            f"{path} has the architecture {name!r:.60}, which ntx cannot run. "
            f"Use a model of one of these: {', '.join(known_families())}."
        )
    for key, (neutral, feature) in _FEATURES.items():
        if key not in family.understands and metadata.get(f"{name}.{key}", neutral) != neutral:
            raise ModelError(
                f"{path} uses {feature}, which ntx cannot run. Use another text-generation model."
            )
    known = {f"{name}.{key}" for key in (*_COMMON_KEYS, *family.understands)}
    checked = (_ROTATED_WEIGHTS, f"{name}.") if family.refuses_other_keys else _ROTATED_WEIGHTS
    for key in metadata:
        if key.startswith(checked) and key not in known:
            raise ModelError(
                f"{path} has a setting, {key!r:.80}, that ntx does not understand. Use another model."
            )
    return family


def read_network(gguf: GgufFile) -> Network:
    family = find_family(gguf)
    sizes = file_sizes(gguf, family.name)
    rope = _NO_ROPE
    if family.usual_rope:
        sharpens = YARN_SHARPNESS in family.understands
        rope = read_rope(
            gguf, family.name, sizes.head_size, whole_ramp=family.yarn_rounds, own_sharpness=sharpens
        )
    tensors = match_slots(gguf, family, sizes)
    for slot, tensor in tensors.items():
        if tensor.type_name not in ([INTEGERS.name] if slot.role == TOKEN_EXPERTS else SUPPORTED_TYPES):
            raise ModelError(
                f"{_holder(gguf, slot, sizes)}: tensor {tensor.name} has the tensor type {tensor.type_name}, "
                f"which ntx cannot run. Use a quantisation made of {', '.join(SUPPORTED_TYPES)}."
            )
    network = assemble(family, gguf.metadata, sizes, tensors.get, rope)
    return replace(network, paths=gguf.paths)


def file_sizes(gguf: GgufFile, architecture: str) -> Dimensions:
    if not gguf.tensors:
        raise ModelError(
            f"{gguf.paths[0]} holds a vocabulary but no weights. Only `ntx tokenize` can use it."
        )
    tokens, embedding = gguf.metadata.get("tokenizer.ggml.tokens"), gguf.tensors.get(EMBEDDING_NAME)
    vocab_size = len(tokens) if isinstance(tokens, StringArray) else embedding.rows if embedding else 0
    return read_sizes(gguf.metadata, architecture, vocab_size)


def read_sizes(metadata: Metadata, prefix: str, vocab_size: int) -> Dimensions:
    path, width = metadata.path, metadata.count(f"{prefix}.embedding_length")
    uneven = [f"{prefix}.{key}" for key in known_families()[prefix].uneven]

    def largest(key: str, default: int | None = None) -> int:
        if key in uneven and isinstance(stated := metadata.get(key), array):
            return max(1, int(max(stated, default=1))) if stated.typecode not in "fd" else 1
        return metadata.count(key, default)

    heads = largest(head_count := f"{prefix}.attention.head_count")
    kv_heads = largest(f"{prefix}.attention.head_count_kv", heads)
    head_size = metadata.count(f"{prefix}.attention.key_length", width // heads)
    if (heads % kv_heads and head_count not in uneven) or head_size > MAX_HEAD_SIZE:
        raise damaged(path, f"it has {heads} heads of size {head_size} for {kv_heads} key-value heads")
    values = f"{prefix}.attention.value_length"
    if values not in uneven and metadata.count(values, head_size) != head_size:
        raise ModelError(
            f"{path} has keys and values of different sizes, which ntx cannot run. Use another model."
        )
    layers = own_layers(metadata)
    if layers < 1:
        raise damaged(path, "it has no layers but those for drafting")
    experts, active, ffn_key = 0, 0, f"{prefix}.feed_forward_length"
    if metadata.get(f"{prefix}.expert_count"):
        experts, active = (metadata.count(f"{prefix}.{key}") for key in ("expert_count", "expert_used_count"))
        if not active <= experts <= MAX_EXPERTS:
            raise damaged(path, f"it uses {active} of {experts} experts, where ntx takes up to {MAX_EXPERTS}")
        if metadata.get(f"{prefix}.expert_feed_forward_length"):
            ffn_key = f"{prefix}.expert_feed_forward_length"
    return Dimensions(
        layers, width, largest(ffn_key), heads, kv_heads, head_size, vocab_size, experts, active
    )


def match_slots(gguf: GgufFile, family: Family, sizes: Dimensions) -> dict[Slot, TensorInfo]:
    """Gives each tensor its slot. One without a slot is refused: ignoring it would give wrong answers."""
    path, matched = gguf.paths[0], {}

    def find(slot: Slot) -> TensorInfo | None:
        tensor, holder = gguf.tensors.get(slot.name), _holder(gguf, slot, sizes)
        if tensor is None:
            if slot.required:
                raise damaged(holder, f"tensor {slot.name} is missing")
            return None
        if not slot.takes(tensor.shape):
            raise damaged(holder, f"tensor {tensor.name} has the shape {tensor.shape}, not {slot.shape}")
        matched[slot] = tensor
        return tensor

    assemble(family, gguf.metadata, sizes, find)
    known = {*(ROPE_TENSORS if family.usual_rope else ()), *(tensor.name for tensor in matched.values())}
    for matrix in (tensor for slot, tensor in matched.items() if slot.is_matrix):
        by_expert = matrix.shape[2:] if "_exps." in matrix.name else None
        if (scale := gguf.tensors.get(matrix.scale_name)) and scale.shape not in ((1,), by_expert):
            raise damaged(path, f"tensor {scale.name} has the shape {scale.shape}")
        # The second is for engines that quantise a product's input to four bits.
        known |= {matrix.scale_name, matrix.scale_name.replace(".scale", ".input_scale")}
    blocks = gguf.metadata.count(f"{family.name}.block_count")
    for name in gguf.tensors:
        if name not in known and not in_layers(name, "blk.", range(sizes.layers, blocks)):
            raise ModelError(
                f"{path} has a tensor, {name!r:.80}, that is no part of the {family.name} "
                "architecture as ntx runs it. Use another model."
            )
    return matched


def _holder(gguf: GgufFile, slot: Slot, sizes: Dimensions) -> Path:
    """The file to blame. The head for drafting may have its own."""
    join = gguf.tensors.get(f"blk.{sizes.layers}.{JOIN_NAME}") if slot.layer == sizes.layers else None
    return gguf.paths[join.file if join else 0]


def in_layers(name: str, prefix: str, layers: range) -> bool:
    number = name.removeprefix(prefix).partition(".")[0][:12]
    return name.startswith(prefix) and number.isdecimal() and int(number) in layers


def assemble(
    family: Family,
    metadata: Metadata,
    sizes: Dimensions,
    find: Find,
    rope: tuple[tuple[float, ...], float] = _NO_ROPE,
) -> Network:
    """Asks `find` for every tensor that such a model may have, layer by layer."""
    t = Reader(metadata, family.name, sizes, Rope(*rope, family.rope_split_halves), find, in_layer=False)
    embedding = t.by_token("embedding", EMBEDDING_NAME, YES, padded=family.padded)
    assert embedding
    entrance = family.entrance(t)
    layers = tuple(family.layer(replace(t, index=index, in_layer=True)) for index in range(sizes.layers))
    context = t.count("context_length")
    if _WINDOW not in family.understands:
        # Up to a window's size, attention with it and without it are the same.
        context = min(context, t.count(_WINDOW, 0) or context)
    ending, draft_head = family.ending(t), None
    pools = isinstance(ending, Pooling)  # such a file may still have the head that it began with
    head = t.by_token("idle_output" if pools else "output", "output.weight", MAYBE, padded=family.padded)
    output = head if head and not pools else embedding
    if family.drafts and t.count(DRAFTING_LAYERS, 0):
        draft_head = DraftHead.read(replace(t, index=sizes.layers, in_layer=True), family.layer, ending)
    return Network(
        metadata.text("general.name", "") or metadata.path.stem,
        family.name,
        (),
        context,
        embedding,
        family.as_run(t, layers),
        ending,
        output,
        family.scales(t),
        draft_head,
        entrance,
    )
