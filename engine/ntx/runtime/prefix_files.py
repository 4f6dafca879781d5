"""A folder of checksummed pieces of state, no larger than it is allowed to be."""

import contextlib
import contextvars
import fcntl
import itertools
import os
import re
import struct
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from ntx.errors import UsageError
from ntx.progress import note
from ntx.sizes import round_up

PREFIX_VERSION = 1  # raise it when the layout of state changes, or a fix changes what a model computes
BLOCK = 4096
KEY_BYTES = 16
_LABEL = struct.Struct(f"<8sI{KEY_BYTES}s")
_CHECKSUM_BYTES = 16
_NAME = re.compile(rf"([0-9a-f]{{{2 * KEY_BYTES}}})\.prefix")
THREADS = 16
_SCANS_PER_FILLING = 16  # other models may write to the same folder


def file_bytes(size: int) -> int:
    """A file has its piece, zeros, a label and a checksum of all those. It ends with a block."""
    return round_up(size + _LABEL.size + _CHECKSUM_BYTES, BLOCK)


class Piece(NamedTuple):
    key: bytes
    size: int
    home: memoryview | None = None  # whole blocks, for the drive to fill. None or empty: a buffer is used


class PrefixFiles:
    """Those used longest ago make room. One thread at a time may call it.

    A file that is torn, damaged or anybody else's is a miss, so none needs to be synced or renamed.
    """

    def __init__(self, folder: Path, capacity: int, memory: memoryview, largest_piece: int) -> None:
        """The memory is for buffers, and is aligned to a block."""
        self.folder, self.capacity = folder, capacity
        self._memory = memory
        self._free = self._buffers(file_bytes(largest_piece))
        self._writing: deque[tuple[bytes, memoryview, Future[None]]] = deque()
        self._touching: Future[None] | None = None
        self._pool = ThreadPoolExecutor(THREADS, "ntx-prefixes")
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._total = self._since_scan = 0
        self._listeners: contextvars.Context | None = contextvars.copy_context()  # until they are told
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(0, "it cannot be written")
            self._scan()
        except OSError as error:
            raise UsageError(
                f"The prefix cache cannot use {folder}: {error.strerror}. Choose another --prefix-cache-dir."
            ) from None
        self._make_room(0)

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def write(self, key: bytes, size: int, fill: Callable[[memoryview], None]) -> None:
        """It waits for the drive only while all buffers are in use."""
        if self._since_scan > self.capacity // _SCANS_PER_FILLING:
            self.flush()
            with contextlib.suppress(OSError):  # the write will say what is wrong
                self._scan()
        if key in self._sizes:
            self.flush()
            self._discard(key)
        self._make_room(file_bytes(size))
        if not self._free:
            self._finish_write()
        fill(self._free[-1][:size])
        buffer = self._free.pop()
        self._writing.append((key, buffer, self._pool.submit(self._write_file, key, size, buffer)))
        self._sizes[key] = file_bytes(size)
        self._total += file_bytes(size)
        self._since_scan += file_bytes(size)

    def read(self, pieces: Sequence[Piece]) -> Generator[memoryview, None, None]:
        """Yields each piece's bytes up to the first miss. They last until the next are asked for.

        From a miss on, homes may hold anything.
        """
        self.flush()
        # The smaller the files, the more of them must be on their way to keep a drive busy.
        room = max((BLOCK if home else file_bytes(size) for _, size, home in pieces), default=BLOCK)
        free, wanted = self._buffers(room), iter(pieces)
        reading: deque[tuple[Piece, memoryview, Future[bool]]] = deque()
        try:
            while True:
                for piece in itertools.islice(wanted, len(free)):
                    buffer = free.pop()
                    reading.append((piece, buffer, self._pool.submit(self._read_file, piece, buffer)))
                if not reading:
                    return
                piece, buffer, is_sound = reading[0]
                if not is_sound.result():
                    return
                yield piece.home or buffer[: piece.size]
                free.append(reading.popleft()[1])
        finally:
            for piece, _, is_sound in reading:
                if not is_sound.result():
                    self._discard(piece.key)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Counts them as used, in that order. A file's time tells that to later processes."""
        held = [key for key in keys if key in self._sizes]
        if not held:
            return
        for key in held:
            self._sizes.move_to_end(key)
        earlier = [self._touching, *(written for _, _, written in self._writing)]
        self._touching = self._pool.submit(self._touch_files, held, earlier)

    def flush(self) -> None:
        while self._writing:
            self._finish_write()
        if self._touching:
            self._touching.result()

    def close(self) -> None:
        self.flush()
        self._pool.shutdown()
        self._free.clear()
        self._memory = memoryview(b"")

    def _buffers(self, size: int) -> list[memoryview]:
        count = min(len(self._memory) // size, 2 * THREADS)
        return [self._memory[at : at + size] for at in range(0, count * size, size)]

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}.prefix"

    def _scan(self) -> None:
        found = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    if (name := _NAME.fullmatch(entry.name)) and status.st_uid == os.geteuid():
                        found.append((status.st_mtime_ns, bytes.fromhex(name[1]), status.st_size))
        self._sizes = OrderedDict((key, size) for _, key, size in sorted(found))
        self._total, self._since_scan = sum(self._sizes.values()), 0

    def _make_room(self, size: int) -> None:
        while self._sizes and self._total + size > self.capacity:
            oldest = next(iter(self._sizes))
            while any(key == oldest for key, _, _ in self._writing):
                self._finish_write()
            self._discard(oldest)

    def _discard(self, key: bytes) -> None:
        self._total -= self._sizes.pop(key, 0)
        with contextlib.suppress(OSError):
            self._path(key).unlink()

    def _finish_write(self) -> None:
        key, buffer, written = self._writing[0]
        try:
            written.result()
        except OSError as error:
            self._discard(key)
            if self._listeners is not None:
                trouble = f"The prefix cache cannot write to {self.folder}: {error.strerror}. Answers go on."
                self._listeners.run(note, trouble)
            self._listeners = None
        self._writing.popleft()
        self._free.append(buffer)

    def _write_file(self, key: bytes, size: int, buffer: memoryview) -> None:
        whole = buffer[: file_bytes(size)]
        whole[size:-_CHECKSUM_BYTES] = _label(key).rjust(len(whole) - size - _CHECKSUM_BYTES, b"\0")
        whole[-_CHECKSUM_BYTES:] = xxh3_128_digest(whole[:-_CHECKSUM_BYTES])
        self.folder.mkdir(0o700, exist_ok=True)  # users may empty the cache by deleting it
        self._path(key).unlink(missing_ok=True)
        with open(self._path(key), "xb", 0, opener=_open) as file:
            while whole:
                whole = whole[file.write(whole) :]

    def _read_file(self, piece: Piece, buffer: memoryview) -> bool:
        key, size, home = piece
        parts = [home, buffer[:BLOCK]] if home else [buffer[: file_bytes(size)]]
        try:
            with open(self._path(key), "rb", 0, opener=_open) as file:
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
                if not is_own or os.readv(file.fileno(), parts) != file_bytes(size):
                    return False
        except OSError:
            return False
        last, checksum, summed = parts[-1][:-_CHECKSUM_BYTES], parts[-1][-_CHECKSUM_BYTES:], xxh3_128()
        for part in (*parts[:-1], last):
            summed.update(part)
        return last[-_LABEL.size :] == _label(key) and checksum == summed.digest()

    def _touch_files(self, keys: Sequence[bytes], earlier: Sequence[Future[None] | None]) -> None:
        for job in filter(None, earlier):
            job.exception()
        for stamp, key in enumerate(keys, time.time_ns() - len(keys)):
            with contextlib.suppress(OSError):
                os.utime(self._path(key), ns=(stamp, stamp), follow_symlinks=False)


def _label(key: bytes) -> bytes:
    return _LABEL.pack(b"ntxstate", PREFIX_VERSION, key)


def _open(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    # The page cache would cost a copy, and push out the weights. Not every file system can pass it by.
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    return descriptor
