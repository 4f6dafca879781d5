"""What a model on the hub would be once it was stored, from its headers alone."""

import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from ntx.blocks.rope import FREQUENCY_DIVISORS
from ntx.convert.checkpoint_config import translate_config
from ntx.convert.checkpoint_files import POOLING_FILES, WEIGHT_INDEX, weight_files
from ntx.convert.converter import imagined_conversion
from ntx.convert.quant_mix import MIXES, find_mix
from ntx.convert.safetensors_file import read_listing
from ntx.errors import ModelError
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from ntx.gguf.head_file import settings_with_head, tensors_of_head
from ntx.gguf.metadata import StringArray
from ntx.progress import note, reporting
from ntx.store.hub import HubUnreachableError, Repository
from ntx.store.hub_headers import gguf_headers, needs_table, open_start, separate_head
from ntx.store.model_name import HubName
from ntx.store.models import check_runs, look_up, quant_for_checkpoint, ready_made_quant, require_safetensors
from ntx.store.quant_names import group_by_quant, table_files

_REQUESTS_AT_ONCE = 8

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Outline:
    name: str  # as MODEL, with its quantisation
    download_bytes: int
    gguf: GgufFile | ModelError  # imagined; or why ntx could not run it

    def opened(self) -> GgufFile:
        if isinstance(self.gguf, ModelError):
            raise self.gguf
        return self.gguf


def read_outlines(model: HubName, *, several: bool = False, every_mix: bool = False) -> list[Outline]:
    """The one that a pull would take. Empty where the hub is out of reach, and its cache has the model.

    With `several`, a name without :QUANT gives all its GGUF models; with `every_mix`, all its conversions.
    """
    repository = look_up(model)
    if isinstance(repository, Path):
        return []
    ready_made = group_by_quant(repository.files)
    if several and ready_made and not model.quant:
        quants = list(ready_made)
    elif quant := ready_made_quant(model, repository):
        quants = [quant]
    else:
        return _conversions(model, repository, every_mix=every_mix)
    if len(quants) > 1:
        note(f"Reading the headers of {len(quants)} quantisations of {repository.name}")
    return sorted(
        _at_once(functools.partial(_ready_made, repository), quants), key=lambda each: each.download_bytes
    )


def _at_once(read: Callable[[str], _Result], names: list[str]) -> list[_Result]:
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(pool.map(read, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C should not wait for the network


def _ready_made(repository: Repository, quant: str) -> Outline:
    names = group_by_quant(repository.files)[quant]
    found: GgufFile | ModelError
    try:
        parts = gguf_headers(repository, names)
        if needs_table(parts):
            table = table_files(repository.files, quant)
            names, parts = [*names, *table], [*parts, *gguf_headers(repository, table)]
        # RoPE's divisors are the one tensor whose values describing a model reads. They move no weight.
        tensors = {at.name: at for part in parts for at in part.tensors if at.name != FREQUENCY_DIVISORS}
        metadata = parts[0].metadata
        if head := separate_head(repository, quant, parts):
            stated, names = next(iter(head.values())).metadata, [*names, *head]
            tensors |= tensors_of_head(stated, {at.name: at for part in head.values() for at in part.tensors})
            metadata = settings_with_head(metadata, stated)
        found = GgufFile.imagined(metadata, tensors)
        check_runs(found)
        # Dozens of vocabularies would take the RAM that the plans are about to count.
        for key in [key for key, value in found.metadata.items() if isinstance(value, StringArray)]:
            del found.metadata[key]
    except HubUnreachableError:
        raise
    except ModelError as error:
        found = error
    return Outline(f"{repository.name}:{quant}", repository.size_of(names), found)


def _conversions(model: HubName, repository: Repository, *, every_mix: bool) -> list[Outline]:
    require_safetensors(repository)
    if model.quant:
        find_mix(model.quant)
    with tempfile.TemporaryDirectory(prefix="ntx-") as scratch:
        folder = Path(scratch)
        settings = [
            name for name in ("config.json", WEIGHT_INDEX, *POOLING_FILES) if name in repository.files
        ]
        with reporting(False):
            for name, path in zip(settings, repository.fetch(settings, folder), strict=True):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(path.absolute())
        translate_config(folder, repository.name)  # an unknown architecture needs no more requests
        names = weight_files(folder, repository.files)
        listings = _at_once(lambda name: read_listing(*open_start(repository, name)), names)
        listed, size = [at for each in listings for at in each.values()], repository.size_of(names)
        outlines = []
        for quant in MIXES if every_mix and not model.quant else [model.quant or quant_for_checkpoint(size)]:
            gguf = imagined_conversion(folder, PurePosixPath(repository.name).name, listed, quant)
            read_network(gguf)
            outlines.append(Outline(f"{repository.name}:{quant}", size, gguf))
    return sorted(outlines, key=lambda each: sum(at.nbytes for at in each.opened().tensors.values()))
