"""A model's head for drafting (MTP) may come as a file of its own, which then lies beside it."""

import copy
from array import array
from collections.abc import Collection, Mapping
from dataclasses import replace

from ntx.gguf.metadata import Metadata
from ntx.gguf.tensor import TensorInfo

DRAFTING_LAYERS = "nextn_predict_layers"  # they follow the model's own, and `block_count` includes them
JOIN_NAME = "nextn.eh_proj.weight"
HEAD_MARK = "mtp"  # in such a file's name
_COUNTS = ("block_count", DRAFTING_LAYERS)
_ADJUSTABLE = ("context_length", "rope.")  # publishers change these in the model's file alone


def has_head(tensors: Collection[str]) -> bool:
    return any(name.endswith(JOIN_NAME) for name in tensors)


def is_head(tensors: Collection[str]) -> bool:
    return has_head(tensors) and not any(name.startswith("blk.0.") for name in tensors)


def is_head_for(model: Metadata, metadata: Metadata, tensors: Collection[str]) -> bool:
    """By their settings, which all models of one shape share."""
    prefix = _prefix(model)
    if not (is_head(tensors) and _prefix(metadata) == prefix and metadata.get(prefix + DRAFTING_LAYERS)):
        return False
    if (layers := own_layers(model)) != own_layers(metadata):
        return False
    free = tuple(prefix + key for key in (*_COUNTS, *_ADJUSTABLE))
    shared = (key for key in model.keys() & metadata.keys() if key.startswith(prefix))
    return f"blk.{layers}.{JOIN_NAME}" in tensors and all(
        _agree(model[key], metadata[key]) for key in shared if not key.startswith(free)
    )


def settings_with_head(model: Metadata, head: Metadata) -> Metadata:
    """Lists with an entry for each layer get the head's too."""
    prefix, layers, joined = _prefix(model), own_layers(model), copy.copy(model)
    for key, own in model.items():
        longer = head.get(key)
        if key.startswith(prefix) and isinstance(own, array) and len(own) == layers and _agree(own, longer):
            joined[key] = own + head[key][layers:]
    joined.update({prefix + key: head[prefix + key] for key in _COUNTS})
    return joined


def tensors_of_head(head: Metadata, tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Those outside its layer have the names of the model's own, so they become `blk.N.nextn.NAME`."""
    layer = f"blk.{own_layers(head)}."
    named = (
        at if name.startswith(layer) else replace(at, name=f"{layer}nextn.{name}")
        for name, at in tensors.items()
    )
    return {tensor.name: tensor for tensor in named}


def _agree(one: object, other: object) -> bool:
    if isinstance(one, array):
        return isinstance(other, array) and one.typecode == other.typecode
    return one == other


def _prefix(metadata: Metadata) -> str:
    return f"{metadata.get('general.architecture')}."


def own_layers(metadata: Metadata) -> int:
    blocks, drafting = (_prefix(metadata) + key for key in _COUNTS)
    return metadata.count(blocks) - metadata.whole(drafting, 0)
