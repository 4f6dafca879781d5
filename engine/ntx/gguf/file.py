"""A GGUF model, single or split: its metadata, and where each tensor lies."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import TYPE_CHECKING

from ntx.errors import ModelError
from ntx.gguf.head_file import HEAD_MARK, has_head, is_head_for, settings_with_head, tensors_of_head
from ntx.gguf.header import Header, read_header
from ntx.gguf.metadata import Metadata, damaged
from ntx.gguf.table_file import is_table_for, lacks_table
from ntx.gguf.tensor import TensorInfo

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

_LAST_NORM = "output_norm.weight"

Identity = tuple[int, int, int]


@dataclass(frozen=True)
class GgufFile:
    """Holds no descriptor and no mapping, so there is nothing to close."""

    paths: tuple[Path, ...]
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    _identities: tuple[Identity, ...]

    @classmethod
    def open(cls, path: str | Path, *, finds_head: bool = True) -> GgufFile:
        """With the files beside it that hold its table and its head for drafting, if it lacks them."""
        model = cls._open_parts(path)
        if model.tensors and lacks_table(model.metadata, model.tensors):
            model = model._with_table()
        return model._with_head() if finds_head and model.tensors and not has_head(model.tensors) else model

    def _with_table(self) -> GgufFile:
        for table in self._neighbours():
            if is_table_for(self.metadata, table.metadata, table.tensors):
                return self._joined(table, self.metadata)
        return self

    def _with_head(self) -> GgufFile:
        for head in self._neighbours(HEAD_MARK):
            with contextlib.suppress(ModelError):
                if is_head_for(self.metadata, head.metadata, head.tensors) and self._ends_like(head):
                    renamed = replace(head, tensors=tensors_of_head(head.metadata, head.tensors))
                    return self._joined(renamed, settings_with_head(self.metadata, head.metadata))
        return self

    def _ends_like(self, head: GgufFile) -> bool:
        """A head's file mostly has a copy of the last norm, which tells models of one shape apart."""
        own, copied = self.tensors.get(_LAST_NORM), head.tensors.get(_LAST_NORM)
        return not (own and copied) or self.read(own, range(1)) == head.read(copied, range(1))

    def _neighbours(self, mark: str = "") -> Iterator[GgufFile]:
        """With `mark` in their names. Of several quantisations, the one named like the model comes first."""
        model, others = self.paths[0], []
        with contextlib.suppress(OSError):  # a folder may let its files be read, but not listed
            others = sorted(
                path
                for path in model.parent.iterdir()
                if path.suffix.lower() == ".gguf" and mark in path.name.lower() and path not in self.paths
            )
        for path in sorted(others, key=lambda path: -SequenceMatcher(a=path.name, b=model.name).ratio()):
            with contextlib.suppress(ModelError):
                yield self._open_parts(path)

    def _joined(self, other: GgufFile, metadata: Metadata) -> GgufFile:
        added = {name: replace(at, file=len(self.paths) + at.file) for name, at in other.tensors.items()}
        return GgufFile(
            self.paths + other.paths,
            metadata,
            self.tensors | added,
            self._identities + other._identities,
        )

    @classmethod
    def _open_parts(cls, path: str | Path) -> GgufFile:
        paths = [Path(path)]
        parts = [_read_part(paths[0], 0)]
        count = parts[0][0].metadata.get("split.count", 0)
        if count not in (0, 1):
            paths = _part_paths(paths[0], parts[0][0].metadata.count("split.count"))
            parts = [_read_part(part_path, index) for index, part_path in enumerate(paths)]
            _check_parts_agree(paths, [header for header, _ in parts])
        tensors: dict[str, TensorInfo] = {}
        for header, _ in parts:
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise damaged(paths[tensor.file], f"tensor {tensor.name!r:.80} appears twice")
        return cls(tuple(paths), parts[0][0].metadata, tensors, tuple(identity for _, identity in parts))

    @classmethod
    def imagined(cls, metadata: Metadata, tensors: dict[str, TensorInfo]) -> GgufFile:
        """A header with no file behind it. It can be planned for, but not read."""
        return cls((metadata.path,), metadata, tensors, ())

    @property
    def is_imagined(self) -> bool:
        return not self._identities

    def read(self, tensor: TensorInfo, rows: range | None = None) -> bytes:
        """The bytes of the tensor, or of a run of its rows."""
        path = self.paths[tensor.file]
        skipped = 0 if rows is None else rows.start * tensor.row_bytes
        size = tensor.nbytes if rows is None else len(rows) * tensor.row_bytes
        try:
            with path.open("rb") as file:
                file.seek(tensor.offset + skipped)
                data = file.read(size)
                unchanged = _identity(os.fstat(file.fileno())) == self._identities[tensor.file]
        except OSError as error:
            raise unreadable(path, error) from error
        if not unchanged or len(data) < size:
            raise ModelError(
                f"{path} changed while it was in use. Wait until it is complete, then start ntx again."
            )
        return data

    def read_floats(self, tensor: TensorInfo, rows: range | None = None) -> NDArray[np.float32]:
        """The dequantised values, in NumPy's order: the row width comes last."""
        import numpy as np

        data = self.read(tensor, rows)
        shape = tensor.shape[::-1] if rows is None else (len(rows), tensor.width)
        if tensor.type_name == "F32":  # norms and biases, which should not cost the import below
            return np.frombuffer(data, np.float32).reshape(shape).copy()
        if tensor.type_name == "I32":
            return np.frombuffer(data, np.int32).reshape(shape).astype(np.float32)
        from ntx.gguf.dequantize import dequantize

        return dequantize(np.frombuffer(data, np.uint8), tensor.type_name).reshape(shape)


def unreadable(path: Path, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return ModelError(
            f"{path} is a link to {path.readlink()}, which is missing. Download the model again; "
            "to copy one out of the Hugging Face cache, use `cp -L`."
        )
    return ModelError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


def _identity(status: os.stat_result) -> Identity:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_part(path: Path, index: int) -> tuple[Header, Identity]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file. Give a .gguf file.")
        with path.open("rb") as file:
            return read_header(file, path, index), _identity(status)
    except OSError as error:
        raise unreadable(path, error) from error


def _part_paths(path: Path, count: int) -> list[Path]:
    # The name as given comes first: in the Hugging Face cache only the symlinks have the parts' names.
    named = path if PART_NAME.fullmatch(path.name) else path.resolve()
    match = PART_NAME.fullmatch(named.name)
    if match is None or int(match["count"]) != count:
        raise ModelError(
            f"{path} is one of {count} parts of a split model, but its name does not say so. "
            f"Give the parts their original names, NAME-00001-of-{count:05d}.gguf and so on."
        )
    paths = [
        named.with_name(f"{match['stem']}-{number:05d}-of-{count:05d}{match['suffix']}")
        for number in range(1, count + 1)
    ]
    for number, part in enumerate(paths, 1):
        if not part.exists():
            raise ModelError(f"Part {number} of {count} of the model is missing. Download it to {part}.")
    return paths


def _check_parts_agree(paths: list[Path], headers: list[Header]) -> None:
    remedy = "Download all the parts of one quantisation again."
    total = headers[0].metadata.count("split.tensors.count")
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        claimed = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if claimed != [index, len(paths), total]:
            raise ModelError(f"{path} does not belong to this split model as its part {index + 1}. {remedy}")
    found = [tensor.name for header in headers for tensor in header.tensors]
    if len(found) != total or len(set(found)) != total:
        raise ModelError(
            f"The parts of {paths[0]} do not belong together: they should hold {total} tensors, "
            f"but hold {len(found)}, of which {len(set(found))} differ. {remedy}"
        )
