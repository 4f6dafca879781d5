"""Reads the headers of files on the hub, and leaves their weights there."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from ntx.errors import ModelError
from ntx.gguf.head_file import has_head, is_head_for
from ntx.gguf.header import Header, read_header
from ntx.gguf.table_file import lacks_table
from ntx.sizes import KIB, MIB
from ntx.store.hub import HubUnreachableError, Repository
from ntx.store.quant_names import group_by_quant, head_files, table_files

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A header's length shows only as it is parsed. Requests double, so few are made and little else is read.
_FIRST_REQUEST = 64 * KIB
_LONGEST_REQUEST = 4 * MIB


class _FileStart(io.RawIOBase):
    """A file of which only as much is fetched, from its start, as has been read."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name, self._position = repository, name, 0
        first, self._size = repository.read_range(name, 0, _FIRST_REQUEST)
        self._fetched = bytearray(first)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        end, have = min(self._position + len(view), self._size), len(self._fetched)
        if end > have:
            until = min(max(end, have + min(have, _LONGEST_REQUEST)), self._size)
            self._fetched += self._repository.read_range(self._name, have, until)[0]
        data = self._fetched[self._position : end]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def tell(self) -> int:
        return self._position


def open_start(repository: Repository, name: str) -> tuple[BinaryIO, Path]:
    """The file, and what errors should call it."""
    return cast("BinaryIO", _FileStart(repository, name)), Path(f"{repository.name}/{name}")


def gguf_headers(repository: Repository, names: Sequence[str]) -> list[Header]:
    return [read_header(*open_start(repository, name), 0) for name in names]


def needs_table(parts: Sequence[Header]) -> bool:
    return lacks_table(parts[0].metadata, _tensor_names(parts))


def separate_head(repository: Repository, quant: str, parts: Sequence[Header]) -> dict[str, Header]:
    """The files of a head for drafting that fits the model, if it has none inside."""
    names = [] if has_head(_tensor_names(parts)) else head_files(repository.files, quant)
    try:
        head = gguf_headers(repository, names)
        fits = head and is_head_for(parts[0].metadata, head[0].metadata, _tensor_names(head))
    except HubUnreachableError:
        raise
    except ModelError:  # the model runs without one
        return {}
    return dict(zip(names, head, strict=True)) if fits else {}


def _tensor_names(parts: Sequence[Header]) -> set[str]:
    return {tensor.name for part in parts for tensor in part.tensors}


def files_to_run(repository: Repository, quant: str) -> list[str]:
    """The model's parts, then those of its table of n-grams and its head for drafting, if it lacks them."""
    names, table = group_by_quant(repository.files)[quant], table_files(repository.files, quant)
    if not (table or head_files(repository.files, quant)):
        return names
    parts = gguf_headers(repository, names)
    return [*names, *(table if needs_table(parts) else ()), *separate_head(repository, quant, parts)]
