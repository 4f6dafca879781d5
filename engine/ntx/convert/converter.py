"""Safetensors or GGUF to GGUF, a few rows at a time."""

import functools
import math
import os
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGUFValue, GGUFValueType
from numpy.typing import NDArray

from ntx import _encode
from ntx.blocks.pooling import POOLING_KEY
from ntx.blocks.reader import Dimensions
from ntx.blocks.rope import ROPE_TENSORS
from ntx.blocks.weights import FOLDED_SCALE, TOKEN_EXPERTS, Slot
from ntx.convert.blueprint import imagined_tensor
from ntx.convert.checkpoint_config import Translation, translate_config
from ntx.convert.checkpoint_files import weight_files
from ntx.convert.checkpoint_tensors import Gathered, derive_rows, gather_rows
from ntx.convert.checkpoint_vocabulary import vocabulary_keys
from ntx.convert.gguf_writer import Keys, OutputTensor, float_vector, write_gguf
from ntx.convert.quant_mix import choose_type, find_mix
from ntx.convert.safetensors_file import StoredTensor, list_tensors
from ntx.convert.uncached_writer import Bytes
from ntx.errors import ModelError, UsageError
from ntx.families.checkpoints import Assembled, Derived, Either, Filled
from ntx.families.description import file_sizes, find_family, in_layers, match_slots
from ntx.gguf.file import GgufFile
from ntx.gguf.head_file import DRAFTING_LAYERS
from ntx.gguf.metadata import StringArray, damaged
from ntx.gguf.tensor import TensorInfo
from ntx.gguf.tensor_types import INTEGERS, SUPPORTED_TYPES, TensorType
from ntx.progress import note

_PIECE_WEIGHTS = 1 << 22
_LAYERS = "model.layers."
_OLD_CONSTANT = "rotary_emb.inv_freq"  # which older checkpoints saved

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class _SourceTensor:
    type_name: str
    read_floats: Callable[[range], Floats]
    read_bytes: Callable[[range], bytes] | None = None  # where the rows lie as GGUF wants them


@dataclass(frozen=True)
class _Source:
    paths: list[Path]
    keys: Keys
    dimensions: Dimensions
    tensors: dict[Slot, _SourceTensor]
    rope_tensors: dict[str, list[float]]


def convert(source: str | Path, out: str | Path, quant: str, *, name: str | None = None) -> None:
    """`source` is a GGUF file or a checkpoint's folder. `name` replaces the folder's as the model's name."""
    source, out, mix = Path(source), Path(out), find_mix(quant)
    if source.suffix == ".safetensors" and source.is_file():
        source = source.parent
    model = _open_checkpoint(source, name or folder_name(source)) if source.is_dir() else _open_gguf(source)
    if out.exists() and any(out.samefile(path) for path in model.paths):
        raise UsageError(f"{out} is the model being converted. Choose another name for the result.")

    tensors = [float_vector(*each) for each in model.rope_tensors.items()]
    tied = all(slot.role != "output" for slot in model.tensors)
    requantised = False
    for slot, tensor in model.tensors.items():
        target = choose_type(mix, slot, model.dimensions, tied=tied)
        requantised |= target.block_weights > 1 and tensor.type_name not in (
            "F32",
            "F16",
            "BF16",
            target.name,
        )
        pieces = _encode_pieces(source, slot, tensor, target, model.dimensions.head_size)
        tensors.append(OutputTensor(slot.name, slot.shape, target, pieces))
    if requantised:
        note(f"{source} is already quantised: the original weights would give a better model.")
    write_gguf(out, model.keys, tensors, mix)


def _encode_pieces(
    source: Path, slot: Slot, tensor: _SourceTensor, target: TensorType, head_size: int
) -> Iterator[Bytes]:
    rows = math.prod(slot.shape[1:])
    step = max(_PIECE_WEIGHTS // slot.shape[0] // head_size, 1) * head_size  # whole heads, to be reordered
    threads = len(os.sched_getaffinity(0))
    for start in range(0, rows, step):
        piece = range(start, min(start + step, rows))
        if tensor.read_bytes is not None and tensor.type_name == target.name:
            yield np.frombuffer(tensor.read_bytes(piece), np.uint8)
            continue
        values = tensor.read_floats(piece)
        if target == INTEGERS:
            yield values.astype(np.int32).reshape(-1).view(np.uint8)
            continue
        if target.name == "F32":
            if not np.isfinite(values).all():
                raise damaged(source, f"in tensor {slot.name}, a weight is NaN or infinite")
            yield values.reshape(-1).view(np.uint8)
            continue
        try:
            blocks = _encode.encode(values, target.name, threads)
        except ValueError as error:
            raise damaged(source, f"in tensor {slot.name}, {error}") from error
        yield blocks


def _open_gguf(path: Path) -> _Source:
    gguf = GgufFile.open(path, finds_head=False)  # llama.cpp could not read every head within its model
    family = find_family(gguf)
    dimensions = file_sizes(gguf, family.name)
    tensors = {
        replace(slot, shape=tensor.shape) if slot.may_be_padded else slot: _gguf_source(gguf, slot, tensor)
        for slot, tensor in match_slots(gguf, family, dimensions).items()
        if slot.role != FOLDED_SCALE
    }
    keys: Keys = {"general.architecture": family.name}
    if gguf.metadata.get(drafting := f"{family.name}.{DRAFTING_LAYERS}") and not family.drafts:  # left out
        keys |= {drafting: 0, f"{family.name}.block_count": dimensions.layers}
    for key, value in gguf.metadata.items():
        if key in keys or key == "general.alignment" or key.startswith(("split.", "quantize.")):
            continue
        if key not in gguf.metadata.value_types:  # it was mended, and is not in the file
            keys[key] = list(map(bool, value)) if isinstance(value, array) else value
            continue
        value_type, item_type = gguf.metadata.value_types[key]
        if item_type is None:
            keys[key] = GGUFValue(value, GGUFValueType(value_type))
        elif len(value):  # the writer cannot write an empty array
            assert isinstance(value, array | StringArray)
            items = list(value.raw()) if isinstance(value, StringArray) else value.tolist()
            keys[key] = GGUFValue(items, GGUFValueType.ARRAY, GGUFValueType(item_type))
    rope_tensors = {
        name: gguf.read_floats(gguf.tensors[name]).reshape(-1).tolist()
        for name in ROPE_TENSORS
        if name in gguf.tensors
    }
    return _Source(list(gguf.paths), keys, dimensions, tensors, rope_tensors)


def _gguf_source(gguf: GgufFile, slot: Slot, tensor: TensorInfo) -> _SourceTensor:
    if slot.is_matrix and (scale := gguf.tensors.get(tensor.scale_name)):
        return _SourceTensor(tensor.type_name, functools.partial(_read_scaled, gguf, tensor, scale))
    return _SourceTensor(
        tensor.type_name, functools.partial(gguf.read_floats, tensor), functools.partial(gguf.read, tensor)
    )


def _read_scaled(gguf: GgufFile, tensor: TensorInfo, scale: TensorInfo, rows: range) -> Floats:
    values = gguf.read_floats(tensor, rows)
    values *= gguf.read_floats(scale)[np.asarray(rows) * scale.width // tensor.rows, None]
    return values


def _open_checkpoint(folder: Path, name: str) -> _Source:
    config = translate_config(folder, name)
    paths = [
        folder / file for file in weight_files(folder, (path.name for path in folder.glob("*.safetensors")))
    ]
    if not paths:
        raise ModelError(
            f"{folder} has no .safetensors files. Download them; ntx does not read pickled weights."
        )
    model = _match_checkpoint(
        folder, name, config, [at for path in paths for at in list_tensors(path).values()]
    )
    pools = f"{config.blueprint.family.name}.{POOLING_KEY}" in model.keys
    vocabulary = vocabulary_keys(folder, model.dimensions.vocab_size, closes_texts=pools)
    return replace(model, paths=paths, keys=model.keys | vocabulary)


def imagined_conversion(folder: Path, name: str, listed: list[StoredTensor], quant: str) -> GgufFile:
    """What `convert` would write, less the vocabulary, from config.json and the weights' headers alone."""
    config, mix = translate_config(folder, name), find_mix(quant)
    model = _match_checkpoint(folder, name, config, listed)
    tied, tensors = all(slot.role != "output" for slot in model.tensors), {}
    for slot in model.tensors:
        tensors[slot.name] = imagined_tensor(slot, choose_type(mix, slot, model.dimensions, tied=tied))
    return GgufFile.imagined(
        replace(config.blueprint, keys=model.keys, origin=Path(name)).metadata(), tensors
    )


def _match_checkpoint(folder: Path, name: str, config: Translation, listed: list[StoredTensor]) -> _Source:
    family, sizes = config.blueprint.family, config.blueprint.sizes
    found = {known: stored for stored in listed if (known := family.renamed(stored.name, sizes.layers))}
    unclaimed = dict.fromkeys(found)

    def claim(
        prefix: str, name: str, shape: tuple[int, ...] | None, *, integers: bool = False
    ) -> StoredTensor:
        stored = found.get(prefix + name)
        if stored is None:
            raise damaged(folder, f"tensor {prefix}{name} is missing")
        unclaimed.pop(prefix + name, None)
        stored.check_readable(integers=integers)
        if shape and stored.shape != shape:
            raise damaged(stored.path, f"tensor {stored.name} has the shape {stored.shape}, not {shape}")
        return stored

    tensors, places, own_keys = {}, family.places, config.blueprint.own_metadata()

    def take(slot: Slot) -> TensorType | None:
        place, prefix = places.get(slot.short_name), "" if slot.layer is None else f"{_LAYERS}{slot.layer}."
        if slot.role == "output" and config.tied:
            unclaimed.pop(str(place), None)
            return None
        if isinstance(place, Filled):
            filled = np.full((1, *slot.shape), place.value(config.stated), np.float32)
            tensors[slot] = _SourceTensor("F32", lambda _: filled)
            return SUPPORTED_TYPES["F32"]
        if isinstance(place, Either):
            place = place.first if prefix + place.first.name in found else place.otherwise
        stored_name = place.name if isinstance(place, Derived) else place
        if not (slot.required or slot.role == "output" or f"{prefix}{stored_name}" in found):
            return None
        if isinstance(place, Derived):
            gathered = derive_rows(place, slot, [claim(prefix, place.name, None)], own_keys)
        elif isinstance(place, Assembled):
            gathered = derive_rows(place, slot, [claim("", each, None) for each in place.names], own_keys)
        else:
            assert place
            gathered = gather_rows(
                place, slot.shape, functools.partial(claim, prefix, integers=slot.role == TOKEN_EXPERTS)
            )
        read = functools.partial(_read_paired, gathered, slot) if slot.paired_head else gathered.read_rows
        tensors[slot] = _SourceTensor(gathered.dtype, read)
        return SUPPORTED_TYPES["F32"]

    network = config.blueprint.network(take)
    drafting = range(sizes.layers, sizes.layers + config.drafting_layers)
    for extra in unclaimed:
        if not (extra.endswith((_OLD_CONSTANT, *family.unused)) or in_layers(extra, _LAYERS, drafting)):
            raise ModelError(f"{name} has a tensor, {extra!r:.80}, that ntx cannot run. Use another model.")
    keys = config.blueprint.keys
    if keys.get(stated := f"{family.name}.{DRAFTING_LAYERS}") and not network.draft_head:
        # transformers saves the setting, and drops the head.
        keys = {
            key: at[:-1]
            if key.endswith((".recurrent_layers", *family.uneven)) and isinstance(at, list)
            else at
            for key, at in keys.items()
        }
        keys |= {stated: 0, f"{family.name}.block_count": sizes.layers}
    return _Source([], keys, sizes, tensors, config.rope_tensors)


def _read_paired(gathered: Gathered, slot: Slot, rows: range) -> Floats:
    """transformers rotates element i of a head with element i + half. This slot has them side by side."""
    values = gathered.read_rows(rows)
    row_width = slot.shape[0] if len(slot.shape) > 1 else 1
    return values.reshape(-1, 2, slot.paired_head // 2, row_width).swapaxes(1, 2).reshape(values.shape)


def folder_name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots"  # models--OWNER--REPO/snapshots/COMMIT
    name = folder.parent.parent.name.split("--")[-1] if in_hub_cache else folder.name
    return os.fsencode(name).decode(errors="replace")
