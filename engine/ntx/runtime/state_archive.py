"""Moves a loaded model's state to the drive and back, a piece at a time."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ntx import _native
from ntx.lossy.calibration import fingerprint
from ntx.plan.fitting import PREFIX_BUFFER_BYTES, PREFIX_BUFFERS
from ntx.runtime.layout import window_frames
from ntx.runtime.prefix_files import KEY_BYTES, PREFIX_VERSION, Piece, PrefixFiles, file_bytes
from ntx.runtime.setup import Setup
from ntx.store.shelf import store_root

_PIECE_BYTES = PREFIX_BUFFER_BYTES  # a power of two, as many pages are, so that they leave no sliver


class Part(NamedTuple):
    """What one store holds for the last page of a prefix."""

    prefix: bytes  # a hash of all its tokens, which starts from the archive's seed
    store: int  # PAGE_STORE, STATE_STORE or a window group's


class Arrival(NamedTuple):
    part: Part
    place: int  # the page, state or frame that is to hold it
    length: int  # of the prefix
    tokens: Sequence[int]  # of its last page


class StateArchive:
    def __init__(self, setup: Setup, model: Callable[[], _native.Model]) -> None:
        self.seed = _seed(setup)
        self.capacity = setup.options.prefix_cache or 0
        self.restored_bytes = 0
        self._model = model
        self._sizes: dict[int, list[int]] = {}
        memory = memoryview(_native.Staging(setup.device.native, PREFIX_BUFFERS * PREFIX_BUFFER_BYTES))
        folder = prefix_folder(setup.options.prefix_cache_dir)
        self._files = PrefixFiles(folder, self.capacity, memory, _PIECE_BYTES)

    def bytes_on_drive(self, store: int) -> int:
        return sum(map(file_bytes, self._piece_sizes(store)))

    def holds(self, part: Part) -> bool:
        return all(key in self._files for key, _ in self._pieces(part))

    def save(self, part: Part, place: int) -> None:
        """Two computations of a prefix may differ in their rounding, so their pieces are never mixed."""
        if self.holds(part):
            return
        for number, (key, size) in enumerate(self._pieces(part)):
            self._files.write(
                key, size, functools.partial(self._model().save, part.store, place, number * _PIECE_BYTES)
            )

    def restore(self, arrivals: Sequence[Arrival]) -> int:
        """Returns how many came whole. The next one is forgotten. From it on, places hold nothing useful."""
        model = self._model()
        extents = [
            (part.store, place, number * _PIECE_BYTES, size)
            for part, place, _, _ in arrivals
            for number, size in enumerate(self._piece_sizes(part.store))
        ]
        named = (piece for arrival in arrivals for piece in self._pieces(arrival.part))
        pieces = [
            Piece(*piece, home) for piece, home in zip(named, model.blocks_in_ram(extents), strict=True)
        ]
        came = 0
        with contextlib.closing(self._files.read(pieces)) as contents:
            for content, piece, (store, place, offset, size) in zip(contents, pieces, extents, strict=False):
                if not piece.home:
                    model.restore(store, place, offset, content)
                self.restored_bytes += size
                came += 1
        ends = itertools.accumulate(len(self._piece_sizes(arrival.part.store)) for arrival in arrivals)
        whole = [arrival for arrival, end in zip(arrivals, ends, strict=True) if end <= came]
        for part, place, length, tokens in whole:
            model.stand_for(part.store, place, length, tokens)
        return len(whole)

    def touch(self, parts: Iterable[Part]) -> None:
        """The last will be kept longest."""
        self._files.touch(key for part in parts for key, _ in self._pieces(part))

    def close(self) -> None:
        self._files.close()

    def _piece_sizes(self, store: int) -> list[int]:
        if store not in self._sizes:
            size = self._model().bytes_in(store)
            self._sizes[store] = [min(_PIECE_BYTES, size - at) for at in range(0, size, _PIECE_BYTES)]
        return self._sizes[store]

    def _pieces(self, part: Part) -> Iterator[tuple[bytes, int]]:
        for number, size in enumerate(self._piece_sizes(part.store)):
            yield hashlib.sha256(b"%b %d %d %d" % (*part, number, size)).digest()[:KEY_BYTES], size


def prefix_folder(chosen: Path | None) -> Path:
    return chosen.expanduser().absolute() if chosen else store_root() / ".prefixes"


def _seed(setup: Setup) -> bytes:
    """All that the bytes of a prefix's state depend on, beside its tokens."""
    plan, program = setup.plan, setup.plan.network.program
    facts = (
        PREFIX_VERSION,
        fingerprint(setup.gguf),
        # The fingerprint only samples the weights.
        [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, setup.gguf.paths)],
        sorted((matrix.name, matrix.type_name) for matrix in program.matrices),
        setup.loss.skipped_layers,
        [(rope.frequencies, rope.magnitude) for rope in program.ropes],
        plan.device,
        plan.limits.kv_quantized,
        # Each kind of processor has sums of its own.
        plan.limits.exact and plan.host.device_name,
        [bool(window_frames(group, plan.limits)) for group in program.groups],
    )
    return hashlib.sha256(repr(facts).encode()).digest()
